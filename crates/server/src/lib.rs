//! The server: it knows who is asking, keeps what it acknowledges, and drives the engine.
//!
//! One task owns the engine and the store's writer. It takes every message that has arrived, runs
//! one cycle, commits once, and only then lets answers and launches out. Listings read the store
//! on other threads.

mod calendar;
mod caller;
mod clock;
mod connection;
mod convert;
mod entrance;
mod events;
pub mod framework;
mod handle;
mod keyring;
mod listing;
mod network;
mod paths;
pub mod pods;
mod ration;
mod rehearsal;
mod report;
mod retention;
mod samples;
mod scheduler;
mod search;
mod server;
mod session;
mod shared;
#[cfg(test)]
mod simulation;
mod wording;

pub use caller::identity_of;
pub use entrance::Entrance;
pub use ration::Ration;
pub use retention::Retention;
pub use scheduler::{Bulletin, Event, Settings, check_node_name};
pub use server::{Options, Server};
pub use session::Session;
