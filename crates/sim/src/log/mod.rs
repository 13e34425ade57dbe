//! The jobs that a real cluster ran, from any kind of log.

mod bars;
mod cells;
mod csv;
mod nodes;
mod sacct;
mod sheet;
mod source;
mod staging;
mod swf;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use apportion_engine::Owner;
use apportion_notation::name;
use rustc_hash::FxHashMap;

pub use self::nodes::read_nodes;
use self::sheet::Sheet;
pub use self::source::{LARGEST_LOG, Source, Unreadable};
use crate::read::MOST_JOBS;
use crate::scenario::Submitter;

/// One job as a log has it. Times are from any origin, and amounts are over all its nodes.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct LoggedJob<'a> {
    /// Where a reader can find it.
    pub line: u64,
    pub submit: Option<Duration>,
    /// When it really started. That is used only to tell how large the cluster was.
    pub start: Option<Duration>,
    pub runtime: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub millicpus: u64,
    pub memory: Option<u64>,
    pub gpus: u64,
    /// 0 if the log does not say.
    pub nodes: u64,
    pub user: Option<&'a str>,
    pub group: Option<&'a str>,
    pub queue: Option<&'a str>,
    pub class: Option<&'a str>,
    pub qos: Option<&'a str>,
    pub app: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Size {
    millicpus: u64,
    memory: Option<u64>,
    gpus: u64,
    nodes: u64,
    time_limit: Option<Duration>,
}

#[derive(Debug)]
struct Entry {
    submit: Duration,
    start: Option<Duration>,
    runtime: Duration,
    size: Size,
    submitter: Arc<Submitter>,
}

/// Jobs to replay, and a count of those that cannot be.
#[derive(Debug, Default)]
pub struct Log {
    entries: Vec<Entry>,
    /// By the names that the log gives, joined. A large log has few that differ.
    submitters: FxHashMap<String, Arc<Submitter>>,
    /// For each cause: how many, and the line of the first.
    skipped: BTreeMap<&'static str, (u64, u64)>,
    notes: Vec<String>,
    /// The cluster's size, if the log says.
    stated_millicpus: Option<u64>,
    /// Its jobs are found by id, and not by line.
    is_history: bool,
}

impl Log {
    /// An empty log, for a server's own jobs.
    pub fn history() -> Self {
        Self { is_history: true, ..Self::default() }
    }

    /// Reads a log of whichever kind it is. `columns` names those of a table, if it is not empty.
    pub fn read(source: Source, columns: &[String]) -> Result<Self, Unreadable> {
        let sheet = match Sheet::find_header(&source, csv::SUBMIT) {
            _ if !columns.is_empty() => Sheet::named(source, columns, csv::SUBMIT),
            Some(header) => Sheet::below(source, header),
            None if swf::recognises(&source) => return swf::read(source),
            None => {
                return Err(source.place.fault(
                    "it is not a scenario, a log in the Standard Workload Format, or a table \
                     whose header has `submit`; --columns names the columns of a table",
                ));
            }
        };
        if sacct::recognises(&sheet.header) { sacct::read(sheet) } else { csv::read(sheet) }
    }

    /// Counts a job that cannot be replayed.
    pub fn skip(&mut self, cause: &'static str, line: u64) {
        self.skipped.entry(cause).or_insert((0, line)).0 += 1;
    }

    /// Takes a job, or counts it as skipped. Fails only when there are too many.
    pub fn add(&mut self, job: &LoggedJob) -> Result<(), String> {
        let skipped: u64 = self.skipped.values().map(|&(count, _)| count).sum();
        if self.entries.len() as u64 + skipped >= MOST_JOBS.into() {
            return Err(format!("a log may have at most {MOST_JOBS} jobs"));
        }
        match self.entry(job) {
            Ok(entry) => self.entries.push(entry),
            Err(cause) => self.skip(cause, job.line),
        }
        Ok(())
    }

    fn entry(&mut self, job: &LoggedJob) -> Result<Entry, &'static str> {
        let LoggedJob { millicpus, memory, gpus, nodes, .. } = *job;
        let positive = |span: Option<Duration>| span.filter(|span| !span.is_zero());
        let size = Size { millicpus, memory, gpus, nodes, time_limit: positive(job.time_limit) };
        Ok(Entry {
            submit: job.submit.ok_or("it has no time of submission")?,
            start: job.start,
            runtime: positive(job.runtime).ok_or("it has no run time")?,
            size: (millicpus > 0 || gpus > 0).then_some(size).ok_or("it has no processors")?,
            submitter: self
                .submitter(job)
                .ok_or("a name is too long, or has a character that is not allowed")?,
        })
    }

    fn submitter(&mut self, job: &LoggedJob) -> Option<Arc<Submitter>> {
        let (user, app) = (job.user.unwrap_or("unknown"), job.app.unwrap_or("default"));
        let optional = [job.group, job.class, job.qos];
        let [group, class, qos] = optional.map(Option::unwrap_or_default);
        let key = [user, app, group, class, qos, job.queue.unwrap_or_default()].join("\n");
        if let Some(known) = self.submitters.get(&key) {
            return Some(Arc::clone(known));
        }
        let mut names = optional.into_iter().flatten().chain([user, app]);
        names.try_for_each(|it| name::check("name", it)).ok()?;
        job.queue.map(name::check_queue).transpose().ok()?;
        let [group, class, qos] = optional.map(|name| name.map(str::to_owned));
        let (user, app) = (user.to_owned(), app.to_owned());
        let (queue, groups) =
            (job.queue.unwrap_or_default().to_owned(), Vec::from_iter(group.clone()));
        let owner = Owner { queue, user, app, group, class, qos, nice: false };
        Some(Arc::clone(
            self.submitters.entry(key).or_insert(Arc::new(Submitter { owner, groups })),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::{Log, LoggedJob};

    #[test]
    fn a_log_takes_jobs_up_to_its_limit() {
        let mut log = Log::default();
        log.skipped.insert("it has no run time", (19_999_999, 1));
        assert_eq!(log.add(&LoggedJob::default()), Ok(()));
        let refusal = log.add(&LoggedJob::default()).unwrap_err();
        assert_eq!(refusal, "a log may have at most 20000000 jobs");
    }
}
