//! Runs the engine ahead, as if nothing more were submitted and every job ran to its time limit.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::ControlFlow;
use std::time::Duration;

use crate::allocation::Phase;
use crate::cluster::Term;
use crate::engine::{Effect, Engine, Eviction, Outcome};
use crate::job::JobId;
use crate::policy::CycleMode;
use crate::time::Time;

/// How much a forecast may do, in units of about what one start costs.
const FORECAST_EFFORT: usize = 1500;
const PREVIEW_EFFORT: usize = 500_000;

/// When a job is expected to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forecast {
    /// Then.
    At(Time),
    /// About then, going by how fast the work ahead of it was being served.
    Roughly(Time),
    /// Later than that, which is as far as was looked.
    After(Time),
    /// Not unless someone changes something.
    Never,
}

/// Why a run ahead ended.
enum Halt {
    Seen,
    Tired,
    NothingLeft,
}

impl Engine {
    pub(super) fn forecast(&mut self, job: JobId, ahead: u64) -> Forecast {
        let (began, is_its_start) =
            (self.now, |it: &Effect| matches!(it, Effect::Start { job: it, .. } if *it == job));
        if self.wait(job) == Some(super::Wait::Held) {
            return Forecast::Never;
        }
        let watch = |_: &Self, effect: &Effect| {
            if is_its_start(effect) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        match self.run_ahead(Time::NEVER, FORECAST_EFFORT, watch) {
            Halt::Seen => Forecast::At(self.now),
            Halt::NothingLeft => Forecast::Never,
            Halt::Tired => {
                let left = self.ahead_of(job).jobs;
                let pace = (self.now - began).as_secs_f64() / ahead.saturating_sub(left) as f64;
                match Duration::try_from_secs_f64(pace * left as f64) {
                    Ok(rest) if !rest.is_zero() => Forecast::Roughly(self.now + rest),
                    _ => Forecast::After(self.now),
                }
            }
        }
    }

    /// The evictions that would follow within the time that reclaim takes, each with the paths of the
    /// users of its victim and its claimant.
    pub fn coming_evictions(mut self, now: Time) -> Vec<(Eviction, [String; 2])> {
        self.advance(now);
        self.take_effects();
        let waits = self
            .tree
            .members
            .iter()
            .filter_map(|(_, it)| Some(it.reclaim.after? + it.reclaim.grace));
        let until = self.now + waits.max().unwrap_or_default() + Duration::from_secs(10);
        let mut evictions = Vec::new();
        self.run_ahead(until, PREVIEW_EFFORT, |engine, effect| {
            if let Effect::Evict(eviction) = effect {
                let batch = |job| engine.backlog.batch_of(job).map(|id| &engine.backlog[id]);
                let user = |job| {
                    batch(job)
                        .map(|it| engine.tree.path(engine.tree.user_of(it.app)))
                        .unwrap_or_default()
                };
                evictions.push((*eviction, [eviction.job, eviction.claimant].map(user)));
            }
            ControlFlow::Continue(())
        });
        evictions
    }

    fn planned_exit(&self, job: JobId) -> Option<Time> {
        let it = self.allocations.by_job.get(&job).filter(|it| it.phase != Phase::Claimed)?;
        let end = Term::new(it.started, self.shapes[it.shape].request.time_limit).end(self.now);
        Some(if it.phase == Phase::Running {
            end
        } else {
            end.min(self.now + self.tree[it.app].reclaim.grace)
        })
    }

    /// Cycles that are paused or manual are taken to run by themselves.
    fn run_ahead(
        &mut self,
        until: Time,
        effort: usize,
        mut watch: impl FnMut(&Self, &Effect) -> ControlFlow<()>,
    ) -> Halt {
        self.set_paused(false);
        if self.policy.cycle == CycleMode::Manual {
            self.policy.cycle = CycleMode::Auto;
        }
        let exit = |engine: &Self, job| {
            Some(Reverse((engine.planned_exit(job)?, job, engine.allocations.by_job[&job].started)))
        };
        let mut exits: BinaryHeap<_> =
            self.allocations.by_job.keys().filter_map(|&job| exit(self, job)).collect();
        let (began, mut spent) = (self.now, 0);
        loop {
            self.cycle(self.now);
            for effect in self.take_effects() {
                spent += 1;
                if watch(self, &effect).is_break() {
                    return Halt::Seen;
                }
                if let Effect::Start { job, .. } | Effect::Evict(Eviction { job, .. }) = effect {
                    exits.extend(exit(self, job));
                }
            }
            spent += 1 + self.tree.active_members / 4;
            let next_exit = exits.peek().map(|Reverse((time, ..))| *time);
            let Some(next) =
                next_exit.into_iter().chain(self.next_wakeup()).min().filter(|&it| it <= until)
            else {
                return Halt::NothingLeft;
            };
            if spent > effort {
                return Halt::Tired;
            }
            // Exits that are close together, for how far ahead they lie, share a cycle.
            let (close, mut last) = (next + (next - began) / 100, next);
            while let Some(&Reverse((time, job, started))) =
                exits.peek().filter(|it| it.0.0 <= close && spent <= effort)
            {
                exits.pop();
                let phase = self
                    .allocations
                    .by_job
                    .get(&job)
                    .filter(|it| it.started == started)
                    .map(|it| it.phase);
                let outcome = match phase {
                    None | Some(Phase::Claimed) => continue,
                    Some(Phase::Evicted) => Outcome::Requeued,
                    Some(Phase::Cancelled) => Outcome::Failed,
                    Some(Phase::Running | Phase::Expiring) => Outcome::Succeeded,
                };
                (spent, last) = (spent + 1, last.max(time));
                self.finish(time, job, outcome);
            }
            self.advance(last);
        }
    }
}
