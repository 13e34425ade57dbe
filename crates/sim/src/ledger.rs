//! What happened to each job, and the figures that sum it up.

use std::collections::BTreeSet;
use std::time::Duration;

use apportion_engine::{JobId, JobRange, Owner, Queue, Time};

/// A job shorter than this counts as this long in its slowdown.
const SLOWDOWN_THRESHOLD: Duration = Duration::from_secs(10);

/// One job's course.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    /// The position of the arrival that it came in.
    pub(crate) arrival: usize,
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
    charged: BTreeSet<String>,
}

impl Ledger {
    pub(crate) fn job(&mut self, job: JobId) -> &mut JobRecord {
        &mut self.jobs[job.0 as usize - 1]
    }

    pub(crate) fn records(&self, jobs: JobRange) -> &[JobRecord] {
        &self.jobs[jobs.first.0 as usize - 1..jobs.last().0 as usize]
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
        let waits = || submitted().filter(settled).filter_map(|job| Some(job.start? - job.submit?));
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
