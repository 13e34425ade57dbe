//! What Apportion's processes say to each other, and how a client finds and trusts its server.
//!
//! A message is a length and then MessagePack with named fields, so a field can be added without
//! a new [`VERSION`]. That matters most to a keeper, which outlives the binary that started it.

mod client;
pub mod folder;
pub mod frame;
mod job;
pub mod node;
mod request;
mod view;

pub use client::{Client, ClientError};
pub use job::{Array, Command, Credentials, IndexRun, NewJob, Warning};
pub use request::{Action, CycleAction, Failure, Hello, JobFilter, Request, Response, Role};
pub use view::{
    AttemptView, JobDetail, JobRow, Number, PlanStep, Private, Progress, ShareRow, State,
};

/// The version of the protocol. Peers that differ in it refuse each other.
pub const VERSION: u32 = 1;
