//! Why a job waits, when it may start, and what would start it now, as typed values.
//!
//! The longer answers use up the engine that gives them, so a driver asks a copy. That also lets
//! it ask on another thread.

mod ahead;
mod forecast;
mod remedy;
mod room;
mod wait;

pub use self::ahead::Ahead;
pub use self::forecast::Forecast;
pub use self::remedy::Change;
pub use self::room::Room;
use self::wait::Trial;
pub use self::wait::{Exceeded, Origin, Plight, Shortage, Wait};
use crate::accounts::AccountName;
use crate::cycle::Outlook;
use crate::engine::{Effect, Engine};
use crate::job::{JobId, JobRange};
use crate::order::OrderBy;
use crate::report::Share;
use crate::time::Time;

/// All that can be said of a waiting job.
#[derive(Clone, Debug)]
pub struct Explanation {
    /// The job, or the task of an array that is next to start.
    pub job: JobId,
    /// All that keeps it waiting. With none, it starts at once.
    pub waits: Vec<Wait>,
    /// The jobs that it waits for; of an array, the first task.
    pub awaited: Vec<JobId>,
    /// The state of the nodes that it could use, if it lacks room.
    pub room: Option<Room>,
    /// The soft limits that it would pass, for which it comes after all other work.
    pub beyond_soft_limits: Vec<(AccountName, Exceeded)>,
    /// Whether it is nice, and so comes after even that.
    pub nice: bool,
    /// What reclaim can do for it, if room is all that it lacks.
    pub outlook: Option<Outlook>,
    /// Its user's share in its queue.
    pub share: Share,
    /// The components of its priority, if that is its order.
    pub priority: Vec<(&'static str, f64)>,
    /// The work that is before it.
    pub ahead: Ahead,
    /// When it is expected to start.
    pub forecast: Forecast,
    /// The smallest changes that would together start it now.
    pub remedy: Vec<Change>,
}

impl Engine {
    /// A waiting job's priority by the policy's formula.
    pub fn priority(mut self, now: Time, job: JobId) -> Option<f64> {
        self.advance(now);
        self.catch_up();
        Some(self.applicant(&self.backlog[self.backlog.batch_of(job)?], self.now).priority())
    }

    fn prepare_to_explain(&mut self) {
        if !self.upkeep.changed {
            self.plan_reservations();
        }
        self.catch_up();
    }

    /// Explains the first of `jobs` that has yet to start. `None` if all have.
    pub fn explain(mut self, now: Time, jobs: JobRange) -> Option<Explanation> {
        let id = self.backlog.batch_of(jobs.first)?;
        let batch = &self.backlog[id];
        let claimed = batch.allocated_among(jobs).into_iter().find(|&it| self.wait(it).is_some());
        let first_of = |tasks| batch.among(tasks, jobs).first().map(|run| run.first);
        let job = claimed.or_else(|| first_of(&batch.waiting)).or_else(|| first_of(&batch.held))?;
        self.take_effects();
        self.cycle(now);
        self.prepare_to_explain();
        // Room that is free only because no cycle has run may well go to another job.
        let after_next_cycle = (!self.runs_on_every_change()).then(|| {
            let mut next = self.clone();
            next.run_cycle(now);
            next.prepare_to_explain();
            next
        });
        let still_waits = |it: &Self| it.waits(job).is_some_and(|waits| waits != [Wait::Claim]);
        let judge = after_next_cycle.as_ref().filter(|it| still_waits(it)).unwrap_or(&self);

        let batch = &judge.backlog[id];
        let trial =
            Trial { job, app: batch.app, badge: batch.badge, shape: &judge.shapes[batch.shape] };
        let (waits, least) = (judge.waits(job).unwrap_or_default(), &trial.shape.least);
        let soft = judge.accounts.of(batch.badge).flat_map(|account| {
            let excesses = account.excesses(&account.soft, least);
            excesses.map(|it| (account.name.clone(), judge.exceeded(it, least)))
        });
        let is_waiting = !waits.is_empty() && waits != [Wait::Claim];
        let by_priority = self.tree[batch.app].order == OrderBy::PRIORITY;
        let lacks_room =
            waits.iter().any(|wait| matches!(wait, Wait::Room { .. } | Wait::NodesDown(_)));
        let room = lacks_room.then(|| judge.room_for(trial.shape));
        let mut explanation = Explanation {
            job,
            awaited: self.dependencies.awaited_by(batch.jobs.first),
            beyond_soft_limits: soft.filter(|_| is_waiting).collect(),
            outlook: matches!(waits[..], [Wait::Room { .. }]).then(|| self.outlook(id)),
            nice: self.tree[batch.app].nice,
            priority: self
                .applicant(batch, self.now)
                .components()
                .filter(|_| by_priority)
                .collect(),
            remedy: if is_waiting {
                judge.remedy(trial, &waits, room.as_ref())
            } else {
                Vec::new()
            },
            share: self.share_of_member(self.tree.user_of(batch.app)),
            ahead: Ahead::default(),
            forecast: Forecast::At(self.now),
            room,
            waits,
        };
        if is_waiting {
            explanation.ahead = self.ahead_of(job);
        }
        if !self
            .effects
            .iter()
            .any(|it| matches!(it, Effect::Start { job: started, .. } if *started == job))
        {
            explanation.forecast = self.forecast(job, explanation.ahead.jobs);
        }
        Some(explanation)
    }
}
