//! What administrators change at run time, beside the policy file, and the listings of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::roster::NodeAction;
use crate::view::Number;

/// One act of an administrator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Administration {
    /// Changes someone's history, their settings, or both.
    Usage(UsageOrder),
    /// Keeps a node, or part of one, for a queue.
    SetAside(SetAside),
    /// Undoes that, for one node or for all of the queue's.
    GiveBack {
        /// The queue.
        queue: String,
        /// The node.
        node: Option<String>,
    },
    /// Plans maintenance.
    AddMaintenance {
        /// When it begins, in milliseconds since 1970.
        start_ms: u64,
        /// How long it lasts.
        length_ms: u64,
        /// What it is for.
        reason: Option<String>,
        /// Where; with none, everywhere.
        nodes: Vec<String>,
    },
    /// Calls off the maintenance with this number.
    RemoveMaintenance(u64),
    /// Acts on nodes: on all of them, or on none.
    Nodes {
        /// Which.
        names: Vec<String>,
        /// What to do.
        action: NodeAction,
        /// Why.
        reason: Option<String>,
    },
}

/// What to do to someone's history and settings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UsageOrder {
    /// `bob`, `physics/bob`, `queue:Q`, `group:G`, `class:C`, `qos:Q`, or `*` for everyone.
    pub who: String,
    /// What to do to the history.
    pub change: Option<UsageChange>,
    /// New values. `None` goes back to the policy file's.
    pub settings: Vec<(UserSetting, Option<f64>)>,
    /// The new values last only this long.
    pub lease_ms: Option<u64>,
}

/// A change of history. A level is a percentage such as `10%`, or a real priority.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum UsageChange {
    /// To this level.
    Set(String),
    /// By this level, of either sign.
    Add(String),
    /// By this factor.
    Scale(f64),
}

/// A setting of a user that can be changed without the policy file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UserSetting {
    /// Their priority factor.
    Factor,
    /// Their guarantee, in CPUs.
    Floor,
    /// Their maximum, in CPUs.
    Ceiling,
}

/// Room that is kept for a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetAside {
    /// The queue.
    pub queue: String,
    /// The node.
    pub node: String,
    /// Thousandths of a CPU, bytes and counts. With none, the whole node.
    pub part: BTreeMap<String, u64>,
}

/// Room that is kept for a queue, as it is listed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SetAsideRow {
    /// The queue.
    pub queue: String,
    /// The node, unless it is every node with a label.
    pub node: Option<String>,
    /// That label.
    pub label: Option<String>,
    /// CPUs, bytes and counts. With none, the whole of each node.
    pub part: BTreeMap<String, Number>,
    /// Whether the policy file states it, and not a command.
    pub in_policy: bool,
}

/// Maintenance that is planned or under way. Times are seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MaintenanceRow {
    /// Its number.
    pub id: u64,
    /// When it begins.
    pub start: f64,
    /// When it is over.
    pub end: f64,
    /// What it is for.
    pub reason: Option<String>,
    /// Where; with none, everywhere.
    pub nodes: Vec<String>,
}

/// Someone's history, and the settings that go with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    /// As `usage set` takes it.
    pub who: String,
    /// Faded holdings over faded capacity, from 0 to 1.
    pub usage: f64,
    /// The usage that its jobs' priority steers it to, as the policy writes it.
    pub target: Option<String>,
    /// For a user: faded holdings in CPUs or units of billing, at least a half.
    pub real_priority: Option<f64>,
    /// Their factor.
    pub factor: Option<Number>,
    /// The product of the two. Lower is better.
    pub effective_priority: Option<f64>,
    /// Their place by Fair Tree, from 1 down to nearly 0.
    pub tree_rank: Option<f64>,
    /// Their guarantee in CPUs.
    pub floor: Option<Number>,
    /// Their maximum in CPUs.
    pub ceiling: Option<Number>,
    /// When a setting of theirs next goes back to what it was, in seconds since 1970.
    pub lease_ends: Option<f64>,
}

/// Something that an administrator did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditRow {
    /// Its number, which rises.
    pub id: u64,
    /// When, in seconds since 1970.
    pub at: f64,
    /// Who.
    pub user: String,
    /// What.
    pub action: String,
}

/// What a policy would change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// What its author should know.
    pub warnings: Vec<String>,
    /// The members whose dues would differ.
    pub dues: Vec<DueChange>,
    /// The jobs that would be evicted within the time that reclaim takes.
    pub evictions: Vec<ComingEviction>,
}

/// A member's due under two policies. Amounts are CPUs, bytes and counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DueChange {
    /// Its path.
    pub path: String,
    /// Under the one in force.
    pub before: BTreeMap<String, Number>,
    /// Under the new one.
    pub after: BTreeMap<String, Number>,
}

/// An eviction that is foreseen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ComingEviction {
    /// The victim.
    pub job: u64,
    /// The path of its user.
    pub user: String,
    /// The job that would get the room.
    pub claimant: u64,
    /// The path of its user.
    pub claimant_user: String,
    /// Whether the policy in force would evict the victim too.
    pub anyway: bool,
}
