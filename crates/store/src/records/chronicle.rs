//! What is kept for reports and for those who watch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
