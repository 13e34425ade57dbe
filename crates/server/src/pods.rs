//! What the scheduler and a back end for Kubernetes tell each other.
//!
//! A *unit* is a pod, or a group of pods that is placed all or none. Each is one job, which starts
//! once. The back end says how things are, and never assumes that an order has been carried out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use apportion_api::Failure;
use apportion_engine::Amounts;
use tokio::sync::mpsc;

use crate::handle::Handle;

/// A node of Kubernetes.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// Its name there.
    pub name: String,
    /// What it can allocate, less what the pods that are in no job have.
    pub capacity: Amounts,
    /// What a policy can name it by.
    pub labels: BTreeSet<String>,
    /// Why it takes no pods, if it does not.
    pub closure: Option<Closure>,
}

/// Why a node takes no pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the words of Kubernetes")]
pub enum Closure {
    Cordoned,
    NotReady,
    Deleted,
}

/// Which nodes will do, in whichever way is shorter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// Never empty.
    Only(BTreeSet<String>),
    /// Any other.
    AllBut(BTreeSet<String>),
}

impl Hosts {
    /// Whether this one will do.
    pub fn include(&self, node: &str) -> bool {
        match self {
            Self::Only(names) => names.contains(node),
            Self::AllBut(names) => !names.contains(node),
        }
    }
}

/// What a unit says of itself, beside its size. Each is as the option of `submit` with its name.
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "`submit` says what each means")]
pub struct Terms {
    /// A dot may stand for a slash.
    pub queue: Option<String>,
    pub app: Option<String>,
    pub class: Option<String>,
    pub qos: Option<String>,
    pub nice: bool,
    pub protect: bool,
    pub priority: i32,
    pub time: Option<Duration>,
    /// How long it wants between being told to stop and being killed.
    pub grace: Duration,
}

/// A unit, as a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    /// Its user.
    pub namespace: String,
    /// Of the pod or the group.
    pub name: String,
    /// How it is charged and treated.
    pub terms: Terms,
    /// What it needs on each node.
    pub part: Amounts,
    /// On how many.
    pub nodes: u32,
    /// Among which.
    pub hosts: Arc<Hosts>,
    /// If it runs: since when, in milliseconds since 1970.
    pub started_ms: Option<u64>,
    /// No two jobs on one node may have one of these in common.
    pub ports: BTreeSet<String>,
}

/// Room that a unit has been given.
#[derive(Clone, Debug, PartialEq)]
pub struct Booking {
    /// No two are the same.
    pub nodes: Vec<String>,
    /// What it has on each.
    pub part: Amounts,
}

/// One life of a unit. An order that crosses the news of its end is then not taken for the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The same after a restart.
    pub key: Arc<str>,
    /// 0 for one that was on the books when the link was made.
    pub life: u64,
}

/// From the back end.
#[derive(Debug)]
pub enum Report {
    /// A node is new, or has changed.
    Host(Host),
    /// The node of this name has been deleted.
    HostGone(String),
    /// A unit has changed.
    Unit(Ticket, News),
}

/// How a unit is.
#[derive(Debug)]
pub enum News {
    /// It is ready to be placed, on these terms from now on.
    Waits(Box<Work>),
    /// It is on these nodes, though it was given no room there.
    Runs(Box<Work>, Vec<String>),
    /// Its eviction was refused.
    Stays,
    /// None of its pods runs or will.
    Ended(End),
}

/// How a unit ended.
#[derive(Clone, Debug, PartialEq)]
pub enum End {
    /// With this code.
    Exited(i32),
    /// The kernel killed it.
    OutOfMemory,
    /// At its own deadline.
    TimeLimit,
    /// It was deleted, or can be placed no longer.
    Withdrawn,
    /// Its node turned it down or threw it out, for this cause.
    Rejected(String),
    /// It could not be bound, for this cause.
    NotBound(String),
}

/// From the scheduler, once it is on disk.
#[derive(Debug)]
pub enum Order {
    /// Bind its pods.
    Start(Booking),
    /// Evict them.
    Stop(Stop),
    /// Say on them why they wait.
    Explain {
        /// In words.
        text: String,
        /// A rule holds them back, and not only a lack of room.
        is_by_policy: bool,
    },
}

/// Why and how to stop a unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Stop {
    /// In words.
    pub cause: String,
    /// The longest that it may take.
    pub within: Duration,
    /// It is to make room, and may be refused.
    pub is_reclaim: bool,
    /// It is not to be run again.
    pub is_final: bool,
}

/// What is on the books when a link is made. Orders that still stand are then given again.
#[derive(Debug, Default)]
pub struct Books {
    /// The names of the nodes.
    pub hosts: Vec<String>,
    /// The keys of the units, each with its room if it has started.
    pub units: Vec<(Arc<str>, Option<Booking>)>,
}

/// They end when the scheduler has started afresh from its store. So must the back end then.
pub type Orders = mpsc::UnboundedReceiver<(Ticket, Order)>;

/// Takes reports to the scheduler.
#[derive(Clone, Debug)]
pub struct Link {
    pub(crate) scheduler: Handle,
    pub(crate) number: u64,
}

impl Link {
    /// No cycle comes between these. It returns once they are on disk.
    pub async fn report(self, reports: Vec<Report>) -> Result<(), Failure> {
        self.scheduler.write(move |it| it.hear_of_pods(self.number, reports)).await
    }
}
