//! Work that a limit holds back leaves the sequence, or drops to a later tier, until something
//! happens that could lift the limit. Otherwise every walk would have to pass all of it.
//!
//! A group is put behind a gate only when a walk meets it, so no decision may turn on whether one has.

use std::collections::BTreeSet;

use crate::accounts::{Account, AccountId, BadgeId, Bounds};
use crate::backlog::{Group, GroupKey};
use crate::engine::Engine;
use crate::order::Tier;
use crate::resources::{Ceiling, ResourceId, Resources};
use crate::tree::MemberId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gate {
    Account(AccountId),
    /// A queue's maximum, or at the root what the cluster counts.
    Max(MemberId),
    Maintenance,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Gates {
    behind: BTreeSet<(Gate, GroupKey)>,
    opened: BTreeSet<Gate>,
}

impl Gates {
    fn behind(&self, gate: Gate) -> impl Iterator<Item = GroupKey> {
        self.behind
            .range((gate, GroupKey::least())..)
            .take_while(move |it| it.0 == gate)
            .map(|it| it.1)
    }

    pub(crate) fn open(&mut self, gate: Gate) {
        if self.behind(gate).next().is_some() {
            self.opened.insert(gate);
        }
    }

    pub(crate) fn open_account(&mut self, account: AccountId) {
        self.open(Gate::Account(account));
    }

    pub(crate) fn open_all(&mut self) {
        self.opened.extend(self.behind.iter().map(|&(gate, _)| gate));
    }

    pub(crate) fn shift(&mut self, group: GroupKey, from: Option<Gate>, to: Option<Gate>) {
        if from != to {
            if let Some(gate) = from {
                self.behind.remove(&(gate, group));
            }
            self.behind.extend(to.map(|gate| (gate, group)));
        }
    }
}

/// How one more job would pass a bound.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Excess {
    Running { running: u32, max: u32 },
    Resource { resource: ResourceId, held: u64, max: u64 },
}

impl Account {
    pub(crate) fn excesses<'a>(
        &'a self,
        bounds: &'a Bounds,
        total: &'a Resources,
    ) -> impl Iterator<Item = Excess> {
        let running = self.tally.jobs;
        let by_count = bounds
            .running
            .filter(|&max| running >= max)
            .map(|max| Excess::Running { running, max });
        by_count.into_iter().chain(bounds.max.iter().filter_map(|(resource, max)| {
            let held = self.tally.allocated.get(resource);
            (total.get(resource) > max.saturating_sub(held)).then_some(Excess::Resource {
                resource,
                held,
                max,
            })
        }))
    }

    /// How many more jobs of this size its hard limits admit.
    pub(crate) fn places(&self, total: &Resources) -> u64 {
        let by_count = self.hard.running.map(|max| u64::from(max.saturating_sub(self.tally.jobs)));
        let left = |(it, max): (_, u64)| {
            max.saturating_sub(self.tally.allocated.get(it)).checked_div(total.get(it))
        };
        self.hard.max.iter().filter_map(left).chain(by_count).min().unwrap_or(u64::MAX)
    }
}

impl Engine {
    /// A user's share and their limit, if they have their even part of a queue.
    pub(crate) fn past_even_part(
        &self,
        account: &Account,
        total: &Resources,
    ) -> Option<(f64, f64)> {
        account.even?;
        let size = self.tree.scale.share_of(total);
        let limit = self.accounts.even_limit(account, size);
        limit.filter(|&(share, limit)| size > 0.0 && share > 0.0 && share >= limit * (1.0 - 1e-9))
    }

