//! What people do to jobs and to the policy.

use apportion_api::node::StopCause;
use apportion_api::{Action, Failure};
use apportion_engine::{Amounts, JobRange, Limit, Policy};
use apportion_notation::document::{Diagnostic, Document};
use apportion_notation::{explain, policy};
use apportion_store::records::Submission;

use super::{Fault, Scheduler};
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
        let admin = caller.is_admin(self.engine.policy());
        let mut targets = Vec::new();
        for &id in ids {
            let submission = self.store.submission(id)?.ok_or(Failure::NoSuchJob(id))?;
            if submission.uid != caller.credentials.uid && !admin {
                let submitter = &submission.job.submitter;
                let message = format!(
                    "only {submitter}, who submitted job {id}, or an administrator may do that"
                );
                return Err(Failure::Forbidden(message).into());
            }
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
                self.set_held(submission, *jobs, action == Action::Hold)
            }
        };
        targets.iter().map(act).collect()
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
            running
                .iter()
                .for_each(|&job| self.order_stop(job, StopCause::Cancelled, self.stop_grace()));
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

    fn set_held(
        &mut self,
        submission: &Submission,
        jobs: JobRange,
        hold: bool,
    ) -> Result<u64, Fault> {
        let now = self.clock.now();
        let moved = if hold { self.engine.hold(now, jobs) } else { self.engine.release(now, jobs) };
        let mut held = self.store.held(submission.id)?;
        for run in &moved {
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

    pub(super) fn read_policy(
        &self,
        document: &Document,
        capacity: &Amounts,
    ) -> Result<Policy, Diagnostic> {
        let mut policy = policy::read(document, capacity)?;
        if self.personal {
            policy.reclaim.max_protected = Limit::default();
        }
        Ok(policy)
    }

    /// Puts a policy in force, whole or not at all, and returns what its author should know.
    pub(crate) fn apply_policy(
        &mut self,
        document: &Document,
        capacity: Option<&Amounts>,
    ) -> Result<Vec<String>, Fault> {
        self.check_writable()?;
        let (now, capacity) =
            (self.clock.now(), capacity.cloned().unwrap_or_else(|| self.engine.capacity()));
        let policy =
            self.read_policy(document, &capacity).map_err(|it| Failure::Invalid(it.to_string()))?;
        let mut warnings = explain::warnings(&policy, &policy.limits(&capacity), &capacity);
        for share in self.engine.shares(now) {
            let busy = share.running > 0 || share.waiting > 0;
            if share.role == apportion_engine::Role::Queue && busy && !policy.has_queue(&share.path)
            {
                warnings.push(format!(
                    "queue {} is gone from the policy; it takes no new jobs, and stays with weight 1 \
                     and no limits until its jobs have ended",
                    share.path
                ));
            }
        }
        self.store.set_policy(&document.text)?;
        self.engine.set_policy(now, policy);
        self.save_usage(now)?;
        Ok(warnings)
    }
}
