//! Jobs as they were submitted.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Attempt;

/// A job or an array: all that scheduling and listing need.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub submitted: u64,
    pub submitter: String,
    pub user: String,
    #[serde(skip_serializing_if = "is_usual")]
    pub queue: String,
    pub app: String,
    #[serde(skip_serializing_if = "is_usual")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub qos: Option<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub nice: bool,
    /// As its submitter wrote it.
    #[serde(skip_serializing_if = "is_usual")]
    pub own_constraint: String,
    /// With its queue's.
    #[serde(skip_serializing_if = "is_usual")]
    pub constraint: String,
    #[serde(skip_serializing_if = "is_usual")]
    pub name: Option<String>,
    /// The last part of the program's path, which stands in for a name.
    pub program: String,
    pub millicpus: u64,
    #[serde(skip_serializing_if = "is_usual")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "is_usual")]
    pub gpus: u64,
    #[serde(skip_serializing_if = "is_usual")]
    pub gpu_model: Option<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub resources: BTreeMap<String, u64>,
    pub nodes: u32,
    /// As its submitter stated it.
    #[serde(skip_serializing_if = "is_usual")]
    pub own_time_limit_ms: Option<u64>,
    /// Or else as the policy gave it.
    #[serde(skip_serializing_if = "is_usual")]
    pub time_limit_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_usual")]
    pub priority: i32,
    #[serde(skip_serializing_if = "is_usual")]
    pub protect: bool,
    /// Rows and columns.
    #[serde(skip_serializing_if = "is_usual")]
    pub terminal: Option<(u16, u16)>,
    #[serde(skip_serializing_if = "is_usual")]
    pub notify: bool,
    /// The node that vouched for its submitter; with none, it came from the server's machine.
    #[serde(skip_serializing_if = "is_usual")]
    pub origin: Option<String>,
    /// A signal's number and its lead.
    #[serde(skip_serializing_if = "is_usual")]
    pub warning: Option<(i32, u64)>,
    /// Runs of start, count and step. Empty for a job that is not an array.
    #[serde(skip_serializing_if = "is_usual")]
    pub indexes: Vec<(u32, u32, u32)>,
    #[serde(skip_serializing_if = "is_usual")]
    pub throttle: Option<u32>,
    #[serde(skip_serializing_if = "is_usual")]
    pub after: Vec<u64>,
    #[serde(skip_serializing_if = "is_usual")]
    pub audience: Audience,
    #[serde(skip_serializing_if = "is_usual")]
    pub conditions: Vec<Vec<Condition>>,
    #[serde(skip_serializing_if = "is_usual")]
    pub only_nodes: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub except_nodes: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub notes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_usual")]
    pub once: bool,
    /// The key of the pod, or the group of pods, that it stands for.
    #[serde(skip_serializing_if = "is_usual")]
    pub pods: Option<String>,
    /// What it was before each update that came after some start, oldest first.
    #[serde(skip_serializing_if = "is_usual")]
    pub former: Vec<Job>,
}

/// Most of a job's fields are, and a listing need not then read them.
fn is_usual<T: Default + PartialEq>(field: &T) -> bool {
    *field == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    #[default]
    All,
    Script,
    Steps,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    Time(u64),
    Started(u64, u64),
    Ended(u64),
    Succeeded(u64),
    Failed(u64),
    Counterpart(u64),
}

impl Job {
    /// What it was when an attempt started.
    pub fn during(&self, attempt: &Attempt) -> &Self {
        self.former.get(attempt.revision as usize).unwrap_or(self)
    }
}

/// How many of a submission's jobs are in each state but waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

/// A stored job or array.
#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub id: u64,
    /// The ids of its jobs: its own, or for an array those that follow it.
    pub tasks: RangeInclusive<u64>,
    pub uid: u32,
    pub job: Job,
    pub counts: Counts,
}

impl Submission {
    pub(crate) fn new(id: u64, last: u64, uid: u32, job: Job) -> Self {
        Self { id, tasks: (id + 1).min(last)..=last, uid, job, counts: Counts::default() }
    }

    pub fn is_array(&self) -> bool {
        !self.job.indexes.is_empty()
    }

    /// The jobs that `id` names: all of them, or one task.
    pub fn select(&self, id: u64) -> RangeInclusive<u64> {
        if id == self.id { self.tasks.clone() } else { id..=id }
    }

    /// The task with this array index.
    pub fn task_at(&self, index: u64) -> Option<u64> {
        let mut first = *self.tasks.start();
        for &(start, count, step) in &self.job.indexes {
            let distance = index.checked_sub(start.into()).filter(|it| it % u64::from(step) == 0);
            match distance.map(|it| it / u64::from(step)).filter(|&it| it < count.into()) {
                Some(offset) => return Some(first + offset),
                None => first += u64::from(count),
            }
        }
        None
    }

    /// The array index of one of its tasks.
    pub fn index(&self, task: u64) -> Option<u64> {
        self.indexes_from(task).next().filter(|_| task >= *self.tasks.start())
    }

    /// The same, of this task and all that follow it.
    pub fn indexes_from(&self, task: u64) -> impl Iterator<Item = u64> {
        let mut passed = task.saturating_sub(*self.tasks.start());
        self.job.indexes.iter().flat_map(move |&(start, count, step)| {
            let offsets = passed..u64::from(count);
            passed = passed.saturating_sub(count.into());
            offsets.map(move |offset| u64::from(start) + offset * u64::from(step))
        })
    }
}

/// What a submission runs, and as whom.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub gid: u32,
    pub groups: Vec<u32>,
    pub arguments: Vec<ByteBuf>,
    pub directory: ByteBuf,
    pub output: Option<ByteBuf>,
    pub errors: Option<ByteBuf>,
    pub input: Option<ByteBuf>,
    pub append: bool,
    pub umask: u32,
    pub open_files: Option<u64>,
}

/// What is erased when a submission ends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets {
    pub environment: Vec<u8>,
    pub script: Option<Vec<u8>>,
}