    /// The tier in which a group belongs, if any, and what keeps it from a better one.
    pub(crate) fn verdict(
        &self,
        GroupKey { app, shape, badge }: GroupKey,
    ) -> (Option<Tier>, Option<Gate>) {
        let (shape, mut soft) = (&self.shapes[shape], None);
        if self.maintenance_in_the_way(&shape.request).is_some() {
            return (None, Some(Gate::Maintenance));
        }
        for &id in &self.accounts[badge].limited {
            let account = &self.accounts[id];
            if account.excesses(&account.hard, &shape.least).next().is_some() {
                return (None, Some(Gate::Account(id)));
            }
            if self.past_even_part(account, &shape.least).is_some() {
                return (None, account.even.map(|even| Gate::Account(even.queue)));
            }
            soft = soft.or(account
                .excesses(&account.soft, &shape.least)
                .next()
                .map(|_| Gate::Account(id)));
        }
        let is_full = |&id: &MemberId| {
            let queue = &self.tree[id];
            queue
                .max
                .iter()
                .any(|(it, max)| shape.least.get(it) > max.saturating_sub(queue.committed(it)))
        };
        if let Some(queue) = self.tree.ancestors(app).find(is_full) {
            return ((!self.resolved.plain).then_some(Tier::Capped), Some(Gate::Max(queue)));
        }
        match soft {
            _ if self.tree[app].nice => (Some(Tier::Nice), None),
            Some(gate) => (Some(Tier::BeyondSoftLimit), Some(gate)),
            None => (Some(Tier::Regular), None),
        }
    }

    pub(crate) fn is_kept_from(&self, group: GroupKey, tier: Tier) -> bool {
        self.verdict(group).0.is_none_or(|belongs| belongs > tier)
    }

    /// Puts a group where it now belongs, and returns that tier.
    pub(crate) fn regate(&mut self, key: GroupKey) -> Option<Tier> {
        let (tier, gate) = self.verdict(key);
        let group = self.backlog.groups.get_mut(&key).expect("the group is on offer");
        self.gates.shift(key, std::mem::replace(&mut group.gate, gate), gate);
        if group.tier != tier {
            let place = group.place;
            self.seat(key, tier, place);
        }
        tier
    }

    /// Does at once what walks would do as they met each group.
    pub(crate) fn gate_all(&mut self) {
        let is_kept =
            |(&key, group): (_, &Group)| self.is_kept_from(key, group.tier?).then_some(key);
        for key in self.backlog.groups.iter().filter_map(is_kept).collect::<Vec<_>>() {
            self.regate(key);
        }
    }

    /// Looks again at what is behind the gates that may have opened. Returns whether any has.
    pub(crate) fn review_gates(&mut self) -> bool {
        let mut moved = false;
        while let Some(gate) = self.gates.opened.pop_first() {
            for key in self.gates.behind(gate).collect::<Vec<_>>() {
                let before = self.backlog.groups[&key].tier;
                moved |= self.regate(key) != before;
            }
        }
        moved
    }

    /// Follows a fall in what counts against the maximums over an app.
    pub(crate) fn open_maximums(&mut self, app: MemberId) {
        for queue in self.tree.ancestors(app).filter(|&it| !self.tree[it].max.is_open()) {
            self.gates.open(Gate::Max(queue));
        }
    }

    /// Whether a group is neither nice nor past a soft limit, and so may have jobs evicted for it.
    pub(crate) fn may_claim(&self, GroupKey { app, shape, badge }: GroupKey) -> bool {
        let mut accounts = self.accounts[badge].limited.iter().map(|&id| &self.accounts[id]);
        !self.tree[app].nice
            && accounts.all(|it| it.excesses(&it.soft, &self.shapes[shape].least).next().is_none())
    }

    /// Lowers `headroom` to what a badge's accounts leave. `own_claim` is any that the start replaces.
    pub(crate) fn lower_to_accounts(
        &self,
        headroom: &mut Ceiling,
        badge: BadgeId,
        own_claim: &Resources,
    ) {
        for account in self.accounts[badge].limited.iter().map(|&id| &self.accounts[id]) {
            for (it, max) in account.hard.max.iter() {
                headroom.lower(
                    it,
                    max.saturating_add(own_claim.get(it))
                        .saturating_sub(account.tally.allocated.get(it)),
                );
            }
        }
    }

    pub(crate) fn accounts_admit(&self, badge: BadgeId, total: &Resources) -> bool {
        self.accounts[badge].limited.iter().all(|&id| self.accounts[id].places(total) > 0)
    }
}
