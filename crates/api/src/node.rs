//! Between the server and an agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::job::Credentials;
use crate::keeper::{AttemptId, Holding, Notice, Order};
use crate::step::{StepAnswer, StepRequest};
use crate::view::Consumption;

/// How often an agent sends a [`Beat`].
pub const BEAT_PERIOD: Duration = Duration::from_secs(2);
/// Either side hangs up when it has heard nothing for this long.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(6);

/// All that an agent says as it connects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    /// What it offers.
    pub info: NodeInfo,
    /// As in its inventory.
    pub journal: Option<u64>,
    /// The same.
    pub epoch: u64,
    /// The same.
    pub lease_ms: Option<u64>,
    /// How it is.
    pub condition: Condition,
    /// Its first.
    pub beat: Beat,
}

/// What an agent says of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Unique in the cluster.
    pub name: String,
    /// Thousandths of a CPU, bytes and counts, by resource. Empty for one that runs no jobs.
    pub capacity: BTreeMap<String, u64>,
    /// The model of its GPUs.
    pub gpu_model: Option<String>,
    /// What constraints can ask for.
    pub labels: BTreeSet<String>,
    /// Whose jobs it runs.
    pub accepts: Accepts,
    /// The version of its agent.
    pub release: String,
    /// What it cannot enforce, in words.
    pub weaknesses: Vec<String>,
    /// A GPU counts as unused after this long.
    pub gpu_idle_after_ms: u64,
    /// When its certificate does, in milliseconds since 1970.
    pub certificate_expires_ms: Option<u64>,
}

/// Whose jobs an agent runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Accepts {
    /// Anyone's.
    #[default]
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

/// An agent's sign of life, which the server answers with an [`Echo`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    /// Milliseconds since the node started.
    pub uptime_ms: u64,
    /// Its time of day, which is only ever shown.
    pub clock_ms: u64,
}

/// The word of a server that has just checked that it is still in charge.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Echo {
    /// The beat's.
    pub uptime_ms: u64,
    /// The node's jobs may run for this long after the beat; with none, for ever.
    pub lease_ms: Option<u64>,
    /// The server's time of day.
    pub clock_ms: u64,
}

/// What an agent's checks last found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// Why its health check failed.
    pub unhealthy: Option<String>,
    /// By number. Empty where they cannot be watched.
    pub gpus: Vec<GpuReading>,
}

/// One look at one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuReading {
    /// How long it has done no work.
    pub idle_ms: u64,
    /// A process that computes on it, in words.
    pub process: Option<String>,
    /// Why it cannot be used.
    pub fault: Option<String>,
}

/// A node's certificate. Times are the server's, in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    /// X.509.
    pub bytes: ByteBuf,
    /// When to ask for the next.
    pub renew_ms: u64,
    /// When it is no longer taken.
    pub expires_ms: u64,
}

/// A machine's request to become a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Application {
    /// From its invitation.
    pub secret: ByteBuf,
    /// The name that it wants.
    pub name: String,
    /// Ed25519.
    pub public_key: ByteBuf,
}

/// From the server. One with a lower epoch than a node has seen was deposed, and is not obeyed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// First, and then after each beat.
    Echo {
        /// The server's.
        epoch: u64,
        /// The answer.
        echo: Echo,
    },
    /// For the keeper.
    Order {
        /// The server's.
        epoch: u64,
        /// What to do.
        order: Order,
    },
    /// Answer with [`FromAgent::Answer`].
    Ask {
        /// Comes back with the answer.
        ticket: u64,
        /// What is wanted.
        question: Question,
    },
    /// Add a line to a job's log.
    Remark(LogFile, String),
    /// Where the cluster's servers can be reached, standbys included.
    Servers(Vec<String>),
    /// The answer to [`FromAgent::Renew`].
    Certificate(Certificate),
    /// The node may not join.
    Refused(Refusal),
}

/// Why a node may not join.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It should try again.
    #[error("{0}")]
    ForNow(String),
    /// Not until someone has put this right.
    #[error("{0}")]
    ForGood(String),
    /// Its jobs run elsewhere, so it must stop any that it still has.
    #[error("it was removed from the cluster; `apportion node invite` lets it join again")]
    Removed,
}

/// To the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// After the first echo. Sent any sooner, it might be read after a later connection's.
    Inventory(Vec<Holding>),
    /// From the keeper.
    Notice(Notice),
    /// It is alive.
    Beat(Beat),
    /// What its checks have found.
    Condition(Condition),
    /// It wants a certificate for this public key.
    Renew(ByteBuf),
    /// To a [`ToAgent::Ask`].
    Answer {
        /// As it was asked.
        ticket: u64,
        /// The answer of the question's name, or what went wrong.
        result: Result<Answer, String>,
    },
}

/// A job's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogFile {
    /// As whom to open it.
    pub credentials: Credentials,
    /// Absolute, or else within the user's spare folder on the node.
    pub path: ByteBuf,
}

/// What a job needs of a node's files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Needs {
    /// To write this.
    pub log: LogFile,
    /// To enter this.
    pub directory: ByteBuf,
    /// To run one of these.
    pub programs: Vec<ByteBuf>,
}

/// What the server may ask a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Part of a log, from this byte.
    Log(LogFile, u64),
    /// Whether a job that another node could not launch would find here what it needs.
    Witness(Needs),
    /// The uid of each of these users.
    Accounts(Vec<String>),
    /// For the keeper.
    Step(StepRequest),
    /// What an attempt uses; also for the keeper.
    Consumption(AttemptId),
}

/// A node's answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each answers the question of its name")]
pub enum Answer {
    Log(LogChunk),
    Witness(bool),
    Accounts(Vec<Option<u32>>),
    Step(StepAnswer),
    Consumption(Option<Consumption>),
}

/// Part of a log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogChunk {
    /// Empty at the end of what there is.
    pub bytes: ByteBuf,
    /// Where to read next. A log that its job has cut short is read again from the start.
    pub next: u64,
    /// How long the whole log is.
    pub length: u64,
}
