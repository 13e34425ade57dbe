//! Every scheduling decision that Apportion makes.
//!
//! The [`Engine`] has no I/O, clock, threads or dependence on hash order. A driver tells it what
//! happened and when, calls [`Engine::cycle`], carries out the [`Effect`]s, and comes back no
//! later than [`Engine::next_wakeup`]. The server, the simulator and the tests are all drivers.

mod admission;
mod ageing;
mod allocation;
mod audit;
mod backlog;
mod cluster;
mod cycle;
mod dependencies;
mod dues;
mod engine;
mod headroom;
mod history;
mod job;
mod limits;
mod order;
mod policy;
mod report;
mod resources;
mod shapes;
mod table;
mod tasks;
mod time;
mod tree;

pub use admission::{Refusal, Wait};
pub use allocation::Part;
pub use cluster::{NodeId, NodeSpec};
pub use engine::{Adoption, Cancellation, Effect, Engine, Eviction, Outcome};
pub use job::{JobId, JobRange, Owner, Request, Submission};
pub use limits::{Limits, Oversubscription, QueueLimits};
pub use policy::{
    Backfill, Base, Bound, CycleMode, Identity, Limit, Measure, OrderBy, Percentage, Policy,
    Principal, Queue, Reclaim, RouteError, UsageBase,
};
pub use report::{Share, UsageRecord, UsageSnapshot};
pub use resources::{Amounts, MILLICPUS_PER_CPU, ResourceId, Resources, TooManyResources, names};
pub use time::Time;
pub use tree::{Role, Step};
