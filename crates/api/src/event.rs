//! What happens in a cluster, in the order in which it was committed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One thing that happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Its number, which is one more than the last one's.
    pub id: u64,
    /// When, in seconds since 1970.
    pub at: f64,
    /// What.
    pub kind: EventKind,
    /// The job, or the first of several. In `submitted` and `updated`, an array's own id.
    pub job: Option<u64>,
    /// How many jobs it happened to. Their ids are consecutive.
    pub count: Option<u64>,
    /// The jobs' user, or the administrator.
    pub user: Option<String>,
    /// The node.
    pub node: Option<String>,
    /// What befell the node, or what the administrator did.
    pub text: Option<String>,
}

/// What happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    /// A job or an array was submitted.
    Submitted,
    /// It was changed while it waited.
    Updated,
    /// Jobs were held.
    Held,
    /// They were released.
    Released,
    /// A job started.
    Started,
    /// It was told to make way, and has its grace.
    Evicting,
    /// It stopped, and waits to run again.
    Requeued,
    /// It exited with 0.
    Succeeded,
    /// It ended in another way of its own, or at a limit.
    Failed,
    /// Jobs were cancelled.
    Cancelled,
    /// A node ceased to take jobs, or takes them again.
    Node,
    /// An administrator did something.
    Administered,
    /// Events up to this number are no longer kept, so list again whatever you follow.
    #[default]
    Gap,
}
