//! Takes borrowed share back, for work that has waited and is within its due.
//!
//! Nothing is evicted until the claimant is shown, on paper, to fit on real nodes.

use std::time::Duration;

use super::claimant::Claimant;
use super::donors::Donors;
use super::draft::{Draft, Lessons};
use crate::allocation::Phase;
use crate::backlog::BatchId;
use crate::engine::{Effect, Engine};
use crate::order::{Rank, Sieve, Stop};
use crate::resources::ResourceSet;
use crate::shapes::ShapeId;
use crate::time::Time;
use crate::tree::{ROOT, Role, Tree};

/// What a cycle places or claims may justify further claims. They are looked for this much later.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// Passes over apps that are not under their dues.
struct Content<'a>(&'a Tree);

impl Sieve for Content<'_> {
    fn skips_member(&self, rank: Rank, kind: ResourceSet) -> bool {
        let member = &self.0[rank.member];
        member.role == Role::App && !member.due.has_room(&member.standing, kind, &self.0.scale)
    }

    fn skips_shape(&self, _: ShapeId) -> bool {
        false
    }
}

impl Engine {
    /// Returns whether anyone's standing has changed.
    pub(super) fn reclaim(&mut self) -> bool {
        if self.tree[ROOT].due.rationed {
            self.wake_if_history_matters();
            self.order.begin_walk();
            if self.next_claimant().is_some() {
                let expiring = self.count_on_expiring_jobs();
                self.count_just_placed();
                self.plan_reservations();
                return self.make_claims() || expiring;
            }
        }
        false
    }

    fn make_claims(&mut self) -> bool {
        let mut donors = Donors::new(self);
        let mut lessons = Lessons::default();
        let (mut claimed, mut failed) = (false, false);
        self.order.begin_walk();
        while let Some((stop, batch)) = self.next_claimant() {
            let mut plan =
                |borrows| Draft::new(self, batch, borrows).plan(&mut donors, &mut lessons);
            let shape = &self.shapes[stop.shape];
            let larger = |held: ShapeId| !shape.least.covers(&self.shapes[held].least);
            let may_borrow = || {
                self.may_borrow(shape)
                    && self.reservations.shapes().any(larger)
                    && !self.allocations.is_spared(self.backlog[batch].next_job())
            };
            match plan(false).or_else(|| may_borrow().then(|| plan(true))?) {
                Some(decision) => {
                    self.apply(decision);
                    claimed = true;
                }
                None => {
                    self.order.pass(stop);
                    failed = true;
                }
            }
        }
        if claimed || (failed && !self.upkeep.just_placed.is_empty()) {
            self.wake_at(self.now + SECOND_LOOK);
        }
        claimed
    }

    /// The next job in order that has waited long enough, and would stay within its due.
    fn next_claimant(&mut self) -> Option<(Stop, BatchId)> {
        let after = self.policy.reclaim.after?;
        loop {
            let stop = self.order.next(&Content(&self.tree))?;
            let shape = &self.shapes[stop.shape];
            if shape.most > 0
                && self.admits_protected(stop.app, shape)
                && Claimant::new(self, stop.app, shape.kind, shape.least.clone()).is_some()
            {
                let id = self.backlog.first_of(stop.app, stop.shape);
                let setbacks = self.allocations.setbacks.get(&self.backlog[id].next_job());
                let since =
                    setbacks.map_or(Time::ZERO, |it| it.requeued).max(self.backlog[id].ready);
                if since + after <= self.now {
                    return Some((stop, id));
                }
                self.wake_at(since + after);
            }
            self.order.pass(stop);
        }
    }

    fn count_just_placed(&mut self) {
        self.upkeep.just_placed.clear();
        for effect in &self.effects {
            if let Effect::Start { job, .. } = effect {
                let allocation = &self.allocations.by_job[job];
                for member in self.tree.ancestors(allocation.app) {
                    *self.upkeep.just_placed.entry(member).or_default() += &allocation.total;
                }
            }
        }
    }

    /// Waiting for a job that ends within the grace is as quick as evicting one, and loses nothing.
    fn count_on_expiring_jobs(&mut self) -> bool {
        let before = self.allocations.deadlines.len();
        while let Some(&(deadline, job)) = self.allocations.deadlines.first()
            && deadline <= self.now + self.policy.reclaim.grace
        {
            self.mark_leaving(job, Phase::Expiring);
        }
        self.allocations.deadlines.len() < before
    }
}
