//! Keeps what is derived from the whole tree (usage, keys and dues) as fresh as it must be.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::budget::Budget;
use crate::dues::{Due, Dues, Weights};
use crate::engine::Engine;
use crate::history;
use crate::policy::{Factor, Policy};
use crate::resources::Resources;
use crate::time::Time;
use crate::tree::{MemberId, ROOT};

/// How often the keys of an order that compares jobs are worked out again.
const KEY_PERIOD: Duration = Duration::from_secs(60);

const REFRESHES_PER_SWEEP: u32 = 288;

/// With no other cause for a cycle, reclaim looks again after so many refreshes of usage. In that
/// time usage fades by 3%.
const REFRESHES_PER_LOOK: u32 = 12;

/// Dues cost time in proportion to the tree. Up to this many active members they are worked out
/// in every cycle; beyond it, only as often as changes or time pay for.
const SMALL_TREE: usize = 512;
/// So many groups of waiting jobs cost as much as a member.
const GROUPS_PER_MEMBER: usize = 8;
const CHANGES_PER_MEMBER: usize = 16;
const STALENESS_PER_MEMBER: Duration = Duration::from_millis(4);
const GREATEST_STALENESS: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub(crate) struct Upkeep {
    /// Something has happened since the last cycle.
    pub(crate) changed: bool,
    pub(super) wakeup: Time,
    pub(super) last_cycle: Option<Time>,
    pub(super) paused: bool,
    pub(crate) budget: Budget,
    next_usage_refresh: Time,
    /// When idle members, too, are read, and forgotten if their usage has faded.
    next_sweep: Time,
    /// The moment for which jobs' keys are worked out.
    pub(crate) keyed_at: Time,
    pub(crate) keys_are_void: bool,
    /// History scales down some weight.
    penalised: bool,
    dues_at: Time,
    changes_since_dues: usize,
    /// Every rank may be wrong, so dues cannot wait.
    pub(crate) ranks_are_void: bool,
    /// Counts walks of placement, to stamp what holds for only one.
    pub(super) round: u64,
    /// Which app has reclaimed from which since work last arrived or ended. With several
    /// resources each can seem above its due to the other, so there is no taking back until then.
    pub(crate) reclaimed: BTreeSet<(MemberId, MemberId)>,
    /// During reclaim: what this cycle has placed for each member, and has yet to launch.
    pub(super) just_placed: FxHashMap<MemberId, Resources>,
}

fn reads_idle_usage(policy: &Policy) -> bool {
    policy.priority.uses(|it| matches!(it, Factor::Shortfall(_) | Factor::TreeRank))
}

impl Upkeep {
    pub(crate) fn refresh_usage_now(&mut self) {
        (self.next_usage_refresh, self.next_sweep, self.changed) = (Time::ZERO, Time::ZERO, true);
    }

    /// A new account knows nothing of its usage, nor a new user of their rank, until a refresh.
    pub(crate) fn note_new_credentials(&mut self, policy: &Policy) {
        if reads_idle_usage(policy) {
            self.refresh_usage_now();
        }
    }
}

