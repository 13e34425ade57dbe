//! What a keeper is told, by the server or by its agent, and what it reports.
//!
//! The server records an attempt before it orders the launch, and a keeper records it before it
//! spawns. The keeper holds on to an exit until it is told to forget it, which the server does
//! only once the exit is on its own disk. So after any crash the [`Inventory`] tells the server
//! exactly which launches never arrived, and no attempt runs twice.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::job::{Audience, Command, Credentials, Warning};
use crate::node::Echo;
use crate::step::{Attachment, StepAnswer, StepRequest};
use crate::view::Consumption;

/// When its lease ends, a node's jobs have this long between the signal and the kill.
pub const LEASE_GRACE_MS: u64 = 2000;

/// One start of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    /// The job.
    pub job: u64,
    /// From 1.
    pub number: u32,
}

/// From an agent to its keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// First on each connection.
    Setup(Setup),
    /// A server of this epoch is in contact.
    Echo(u64, Echo),
    /// The server's.
    Order(Order),
    /// Answer with [`FromKeeper::Step`] and this ticket.
    Step(u64, StepRequest),
    /// Answered by [`FromKeeper::Consumption`], with this ticket.
    Measure(u64, AttemptId),
}

/// From a keeper to its agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    /// First on each connection. Notices of how far each attempt has got follow.
    Inventory(Inventory),
    /// For the server.
    Notice(Notice),
    /// The answer for a ticket.
    Step(u64, Result<StepAnswer, String>),
    /// What an attempt uses, if it runs here.
    Consumption(u64, Option<Consumption>),
    /// It is stopping every job, and will launch no more.
    Evacuating,
}

/// What a node's own administrator has chosen for its jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The node's name.
    pub node: String,
    /// A program to run before each job.
    pub before_job: Option<PathBuf>,
    /// A program to run after each.
    pub after_job: Option<PathBuf>,
    /// Where their scratch folders are made.
    pub scratch: PathBuf,
    /// The state folder, by whose socket its jobs reach the server.
    pub state: PathBuf,
    /// Where each user has a folder for jobs whose own the node lacks.
    pub spare: PathBuf,
    /// By number.
    pub gpus: Vec<Gpu>,
    /// The devices of the machine's other GPUs, which are closed to every job.
    pub unoffered: Vec<(u32, u32)>,
}

/// One of a node's GPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    /// If NVIDIA's library knows it.
    pub uuid: Option<String>,
    /// The major and minor numbers of its device, if that can be closed to other jobs.
    pub device: Option<(u32, u32)>,
}

/// All that a keeper has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// Every attempt that it has not been told to forget.
    pub attempts: Vec<Holding>,
    /// Tells its journal from any other, which would know nothing of these attempts.
    pub journal: Option<u64>,
    /// The highest that it has seen.
    pub epoch: u64,
    /// The length of the lease that it holds itself to.
    pub lease_ms: Option<u64>,
    /// Its version.
    pub release: String,
}

/// An attempt in an inventory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    /// Which.
    pub attempt: AttemptId,
    /// The node's part in it.
    pub place: Place,
    /// Only its exit is left.
    pub is_over: bool,
}

/// A node's part in an attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Its position among the attempt's nodes. The command runs on the one with 0.
    pub rank: u32,
    /// The numbers of the attempt's GPUs there.
    pub gpus: Vec<u32>,
}

/// What the server tells a keeper. Each is safe to repeat.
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
    /// Send some of its processes this signal.
    Signal(AttemptId, i32, Audience),
}

/// All that a keeper needs to start an attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// Which.
    pub attempt: AttemptId,
    /// This node's part in it.
    pub place: Place,
    /// As whom.
    pub credentials: Credentials,
    /// That user's name, with which the node's own accounts must agree.
    pub user: String,
    /// Whether they could disagree, since the job may have come from another machine.
    pub check_account: bool,
    /// What.
    pub command: Arc<Command>,
    /// Set on top of the command's environment.
    pub variables: Vec<(String, String)>,
    /// The log: absolute, or else within the user's spare folder.
    pub output: ByteBuf,
    /// The same for standard error, if it goes elsewhere.
    pub errors: Option<ByteBuf>,
    /// The same for standard input.
    pub input: Option<ByteBuf>,
    /// A client that takes the log's place.
    pub attachment: Option<Attachment>,
    /// If the node lacks the command's directory, run in the user's spare folder.
    pub may_relocate: bool,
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

/// Why an attempt was stopped. The first cause stands, unless it is then cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    /// Its part on another node has ended.
    PeerEnded,
    /// The node was out of contact for longer than its lease.
    LeaseEnded,
    /// To make way.
    Evicted,
    /// It is to run again, and needs no more warning.
    Requeued,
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
    /// It now holds itself to a lease of this length, and has that on disk.
    Leased(Option<u64>),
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
    /// The CPU time of its processes, if that is known.
    pub cpu_ms: Option<u64>,
    /// How long it ran. The node's clock is not trusted to say when.
    pub elapsed_ms: Option<u64>,
    /// Whether a file of its log's name is its log.
    pub opened_log: bool,
    /// Whether it had GPUs, on which it may have left something behind.
    pub had_gpus: bool,
}

impl Exit {
    /// The exit of an attempt of which nothing is known but its status.
    pub fn without_running(status: Status) -> Self {
        Self {
            status,
            stopped: None,
            peak_memory: None,
            cpu_ms: None,
            elapsed_ms: None,
            opened_log: false,
            had_gpus: false,
        }
    }
}

/// What became of an attempt's first process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// It exited with this code.
    Exited(i32),
    /// This signal killed it.
    Signalled(i32),
    /// It could not be started.
    NotLaunched(Obstacle, String),
    /// The keeper that was its parent died, and the code with it.
    Unknown,
    /// The node restarted under it.
    Rebooted,
}

impl Status {
    /// As a shell would give it.
    pub fn code(&self) -> Option<i32> {
        match *self {
            Self::Exited(code) => Some(code),
            Self::Signalled(signal) => Some(signal.saturating_add(128)),
            Self::NotLaunched(..) => Some(127),
            Self::Unknown | Self::Rebooted => None,
        }
    }
}

/// What kept an attempt from starting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// Something that no job can cause.
    Node,
    /// The node lacks the job's directory.
    Directory,
    /// Its other files, which may be missing everywhere or only on this node.
    Files,
    /// Something that another node would not cure, or that must not go unnoticed.
    Job,
}
