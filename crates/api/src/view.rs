//! What listings show. These are also the objects that `--json` prints.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

/// A quantity that is written without a fraction when it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 && self.0 >= 0.0 {
            serializer.serialize_u64(self.0 as u64)
        } else {
            serializer.serialize_f64(self.0)
        }
    }
}

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Waiting or held.
    #[default]
    Pending,
    /// On its nodes.
    Running,
    /// It exited with 0.
    Succeeded,
    /// It ended in any other way of its own, or at a limit.
    Failed,
    /// Someone cancelled it, or a job that it depended on did not succeed.
    Cancelled,
}

impl State {
    /// In the order of a job's life.
    pub const ALL: [Self; 5] =
        [Self::Pending, Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled];
    /// Those of a job that has yet to end.
    pub const LIVE: [Self; 2] = [Self::Pending, Self::Running];

    /// Whether the job is over for good.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        })
    }
}

/// A job or one task of an array. Times are seconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobRow {
    /// Its id.
    pub id: u64,
    /// The name that it was given. If none, its submitter sees the program's name here.
    pub name: String,
    /// Who is charged.
    pub user: String,
    /// That user's primary Unix group.
    pub group: Option<String>,
    /// The queue's path, or empty under the root.
    pub queue: String,
    /// The app.
    pub app: String,
    /// Where it is in its life.
    pub state: State,
    /// How often it has started.
    pub attempts: u32,
    /// Why it waits, is being stopped, or did not succeed.
    pub reason: Option<String>,
    /// While it waits, the kind of that reason, in a word for programs such as `held`.
    pub wait: Option<String>,
    /// Its exit code, or 128 plus the signal that killed it.
    pub exit_code: Option<i32>,
    /// The id of its array.
    pub array: Option<u64>,
    /// Its index in the array.
    pub index: Option<u64>,
    /// For a whole array, how far its tasks have got. Their ids follow the array's.
    pub tasks: Option<Progress>,
    /// CPUs on each node.
    pub cpus: Number,
    /// Its memory limit on each node, in bytes.
    pub memory: Option<u64>,
    /// GPUs on each node.
    pub gpus: u64,
    /// How many of its GPUs it has long left unused.
    pub unused_gpus: u32,
    /// How many nodes it asks for.
    pub node_count: u32,
    /// Its class.
    pub class: Option<String>,
    /// Its quality of service.
    pub qos: Option<String>,
    /// Its time limit.
    pub time_limit_s: Option<Number>,
    /// Where it runs or last ran.
    pub nodes: Vec<String>,
    /// Its priority within its app.
    pub priority: i32,
    /// The most of its array's tasks that may run at once.
    pub throttle: Option<u32>,
    /// What a front end noted on it.
    pub notes: BTreeMap<String, String>,
    /// How its last attempt ended, unless by its own exit: `signal`, `time_limit`, `out_of_memory` or `node`.
    pub ending: Option<String>,
    /// The CPU time of that attempt.
    pub cpu_s: Option<f64>,
    /// The most memory that it used, in bytes.
    pub peak_memory: Option<u64>,
    /// When it was submitted.
    pub submitted: f64,
    /// When it last started.
    pub started: Option<f64>,
    /// When it ended for good.
    pub ended: Option<f64>,
}

/// All that is shown of one job or array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobDetail {
    /// What a listing has.
    #[serde(flatten)]
    pub row: JobRow,
    /// Whom it runs as.
    pub submitter: String,
    /// Whether it runs only in room that no other work wants.
    pub nice: bool,
    /// The labels that its nodes must have, those that its queue asks for included.
    pub constraint: Option<String>,
    /// By what right it runs, while it does.
    pub tenure: Option<Tenure>,
    /// The model of GPU that it insists on.
    pub gpu_model: Option<String>,
    /// What else it asks of each node.
    pub resources: BTreeMap<String, u64>,
    /// Whether it is safe from eviction.
    pub protected: bool,
    /// It stands for a pod, or a group of pods.
    pub kubernetes: bool,
    /// The jobs that it depends on.
    pub after: Vec<u64>,
    /// Each start, oldest first.
    pub history: Vec<AttemptView>,
    /// Only for its submitter and administrators.
    pub private: Option<Private>,
}

