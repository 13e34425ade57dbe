//! Work, as a driver describes it to the engine.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use crate::constraint::Constraint;
use crate::resources::Amounts;
use crate::time::Time;

/// A job or one task of an array. The driver gives out ids, in order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Jobs with consecutive ids, all of one submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobRange {
    /// The lowest id.
    pub first: JobId,
    /// How many; at least one.
    pub count: u32,
}

impl JobRange {
    /// The highest id.
    pub fn last(self) -> JobId {
        JobId(self.first.0 + u64::from(self.count) - 1)
    }

    /// Whether `job` is one of these.
    pub fn contains(self, job: JobId) -> bool {
        (self.first..=self.last()).contains(&job)
    }
}

impl From<JobId> for JobRange {
    fn from(first: JobId) -> Self {
        Self { first, count: 1 }
    }
}

/// To whom work is charged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// The queue's path, or empty for the root.
    pub queue: String,
    /// The user.
    pub user: String,
    /// The user's named stream of jobs.
    pub app: String,
    /// The user's primary Unix group.
    pub group: Option<String>,
    /// The job's class.
    pub class: Option<String>,
    /// Its quality of service.
    pub qos: Option<String>,
    /// It runs only in room that no other work wants, and is no part of its user's history.
    pub nice: bool,
}

/// What one job asks for. Amounts are per node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// Thousandths of a CPU.
    pub millicpus: u64,
    /// Bytes. With none, the job is booked its CPUs' part of its node's memory.
    pub memory: Option<u64>,
    /// GPUs.
    pub gpus: u64,
    /// The only model of GPU that will do.
    pub gpu_model: Option<String>,
    /// Resources that nodes declare, or that the cluster counts.
    pub custom: Amounts,
    /// How many nodes, which it gets together or not at all.
    pub nodes: u32,
    /// The only nodes that will do, unless it is empty.
    pub only_nodes: BTreeSet<String>,
    /// Nodes that will not.
    pub except_nodes: BTreeSet<String>,
    /// The labels that its nodes must have.
    pub constraint: Constraint,
    /// The longest it may run. The driver enforces this; the engine plans with it.
    pub time_limit: Option<Duration>,
    /// Never to be evicted.
    pub protected: bool,
}

impl Request {
    pub(crate) fn accepts(&self, node: &str) -> bool {
        (self.only_nodes.is_empty() || self.only_nodes.contains(node))
            && !self.except_nodes.contains(node)
    }
}

impl Default for Request {
    /// One CPU on one node.
    fn default() -> Self {
        Self {
            millicpus: crate::resources::MILLICPUS_PER_CPU,
            memory: None,
            gpus: 0,
            gpu_model: None,
            custom: Amounts::new(),
            nodes: 1,
            only_nodes: BTreeSet::new(),
            except_nodes: BTreeSet::new(),
            constraint: Constraint::default(),
            time_limit: None,
            protected: false,
        }
    }
}

/// One job, or an array of like jobs, which the engine keeps as one record.
#[derive(Clone, Debug)]
pub struct Submission {
    /// The jobs' ids.
    pub jobs: JobRange,
    /// Who is charged.
    pub owner: Owner,
    /// What each job asks for.
    pub request: Request,
    /// When the jobs began to wait.
    pub submitted: Time,
    /// Higher goes first, among the jobs of one app.
    pub priority: i32,
    /// The most that may run at once.
    pub throttle: Option<u32>,
    /// Jobs that must succeed first: each one task, or one whole submission, that has not ended.
    pub after: Vec<JobRange>,
    /// How long before it is killed the job wants its warning.
    pub notice: Duration,
}

impl Submission {
    /// Jobs with no priority, throttle, dependency or notice.
    pub fn new(jobs: JobRange, owner: Owner, request: Request, submitted: Time) -> Self {
        Self {
            jobs,
            owner,
            request,
            submitted,
            priority: 0,
            throttle: None,
            after: Vec::new(),
            notice: Duration::ZERO,
        }
    }
}
