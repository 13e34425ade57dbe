//! Cancelling, holding, releasing, requeueing and signalling jobs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use apportion_api::keeper::{AttemptId, Order};
use apportion_api::{Action, Audience, Failure};
use apportion_engine::JobRange;
use apportion_notation::explain::counted;
use apportion_store::records::{CancellationCause, Change, StopCause, Submission};
use itertools::Itertools;
use nix::sys::signal::Signal;
use roaring::RoaringBitmap;

use super::{Fault, MOST_NAMED, Scheduler, conditions, not_for_pods};
use crate::caller::Caller;
use crate::convert::job_range;
use crate::listing;

impl Scheduler {
    /// Returns how many jobs the action applied to, for each id.
    pub(crate) fn control(
        &mut self,
        caller: &Caller,
        action: Action,
        ids: &[u64],
    ) -> Result<Vec<u64>, Fault> {
        let (mut targets, named) = (Vec::new(), self.store.submissions_of(ids)?);
        for &id in ids {
            let submission = listing::find_among(&named, id)?;
            caller.check_control(self.engine.policy(), submission, id)?;
            if action == Action::Requeue
                && (submission.job.once || submission.job.terminal.is_some())
            {
                return Err(Failure::Invalid(format!("job {id} may not start twice")).into());
            }
            targets.push((job_range(submission.select(id)), submission));
        }
        if action == Action::Cancel && self.outage.is_some() {
            return Ok(self.cancel_unrecorded(targets.iter().map(|target| target.0))?);
        }
        self.check_writable()?;
        let counts = match action {
            Action::Cancel => {
                // The latest goes first, or it might be cancelled for depending on an earlier one.
                let mut counts = vec![0; targets.len()];
                for at in (0..targets.len()).sorted_by_key(|&at| Reverse(ids[at])) {
                    counts[at] = self.engine.cancel(self.clock.now(), targets[at].0);
                }
                let asked = CancellationCause::By(caller.identity.user.clone());
                self.carry_out_effects_on(&named, &asked)?;
                counts
            }
            Action::Requeue => {
                targets.iter().map(|it| self.requeue(it.0, &caller.identity.user)).try_collect()?
            }
            Action::Hold => self.set_held(&targets, true)?,
            Action::Release => self.set_held(&targets, false)?,
        };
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
                Action::Requeue => "requeued",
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

    /// Returns how many were running. It holds even for one that then exits before it is stopped.
    fn requeue(&mut self, jobs: JobRange, by: &str) -> apportion_store::Result<u64> {
        let running =
            self.running.range(jobs.first..=jobs.last()).filter(|it| !it.1.is_cancelled());
        let running = running.map(|(&job, _)| job).collect_vec();
        for &job in &running {
            let it = self.running.get_mut(&job).expect("it was just listed");
            it.record.must_run_again = true;
            match it.record.stop {
                Some(_) => {
                    self.store.update_attempt(it.submission, job.0, it.number, &it.record)?
                }
                None => {
                    self.stop(job, StopCause::Requeued { by: by.to_owned() }, self.stop_grace())?
                }
            }
        }
        self.order_stops().map(|()| running.len() as u64)
    }

    /// Returns how many were running.
    pub(crate) fn signal(
        &mut self,
        caller: &Caller,
        id: u64,
        signal: i32,
        audience: Audience,
    ) -> Result<u64, Fault> {
        let submission = listing::find(&self.store, id)?;
        caller.check_control(self.engine.policy(), &submission, id)?;
        if submission.job.pods.is_some() {
            return Err(not_for_pods(id, "it takes no signals").into());
        }
        Signal::try_from(signal)
            .map_err(|_| Failure::Invalid("there is no such signal".to_owned()))?;
        let jobs = job_range(submission.select(id));
        let running = self.running.range(jobs.first..=jobs.last());
        let running = running
            .map(|(job, it)| {
                (
                    AttemptId { job: job.0, number: it.number },
                    it.parts.iter().map(|it| it.node).collect_vec(),
                )
            })
            .collect_vec();
        for (attempt, nodes) in &running {
            self.order(nodes[0], Order::Signal(*attempt, signal, audience));
            // The process that keeps the job's place there is none of its own.
            let others = nodes[1..].iter().filter(|_| audience != Audience::Script);
            others.for_each(|&node| {
                self.order(node, Order::Signal(*attempt, signal, Audience::Steps))
            });
        }
        if submission.uid != caller.credentials.uid && !running.is_empty() && self.outage.is_none()
        {
            self.log(
                caller,
                None,
                format!("sent signal {signal} to job {id}, of {}", submission.job.submitter),
            )?;
        }
        Ok(running.len() as u64)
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

    /// Returns how many of each range it changed.
    pub(super) fn set_held(
        &mut self,
        targets: &[(JobRange, &Submission)],
        hold: bool,
    ) -> apportion_store::Result<Vec<u64>> {
        let mut held = self.store.held_among(targets.iter().map(|it| it.1.id))?;
        let (mut counts, mut changed) = (Vec::new(), BTreeSet::new());
        for &(jobs, submission) in targets {
            let count =
                self.move_held(submission, jobs, held.entry(submission.id).or_default(), hold);
            changed.extend((count > 0).then_some(submission.id));
            counts.push(count);
        }
        changed.into_iter().try_for_each(|id| self.store.set_held(id, &held[&id]))?;
        Ok(counts)
    }

    fn move_held(
        &mut self,
        submission: &Submission,
        jobs: JobRange,
        held: &mut RoaringBitmap,
        hold: bool,
    ) -> u64 {
        let now = self.clock.now();
        // The engine holds those that wait for a condition too, and must go on doing so.
        let (named, barred) = (conditions::offsets(submission, jobs), self.barred(submission.id));
        let already = if hold { (&named & &barred) - &*held } else { &named & &barred & &*held };
        let mut moved = conditions::runs(submission, &already);
        for run in conditions::runs(submission, &(named - barred)) {
            moved.extend(if hold {
                self.engine.hold(now, run)
            } else {
                self.engine.release(now, run)
            });
        }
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
        moved.iter().map(|run| u64::from(run.count)).sum()
    }
}
