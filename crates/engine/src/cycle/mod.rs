//! A scheduling cycle, in stages: dues, claims, placement and reclaim.
//!
//! A stage looks at the state and yields a [`Decision`]; only [`Engine::apply`] acts on one.

mod budget;
mod by_age;
mod claimant;
mod claims;
mod donors;
mod draft;
mod lessons;
mod pace;
mod paper;
mod place;
mod reclaim;
mod reservations;
mod search;
mod tenants;
mod upkeep;

use std::time::Duration;

pub use self::reclaim::Outlook;
pub(crate) use self::reservations::Reservations;
pub(crate) use self::upkeep::Upkeep;
use crate::allocation::{Parts, Phase, total_of};
use crate::backlog::BatchId;
use crate::engine::{Effect, Engine, Eviction, Outcome};
use crate::job::JobId;
use crate::time::Time;

/// A job's own warning stretches the grace, but only this far.
pub const LONGEST_NOTICE: Duration = Duration::from_mins(5);

/// Room for the next waiting job of a batch.
#[derive(Debug)]
struct Decision {
    batch: BatchId,
    parts: Parts,
    means: Means,
    /// The room is reserved for this job, which may call it in.
    lender: Option<JobId>,
}

#[derive(Debug)]
enum Means {
    /// The room is free.
    Start,
    /// The room will be free when these victims, and any that are leaving anyway, have gone.
    Reclaim(Vec<JobId>),
    /// The same, of jobs that borrowed the claimant's reserved room.
    CallIn(Vec<JobId>),
}

impl Engine {
    /// Decides all that can be decided now, whatever the policy's mode.
    pub fn run_cycle(&mut self, now: Time) {
        self.advance(now);
        (self.upkeep.wakeup, self.upkeep.last_cycle) = (Time::NEVER, Some(self.now));
        self.catch_up_but_for_dues();
        // A group that waits alone has no place in an order, and if it starts needs no dues at all.
        let dues_are_fresh = (self.backlog.groups.len() > 1).then(|| self.refresh_dues());
        self.place();
        let dues_are_fresh = dues_are_fresh.unwrap_or_else(|| self.refresh_dues());
        // Reclaim can free a reservation, or room under a cap, for some other job.
        if dues_are_fresh && self.reclaim() {
            self.place();
        }
        self.note_shortfalls();
        self.upkeep.changed = false;
    }

    /// Brings up to date all that decisions go by.
    pub(crate) fn catch_up(&mut self) {
        self.catch_up_but_for_dues();
        self.refresh_dues();
    }

    fn catch_up_but_for_dues(&mut self) {
        self.settle();
        self.refresh_usage();
        self.refresh_keys();
        let reopening = self.pass_maintenance();
        self.wake_at(reopening.unwrap_or(Time::NEVER));
        self.review_gates();
    }

    fn wake_at(&mut self, time: Time) {
        if time > self.now {
            self.upkeep.wakeup = self.upkeep.wakeup.min(time);
        }
    }

    fn apply(&mut self, Decision { batch, parts, means, lender }: Decision) {
        let job = self.backlog[batch].next_job();
        let (app, shape) = (self.backlog[batch].app, &self.shapes[self.backlog[batch].shape]);
        assert_eq!(parts.len(), shape.request.nodes as usize, "job {job} would start in part");
        assert!(self.admits_protected(app, shape), "job {job} is past the cap on protected work");
        let badge = self.backlog[batch].badge;
        assert!(self.accounts_admit(badge, &total_of(&parts)), "job {job} would pass a limit");
        let end = self.planned_end(shape);

        if let Means::Reclaim(victims) | Means::CallIn(victims) = &means {
            let loan = matches!(means, Means::CallIn(_));
            for &victim in victims {
                if !loan {
                    self.upkeep.reclaimed.insert((app, self.allocations.by_job[&victim].app));
                    self.charge_budget(self.tree.user_of(app), victim);
                }
                self.evict(victim, job, loan);
            }
        }
        let headroom = self.headroom(app, |member, resource| member.standing.get(resource));
        assert!(headroom.admits(&total_of(&parts)), "job {job} would pass a maximum");
        self.reservations.cancel(job, &mut self.cluster);
        let starts_now = matches!(means, Means::Start);
        let occupied = parts
            .iter()
            .flat_map(|it| self.reservations.delayed(it.node, &it.amounts, Time::NEVER));
        // A claim stays open to later claims, unless a chain of them could starve an aged holder.
        let counts = |holder: &JobId| starts_now || self.reservations.aged.contains(holder);
        let in_room_of = lender.or(occupied.map(|booking| booking.holder).find(counts));
        parts.iter().for_each(|part| self.reservations.note_taken(part, end, lender));

        for part in &parts {
            let node = &self.cluster[part.node];
            let room = if starts_now { &node.room_now } else { &node.room_soon };
            assert!(room.covers(&part.amounts), "job {job} does not fit on {}", node.name());
        }
        self.allocate(batch, job, parts);
        self.allocation_mut(job).in_room_of = in_room_of;
        if starts_now {
            self.start(job);
        } else {
            self.lodge_claim(job);
        }
        if let Some(holder) = lender {
            self.record_loan(job, holder);
        }
    }

    fn evict(&mut self, job: JobId, claimant: JobId, loan: bool) {
        let victim = &self.allocations.by_job[&job];
        assert!(victim.phase == Phase::Running && !victim.protected, "job {job} is no victim");
        // A job that this very cycle placed has not been launched, and need not be.
        let is_its_start =
            |effect: &Effect| matches!(effect, Effect::Start { job: it, .. } if *it == job);
        if victim.started == self.now
            && let Some(position) = self.effects.iter().rposition(is_its_start)
        {
            self.effects.remove(position);
            self.mark_leaving(job, Phase::Evicted);
            return self.finish(self.now, job, Outcome::Requeued);
        }
        let notice = self.backlog[victim.batch].notice.min(LONGEST_NOTICE);
        let grace = self.tree[victim.app].reclaim.grace.max(notice);
        self.mark_leaving(job, Phase::Evicted);
        self.effects.push(Effect::Evict(Eviction { job, claimant, grace, loan }));
    }
}
