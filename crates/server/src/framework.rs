//! What passes between the server and a framework: a program that is offered room, and launches
//! tasks in it. Amounts are thousandths of a CPU, bytes and counts.

use std::time::Duration;

use apportion_api::NewJob;
use tokio::sync::mpsc;

/// A framework's request to be offered room.
#[derive(Clone, Debug, Default)]
pub struct Subscription {
    /// The id that it had, if it is coming back.
    pub id: Option<String>,
    /// Its app is named after this.
    pub name: String,
    /// With none, the policy chooses.
    pub queue: Option<String>,
    /// How long its tasks outlast its connection.
    pub failover: Duration,
    /// Whether it is offered GPUs.
    pub wants_gpus: bool,
    /// It wants no offers for now.
    pub is_suppressed: bool,
}

/// One connection of one framework.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamId {
    /// The framework's id.
    pub framework: String,
    /// The connection's.
    pub stream: String,
}

/// Where a framework's notices arrive. It closes when the framework is removed or replaced.
pub type Notices = mpsc::Receiver<Notice>;

/// Some room on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the resource of its name")]
pub struct Room {
    pub millicpus: u64,
    pub memory: u64,
    pub gpus: u64,
}

/// Room that is lent for a short time.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its id.
    pub id: String,
    /// Where.
    pub node: String,
    /// That node's labels.
    pub labels: Vec<String>,
    /// How much.
    pub room: Room,
}

/// A task that a framework launches.
#[derive(Clone, Debug)]
pub struct NewTask {
    /// The framework's name for it.
    pub id: String,
    /// The node that the framework means.
    pub node: Option<String>,
    /// What to run, or why its description is no good.
    pub job: Result<NewJob, String>,
}

/// What a framework asks.
#[derive(Clone, Debug)]
pub enum Call {
    /// Launch these tasks, if any, and give back the rest.
    Accept {
        /// The ids of the offers.
        offers: Vec<String>,
        /// The tasks.
        tasks: Vec<NewTask>,
        /// For how long the rest is not to be offered again.
        refusal: Duration,
    },
    /// It has work again; forget what it refused.
    Revive,
    /// It has none.
    Suppress,
    /// End this task.
    Kill(String),
    /// It has the update of this task that had this receipt.
    Acknowledge(String, [u8; 16]),
    /// Say how these tasks are; with none, all.
    Reconcile(Vec<String>),
    /// End all its tasks, and forget it.
    Teardown,
    /// Only check who calls.
    Nothing,
}

/// Why a call is not that of a framework's present connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Stranger {
    #[error("Framework cannot be found")]
    Unknown,
    #[error("The framework is another user's")]
    Foreign,
    #[error("Framework is not subscribed")]
    Disconnected,
    #[error(
        "The 'Mesos-Stream-Id' header is missing, or is not that of the framework's present connection"
    )]
    Stale,
}

/// How a task is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is being launched.
    Staging,
    /// It runs.
    Running,
    /// It exited with 0.
    Finished,
    /// It ended in another way of its own.
    Failed,
    /// It reached its time limit.
    OutOfTime,
    /// It passed its memory limit.
    OutOfMemory,
    /// It was cancelled.
    Killed,
    /// It was evicted.
    Preempted,
    /// It went with its node.
    Gone,
    /// It was not launched, because its description is no good.
    Invalid,
    /// It was not launched, because its offers are no longer good.
    Dropped,
    /// There is no such task.
    Unknown,
}

/// A framework's news of one task.
#[derive(Clone, Debug)]
pub struct Update {
    /// The framework's name for it.
    pub task: String,
    /// Its node.
    pub node: Option<String>,
    /// How it is.
    pub fate: Fate,
    /// The same in words.
    pub message: Option<String>,
    /// With one, the update is sent again until it is acknowledged.
    pub receipt: Option<[u8; 16]>,
    /// It answers [`Call::Reconcile`] or a [`Call::Kill`] of no task.
    pub was_asked_for: bool,
}

/// What a framework is told.
#[derive(Clone, Debug)]
pub enum Notice {
    /// It may launch tasks in these.
    Offers(Vec<Offer>),
    /// It may no longer in the one with this id.
    Rescind(String),
    /// This room of a task's is wanted back, and the task will be killed after so long.
    Reclaim(Offer, Duration),
    /// News of a task.
    Update(Update),
    /// It is the last notice, and says why.
    Error(String),
}
