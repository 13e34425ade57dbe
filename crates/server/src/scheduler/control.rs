//! Cancelling, holding and releasing jobs.

use apportion_api::{Action, Failure};
use apportion_engine::JobRange;
use apportion_notation::explain::counted;
use apportion_store::records::{Change, Submission};
use itertools::Itertools;

use super::{Fault, MOST_NAMED, Scheduler};
use crate::caller::Caller;
use crate::convert::job_range;

impl Scheduler {
    /// Returns how many jobs the action applied to, for each id.
    pub(crate) fn control(
        &mut self,
        caller: &Caller,
        action: Action,
        ids: &[u64],
    ) -> Result<Vec<u64>, Fault> {
        let mut targets = Vec::new();
        for &id in ids {
            let submission = self.store.submission(id)?.ok_or(Failure::NoSuchJob(id))?;
            caller.check_control(self.engine.policy(), &submission, id)?;
            targets.push((job_range(submission.select(id)), submission));
        }
        if action == Action::Cancel && self.outage.is_some() {
            return Ok(self.cancel_unrecorded(targets.iter().map(|target| target.0))?);
        }
        self.check_writable()?;
        let act = |(jobs, submission): &(JobRange, Submission)| match action {
            Action::Cancel => {
                let cancelled = self.engine.cancel(self.clock.now(), *jobs);
                self.carry_out_effects(Some(&caller.identity.user))?;
                Ok(cancelled)
            }
            Action::Hold | Action::Release => {
                Ok(self.set_held(submission, *jobs, action == Action::Hold)?)
            }
        };
        let counts: Vec<u64> = targets.iter().map(act).collect::<Result<_, Fault>>()?;
        let others = targets.iter().zip(ids).zip(&counts);
        let others = others
            .filter(|&((target, _), &count)| count > 0 && target.1.uid != caller.credentials.uid);
        let (ids, counts_of_others): (Vec<u64>, Vec<u64>) =
            others.map(|((_, id), count)| (*id, *count)).unzip();
        if !ids.is_empty() {
            let verb = match action {
                Action::Cancel => "cancelled",
                Action::Hold => "held",
                Action::Release => "released",
            };
            let (jobs, more) = (
                counted(counts_of_others.iter().sum::<u64>(), "job"),
                if ids.len() > MOST_NAMED { ", ..." } else { "" },
            );
            self.log(
                caller,
                None,
                format!(
                    "{verb} {jobs} of others: {}{more}",
                    ids.iter().take(MOST_NAMED).join(", ")
                ),
            )?;
        }
        Ok(counts)
    }

    /// A job that fills the disk must be stoppable while it is full. Its keeper has room set aside
    /// to record that it was cancelled, and reports it later.
    fn cancel_unrecorded(
        &mut self,
        targets: impl Iterator<Item = JobRange>,
    ) -> Result<Vec<u64>, Failure> {
        let (mut counts, mut complete) = (Vec::new(), true);
        for jobs in targets {
            let running: Vec<_> =
                self.running.range(jobs.first..=jobs.last()).map(|(&job, _)| job).collect();
            running.iter().for_each(|&job| self.order_cancellation(job));
            complete &= running.len() == jobs.count as usize;
            counts.push(running.len() as u64);
        }
        match self.check_writable() {
            Err(failure) if !complete => {
                Err(Failure::Unavailable(format!("only running jobs were cancelled: {failure}")))
            }
            _ => Ok(counts),
        }
    }

    pub(super) fn set_held(
        &mut self,
        submission: &Submission,
        jobs: JobRange,
        hold: bool,
    ) -> apportion_store::Result<u64> {
        let now = self.clock.now();
        let moved = if hold { self.engine.hold(now, jobs) } else { self.engine.release(now, jobs) };
        let mut held = self.store.held(submission.id)?;
        for run in &moved {
            self.note_jobs(
                if hold { Change::Held } else { Change::Released },
                *run,
                &submission.job.user,
            );
            let first = (run.first.0 - submission.tasks.start()) as u32;
            if hold {
                held.insert_range(first..first + run.count);
            } else {
                held.remove_range(first..first + run.count);
            }
        }
        if !moved.is_empty() {
            self.store.set_held(submission.id, &held)?;
        }
        Ok(moved.iter().map(|run| u64::from(run.count)).sum())
    }
}
