//! `capacity-scheduler.xml`: the tree of queues, and their limits.

use std::collections::HashSet;

use apportion_engine::ANY;
use itertools::Itertools;

use super::access::Access;
use super::resources::Part;
use super::shares::{Cluster, Shares};
use super::{mappings, set_count, set_grace};
use crate::draft::{Draft, Origin, RECLAIM, Section};
use crate::setting::{Setting, Settings, is_on};
use crate::source::Result;
use crate::value::{amount, duration, number, quoted, table, within};

const PREEMPTION: &str = "yarn.resourcemanager.monitor.capacity.preemption";
const ACCESS_KEYS: [&str; 2] = ["acl_submit_applications", "acl_administer_queue"];

/// The properties of one queue or template.
pub(super) struct Keys<'a> {
    properties: &'a Settings,
    /// Such as `root.a`. A template has several, the one that prevails first.
    prefixes: Vec<String>,
    pub(super) path: String,
}

impl<'a> Keys<'a> {
    pub(super) fn get(&self, key: &str) -> Option<&'a Setting> {
        self.prefixes.iter().find_map(|prefix| self.properties.get(&format!("{prefix}.{key}")))
    }

    /// The queue's own, or else the default for all queues.
    fn or_global(&self, key: &str) -> Option<&'a Setting> {
        self.get(key).or(self.properties.get(key))
    }

    fn below(&self, name: &str, prefixes: &[&str]) -> Self {
        let prefixes = prefixes.iter().map(|it| format!("{}.{it}", self.prefixes[0])).collect();
        Self { properties: self.properties, prefixes, path: within(&self.path, name) }
    }

    pub(super) fn parent_word(&self) -> &'static str {
        if self.path.contains('/') { "parent" } else { "cluster" }
    }
}

struct Reader<'a> {
    cluster: Cluster<'a>,
    draft: &'a mut Draft,
    /// The prefixes of the queues in the tree.
    listed: HashSet<String>,
}

pub(super) fn read(properties: &Settings, draft: &mut Draft) -> Result<()> {
    let calculator = properties.get("resource-calculator");
    if let Some(other) =
        calculator.filter(|it| !it.is("*DominantResourceCalculator *DefaultResourceCalculator"))
    {
        draft.ledger.approximated(other, "this calculator is not known, so memory is measured");
    }
    let is_dominant = calculator.is_some_and(|it| it.is("*DominantResourceCalculator"));
    let measure = if is_dominant { "dominant" } else { "memory" };
    draft.set(&Section::Top, "measure", measure, Origin::or(calculator, "YARN's default"))?;
    preemption(properties, draft)?;
    is_on(properties.get("legacy-queue-mode.enabled"), &mut draft.ledger)?;

    let root = Keys { properties, prefixes: vec!["root".to_owned()], path: String::new() };
    let access = Access::of_root(root.get(ACCESS_KEYS[0]), root.get(ACCESS_KEYS[1]))?;
    let cluster = Cluster::new(properties, is_dominant)?;
    let shares = cluster.root();
    let mut reader = Reader { cluster, draft, listed: HashSet::from(["root".to_owned()]) };
    reader.children(&root, &shares, &access)?;
    properties.iter().try_for_each(|(key, setting)| reader.other(key, setting))?;
    mappings::read(properties, draft)
}

fn preemption(properties: &Settings, draft: &mut Draft) -> Result<()> {
    let get = |key: &str| properties.get(&format!("{PREEMPTION}.{key}"));
    let switch = properties.get("yarn.resourcemanager.scheduler.monitor.enable");
    let is_on_paper = is_on(get("observe_only"), &mut draft.ledger)?;
    let (true, false, Some(switch)) = (is_on(switch, &mut draft.ledger)?, is_on_paper, switch)
    else {
        let origin = Origin::or(switch, "preemption is off unless yarn-site.xml turns it on");
        return draft.set(RECLAIM, "after", "never", origin);
    };
    let interval = get("monitoring_interval");
    let milliseconds = interval.map_or(Ok(3000.0), Setting::number)?;
    draft.set(RECLAIM, "after", duration(milliseconds / 1000.0), interval.unwrap_or(switch))?;
    draft
        .ledger
        .approximated(switch, "reclaim also balances what is borrowed above the guarantees");
    if let Some(inside) = get("intra-queue-preemption.enabled") {
        draft.ledger.implied(inside);
        if inside.boolean()? {
            draft.set(RECLAIM, "between_children", true, inside)?;
        }
    }
    set_grace(get("max_wait_before_kill"), draft)
}

