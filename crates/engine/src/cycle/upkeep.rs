//! Keeps what is derived from the whole tree (limits, usage and dues) as fresh as it must be.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::dues::{Due, Weights};
use crate::engine::Engine;
use crate::history::{self, faded};
use crate::limits::Limits;
use crate::order::Order;
use crate::policy::{Measure, UsageBase};
use crate::resources::{Ceiling, Fluid, ResourceId, Resources};
use crate::time::Time;
use crate::tree::{MemberId, ROOT, Scale};

/// Dues cost time in proportion to the tree. Up to this many active members they are worked out
/// in every cycle; beyond it, only as often as changes or time pay for.
const SMALL_TREE: usize = 512;
const CHANGES_PER_MEMBER: usize = 16;
const STALENESS_PER_MEMBER: Duration = Duration::from_millis(4);
const GREATEST_STALENESS: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub(crate) struct Upkeep {
    /// Something has happened since the last cycle.
    pub(super) changed: bool,
    pub(super) wakeup: Time,
    pub(super) last_cycle: Option<Time>,
    pub(super) paused: bool,
    /// The nodes or the policy have changed since limits were last resolved.
    unsettled: bool,
    pub(crate) limits: Limits,
    pub(crate) limits_with_every_node: Limits,
    pub(crate) max_protected: Ceiling,
    /// Every job waits its turn, so nothing ages, is lent or is reclaimed, and dues are not needed.
    pub(super) plain_fifo: bool,
    next_usage_refresh: Time,
    /// History scales down some weight.
    penalised: bool,
    dues_at: Time,
    changes_since_dues: usize,
    /// Every rank may be wrong, so dues cannot wait.
    ranks_are_void: bool,
    /// Counts walks of placement, to stamp what holds for only one.
    pub(super) round: u64,
    /// Which app has reclaimed from which since work last arrived or ended. With several
    /// resources each can seem above its due to the other, so there is no taking back until then.
    pub(crate) reclaimed: BTreeSet<(MemberId, MemberId)>,
    /// During reclaim: what this cycle has placed for each member, and has yet to launch.
    pub(super) just_placed: FxHashMap<MemberId, Resources>,
}

impl Upkeep {
    pub(crate) fn unsettle(&mut self) {
        (self.unsettled, self.changed) = (true, true);
        self.reclaimed.clear();
    }
}

impl Engine {
    pub(crate) fn advance(&mut self, now: Time) {
        if now > self.now {
            self.capacity_meter.advance(now, &self.cluster.capacity, self.policy.half_life);
            self.unrecorded = match self.policy.half_life {
                Some(half_life) => self.unrecorded * (1.0 - faded(now - self.now, half_life)),
                None => 1.0,
            };
            self.now = now;
        }
    }

    pub(crate) fn note_change(&mut self) {
        self.upkeep.changed = true;
        self.upkeep.changes_since_dues += 1;
    }

    /// Follows an app that has begun or ceased to hold or want anything.
    pub(crate) fn update_activity(&mut self, app: MemberId) {
        let active =
            !self.tree[app].holdings.is_empty() || self.backlog.groups_of(app).next().is_some();
        for id in self.tree.set_active(app, active) {
            let (usage, turn) =
                (self.usage_of(id, &self.full_history()), self.tree.next_turn(self.now));
            let member = &mut self.tree[id];
            (member.usage, member.turn, member.weight_with_history) = (usage, turn, member.weight);
            member.active_since = self.now;
            (member.due, member.due_with_history) = (Due::default(), Due::default());
        }
    }

    /// Brings limits, shapes and the measure into line with the nodes and the policy.
    pub(crate) fn settle(&mut self) {
        let capacity = self.cluster.capacity.fluid();
        if std::mem::take(&mut self.upkeep.unsettled) || capacity != self.tree.scale.capacity {
            self.resolve_limits();
            self.shapes.refit(&self.cluster);
            self.abandon_claims_past_maximums();
            self.upkeep.ranks_are_void = true;
        }
        let catalog = &self.cluster.catalog;
        let measurable = capacity.kind() - (catalog.gpu_models - self.shapes.insisted_models());
        let measured = match &self.policy.measure {
            Measure::Dominant => None,
            Measure::Resource(name) => catalog.find(name).filter(|&it| capacity.get(it) > 0.0),
        };
        let measured = measured.map_or(measurable, |resource| [resource].into_iter().collect());
        let former = (self.tree.scale.measured, self.tree.scale.measurable);
        self.upkeep.ranks_are_void |= (measured, measurable) != former;
        self.tree.scale = Scale { capacity, measured, measurable };
    }

    fn resolve_limits(&mut self) {
        let catalog = &self.cluster.catalog;
        let mut every_node = Resources::default();
        for (_, class) in self.cluster.classes.iter() {
            every_node += &class.capacity.times(class.nodes);
        }
        let limits = self.policy.limits(&catalog.named(&self.cluster.capacity));
        self.tree.configure(&self.policy, &limits, catalog);
        if self.tree.set_orders(ROOT, &self.policy) {
            self.order = Order::default();
            for (&(app, shape), group) in &self.backlog.groups {
                let first = group.place(self.tree.line_of(app).is_some());
                self.order.shift(&self.tree, (app, shape, self.shapes[shape].kind), None, first);
            }
        }
        self.upkeep.plain_fifo = self.policy.is_plain_fifo();
        self.upkeep.max_protected = catalog.dense(&limits.max_protected);
        self.upkeep.limits = limits;
        self.upkeep.limits_with_every_node = self.policy.limits(&catalog.named(&every_node));
    }

