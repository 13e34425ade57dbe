//! What happened to each job, and the figures that sum it up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use apportion_engine::{JobId, JobRange, Owner, Queue, Time};
use itertools::Itertools;

/// A job shorter than this counts as this long in its slowdown.
const SLOWDOWN_THRESHOLD: Duration = Duration::from_secs(10);

/// Causes of skipping that are named one by one.
const MOST_CAUSES: usize = 10;

/// One job's course.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    /// The position of the arrival that it came in.
    pub(crate) arrival: usize,
    /// The number of the queue that it went to.
    pub(crate) queue: u32,
    /// When it was submitted. None if that is yet to come, or it was skipped.
    pub submit: Option<Time>,
    /// When it first started.
    pub first_start: Option<Time>,
    /// When it last started.
    pub start: Option<Time>,
    /// When it ended for good.
    pub end: Option<Time>,
    /// How often it was evicted.
    pub evictions: u32,
    /// Whether it is running.
    pub running: bool,
}

impl JobRecord {
    /// From submission to last start, if it started and waits no longer.
    pub fn wait(&self) -> Option<Duration> {
        Some(self.start.filter(|_| self.running || self.end.is_some())? - self.submit?)
    }
}

/// A time for which a job ran.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spell {
    pub(crate) job: JobId,
    pub(crate) start: Time,
    pub(crate) end: Time,
}

/// The figures of a whole run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    /// Jobs that were submitted.
    pub jobs: u64,
    /// Jobs that could never have run.
    pub skipped: u64,
    /// Jobs that were still waiting at the end.
    pub waiting: u64,
    /// From submission to last start, over the jobs that started and wait no longer.
    pub mean_wait: Duration,
    /// The longest such wait.
    pub max_wait: Duration,
    /// Wait plus run over run, over the jobs that ran and ended.
    pub mean_bounded_slowdown: f64,
    /// The part of the cluster's CPU time that jobs held, from the first submission to the end.
    pub utilization: f64,
    /// How many evictions there were.
    pub evictions: u32,
    /// Work that was thrown away, as a fraction of the useful work.
    pub lost_work: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// By id, from 1.
    pub(crate) jobs: Vec<JobRecord>,
    pub(crate) skipped: u64,
    pub(crate) running: u32,
    pub(crate) evictions: u32,
    /// These three are seconds times the amount of the resource that stands for work.
    pub(crate) useful: f64,
    pub(crate) lost: f64,
    pub(crate) offered: f64,
    /// Those that ended in a requeue.
    pub(crate) lost_spells: Vec<Spell>,
    /// Numbered in the order in which they were first used.
    pub(crate) queues: BTreeMap<String, u32>,
    causes: BTreeMap<String, u64>,
    charged: BTreeSet<String>,
}

impl Ledger {
    pub(crate) fn job(&mut self, job: JobId) -> &mut JobRecord {
        &mut self.jobs[job.0 as usize - 1]
    }

    pub(crate) fn records(&self, jobs: JobRange) -> &[JobRecord] {
        &self.jobs[jobs.first.0 as usize - 1..jobs.last().0 as usize]
    }

    pub(crate) fn queue_number(&mut self, path: &str) -> u32 {
        let next = self.queues.len() as u32;
        let known = self.queues.get(path).copied();
        known.unwrap_or_else(|| *self.queues.entry(path.to_owned()).or_insert(next))
    }

    pub(crate) fn skip(&mut self, count: u32, cause: String) {
        self.skipped += u64::from(count);
        *self.causes.entry(cause).or_default() += u64::from(count);
    }

    /// The commonest causes first.
    pub(crate) fn skips(&self) -> Vec<String> {
        let mut causes = self.causes.iter().sorted_by_key(|&(_, count)| Reverse(count));
        let named = causes.by_ref().take(MOST_CAUSES);
        let mut lines =
            named.map(|(cause, count)| format!("skipped {count} {cause}")).collect_vec();
        let rest: u64 = causes.map(|(_, count)| count).sum();
        lines.extend((rest > 0).then(|| format!("skipped {rest} more that were refused")));
        lines
    }

    pub(crate) fn note_owner(&mut self, Owner { queue, user, app, .. }: &Owner) {
        let path = format!("{queue}/{user}/{app}");
        self.charged.extend(Queue::lineage(path.trim_start_matches('/')).map(String::from));
    }

    /// Whether the path has had jobs, though the engine may since have forgotten it.
    pub(crate) fn has_charged(&self, path: &str) -> bool {
        self.charged.contains(path)
    }

    pub(crate) fn summary(&self) -> Summary {
        let submitted = || self.jobs.iter().filter(|job| job.submit.is_some());
        let settled = |job: &&JobRecord| job.running || job.end.is_some();
        let waits = || submitted().filter_map(JobRecord::wait);
        let slowdowns = submitted().filter_map(|job| {
            let (response, run) = (job.end? - job.submit?, job.end? - job.start?);
            Some(response.div_duration_f64(run.max(SLOWDOWN_THRESHOLD)).max(1.0))
        });
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let mean = |values: &mut dyn Iterator<Item = f64>| {
            let (sum, count) = values.fold((0.0, 0.0), |(sum, count), it| (sum + it, count + 1.0));
            ratio(sum, count)
        };
        Summary {
            jobs: submitted().count() as u64,
            skipped: self.skipped,
            waiting: submitted().filter(|job| !settled(job)).count() as u64,
            mean_wait: Duration::from_secs_f64(mean(&mut waits().map(|wait| wait.as_secs_f64()))),
            max_wait: waits().max().unwrap_or_default(),
            mean_bounded_slowdown: mean(&mut { slowdowns }),
            utilization: ratio(self.useful + self.lost, self.offered),
            evictions: self.evictions,
            lost_work: ratio(self.lost, self.useful),
        }
    }
}