impl<'a> Reader<'a> {
    /// Says whether there are any.
    fn children(&mut self, keys: &Keys<'a>, shares: &Shares, access: &Access) -> Result<bool> {
        let mut children = Vec::new();
        if let Some(list) = keys.get("queues") {
            let names = list.text().split(',').map(str::trim).filter(|it| !it.is_empty());
            for name in names.unique() {
                children.push((
                    keys.below(list.check_name(name)?, &[name]),
                    list,
                    Part::Percent(0.0),
                ));
            }
        }
        let flexible = ["auto-queue-creation-v2.leaf-template", "auto-queue-creation-v2.template"];
        let templates = [
            ("auto-create-child-queue.enabled", &["leaf-queue-template"][..], Part::Percent(0.0)),
            ("auto-queue-creation-v2.enabled", &flexible, Part::Weight(1.0)),
        ];
        for (key, prefixes, unset) in templates {
            if let (true, Some(switch)) =
                (is_on(keys.get(key), &mut self.draft.ledger)?, keys.get(key))
            {
                children.push((keys.below(ANY, prefixes), switch, unset));
            }
        }
        // Beside amounts, YARN takes a percentage of what they leave.
        let has_amounts =
            children.iter().any(|it| it.0.get("capacity").is_some_and(|it| it.is("[*")));
        for (child, from, unset) in &children {
            self.draft.add_queue(&child.path, from)?;
            self.listed.extend(child.prefixes.iter().cloned());
            let base = if has_amounts { "rest" } else { child.parent_word() };
            let shares = self.cluster.write(child, shares, (base, *unset), self.draft)?;
            let access =
                access.within(&child.path, ACCESS_KEYS.map(|it| child.get(it)), self.draft)?;
            self.limits(child, keys.path.is_empty().then_some(keys))?;
            if !self.children(child, &shares, &access)? {
                self.leaf(child, &shares, matches!(unset, Part::Weight(_)))?;
            }
        }
        Ok(!children.is_empty())
    }

    /// A queue at the top also gets what YARN's queues inherit from the `root`.
    fn limits(&mut self, keys: &Keys, root: Option<&Keys>) -> Result<()> {
        let (queue, draft) = (Section::queue(&keys.path), &mut *self.draft);
        let inherited = |key: &str| keys.get(key).or_else(|| root?.get(key));
        if let Some(state) = inherited("state") {
            match state {
                _ if state.is("RUNNING") => draft.ledger.implied(state),
                _ if state.is("STOPPED DRAINING") => draft.set(&queue, "stopped", true, state)?,
                _ => return Err(state.error("a queue is RUNNING or STOPPED")),
            }
        }
        set_count(&queue, "max_running", keys.or_global("max-parallel-apps"), draft)?;
        for (key, ours) in [
            ("maximum-application-lifetime", "max_time"),
            ("default-application-lifetime", "default_time"),
        ] {
            let Some(lifetime) = inherited(key) else { continue };
            match lifetime.signed()? {
                ..=0.0 => draft.ledger.implied(lifetime),
                seconds => draft.set(&queue, ours, duration(seconds), lifetime)?,
            }
        }
        for (key, resource) in
            [("maximum-allocation-mb", "memory"), ("maximum-allocation-vcores", "cpu")]
        {
            let of_cluster = || root?.properties.get(&format!("yarn.scheduler.{key}"));
            let Some(largest) = inherited(key).or_else(of_cluster) else { continue };
            match largest.signed()? {
                ..=0.0 => draft.ledger.implied(largest),
                most => draft.set(
                    &queue,
                    "max_job",
                    table([(resource, amount(resource, most))]),
                    largest,
                )?,
            }
        }
        if let Some(protection) = inherited("disable_preemption") {
            draft.set(&queue, "reclaim.evictable", !protection.boolean()?, protection)?;
        }
        if let Some(labels) =
            inherited("default-node-label-expression").filter(|it| !it.text().is_empty())
        {
            draft.set(&queue, "constraint", labels.text().replace("&&", ","), labels)?;
            draft.ledger.approximated(
                labels,
                "all the queue's jobs get it, not only those that ask for no label",
            );
        }
        Ok(())
    }

