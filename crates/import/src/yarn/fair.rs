//! `fair-scheduler.xml`: what its queues and users come to.

use apportion_engine::ANY;

use super::access::Access;
use super::allocations::{Allocations, Queue};
use super::resources::Resources;
use super::{placement, set_count, set_grace};
use crate::draft::{Draft, RECLAIM, Section};
use crate::element::Element;
use crate::setting::{Setting, Settings, is_on};
use crate::source::Result;
use crate::value::{duration, within};

/// Seconds, beyond which a timeout is a way to write that there is none.
const NEVER: f64 = 1e9;
const DOMINANT: &str = "drf *DominantResourceFairnessPolicy";
const ACCESS_KEYS: [&str; 2] = ["aclSubmitApps", "aclAdministerApps"];
const TIMEOUT_KEYS: [&str; 2] = ["minSharePreemptionTimeout", "fairSharePreemptionTimeout"];

/// For the minimum share, and for the fair share.
type Timeouts<'a> = [Option<&'a Setting>; 2];

pub(super) struct Writer<'a> {
    pub(super) draft: &'a mut Draft,
    defaults: &'a Settings,
    is_dominant: bool,
    /// False if `yarn-site.xml` is given and does not turn preemption on.
    may_preempt: bool,
}

pub(super) fn read(
    files: &[Element],
    site: &Settings,
    has_site_file: bool,
    draft: &mut Draft,
) -> Result<()> {
    let mut allocations = Allocations::default();
    files.iter().try_for_each(|file| allocations.add(file, &mut draft.ledger))?;
    let Allocations { root, defaults, users, rules } = &allocations;

    let policy =
        defaults.get("defaultQueueSchedulingPolicy").inspect(|it| draft.ledger.implied(it));
    let names_dominant =
        |settings: &Settings| settings.get("schedulingPolicy").is_some_and(|it| it.is(DOMINANT));
    let is_dominant = policy.is_some_and(|it| it.is(DOMINANT)) || root.has(&names_dominant);
    match is_dominant {
        true => draft.set(&Section::Top, "measure", "dominant", "the policy drf is in use")?,
        false => {
            draft.set(&Section::Top, "measure", "memory", "the policy fair looks only at memory")?
        }
    }
    let may_preempt =
        is_on(site.get("yarn.scheduler.fair.preemption"), &mut draft.ledger)? || !has_site_file;
    draft.set(RECLAIM, "after", "never", "YARN preempts only after a timeout that is set")?;
    set_grace(site.get("yarn.scheduler.fair.waitTimeBeforeKill"), draft)?;
    set_count(&Section::every_user(), "max_running", defaults.get("userMaxAppsDefault"), draft)?;
    for (user, settings) in users {
        set_count(
            &Section::named("user", user),
            "max_running",
            settings.get("maxRunningApps"),
            draft,
        )?;
    }

    let mut writer = Writer { draft, defaults, is_dominant, may_preempt };
    let timeouts = [
        root.settings.get(TIMEOUT_KEYS[0]).or(defaults.get("defaultMinSharePreemptionTimeout")),
        root.settings
            .get(TIMEOUT_KEYS[1])
            .or(defaults.any("defaultFairSharePreemptionTimeout fairSharePreemptionTimeout")),
    ];
    writer.timeouts(RECLAIM, "after", timeouts)?;
    let top = writer.root(root, timeouts)?;
    placement::read(rules, top, &mut writer)
}

