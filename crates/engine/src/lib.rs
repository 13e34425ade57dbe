//! Every scheduling decision that Apportion makes.
//!
//! The [`Engine`] has no I/O, clock, threads or dependence on hash order. A driver tells it what
//! happened and when, calls [`Engine::cycle`], carries out the [`Effect`]s, and comes back no
//! later than [`Engine::next_wakeup`]. The server, the simulator and the tests are all drivers.

mod accounts;
mod admission;
mod ageing;
mod allocation;
mod arrears;
mod audit;
mod backlog;
mod cluster;
mod constraint;
mod cycle;
mod dependencies;
mod dues;
mod engine;
mod explain;
mod gates;
mod headroom;
mod history;
mod job;
mod maintenance;
mod order;
mod policy;
mod report;
mod resources;
mod revision;
mod scale;
mod settings;
mod shapes;
mod table;
mod tasks;
mod time;
mod tree;
mod usage;

pub use accounts::AccountName;
pub use admission::{Refusal, Stranded};
pub use allocation::Part;
pub use arrears::Lag;
pub use audit::Stage;
pub use cluster::{NodeId, NodeSpec};
pub use constraint::{Constraint, LabelTest};
pub use cycle::LONGEST_NOTICE;
pub use cycle::Outlook;
pub use engine::{Adoption, Cancellation, Effect, Engine, Eviction, Outcome};
pub use explain::{
    Ahead, Change, Exceeded, Explanation, Forecast, Origin, Plight, Room, Shortage, Wait,
};
pub use headroom::Spare;
pub use history::{Fading, Windows};
pub use job::{JobId, JobRange, Owner, Request, Submission};
pub use maintenance::Maintenance;
pub use order::{Applicant, Basis, Order, OrderBy, Sibling};
pub use policy::{
    ANY, Access, Backfill, Base, Billing, Bound, Component, Credential, CycleMode, EachUser,
    Factor, Formula, Identity, Limit, Limits, Measure, Oversubscription, Percentage, Policy,
    Principal, Queue, QueueLimits, QueueReclaim, Quota, Reclaim, RouteError, Rule, Selector,
    SetAside, Tag, Target, TargetKind, Term, Terms, UsageBase, User, Weight,
};
pub use report::{Priorities, Share, Tenure};
pub use resources::{Amounts, MILLICPUS_PER_CPU, ResourceId, Resources, TooManyResources, names};
pub use time::Time;
pub use tree::{Role, Step};
pub use usage::{History, Level, Subject, UsageChange, UsageSnapshot};
