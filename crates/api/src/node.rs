//! Between the server and an agent, and between an agent and its keeper.
//!
//! The server records an attempt before it orders the launch, and a keeper records it before it
//! spawns. The keeper holds on to an exit until it is told to forget it, which the server does
//! only once the exit is on its own disk. So after any crash the [`Notice::Inventory`] tells the
//! server exactly which launches never arrived, and no attempt runs twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::job::{Command, Credentials, Warning};

/// What an agent says of its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Unique in the cluster.
    pub name: String,
    /// Thousandths of a CPU, bytes and counts, by resource.
    pub capacity: BTreeMap<String, u64>,
    /// The model of its GPUs.
    pub gpu_model: Option<String>,
    /// What constraints can ask for.
    pub labels: BTreeSet<String>,
    /// Whose jobs it runs.
    pub accepts: Accepts,
}

/// Whose jobs an agent runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accepts {
    /// Anyone's.
    Everyone,
    /// Anyone's but root's.
    AllButRoot,
    /// Only this uid's, since it cannot become another.
    Only(u32),
}

impl Accepts {
    /// Whether it runs this user's jobs.
    pub fn includes(self, uid: u32) -> bool {
        match self {
            Self::Everyone => true,
            Self::AllButRoot => uid != 0,
            Self::Only(only) => uid == only,
        }
    }
}

/// One start of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    /// The job.
    pub job: u64,
    /// From 1.
    pub number: u32,
}

/// From the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// For the keeper.
    Order(Order),
    /// Read a file as a job's user, and answer with [`FromAgent::Log`].
    ReadLog {
        /// Comes back with the answer.
        ticket: u64,
        /// As whom.
        credentials: Credentials,
        /// The file.
        path: ByteBuf,
        /// The byte to start from.
        offset: u64,
    },
    /// The node may not join, for this reason.
    Refused(String),
}

/// To the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// From the keeper.
    Notice(Notice),
    /// What a [`ToAgent::ReadLog`] found.
    Log {
        /// As it was asked.
        ticket: u64,
        /// Some bytes, or what went wrong.
        result: Result<LogChunk, String>,
    },
}

/// Part of a log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogChunk {
    /// Empty at the end of what there is.
    pub bytes: ByteBuf,
    /// Where to read next. A log that its job has cut short is read again from the start.
    pub next: u64,
}

/// What a keeper is told. Each is safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Start an attempt.
    Launch(Box<Launch>),
    /// Warn an attempt, and kill what is left of it after the grace.
    Stop {
        /// Which.
        attempt: AttemptId,
        /// Why.
        cause: StopCause,
        /// How long it has.
        grace_ms: u64,
    },
    /// The server has the attempt's exit on disk.
    Forget(AttemptId),
}

/// All that a keeper needs to start an attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// Which.
    pub attempt: AttemptId,
    /// As whom.
    pub credentials: Credentials,
    /// What.
    pub command: Arc<Command>,
    /// Set on top of the command's environment.
    pub variables: Vec<(String, String)>,
    /// The log's full path.
    pub output: ByteBuf,
    /// Empty the log first.
    pub truncate: bool,
    /// Its weight in CPU time.
    pub millicpus: u64,
    /// What it is booked, in bytes.
    pub memory: u64,
    /// Whether using more than that kills it.
    pub memory_is_limit: bool,
    /// Its time limit.
    pub time_limit_ms: Option<u64>,
    /// How long it has after the signal at its time limit.
    pub limit_grace_ms: u64,
    /// Its own warning.
    pub warning: Option<Warning>,
}

/// Why an attempt was stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StopCause {
    /// To make way. A later cause in this list overrides an earlier one.
    Evicted,
    /// Its time was up.
    TimeLimit,
    /// It used more memory than it could have.
    OutOfMemory,
    /// Someone cancelled it.
    Cancelled,
}

/// What a keeper reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// First on each connection: every attempt that it has not been told to forget. Notices of how
    /// far each has got follow.
    Inventory(Vec<AttemptId>),
    /// The attempt's log is open. Not sent for one that ends at once.
    Started(AttemptId),
    /// Nothing of the attempt is left.
    Ended(AttemptId, Exit),
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// What became of its first process.
    pub status: Status,
    /// Why it was stopped, if it was before it ended by itself.
    pub stopped: Option<StopCause>,
    /// The most memory that it used, in bytes.
    pub peak_memory: Option<u64>,
    /// How long it ran. The node's clock is not trusted to say when.
    pub elapsed_ms: Option<u64>,
    /// Whether a file of its log's name is its log.
    pub opened_log: bool,
}

impl Exit {
    /// The exit of an attempt of which nothing is known but its status.
    pub fn without_running(status: Status) -> Self {
        Self { status, stopped: None, peak_memory: None, elapsed_ms: None, opened_log: false }
    }
}

/// What became of an attempt's first process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// It exited with this code.
    Exited(i32),
    /// This signal killed it.
    Signalled(i32),
    /// It could not be started, for this reason.
    NotLaunched(String),
    /// The keeper that was its parent died, and the code with it.
    Unknown,
    /// The node restarted under it.
    Rebooted,
}