impl Engine {
    pub(crate) fn advance(&mut self, now: Time) {
        if now > self.now {
            self.records.advance(now, &self.cluster.capacity, self.policy.fading);
            (self.now, self.cluster.closures.now) = (now, now);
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
        let mut full_history = None;
        for id in self.tree.set_active(app, active) {
            if !self.resolved.plain {
                let base = full_history.get_or_insert_with(|| self.full_history());
                self.read_usage_of(id, base);
            }
            let turn = self.tree.next_turn(self.now);
            let member = &mut self.tree[id];
            (member.turn, member.weight_with_history) = (turn, member.weight);
            member.active_since = self.now;
            (member.due, member.due_with_history) = (Due::default(), Due::default());
        }
    }

    pub(super) fn refresh_usage(&mut self) {
        // With nothing to measure against, every member would seem to have no usage.
        if self.now < self.upkeep.next_usage_refresh || self.tree.scale.measured.is_empty() {
            return;
        }
        self.upkeep.next_usage_refresh = self.now + self.policy.fading.refresh_period();
        self.review_made_queues();
        self.settle();
        if self.now < self.upkeep.next_sweep && !reads_idle_usage(&self.policy) {
            // Orders that compare jobs are not shown members' usage.
            if !self.resolved.plain {
                self.read_active_usage();
            }
        } else {
            self.upkeep.next_sweep =
                self.now + self.policy.fading.refresh_period() * REFRESHES_PER_SWEEP;
            self.read_usage();
        }
        (self.upkeep.ranks_are_void, self.upkeep.keys_are_void) = (true, true);
    }

    pub(super) fn refresh_keys(&mut self) {
        let is_due = self.upkeep.keys_are_void || self.now >= self.upkeep.keyed_at + KEY_PERIOD;
        if is_due && self.resolved.rekeys {
            (self.upkeep.keyed_at, self.upkeep.keys_are_void) = (self.now, false);
            self.reseat_all(false);
        }
    }

    /// Returns whether dues now reflect every change, as reclaim needs them to.
    pub(super) fn refresh_dues(&mut self) -> bool {
        if self.sequence.is_empty() || self.resolved.plain {
            return false;
        }
        let members = self.tree.active_members + self.backlog.groups.len() / GROUPS_PER_MEMBER;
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

        let mut demands = self.demands();
        let mut dues = self.divide(&mut demands, Weights::Plain);
        dues.iter().for_each(|(id, due)| self.tree[*id].due = due.clone());
        self.upkeep.penalised = self.weigh_history(&dues);
        // Where all get what they want, weights decide nothing.
        if self.upkeep.penalised && self.tree[ROOT].due.rationed {
            dues = self.divide(&mut demands, Weights::WithHistory);
        }
        let has_keepers = !self.tree[ROOT].keepers.is_empty();
        for (id, due) in dues {
            self.tree[id].kept_idle = match has_keepers {
                true => self.unlent_below(id, &|id, it| self.tree[id].standing.get(it)),
                false => Resources::default(),
            };
            self.tree[id].due_with_history = due;
            self.sequence.rerank(&self.tree, id);
        }
        self.reckon_arrears();
        self.upkeep.dues_at = self.now;
        (self.upkeep.changes_since_dues, self.upkeep.ranks_are_void) = (0, false);
        true
    }

    /// Sets the weights with history, parents first, and returns whether any differs. A member is
    /// entitled to its weight's part of its parent, and at least to its due: the fair division
    /// must cost nothing, or it would not last.
    fn weigh_history(&mut self, dues: &Dues) -> bool {
        let mut penalised = false;
        for &(id, ref due) in dues {
            let member = &self.tree[id];
            let mut entitlement = 1.0;
            if let Some(parent) = member.parent {
                let due = self.tree.scale.share(|resource| due.amounts.get(resource));
                entitlement = (self.tree[parent].entitlement_per_weight * member.weight).max(due);
                let penalty = history::penalty(member.usage, entitlement);
                let member = &mut self.tree[id];
                member.weight_with_history = member.weight / penalty;
                member.next_jobs.clear();
                if penalty > 1.0 {
                    // Nobody's next job is one that a limit holds back.
                    if !std::mem::replace(&mut penalised, true) {
                        self.gate_all();
                    }
                    self.tree[id].next_jobs.extend(self.sequence.next_jobs(id, &self.shapes));
                }
            }
            let member = &self.tree[id];
            if !member.active.is_empty() {
                let weights: f64 = member.active.iter().map(|&child| self.tree[child].weight).sum();
                self.tree[id].entitlement_per_weight = entitlement.max(member.usage) / weights;
            }
        }
        penalised
    }

    /// Fading usage can justify an eviction that history had stood in the way of.
    pub(super) fn wake_if_history_matters(&mut self) {
        if self.upkeep.penalised {
            self.wake_at(self.now + self.policy.fading.refresh_period() * REFRESHES_PER_LOOK);
        }
    }
}
