//! Takes borrowed share back, for work that has waited and is within its due.
//!
//! Nothing is evicted until the claimant is shown, on paper, to fit on real nodes.

use std::cmp::Reverse;
use std::time::Duration;

use super::donors::Donors;
use super::draft::Draft;
use super::lessons::Lessons;
use super::paper::Paper;
use crate::allocation::Phase;
use crate::audit::Stage;
use crate::backlog::{BatchId, GroupKey};
use crate::engine::{Effect, Engine};
use crate::order::{Rank, Sieve, Stop, Tier};
use crate::resources::ResourceSet;
use crate::shapes::ShapeId;
use crate::time::Time;
use crate::tree::{ROOT, Role, Tree};

/// What a cycle places or claims may justify further claims. They are looked for this much later.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// What reclaim can do for a job that lacks room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// Nothing, since the policy evicts nothing for it.
    Off,
    /// Nothing, since the job would take an owner past its due.
    BeyondDue,
    /// It is within its due, and may have jobs evicted after this much more waiting.
    After(Duration),
    /// It is within its due and has waited, but no evictions that are allowed would make room.
    NoVictims,
    /// The same, and none that is costly is allowed: for so much longer, or with `None` for good.
    OverBudget(Option<Duration>),
}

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
        if self.resolved.evicts && self.tree[ROOT].due.rationed {
            self.wake_if_history_matters();
            self.sequence.begin_walk();
            if self.next_claimant().is_some() {
                let expiring = self.count_on_expiring_jobs();
                // Victims move forward in the order, so it matters how far the walk has passed.
                self.gate_all();
                self.sequence.begin_walk();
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
        while let Some((stop, batch)) = self.next_claimant() {
            let GroupKey { app, shape: shape_id, .. } = stop.group;
            if self.is_exhaustive(Stage::Reclaim) {
                (donors, lessons) = (Donors::new(self), Lessons::default());
            }
            // Or an app with thousands of shapes would have a search for each.
            if donors.patience.has_run_out()
                && lessons.has_failed_with_less(stop.group, &self.shapes)
            {
                self.sequence.pass(stop);
                continue;
            }
            let mut plan =
                |borrows| Draft::new(self, batch, borrows).plan(&mut donors, &mut lessons);
            let shape = &self.shapes[shape_id];
            let larger = |held: ShapeId| !shape.least.covers(&self.shapes[held].least);
            let may_borrow = || {
                self.may_borrow(shape)
                    && self.reservations.shapes().any(larger)
                    && self.could_be_called_in(self.backlog[batch].next_job(), app)
            };
            match plan(false).or_else(|| may_borrow().then(|| plan(true))?) {
                Some(decision) => {
                    self.apply(decision);
                    donors.follow_app(self, app, &Paper::new(self));
                    claimed = true;
                }
                None if lessons.forget(stop.group) => {}
                None => {
                    self.sequence.pass(stop);
                    failed = true;
                }
            }
        }
        if claimed || (failed && !self.upkeep.just_placed.is_empty()) {
            self.wake_at(self.now + SECOND_LOOK);
        }
        if failed {
            self.wake_at(self.next_ripening().unwrap_or(Time::NEVER));
            self.wake_at(self.in_debt_until().unwrap_or(Time::NEVER));
        }
        claimed
    }

    /// When the next job will have had its minimum run time.
    fn next_ripening(&self) -> Option<Time> {
        let evictable = self.allocations.evictable.iter().filter(|_| self.resolved.has_min_runtime);
        let times = evictable.filter_map(|(&(app, _), jobs)| {
            let age = self.tree[app].reclaim.ripe_at()?;
            let times = jobs.iter().map(|&(Reverse(started), ..)| started + age);
            times.take_while(|&time| time > self.now).last()
        });
        times.min()
    }

    /// The next job in order that has waited long enough, and would stay within its due.
    fn next_claimant(&mut self) -> Option<(Stop, BatchId)> {
        loop {
            let next = |tier| Some((tier, self.sequence.next(self, tier, &Content(&self.tree))?));
            let (tier, stop) = next(Tier::Regular).or_else(|| next(Tier::Capped))?;
            if self.is_gated(stop.group, tier) {
                continue;
            }
            let GroupKey { app, shape, .. } = stop.group;
            let shape = &self.shapes[shape];
            if let Some(after) = self.tree[app].reclaim.after
                && self.may_claim(stop.group)
                && shape.most > 0
                && self.admits_protected(app, shape)
                && self.could_claim(app, shape)
            {
                let id = self.backlog.first_of(stop.group);
                let since = self.waiting_since(id);
                if since + after <= self.now {
                    return Some((stop, id));
                }
                self.wake_at(since + after);
            }
            self.sequence.pass(stop);
        }
    }

    fn waiting_since(&self, batch: BatchId) -> Time {
        let setbacks = self.allocations.setbacks.get(&self.backlog[batch].next_job());
        setbacks.map_or(Time::ZERO, |it| it.requeued).max(self.backlog[batch].ready)
    }

    /// For a batch that is on offer.
    pub(crate) fn outlook(&self, batch: BatchId) -> Outlook {
        let (app, shape) = (self.backlog[batch].app, &self.shapes[self.backlog[batch].shape]);
        let mut owners = self.tree.ancestors(app).skip(1).map(|id| &self.tree[id]);
        let acts = owners.any(|it| it.reclaim.acts_under(it.order)) && !self.tree[app].nice;
        match self.tree[app].reclaim.after.filter(|_| acts) {
            None => Outlook::Off,
            Some(_) if !self.could_claim(app, shape) => Outlook::BeyondDue,
            Some(after) if self.waiting_since(batch) + after > self.now => {
                Outlook::After(self.waiting_since(batch) + after - self.now)
            }
            Some(_) => match self.budget_bars_until(self.tree.user_of(app)) {
                None => Outlook::NoVictims,
                Some(until) => {
                    Outlook::OverBudget((until != Time::NEVER).then(|| until - self.now))
                }
            },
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
