//! What administrators have ordered and done.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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

/// The state was restored from a backup, and has yet to be squared with what the nodes run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    /// When the backup was made.
    pub backed_up: u64,
    /// The lowest id that is surely new.
    pub first_id: u64,
}
