//! Listings of usage, and of what administrators have ordered.

use apportion_api::Number;
use apportion_api::administration::{MaintenanceRow, SetAsideRow, UsageRow};
use apportion_engine::{
    ANY, Credential, Limit, Priorities, Selector, Share, Target, TargetKind, names,
};

use super::Scheduler;
use crate::convert::seconds;
use apportion_front::rows::numbers;

fn show_target(Target { percent, kind }: Target) -> String {
    match kind {
        TargetKind::Exactly => format!("{percent}%"),
        TargetKind::Floor => format!("at least {percent}%"),
        TargetKind::Ceiling => format!("at most {percent}%"),
    }
}

impl Scheduler {
    /// Users first, the best effective priority at the top; then queues and tags.
    pub(crate) fn usage_rows(&mut self) -> Vec<UsageRow> {
        let now = self.clock.now();
        let (shares, usages) = (self.engine.shares(now), self.engine.usages(now));
        let mut rows: Vec<_> = shares.iter().filter_map(|share| self.user_row(share)).collect();
        let has_row = |name: &str| {
            shares
                .iter()
                .any(|it| it.priorities.is_some() && it.path.rsplit('/').next() == Some(name))
        };
        let idle = self.engine.policy().users.keys().filter(|name| *name != ANY && !has_row(name));
        rows.extend(idle.map(|name| self.settings_row(name, name, 0.0, Priorities::LEAST_REAL)));
        rows.sort_by(|a, b| {
            a.effective_priority.unwrap_or(0.0).total_cmp(&b.effective_priority.unwrap_or(0.0))
        });

        let policy = self.engine.policy();
        for (name, usage) in
            usages.into_iter().filter(|(name, _)| name.credential != Credential::User)
        {
            let target =
                policy.terms(name.credential, &name.name).and_then(|it| it.target).map(show_target);
            rows.push(UsageRow {
                who: format!("{}:{}", name.credential, name.name),
                usage,
                target,
                ..UsageRow::default()
            });
        }
        rows
    }

    fn user_row(&self, share: &Share) -> Option<UsageRow> {
        let (priorities, name) = (share.priorities?, share.path.rsplit('/').next()?);
        Some(UsageRow {
            tree_rank: Some(priorities.tree_rank),
            ..self.settings_row(&share.path, name, share.usage, priorities.real)
        })
    }

    fn settings_row(&self, path: &str, name: &str, usage: f64, real_priority: f64) -> UsageRow {
        let (policy, capacity) = (self.engine.policy(), self.engine.capacity());
        let user = policy.user(name).cloned().unwrap_or_default();
        let cpus = |limit: &Limit| numbers(&policy.amounts(limit, &capacity)).remove(names::CPU);
        let theirs =
            self.amendments.overrides.iter().filter(|it| it.user == name || it.user == ANY);
        UsageRow {
            who: path.to_owned(),
            usage,
            target: user.terms.target.map(show_target),
            real_priority: Some(real_priority),
            factor: Some(Number(user.factor)),
            effective_priority: Some(real_priority * user.factor),
            tree_rank: None,
            floor: cpus(&user.guarantee),
            ceiling: cpus(&user.terms.hard.max),
            lease_ends: theirs.filter_map(|it| it.until).min().map(seconds),
        }
    }

    pub(crate) fn set_aside_rows(&self) -> Vec<SetAsideRow> {
        let stated = self.stated.queues.iter().flat_map(|queue| {
            queue.set_aside.iter().map(|it| {
                let (node, label) = match it.nodes.clone() {
                    Selector::Node(node) => (Some(node), None),
                    Selector::Label(label) => (None, Some(label)),
                };
                let part = it.part.as_ref().map(numbers).unwrap_or_default();
                SetAsideRow { queue: queue.path.clone(), node, label, part, in_policy: true }
            })
        });
        let ordered = self.amendments.set_aside.iter().map(|it| SetAsideRow {
            queue: it.queue.clone(),
            node: Some(it.node.clone()),
            label: None,
            part: numbers(&it.part),
            in_policy: false,
        });
        stated.chain(ordered).collect()
    }

    pub(crate) fn maintenance_rows(&self) -> Vec<MaintenanceRow> {
        let coming =
            self.amendments.maintenance.iter().filter(|it| it.end > self.clock.now().millis());
        coming
            .map(|it| MaintenanceRow {
                id: it.id,
                start: seconds(it.start),
                end: seconds(it.end),
                reason: it.reason.clone(),
                nodes: it.nodes.clone(),
            })
            .collect()
    }
}
