//! Runs jobs on a node.
//!
//! The *agent* talks to the server and holds no state. The *keeper* is a small, separate process
//! that is every job's parent: it spawns, limits and reaps them, and writes down their exits. So
//! the server and the agent can both be killed, and no job notices.

mod agent;
mod cgroup;
pub mod keeper;
mod logs;
pub mod machine;

pub use agent::{Agent, Options};
