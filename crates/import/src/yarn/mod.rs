//! YARN's Capacity Scheduler and Fair Scheduler, each with `yarn-site.xml` if that is given.

mod access;
mod allocations;
mod capacity;
mod fair;
mod mappings;
mod placement;
mod resources;
mod shares;

use crate::draft::{Draft, HISTORY, RECLAIM, Section};
use crate::element::Element;
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::{Error, Result, Source};
use crate::{value, xml};

const CAPACITY_PREFIX: &str = "yarn.scheduler.capacity.";

const DROPPED: &[(&str, &str)] = &[
    (
        "*maximum-am-resource-percent *AMShare* *max-am-share",
        "there are no application masters: every job is one allocation",
    ),
    ("*reserv*", "resources cannot be booked ahead"),
    ("*size-based-weight *sizebasedweight", "an app's weight does not grow with its demand"),
    (
        "*PreemptionThreshold *utilization-threshold *.monitor.capacity.preemption.* \
         *intra-queue-preemption* *lazy-preemption*",
        "reclaim has no thresholds or rounds: it takes what a waiting job needs, up to its due",
    ),
    ("*priority*", "queues and apps have no priorities under these orders"),
    ("maximum-applications", "waiting jobs are limited by queue or user, not for the cluster"),
    ("*.max-queues", "the number of queues that are made on demand has no limit"),
    ("*acl_submit_jobs *acl_administer_jobs *acl_administer_queues", "YARN does not read this key"),
    ("include", "other files are not opened: name them in the command too"),
    ("*minimum-allocation-* *increment-allocation*", "requests are not rounded up"),
    ("mapping-rule-json-file", "other files are not opened: put the rules in mapping-rule-json"),
    (
        "userMax* queueMax* defaultM* defaultF* defaultQ* defaultP* defaultS* queuePlacementPolicy",
        "YARN does not read this element in this place",
    ),
];

const UNRELATED: &str = "*locality* per-node-heartbeat.* schedule-asynchronously.* *fail-fast \
    *assignmultiple *max.assign *update-interval-ms *allocation.file *scheduler.class \
    *monitor.policies yarn.nodemanager.* yarn.webservice.* yarn.log* yarn.timeline-service.* \
    yarn.application.* yarn.client.* yarn.web-proxy.* *address* *hostname* *.ha.* *zk* *recovery* \
    *store* *keytab *principal *cluster-id hadoop.* mapreduce.* dfs.* fs.*";

pub(crate) fn read(sources: &[Source], draft: &mut Draft) -> Result<()> {
    let mut properties = Settings::with_exact_case();
    let (mut allocations, mut has_site_file) = (Vec::new(), false);
    for source in sources {
        let top = xml::read(source)?;
        match top.name.as_str() {
            "configuration" => {
                has_site_file |= read_properties(&top, &mut properties, &mut draft.ledger)?
            }
            "allocations" => allocations.push(top),
            other => {
                let cause =
                    format!("YARN's files have <configuration> or <allocations>, not <{other}>");
                return Err(top.place.error(cause));
            }
        }
    }
    draft.set(HISTORY, "half_life", "off", "YARN keeps no history")?;
    match (properties.get("root.queues"), allocations.first()) {
        (Some(queues), Some(fair)) => Err(queues.error(format!(
            "these are the Capacity Scheduler's queues, and {} has the Fair Scheduler's: import \
             one",
            fair.place.file
        ))),
        (Some(_), None) => capacity::read(&properties, draft),
        (None, Some(_)) => fair::read(&allocations, &properties, has_site_file, draft),
        (None, None) => Err(Error::general(format!(
            "{}:1: there are no queues, since {CAPACITY_PREFIX}root.queues is not set",
            sources[0].name
        ))),
    }?;
    draft.ledger.explain_rest(DROPPED, UNRELATED);
    Ok(())
}

/// The Capacity Scheduler's keys lose their prefix. True for a file that has none of them.
fn read_properties(top: &Element, properties: &mut Settings, ledger: &mut Ledger) -> Result<bool> {
    let mut is_site_file = true;
    for element in &top.children {
        if element.name != "property" {
            element.enter("", ledger)?;
            continue;
        }
        let name = element.field("name").filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| element.place.error("this property has no <name>"))?;
        let key = name.strip_prefix(CAPACITY_PREFIX).unwrap_or(name);
        let value =
            element.child("value").map(|it| it.text.as_str()).or(element.attribute("value"));
        let place = &element.child("name").unwrap_or(element).place;
        let setting = ledger.enter(place, key, value.unwrap_or_default())?;
        if key != name && setting.value.contains("${") {
            return Err(setting.error("variables are not expanded: write the value out"));
        }
        is_site_file &= key == name;
        match value {
            None => ledger.dropped(&setting, "it has no <value>"),
            // Hadoop takes an empty value for none.
            Some("") => ledger.implied(&setting),
            Some(_) => properties.insert(key, setting, ledger),
        }
    }
    Ok(is_site_file)
}

/// The largest Java integer stands for no limit.
fn set_count(
    section: &Section,
    key: &str,
    most: Option<&Setting>,
    draft: &mut Draft,
) -> Result<()> {
    match most {
        Some(most) if !(0.0..=1e9).contains(&most.signed()?) => {
            draft.set(section, key, "unlimited", most)
        }
        _ => draft.copy(section, key, most),
    }
}

fn set_grace(milliseconds: Option<&Setting>, draft: &mut Draft) -> Result<()> {
    match milliseconds {
        Some(wait) => draft.set(RECLAIM, "grace", value::duration(wait.number()? / 1000.0), wait),
        None => draft.set(RECLAIM, "grace", "15s", "YARN's default"),
    }
}
