//! What Apportion's processes say to each other, and how a client finds and trusts its server.
//!
//! A message is a length and then MessagePack with named fields, so a field can be added without
//! a new [`VERSION`]. That matters most to a keeper, which outlives the binary that started it.

pub mod access;
pub mod administration;
mod client;
pub mod event;
pub mod folder;
pub mod frame;
mod job;
pub mod keeper;
pub mod node;
pub mod overview;
pub mod report;
mod request;
pub mod roster;
pub mod step;
mod view;
pub mod why;

pub use client::{Client, ClientError};
pub use job::{
    ALIASES, Array, Audience, Command, Condition, Credentials, FIRST_UNIT, IndexRun, NewJob,
    Revision, Warning, claimant_name,
};
pub use request::{
    Action, Arrays, CycleAction, Failure, Hello, JobFilter, Listing, Request, Response, Role,
    Voucher,
};
pub use view::{
    AttemptView, Consumption, JobDetail, JobRow, NodeRow, Number, PlanStep, Private, Progress,
    ShareRow, State, Tenure,
};

/// The version of the protocol. Peers that differ in it refuse each other.
pub const VERSION: u32 = 1;
/// The version of the program. Peers that differ only in this work together.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
