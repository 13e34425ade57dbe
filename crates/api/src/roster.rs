//! The cluster's nodes, as they are listed and administered.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use utoipa::ToSchema;

use crate::view::Number;

/// For whom a node may vouch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Trust {
    /// Users who have a job running on it.
    Jobs,
    /// Any ordinary user.
    Users,
    /// Anyone, with an administrator's powers if they have them.
    Admins,
}

impl fmt::Display for Trust {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Jobs => "jobs",
            Self::Users => "users",
            Self::Admins => "admins",
        })
    }
}

/// An administrator's order to let machines join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// The SHA-256 of a secret that the client chose.
    pub digest: ByteBuf,
    /// How long it can be used.
    pub lifetime_ms: u64,
    /// By how many.
    pub uses: u32,
    /// For whom they may vouch.
    pub trust: Trust,
}

/// What an administrator can do to nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeAction {
    /// Start nothing more there.
    Drain {
        /// Also send its running jobs back to wait.
        evict: bool,
    },
    /// Undo a drain, or give a failing node its next chance now.
    Resume,
    /// Forget it, and take its jobs for dead.
    Remove,
    /// Take its certificate no more.
    Revoke,
    /// Change for whom it may vouch.
    Trust(Trust),
}

/// Whether a node takes jobs, and if not the first cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    /// It takes jobs.
    Up,
    /// It only lets people in.
    Login,
    /// Its certificate is no longer taken.
    Revoked,
    /// Its agent is out of contact.
    Unreachable,
    /// It takes no more, and still has some.
    Draining,
    /// It takes no more, and has none.
    Drained,
    /// Its health check fails.
    Unhealthy,
    /// It could not launch jobs, and is set aside for a while.
    Failing,
    /// It runs jobs that a restored backup knows nothing of.
    Occupied,
}

impl NodeState {
    /// Every one.
    pub const ALL: [Self; 9] = [
        Self::Up,
        Self::Login,
        Self::Revoked,
        Self::Unreachable,
        Self::Draining,
        Self::Drained,
        Self::Unhealthy,
        Self::Failing,
        Self::Occupied,
    ];
}

impl fmt::Display for NodeState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One node. Amounts are CPUs, bytes and counts, and times are seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    /// Its name.
    pub name: String,
    /// Whether it takes jobs.
    pub state: NodeState,
    /// Every cause why not, and why any GPU is withheld.
    pub reason: Option<String>,
    /// What it offers.
    pub capacity: BTreeMap<String, Number>,
    /// What its jobs are booked.
    pub used: BTreeMap<String, Number>,
    /// The jobs that run there.
    pub jobs: Vec<u64>,
    /// The CPUs that each user's jobs are booked there.
    pub occupants: BTreeMap<String, Number>,
    /// The model of its GPUs.
    pub gpu_model: Option<String>,
    /// The numbers of those that a job holds and does not use.
    pub unused_gpus: Vec<u32>,
    /// The numbers of those that no job is given.
    pub withheld_gpus: Vec<u32>,
    /// Its labels.
    pub labels: BTreeSet<String>,
    /// For whom it may vouch. `None` on the server's own machine.
    pub trust: Option<Trust>,
    /// What its agent says, while it is in contact.
    pub agent: Option<AgentStatus>,
}

/// An agent that is in contact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AgentStatus {
    /// Its version.
    pub release: String,
    /// How far its clock is ahead of the server's.
    pub clock_offset_s: f64,
    /// What it cannot enforce.
    pub weaknesses: Vec<String>,
    /// When its certificate does.
    pub certificate_expires: Option<f64>,
}

/// One thing that `doctor` looked at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Diagnosis {
    /// Such as `clocks`.
    pub check: String,
    /// What is wrong, each with what to do.
    pub faults: Vec<String>,
}
