//! Attempts that are under way: from the engine's effects, to their keepers' word that they ended.

use std::time::Duration;

use apportion_api::node::{self, AttemptId, Exit, Order, Status, ToAgent};
use apportion_engine::{Cancellation, Effect, JobId, NodeId, Outcome, Part, names};
use apportion_store::Result;
use apportion_store::records::{
    self, Attempt, CancellationCause, End, Ending, Stop, StopCause, Submission, Verdict,
};

use super::Scheduler;
use crate::convert;

/// The longest that a job has between the signal and the kill, when it is cancelled or out of time.
const LONGEST_STOP_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Running {
    pub(super) submission: u64,
    pub(super) number: u32,
    /// Where its command runs.
    pub(super) node: NodeId,
    pub(super) record: Attempt,
    /// Until then, a file of the log's name may be some earlier job's.
    pub(super) log_is_open: bool,
}

impl Running {
    pub(super) fn new(submission: u64, number: u32, node: NodeId, record: Attempt) -> Self {
        Self { submission, number, node, record, log_is_open: number > 1 }
    }
}

impl Scheduler {
    /// Records what the engine has decided, and queues the orders. `by` is who cancelled, if anyone.
    pub(super) fn carry_out_effects(&mut self, by: Option<&str>) -> Result<()> {
        let by = || by.unwrap_or_default().to_owned();
        for effect in self.engine.take_effects() {
            match effect {
                Effect::Start { job, parts } => self.start(job, &parts)?,
                Effect::Evict(eviction) => {
                    let cause =
                        StopCause::Evicted { claimant: eviction.claimant.0, loan: eviction.loan };
                    self.stop(eviction.job, cause, eviction.grace)?;
                }
                Effect::Stop(job) => {
                    self.stop(job, StopCause::Cancelled { by: by() }, self.stop_grace())?
                }
                Effect::Cancelled { jobs, cause } => {
                    let cause = match cause {
                        Cancellation::Requested => CancellationCause::By(by()),
                        Cancellation::Dependency(job) => CancellationCause::Dependency(job.0),
                    };
                    let record = records::Cancellation { at: self.clock.now().millis(), cause };
                    let submission = self.store.stored(jobs.first.0)?.id;
                    self.store.cancel(submission, convert::ids(jobs), &record)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn stop_grace(&self) -> Duration {
        self.engine.policy().reclaim.grace.min(LONGEST_STOP_GRACE)
    }

    fn start(&mut self, job: JobId, parts: &[Part]) -> Result<()> {
        let Submission { id: submission, job: stored, .. } = &self.load(job)?.submission;
        let (submission, revision) = (*submission, stored.former.len() as u32);
        let node = |part: &Part| (self.engine.node_name(part.node).to_owned(), part.gpus.clone());
        let record = Attempt {
            started: self.clock.now().millis(),
            revision,
            nodes: parts.iter().map(node).collect(),
            booked_memory: self.engine.amount(&parts[0].amounts, names::MEMORY),
            stop: None,
            end: None,
        };
        let number = self.store.start_attempt(submission, job.0, &record)?;
        self.running.insert(job, Running::new(submission, number, parts[0].node, record));
        self.usage_is_stale = true;
        self.order_launch(job)
    }

    fn stop(&mut self, job: JobId, cause: StopCause, grace: Duration) -> Result<()> {
        let running = self.running.get_mut(&job).expect("the engine stops only what it started");
        running.record.stop = Some(Stop { grace_ms: grace.as_millis() as u64, cause });
        self.store.update_attempt(running.submission, job.0, running.number, &running.record)?;
        self.repeat_stop(job);
        Ok(())
    }

    /// Orders the stop that is on record for a job, if there is one.
    pub(super) fn repeat_stop(&mut self, job: JobId) {
        if let Some(stop) = &self.running[&job].record.stop {
            self.order_stop(job, wire_cause(&stop.cause), Duration::from_millis(stop.grace_ms));
        }
    }

    pub(super) fn order_stop(&mut self, job: JobId, cause: node::StopCause, grace: Duration) {
        let Running { number, node, .. } = self.running[&job];
        let (attempt, grace_ms) = (AttemptId { job: job.0, number }, grace.as_millis() as u64);
        self.outbox.push((node, ToAgent::Order(Order::Stop { attempt, cause, grace_ms })));
    }

    /// An attempt that its keeper never heard of: launch it, unless it was since told to stop.
    pub(super) fn resume(&mut self, job: JobId) -> Result<()> {
        match self.running[&job].record.stop.as_ref().map(|stop| wire_cause(&stop.cause)) {
            None => self.order_launch(job),
            stopped => self.end(job, Exit { stopped, ..Exit::without_running(Status::Unknown) }),
        }
    }

    pub(super) fn end(&mut self, job: JobId, exit: Exit) -> Result<()> {
        let Running { submission, number, mut record, .. } =
            self.running.remove(&job).expect("it is running");
        let now = self.clock.now();
        let exit_code = match exit.status {
            Status::Exited(code) => Some(code),
            Status::Signalled(signal) => Some(128 + signal),
            Status::NotLaunched(_) => Some(127),
            Status::Unknown | Status::Rebooted => None,
        };
        let at = exit.elapsed_ms.map_or(u64::MAX, |elapsed| record.started.saturating_add(elapsed));
        let Exit { peak_memory, opened_log, .. } = exit;
        let ending = ending(exit, record.stop.as_ref());
        let outcome = match ending.verdict() {
            Verdict::Succeeded => Outcome::Succeeded,
            Verdict::Failed | Verdict::Cancelled => Outcome::Failed,
            Verdict::Requeued => Outcome::Requeued,
        };
        record.end =
            Some(End { at: at.min(now.millis()), ending, exit_code, peak_memory, opened_log });
        self.store.update_attempt(submission, job.0, number, &record)?;
        self.engine.finish(now, job, outcome);
        self.usage_is_stale = true;
        self.carry_out_effects(None)
    }

    /// False for a job that is running and has yet to open its log.
    pub(crate) fn log_is_ready(&self, job: JobId) -> bool {
        self.running.get(&job).is_none_or(|running| running.log_is_open)
    }
}

fn wire_cause(cause: &StopCause) -> node::StopCause {
    match cause {
        StopCause::Evicted { .. } => node::StopCause::Evicted,
        StopCause::Cancelled { .. } => node::StopCause::Cancelled,
    }
}

/// The keeper says whether a stop came in time to matter: a job that had already ended by itself
/// keeps its result.
fn ending(exit: Exit, ordered: Option<&Stop>) -> Ending {
    let ending = match (exit.stopped, exit.status) {
        (Some(node::StopCause::Cancelled), _) => Ending::Cancelled,
        (Some(node::StopCause::OutOfMemory), _) => Ending::OutOfMemory,
        (Some(node::StopCause::TimeLimit), _) => Ending::TimeLimit,
        (Some(node::StopCause::Evicted), _) => Ending::Evicted,
        (None, Status::Exited(code)) => Ending::Exited(code),
        (None, Status::Signalled(signal)) => Ending::Signalled(signal),
        (None, Status::NotLaunched(message)) => Ending::NotLaunched(message),
        (None, Status::Unknown) => Ending::Unknown,
        (None, Status::Rebooted) => Ending::Rebooted,
    };
    let cancelled = ordered.is_some_and(|stop| matches!(stop.cause, StopCause::Cancelled { .. }));
    if cancelled && ending.verdict() == Verdict::Requeued { Ending::Cancelled } else { ending }
}