    fn leaf(&mut self, keys: &Keys, shares: &Shares, is_flexible: bool) -> Result<()> {
        let (queue, draft) = (Section::queue(&keys.path), &mut *self.draft);
        let order = keys.get("ordering-policy");
        let word =
            if order.is_some_and(|it| it.is("fair *FairOrderingPolicy")) { "fair" } else { "fifo" };
        draft.set(&queue, "order", word, Origin::or(order, "YARN's default"))?;
        if let Some(other) = order.filter(|it| !it.is("fair fifo *OrderingPolicy")) {
            draft.ledger.approximated(other, "jobs go in the order of their submission");
        }
        let factor = keys.or_global("user-limit-factor").inspect(|it| draft.ledger.implied(it));
        let times = factor.map_or(Ok(if is_flexible { -1.0 } else { 1.0 }), Setting::signed)?;
        if times != -1.0 && !shares.has_no_guarantee {
            draft.set(
                &queue,
                "each_user.factor",
                number(times),
                Origin::or(factor, "YARN's default"),
            )?;
        }
        draft.copy(
            &queue,
            "each_user.min_percent",
            keys.or_global("minimum-user-limit-percent"),
        )?;
        let most = keys
            .get("maximum-applications")
            .or(keys.properties.get("global-queue-max-application"));
        match most {
            Some(most) if most.signed()? < 0.0 => draft.ledger.implied(most),
            Some(most) if most.signed()? == 0.0 => draft.set(&queue, "stopped", true, most)?,
            Some(most) => {
                set_count(&queue, "max_waiting", Some(most), draft)?;
                draft.ledger.approximated(most, "running jobs are not counted");
            }
            None => {}
        }
        Ok(())
    }

    /// The keys that have a user's name in them, and those that the walk of the tree leaves.
    fn other(&mut self, key: &str, setting: &Setting) -> Result<()> {
        let draft = &mut *self.draft;
        if let Some(user) =
            key.strip_prefix("user.").and_then(|it| it.strip_suffix("max-parallel-apps"))
        {
            let user = user.strip_suffix('.').map_or(Ok(ANY), |name| setting.check_name(name))?;
            return set_count(&Section::named("user", user), "max_running", Some(setting), draft);
        }
        let Some((prefix, last)) = key.rsplit_once('.').filter(|_| key.starts_with("root.")) else {
            return Ok(());
        };
        if let Some((queue, user)) =
            prefix.split_once(".user-settings.").filter(|_| last == "weight")
        {
            let path = queue.trim_start_matches("root").trim_start_matches('.').replace('.', "/");
            if draft.queues.contains(&path) {
                let key = format!("user_weights.{}", quoted(setting.check_name(user)?));
                draft.copy(&Section::queue(&path), &key, Some(setting))?;
            }
        } else if self.listed.contains(prefix) || prefix.starts_with("root.accessible-node-labels.")
        {
            let is_root = !prefix.contains('.') || !self.listed.contains(prefix);
            match last {
                "capacity" | "maximum-capacity"
                    if is_root && setting.is("100 100.0* -1 1w 1.0w") =>
                {
                    draft.ledger.implied(setting)
                }
                "accessible-node-labels" if is_root => draft.ledger.implied(setting),
                "default-node-label-expression" if setting.text().is_empty() => {
                    draft.ledger.implied(setting)
                }
                "ordering-policy" if setting.is("utilization") => draft.ledger.implied(setting),
                "ordering-policy"
                | "user-limit-factor"
                | "minimum-user-limit-percent"
                | "maximum-applications" => {
                    draft
                        .ledger
                        .otherwise_dropped(setting, "only a queue with no children has this here");
                }
                _ => {}
            }
        } else if ["capacity", "maximum-capacity", "queues", "state"].contains(&last) {
            let reason = "no `queues` lists this queue, or it cannot use this label";
            draft.ledger.otherwise_dropped(setting, reason);
        }
        Ok(())
    }
}