impl<'a> Writer<'a> {
    /// Gives the path that stands for YARN's root.
    fn root(&mut self, root: &'a Queue, timeouts: Timeouts<'a>) -> Result<&'static str> {
        let get = |key| root.settings.get(key);
        let access = Access::of_root(get(ACCESS_KEYS[0]), get(ACCESS_KEYS[1]))?;
        let is_whole =
            |it: &&Setting| it.parse(Resources::of_fair).is_ok_and(|it| it.is_everything());
        let max = get("maxResources").inspect(|it| self.draft.ledger.implied(it));
        let limit = max
            .filter(|it| !is_whole(it))
            .or(root.settings.any("maxRunningApps maxContainerAllocation"));
        for key in ["weight", "minResources"] {
            get(key).inspect(|it| self.draft.ledger.implied(it));
        }
        // A policy's root has no limits, so a root with some stays as a queue.
        let path = if limit.is_some() { "root" } else { "" };
        if let Some(limit) = limit {
            let section = self.draft.add_queue(path, limit)?;
            self.limits(&section, &root.settings, max, get("maxRunningApps"))?;
            access.within(path, [None; 2], self.draft)?;
        }
        if let Some(allowed) = get("allowPreemptionFrom") {
            self.draft.set(RECLAIM, "evictable", allowed.boolean()?, allowed)?;
        }
        self.order(&Section::Top, root)?;
        self.children(root, path, &access, timeouts).map(|()| path)
    }

    fn children(
        &mut self,
        parent: &'a Queue,
        path: &str,
        access: &Access,
        timeouts: Timeouts<'a>,
    ) -> Result<()> {
        for (name, (from, queue)) in &parent.children {
            let (path, get) = (within(path, name), |key: &str| queue.settings.get(key));
            let section = self.draft.add_queue(&path, from)?;
            self.draft.copy(&section, "weight", get("weight"))?;
            let max = get("maxResources").or(self.defaults.get("queueMaxResourcesDefault"));
            let running = get("maxRunningApps").or(self.defaults.get("queueMaxAppsDefault"));
            self.guarantee(&section, get("minResources"), max)?;
            self.limits(&section, &queue.settings, max, running)?;
            self.order(&section, queue)?;
            let access = access.within(&path, ACCESS_KEYS.map(get), self.draft)?;
            let own = TIMEOUT_KEYS.map(get);
            let timeouts = [own[0].or(timeouts[0]), own[1].or(timeouts[1])];
            if own.iter().any(Option::is_some) {
                self.timeouts(&section, "reclaim.after", timeouts)?;
            }
            match get("allowPreemptionFrom") {
                Some(it) if it.boolean()? => self.draft.ledger.implied(it),
                Some(it) => self.draft.set(&section, "reclaim.evictable", false, it)?,
                None => {}
            }
            self.children(queue, &path, &access, timeouts)?;
        }
        if let Some(max) = parent.settings.get("maxChildResources") {
            let template = self.on_demand(&within(path, ANY), max)?;
            self.resources(&template, "max", max)?;
        }
        Ok(())
    }

    /// Adds a queue or a template that the file does not describe, with the defaults.
    pub(super) fn on_demand(&mut self, path: &str, from: &Setting) -> Result<Section> {
        if self.draft.queues.contains(path) {
            return Ok(Section::queue(path));
        }
        let section = self.draft.add_queue(path, from)?;
        let [max, running] =
            ["queueMaxResourcesDefault", "queueMaxAppsDefault"].map(|it| self.defaults.get(it));
        self.limits(&section, &Settings::default(), max, running).map(|()| section)
    }

    fn guarantee(
        &mut self,
        section: &Section,
        least: Option<&Setting>,
        max: Option<&Setting>,
    ) -> Result<()> {
        let Some(least) = least else { return Ok(()) };
        let mut resources = least.parse(Resources::of_fair)?;
        if let Some(max) = max
            && resources.lower_to(&max.parse(Resources::of_fair)?)
        {
            self.draft.ledger.approximated(
                least,
                "it is lowered to the queue's maximum, which prevails in YARN too",
            );
        }
        self.draft.set(section, "guarantee", resources.value("cluster", &[]), least)
    }

    fn limits(
        &mut self,
        section: &Section,
        own: &Settings,
        max: Option<&Setting>,
        running: Option<&Setting>,
    ) -> Result<()> {
        max.map_or(Ok(()), |max| self.resources(section, "max", max))?;
        own.get("maxContainerAllocation")
            .map_or(Ok(()), |it| self.resources(section, "max_job", it))?;
        set_count(section, "max_running", running, self.draft)
    }

    fn resources(&mut self, section: &Section, key: &str, setting: &Setting) -> Result<()> {
        // In a policy that measures memory, one percentage would bound only that.
        let spread: &[&str] = if self.is_dominant { &[] } else { &["memory", "cpu"] };
        self.draft.set(
            section,
            key,
            setting.parse(Resources::of_fair)?.value("cluster", spread),
            setting,
        )
    }

    fn order(&mut self, section: &Section, queue: &Queue) -> Result<()> {
        let own = queue.settings.get("schedulingPolicy");
        let Some(policy) = own.or(self.defaults.get("defaultQueueSchedulingPolicy")) else {
            return Ok(());
        };
        let ledger = &mut self.draft.ledger;
        if policy.is("fifo *FifoPolicy") {
            if !queue.is_parent {
                return self.draft.set(section, "order", "fifo", policy);
            }
            ledger.dropped(policy, "YARN allows fifo only in a queue with no children");
        } else if !policy.is(DOMINANT) && !policy.is("fair *FairSharePolicy") {
            ledger.dropped(policy, "this policy is not known, so the fair order is used");
        } else if self.is_dominant && !policy.is(DOMINANT) {
            ledger.approximated(policy, "a policy has one measure, and drf is in use too");
        } else {
            ledger.implied(policy);
        }
        Ok(())
    }

    fn timeouts(&mut self, section: &Section, key: &str, timeouts: Timeouts) -> Result<()> {
        let mut shortest = f64::INFINITY;
        for timeout in timeouts.into_iter().flatten() {
            let seconds = timeout.number()?;
            if !self.may_preempt {
                self.draft.ledger.dropped(timeout, "yarn-site.xml does not turn preemption on");
                continue;
            }
            self.draft.ledger.approximated(
                timeout,
                "a queue has one wait, the shorter of YARN's two, after which it reclaims all \
                 its due; YARN preempts only if yarn-site.xml turns that on",
            );
            if seconds < shortest {
                shortest = seconds;
                let after = if seconds > NEVER { "never".into() } else { duration(seconds) };
                self.draft.set(section, key, after, timeout)?;
            }
        }
        Ok(())
    }
}