    /// Decayed capacity, as if the cluster had been this size since long before records began.
    /// Against this, a minute's use of a new cluster is next to nothing.
    fn full_history(&self) -> Fluid {
        let mut base = self.cluster.capacity.fluid().scaled(self.unrecorded);
        base += &self.recorded_history();
        base
    }

    /// What usage is a fraction of, since records began.
    pub(crate) fn recorded_history(&self) -> Fluid {
        let root = &self.tree[ROOT];
        match self.policy.usage_base {
            UsageBase::Capacity => self.capacity_meter.average.clone(),
            UsageBase::Delivered => root.meter.reading(self.now, &root.held, self.policy.half_life),
        }
    }

    /// The largest fraction of `capacity` that a member's decayed holdings come to.
    pub(crate) fn usage_of(&self, id: MemberId, capacity: &Fluid) -> f64 {
        let member = &self.tree[id];
        let used = member.meter.reading(self.now, &member.held, self.policy.half_life);
        let measured = self.tree.scale.measured & capacity.kind();
        measured.iter().map(|it: ResourceId| used.get(it) / capacity.get(it)).fold(0.0, f64::max)
    }

    pub(super) fn refresh_usage(&mut self) {
        // With nothing to measure against, every member would seem to have no usage.
        if self.now < self.upkeep.next_usage_refresh || self.tree.scale.measured.is_empty() {
            return;
        }
        self.upkeep.next_usage_refresh = self.now + history::refresh_period(self.policy.half_life);
        let capacity = self.full_history();
        for id in self.tree.members.ids() {
            self.tree[id].usage = self.usage_of(id, &capacity);
        }
        self.tree.prune(ROOT);
        self.upkeep.ranks_are_void = true;
    }

    /// Returns whether dues now reflect every change, as reclaim needs them to.
    pub(super) fn refresh_dues(&mut self) -> bool {
        if self.order.is_empty() || self.upkeep.plain_fifo {
            return false;
        }
        let members = self.tree.active_members;
        let staleness = (STALENESS_PER_MEMBER * members as u32).min(GREATEST_STALENESS);
        let deadline = self.upkeep.dues_at + staleness;
        let changes = self.upkeep.changes_since_dues;
        if !self.upkeep.ranks_are_void && changes == 0 {
            return true;
        }
        let affordable = members <= SMALL_TREE
            || !self.runs_on_every_change()
            || changes >= members * CHANGES_PER_MEMBER
            || self.now >= deadline;
        if !self.upkeep.ranks_are_void && !affordable {
            self.wake_at(deadline);
            return false;
        }

        let dues = self.dues(Weights::Plain);
        dues.iter().for_each(|(id, due)| self.tree[*id].due = due.clone());
        self.upkeep.penalised = self.weigh_history(ROOT, 1.0);
        let dues = if self.upkeep.penalised { self.dues(Weights::WithHistory) } else { dues };
        for (id, due) in dues {
            self.tree[id].kept_idle =
                self.unlent_below(id, &|id, it| self.tree[id].standing.get(it));
            self.tree[id].due_with_history = due;
            self.order.rerank(&self.tree, id);
        }
        self.upkeep.dues_at = self.now;
        (self.upkeep.changes_since_dues, self.upkeep.ranks_are_void) = (0, false);
        true
    }

    /// Sets the weights with history below `parent`, and returns whether any differs. A member is
    /// entitled to its weight's part of its parent, and at least to its due: the fair division
    /// must cost nothing, or it would not last.
    fn weigh_history(&mut self, parent: MemberId, entitlement: f64) -> bool {
        let children: Vec<_> = self.tree[parent].active.iter().copied().collect();
        let weights: f64 = children.iter().map(|&child| self.tree[child].weight).sum();
        let whole = entitlement.max(self.tree[parent].usage);
        let mut penalised = false;
        for id in children {
            let member = &self.tree[id];
            let due = self.tree.scale.share(|resource| member.due.amounts.get(resource));
            let entitlement = (whole * member.weight / weights).max(due);
            let penalty = history::penalty(member.usage, entitlement);
            self.tree[id].weight_with_history = member.weight / penalty;
            self.tree[id].next_jobs.clear();
            if penalty > 1.0 {
                self.tree[id].next_jobs.extend(self.order.next_jobs(id, &self.shapes));
            }
            penalised |= self.weigh_history(id, entitlement) || penalty > 1.0;
        }
        penalised
    }

    /// Fading usage can justify an eviction that history had stood in the way of.
    pub(super) fn wake_if_history_matters(&mut self) {
        if self.upkeep.penalised {
            self.wake_at(self.upkeep.next_usage_refresh);
        }
    }
}
