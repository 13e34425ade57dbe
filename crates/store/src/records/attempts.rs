//! What has befallen jobs: their starts, ends and cancellations.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// One start of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub started: u64,
    /// How many former versions its job had then.
    pub revision: u32,
    /// Each node's name, and the job's GPUs there. The command runs on the first.
    pub nodes: Vec<(String, Vec<u32>)>,
    pub booked_memory: u64,
    /// Its first node lacks its directory, so it runs in its user's spare folder there.
    pub relocated: bool,
    /// Those of its nodes that have been removed. Whatever joins under such a name has no part in it.
    pub removed_nodes: Vec<String>,
    /// It runs again however it ends, unless it is cancelled.
    pub must_run_again: bool,
    pub stop: Option<Stop>,
    pub end: Option<End>,
}

/// The server's order to stop an attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub grace_ms: u64,
    pub cause: StopCause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StopCause {
    Evicted { claimant: u64, loan: bool },
    Drained { by: String },
    Requeued { by: String },
    Cancelled { by: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at: u64,
    pub ending: Ending,
    /// The exit code, or 128 plus the signal.
    pub exit_code: Option<i32>,
    pub peak_memory: Option<u64>,
    /// Over all its nodes.
    pub cpu_ms: Option<u64>,
    pub opened_log: bool,
}

/// Why an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    NotLaunched(String),
    TimeLimit,
    OutOfMemory,
    /// The keeper died, and the exit code with it.
    Unknown,
    Cancelled,
    Evicted,
    Requeued,
    Rebooted,
    /// This node could not launch it, through no fault of the job's.
    NodeFault(String, String),
    /// This node was out of contact for longer than its lease.
    LeaseEnded(String),
    /// This node was removed.
    NodeRemoved(String),
    /// The process that kept its place on this node was killed.
    PeerEnded(String),
    /// It ended between a backup and its restore.
    Unrecorded,
}

/// What an attempt's end means for its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Succeeded,
    Failed,
    Cancelled,
    Requeued,
}

impl Ending {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Exited(0) => Verdict::Succeeded,
            Self::Cancelled => Verdict::Cancelled,
            Self::Evicted
            | Self::Requeued
            | Self::Rebooted
            | Self::NodeFault(..)
            | Self::LeaseEnded(_)
            | Self::NodeRemoved(_)
            | Self::Unrecorded => Verdict::Requeued,
            _ => Verdict::Failed,
        }
    }
}

/// Jobs were cancelled while they were not running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cancellation {
    pub at: u64,
    pub cause: CancellationCause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CancellationCause {
    By(String),
    Dependency(u64),
    /// What it waited for can no longer come about.
    Conditions,
    /// It was stopped, and may not start twice.
    Once,
}

/// All that has happened to some jobs of one submission.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Course {
    /// By job, oldest first.
    pub attempts: BTreeMap<u64, Vec<Attempt>>,
    /// In order of id.
    pub cancellations: Vec<(RangeInclusive<u64>, Cancellation)>,
}

impl Course {
    pub fn attempts_of(&self, job: u64) -> &[Attempt] {
        self.attempts.get(&job).map_or(&[], Vec::as_slice)
    }

    /// What the last thing to befall a job meant. `None` if it has never run, or is running.
    pub fn verdict_of(&self, job: u64) -> Option<Verdict> {
        let by_attempt = || Some(self.attempts_of(job).last()?.end.as_ref()?.ending.verdict());
        self.cancellation_of(job).map(|_| Verdict::Cancelled).or_else(by_attempt)
    }

    pub fn cancellation_of(&self, job: u64) -> Option<&Cancellation> {
        let next = self.cancellations.partition_point(|(jobs, _)| *jobs.end() < job);
        self.cancellations.get(next).filter(|(jobs, _)| jobs.contains(&job)).map(|(_, it)| it)
    }
}