/// By what right a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tenure {
    /// It is within its owner's due.
    Own,
    /// It is beyond it.
    Borrowed,
    /// It is in room that is reserved for a waiting job.
    Loan,
    /// It makes way for any other.
    Nice,
}

/// A node, as a policy sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRow {
    /// Its name.
    pub name: String,
    /// Thousandths of a CPU, bytes and counts, by resource.
    pub capacity: BTreeMap<String, u64>,
    /// The model of its GPUs.
    pub gpu_model: Option<String>,
    /// Its labels.
    pub labels: BTreeSet<String>,
}

/// What only a job's submitter and the administrators see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Private {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// The working directory.
    pub directory: String,
    /// Where its output goes.
    pub output: String,
    /// Where its standard error goes, if that is elsewhere.
    pub errors: Option<String>,
}

/// One start of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptView {
    /// Where.
    pub nodes: Vec<String>,
    /// When it started.
    pub started: f64,
    /// When it ended.
    pub ended: Option<f64>,
    /// How it ended, or why it is being stopped.
    pub outcome: Option<String>,
    /// The memory that it was booked on its first node, in bytes.
    pub booked_memory: u64,
    /// The most that it used, in bytes.
    pub peak_memory: Option<u64>,
    /// The CPU time that it used on all its nodes, once it has ended.
    pub cpu_s: Option<f64>,
}

/// What a running job uses, over all its nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Consumption {
    /// CPU time so far.
    pub cpu_s: f64,
    /// Resident memory now, in bytes.
    pub memory: u64,
}

/// How many of some jobs are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[expect(missing_docs, reason = "each field is the count of the state of its name")]
pub struct Progress {
    pub pending: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Progress {
    /// Each state with its count.
    pub fn by_state(self) -> impl Iterator<Item = (State, u64)> {
        let Self { pending, running, succeeded, failed, cancelled } = self;
        State::ALL.into_iter().zip([pending, running, succeeded, failed, cancelled])
    }

    /// Of these jobs and some others.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            pending: self.pending + other.pending,
            running: self.running + other.running,
            succeeded: self.succeeded + other.succeeded,
            failed: self.failed + other.failed,
            cancelled: self.cancelled + other.cancelled,
        }
    }

    /// How many are over for good.
    pub fn ended(self) -> u64 {
        self.succeeded + self.failed + self.cancelled
    }

    /// Whether all are.
    pub fn is_over(self) -> bool {
        self.ended() == self.total()
    }

    /// How many there are.
    pub fn total(self) -> u64 {
        self.pending + self.running + self.ended()
    }
}

/// One member of the share tree. Amounts are CPUs, bytes and counts, by resource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ShareRow {
    /// Names from the root down, joined by `/`.
    pub path: String,
    /// `queue`, `user` or `app`.
    pub kind: String,
    /// Its weight.
    pub weight: Number,
    /// Jobs that run in its subtree.
    pub running: u32,
    /// Jobs in its subtree that wait for room or for a limit.
    pub waiting: u64,
    /// What it holds.
    pub held: BTreeMap<String, Number>,
    /// What it would hold in a perfectly fair division.
    pub due: BTreeMap<String, Number>,
    /// What it is guaranteed, of the resources in which it is.
    pub guarantee: BTreeMap<String, Number>,
    /// The most that it may hold, of the resources in which there is a most.
    pub max: BTreeMap<String, Number>,
    /// `held` as a share of the cluster, from 0 to 1.
    pub held_share: f64,
    /// `due` in the same way.
    pub due_share: f64,
    /// `guarantee` in the same way.
    pub guarantee_share: f64,
    /// `max` in the same way, if it bounds a resource that is measured.
    pub max_share: Option<f64>,
    /// Decayed holdings over decayed capacity, from 0 to 1.
    pub usage: f64,
}

/// One decision of a cycle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum PlanStep {
    /// A job starts.
    Start {
        /// The job.
        job: u64,
        /// Where.
        nodes: Vec<String>,
    },
    /// A job must make way.
    Evict {
        /// The victim.
        job: u64,
        /// The job that gets the room.
        claimant: u64,
    },
}

impl JobRow {
    /// Whether it, or any of its tasks, is pending.
    pub fn waits(&self) -> bool {
        self.tasks.map_or(self.state == State::Pending, |it| it.pending > 0)
    }
}
