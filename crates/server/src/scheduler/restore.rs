//! Builds the engine from the store.

use anyhow::Context;
use apportion_engine::{Adoption, Amounts, Engine, JobId, Policy, Request, Time, UsageSnapshot};
use apportion_notation::document::Document;
use apportion_store::Courses;
use apportion_store::records::{Accepts, Attempt, Ending, StopCause, Submission, Verdict};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::attempts::Running;
use super::nodes::NodeKey;
use super::parts::{Part, Stage};
use super::pods::POD_UID;
use super::{Fault, Scheduler, conditions};
use crate::convert::{self, job_range};

/// How many submissions, or tasks of one, are in memory at once.
const CHUNK: u32 = 512;

impl Scheduler {
    /// For a change that the engine cannot take in place. What is known of running jobs is kept.
    pub(super) fn rebuild(&mut self) -> Result<(), Fault> {
        let (usage, known) =
            (self.engine.usage_snapshot(self.clock.now()), std::mem::take(&mut self.running));
        self.restore(Some(usage)).map_err(Fault::Broken)?;
        self.running = known;
        self.running.keys().copied().collect_vec().into_iter().for_each(|job| self.mark_idle(job));
        Ok(())
    }

    /// The engine is told of them as if they were up, so that their jobs can be adopted.
    fn restore_nodes(&mut self, then: Time) -> anyhow::Result<()> {
        let (now, records) = (self.clock.now(), self.store.nodes()?);
        for key in self.nodes.keys() {
            let node = &mut self.nodes[key];
            (node.record.removed, node.id, node.is_open, node.jobs) =
                (true, None, false, Default::default());
            node.as_host = None;
        }
        (self.nodes.by_id, self.nodes.kinds) = Default::default();
        self.nodes.kinds.extend(self.settings.kubernetes.then_some(Accepts::Only(POD_UID)));
        for record in records {
            let key = self.nodes.put(record, now);
            if self.nodes[key].runs_jobs() {
                let id = self.engine.set_node(then, &self.nodes[key].spec())?;
                (self.nodes[key].id, self.nodes[key].is_open) = (Some(id), true);
                self.nodes.by_id.insert(id, key);
                self.nodes.kinds.insert(self.nodes[key].record.accepts);
            }
        }
        Ok(())
    }

    /// The engine starts at the moment of `usage`, so that jobs which ran on while no server did
    /// are charged for it.
    pub(super) fn restore(&mut self, usage: Option<UsageSnapshot>) -> anyhow::Result<()> {
        let now = self.clock.now();
        let then = usage.as_ref().map_or(now, |usage| usage.at);
        let document =
            Document { name: "the stored policy".to_owned(), text: self.store.policy()? };
        (self.stated, self.amendments) =
            (self.read_policy(&document, &Amounts::new())?, self.store.amendments()?);
        self.engine = Engine::new(then, Policy::default());
        self.put_in_force_at(then);
        self.accounts.charged_until = self.store.charged_until()?;
        self.chronicle.evictions = self.store.evictions()?;
        self.restoration = self.store.restoration()?;
        self.engine.set_paused(self.store.paused()?);
        (self.running, self.loaded, self.stopped, self.conditions) = Default::default();
        self.pods.forget();
        self.restore_nodes(then)?;
        if let Some(usage) = &usage {
            self.engine.restore_usage(usage);
        }

        let (mut from, mut courses) = (0, Courses::default());
        while let submissions @ [.., last] = &self.store.submissions(from, false, CHUNK)?[..] {
            let held = self.store.held_among(submissions.iter().map(|it| it.id))?;
            for submission in submissions {
                self.restore_submission(submission, held.get(&submission.id), &mut courses, then)
                    .with_context(|| format!("cannot restore job {}", submission.id))?;
            }
            from = last.tasks.end() + 1;
        }
        self.restore_frameworks()?;
        if let Some(usage) = &usage {
            self.engine.restore_lags(usage);
        }
        // These repeat orders that are already on record, and go out when an agent reports.
        self.engine.take_effects();
        for key in self.nodes.keys() {
            self.refresh(key);
            if !self.nodes[key].withheld_gpus.is_empty() {
                self.withhold_gpus(key);
            }
        }
        Ok(())
    }

