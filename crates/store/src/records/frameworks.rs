//! Frameworks and their tasks.

use serde::{Deserialize, Serialize};

use super::Job;

/// A program that is offered room, and launches tasks in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Framework {
    pub id: String,
    pub uid: u32,
    /// Whose its tasks are, and what the policy adds to each.
    pub model: Job,
    /// How long its tasks outlast its connection.
    pub failover_ms: u64,
    pub wants_gpus: bool,
}

/// A job whose framework has yet to acknowledge its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameworkTask {
    pub framework: String,
    /// The framework's name for it.
    pub id: String,
    pub node: String,
}
