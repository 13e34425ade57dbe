//! What came of a run, job by job and group by group.

use std::collections::BTreeMap;
use std::time::Duration;

use apportion_engine::{JobId, MILLICPUS_PER_CPU, Share, Time, names};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::ledger::{JobRecord, Ledger, Summary};
use crate::scenario::Scenario;

/// A job is small if the cluster has this many times its CPUs.
const SMALL: f64 = 16.0;

/// What came of a scenario.
#[derive(Debug)]
pub struct Report<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) ledger: Ledger,
    /// When it ended.
    pub end: Time,
    /// The share tree then.
    pub shares: Vec<Share>,
    /// The figures.
    pub summary: Summary,
    /// Guarantees that were scaled down, and jobs that were skipped, with the cause.
    pub warnings: Vec<String>,
    /// The expectations that were not met.
    pub unmet: Vec<String>,
}

/// A job that was submitted.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// Its id, which is its place in the order of submission.
    pub id: JobId,
    /// Its user.
    pub user: &'a str,
    /// Over all its nodes.
    pub cpus: f64,
    /// Its course.
    pub record: &'a JobRecord,
}

/// How some jobs fared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    /// How many there are.
    pub jobs: u64,
    /// What their last runs held.
    pub cpu_hours: f64,
    /// From submission to last start.
    pub mean_wait: Duration,
    /// The longest such wait.
    pub max_wait: Duration,
    /// How often they were evicted.
    pub evictions: u64,
}

/// Each job's queue, as one run placed it.
#[derive(Debug)]
pub struct Placement<'a> {
    records: &'a [JobRecord],
    paths: Vec<&'a str>,
}

impl<'a> Placement<'a> {
    /// How many queues had jobs, the root included.
    pub fn queues(&self) -> usize {
        self.paths.len()
    }

    /// The queue's path, or `/` under the root. None if that run skipped the job.
    pub fn queue_of(&self, job: JobId) -> Option<&'a str> {
        let record = Some(&self.records[job.0 as usize - 1]).filter(|it| it.submit.is_some())?;
        Some(self.paths[record.queue as usize]).filter(|path| !path.is_empty()).or(Some("/"))
    }
}

impl Report<'_> {
    /// In order of submission.
    pub fn jobs(&self) -> impl Iterator<Item = Job<'_>> {
        let ids = (1..=self.ledger.jobs.len() as u64).map(JobId);
        ids.map(|id| self.job(id)).filter(|job| job.record.submit.is_some())
    }

    /// Whether a job was submitted, and not skipped.
    pub fn accepted(&self, id: JobId) -> bool {
        self.job(id).record.submit.is_some()
    }

    pub(crate) fn job(&self, id: JobId) -> Job<'_> {
        let record = &self.ledger.jobs[id.0 as usize - 1];
        let arrival = &self.scenario.arrivals[record.arrival];
        let each = arrival.request.millicpus as f64 / MILLICPUS_PER_CPU as f64;
        let user = &arrival.submitter.owner.user;
        Job { id, user, cpus: each * f64::from(arrival.request.nodes), record }
    }

    /// The CPUs of the nodes at the start.
    pub fn cpus(&self) -> f64 {
        let capacity = self.scenario.capacity();
        capacity.get(names::CPU).map_or(0.0, |&it| it as f64 / MILLICPUS_PER_CPU as f64)
    }

    /// Where its policy put each job.
    pub fn placement(&self) -> Placement<'_> {
        let queues = self.ledger.queues.iter().sorted_by_key(|&(_, number)| number);
        Placement { records: &self.ledger.jobs, paths: queues.map(|(path, _)| &**path).collect() }
    }

    /// The figures of each group that `group_of` forms.
    pub fn figures<'a, Group: Ord>(
        &'a self,
        group_of: impl Fn(Job<'a>) -> Option<Group>,
    ) -> BTreeMap<Group, Figures> {
        let mut groups = BTreeMap::<Group, (Figures, u32)>::new();
        for job @ Job { record, cpus, .. } in self.jobs() {
            let Some(group) = group_of(job) else { continue };
            let (figures, started) = groups.entry(group).or_default();
            figures.jobs += 1;
            figures.evictions += u64::from(record.evictions);
            if let Some((wait, start)) = record.wait().zip(record.start) {
                *started += 1;
                figures.mean_wait += wait;
                figures.max_wait = figures.max_wait.max(wait);
                let ran = record.end.unwrap_or(self.end) - start;
                figures.cpu_hours += cpus * ran.as_secs_f64() / 3600.0;
            }
        }
        let mean = |(group, (sums, started)): (Group, (Figures, u32))| {
            (group, Figures { mean_wait: sums.mean_wait / started.max(1), ..sums })
        };
        groups.into_iter().map(mean).collect()
    }

    /// The mean wait of the user in the middle.
    pub fn median_user_wait(&self) -> Duration {
        let users = self.figures(|job| Some(job.user)).into_values();
        percentile(users.map(|it| it.mean_wait).collect(), 50)
    }

    /// How soon nine in ten small jobs first start, of those whose user had no other job.
    pub fn light_user_wait(&self) -> Duration {
        let (cpus, mut busy_until) = (self.cpus(), FxHashMap::<&str, Time>::default());
        let wait = |Job { user, record, cpus: size, .. }| {
            let (until, submit) = (busy_until.entry(user).or_default(), record.submit?);
            let before = std::mem::replace(until, record.end.unwrap_or(Time::NEVER).max(*until));
            let is_light = before <= submit && size * SMALL <= cpus;
            Some(record.first_start.filter(|_| is_light)? - submit)
        };
        percentile(self.jobs().filter_map(wait).collect(), 90)
    }
}

/// The least value that so many percent do not exceed.
fn percentile(mut values: Vec<Duration>, percent: usize) -> Duration {
    values.sort_unstable();
    let rank = (values.len() * percent).div_ceil(100);
    values.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}