    fn restore_submission(
        &mut self,
        submission: &Submission,
        held: Option<&RoaringBitmap>,
        courses: &mut Courses,
        then: Time,
    ) -> anyhow::Result<()> {
        let after = self.unfinished(&submission.job.after)?;
        self.engine.submit(
            then,
            &convert::submission(submission, after, self.nodes.barriers(submission.uid)),
        )?;
        if let Some(key) = &submission.job.pods {
            self.pods.enter(key, JobId(submission.id));
        }
        let last = *submission.tasks.end();
        for start in submission.tasks.clone().step_by(CHUNK as usize) {
            let jobs = start..=last.min(start + u64::from(CHUNK) - 1);
            let course = courses.of(&self.store, submission, jobs)?;
            let mut ended: Vec<_> =
                course.cancellations.iter().map(|(jobs, _)| jobs.clone()).collect();
            for (&job, attempts) in &course.attempts {
                let end = attempts.last().and_then(|attempt| attempt.end.as_ref());
                if end.is_some_and(|end| end.ending.verdict() != Verdict::Requeued) {
                    ended.push(job..=job);
                } else if course.cancellation_of(job).is_none() {
                    self.restore_attempts(submission, JobId(job), attempts, then)?;
                }
            }
            let ended = ended.into_iter().coalesce(|a, b| {
                if a.end() + 1 == *b.start() { Ok(*a.start()..=*b.end()) } else { Err((a, b)) }
            });
            ended.for_each(|jobs| self.engine.restore_ended(job_range(jobs)));
        }
        for jobs in held.map(|held| conditions::runs(submission, held)).unwrap_or_default() {
            self.engine.hold(then, jobs);
        }
        Ok(self.bar(submission, then)?)
    }

    fn restore_attempts(
        &mut self,
        submission: &Submission,
        job: JobId,
        attempts: &[Attempt],
        then: Time,
    ) -> anyhow::Result<()> {
        let ends = || attempts.iter().filter_map(|attempt| attempt.end.as_ref());
        if let Some(last) = ends().next_back() {
            let evictions = ends().filter(|end| end.ending == Ending::Evicted).count() as u32;
            self.engine.restore_evictions(job, evictions, Time::from_millis(last.at));
        }
        let Some(attempt) = attempts.last().filter(|attempt| attempt.end.is_none()) else {
            return Ok(());
        };
        let keys: Option<Vec<_>> =
            attempt.nodes.iter().map(|(name, _)| self.nodes.find(name)).collect();
        let keys = keys.context("its node is unknown")?;
        // A node that has been removed leaves its jobs behind on others, until those report.
        let is_removed =
            |node: NodeKey| attempt.removed_nodes.contains(&self.nodes[node].record.name);
        let part = |&node: &NodeKey| match is_removed(node) {
            true => Part {
                node,
                stage: Stage::written_off(Ending::NodeRemoved(self.nodes[node].name().to_owned())),
            },
            false => Part { node, stage: Stage::Unknown },
        };
        let running = Running::new(
            submission,
            attempts.len() as u32,
            keys.iter().map(part).collect(),
            attempt.clone(),
        );
        let kept = keys.iter().zip(&attempt.nodes).filter(|(key, _)| !is_removed(**key));
        let nodes = kept
            .filter_map(|(&key, (_, gpus))| Some((self.nodes[key].id?, gpus.clone())))
            .collect_vec();
        self.enter_running(job, running);
        let cause = attempt.stop.as_ref().map(|stop| &stop.cause);
        let (started, evicted) = (Time::from_millis(attempt.started), cause.is_some());
        if self.pods.has(job) {
            self.watch_time_limit(job, started, &submission.job);
        }
        let request = Request {
            nodes: nodes.len() as u32,
            ..convert::request(submission.job.during(attempt))
        };
        self.engine.adopt(Adoption { job, request, nodes, started, evicted })?;
        if matches!(cause, Some(StopCause::Cancelled { .. })) {
            self.engine.cancel(then, job.into());
        }
        Ok(())
    }
}
