//! What is kept on disk. These types change only in ways that can still read what was stored, so
//! they share nothing with the engine's or the wire's. Times are milliseconds since 1970.

#![expect(missing_docs, reason = "most fields are those of the same name in the API")]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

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
        let mut offset = task.checked_sub(*self.tasks.start())?;
        for &(start, count, step) in &self.job.indexes {
            match offset.checked_sub(count.into()) {
                Some(rest) => offset = rest,
                None => return Some(u64::from(start) + offset * u64::from(step)),
            }
        }
        None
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub capacity: BTreeMap<String, u64>,
    pub gpu_model: Option<String>,
    pub labels: BTreeSet<String>,
    pub accepts: Accepts,
    /// With none, its agent is on the server's machine.
    pub enrolment: Option<Enrolment>,
    /// That of its keeper.
    pub journal: Option<u64>,
    /// The longest that its jobs can outlast a loss of contact; with none, for ever.
    pub lease_ms: Option<u64>,
    pub drain: Option<Decree>,
    pub revocation: Option<Decree>,
    /// It is kept only so that its agent can be told.
    pub removed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Accepts {
    #[default]
    Everyone,
    AllButRoot,
    Only(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    /// In each of its certificates.
    pub id: [u8; 16],
    /// Of the secret and the key that it applied with, so that it can safely apply twice.
    pub application: ByteBuf,
    pub trust: Trust,
}

/// Who ordered something of a node, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decree {
    pub by: String,
    pub reason: Option<String>,
}

/// By resource: the average under a half-life, or each window's total, newest first.
pub type History = Vec<BTreeMap<String, f64>>;

/// Faded usage at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub at: u64,
    pub fading: Fading,
    pub capacity: History,
    pub coverage: History,
    pub members: Vec<MemberUsage>,
    /// The kind (`group`, `class` or `qos`) and the name of each.
    pub tags: Vec<(String, String, History)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Fading {
    #[default]
    Off,
    HalfLife {
        ms: u64,
    },
    Windows {
        length_ms: u64,
        count: u32,
        decay: f64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberUsage {
    pub queues: Vec<String>,
    pub user: Option<String>,
    pub app: Option<String>,
    pub history: History,
}

/// What administrators have added to the policy file by commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amendments {
    /// A later one overrides an earlier one.
    pub overrides: Vec<Override>,
    pub set_aside: Vec<SetAside>,
    pub maintenance: Vec<Maintenance>,
    /// The last number given to maintenance.
    pub maintenance_count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// `*` is everyone.
    pub user: String,
    pub setting: UserSetting,
    pub value: f64,
    pub until: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UserSetting {
    Factor,
    Floor,
    Ceiling,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAside {
    pub queue: String,
    pub node: String,
    /// With none, the whole node.
    pub part: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Maintenance {
    pub id: u64,
    pub start: u64,
    pub end: u64,
    pub reason: Option<String>,
    /// With none, every node.
    pub nodes: Vec<String>,
}

/// Something that an administrator did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Act {
    pub at: u64,
    pub user: String,
    pub text: String,
}

/// A token with which machines may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    /// Of its secret.
    pub digest: ByteBuf,
    pub by: String,
    pub expires: u64,
    pub uses_left: u32,
    pub trust: Trust,
}

/// For whom a node may vouch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trust {
    Jobs,
    Users,
    Admins,
}

/// The state was restored from a backup, and has yet to be squared with what the nodes run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    /// When the backup was made.
    pub backed_up: u64,
    /// The lowest id that is surely new.
    pub first_id: u64,
}

/// What lets a program act as a user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    /// Of its secret.
    pub digest: ByteBuf,
    pub name: String,
    /// The name of the account, if it has one.
    pub account: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub has_powers: bool,
    /// The node that vouched for its maker, and that node's enrolment.
    pub origin: Option<(String, [u8; 16])>,
    /// The token with which it was made.
    pub parent: Option<String>,
    pub read_only: bool,
    pub made: u64,
    pub expires: Option<u64>,
}

/// One user's work in one queue on one day. Amounts are the engine's, times seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub held: BTreeMap<String, f64>,
    /// Of the attempts whose use was measured: what they were booked, and what they used.
    pub cpu: (f64, f64),
    /// The same, at their peak.
    pub memory: (f64, f64),
    /// The CPUs held by attempts that had to run again.
    pub lost: f64,
    /// First starts, and the waits for them.
    pub started: u64,
    pub waited: f64,
    pub longest_wait: f64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub evictions: u64,
}

/// Shares of the cluster, each times the part of a period for which it lasted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// When the latest look at them was.
    pub until: u64,
    /// By path, a queue's ending with a slash: held and due by the measure, CPUs held, and GPUs held.
    pub members: BTreeMap<String, [f32; 4]>,
    /// Held, by resource.
    pub resources: BTreeMap<String, f32>,
}

/// Something that happened, and when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event(pub u64, pub Happening);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Happening {
    /// To so many jobs from this id, of this user.
    Jobs(Change, u64, u64, String),
    /// To this node, in these words.
    Node(String, String),
    /// This administrator did this.
    Act(String, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Submitted,
    Updated,
    Held,
    Released,
    Started,
    Evicting,
    Requeued,
    Succeeded,
    Failed,
    Cancelled,
}

/// A job was told to make way for another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eviction {
    pub at: u64,
    pub job: u64,
    pub user: String,
    pub started: u64,
    pub claimant: u64,
}

/// A program that is offered room, and launches tasks in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Framework {
    pub id: String,
    pub uid: u32,
    /// Whose its tasks are, and what the policy adds to each.
    pub model: Job,
    /// How long its tasks outlast its connection.
    pub failover_ms: u64,
    pub wants_gpus: bool,
}

/// A job whose framework has yet to acknowledge its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameworkTask {
    pub framework: String,
    /// The framework's name for it.
    pub id: String,
    pub node: String,
}
