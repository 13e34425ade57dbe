//! Faded usage, by which the engine shares.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    pub budget_repaid: u64,
    #[serde(default)]
    pub lags: Vec<Lag>,
}

/// How a user with jobs waiting has fared in one queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lag {
    pub queues: Vec<String>,
    pub user: String,
    /// In seconds of the whole cluster.
    pub owed: f64,
    pub last_moved: u64,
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
