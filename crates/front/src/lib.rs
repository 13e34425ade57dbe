//! What the command line and the dashboard say alike: wire types to and from words.
//!
//! Nothing here escapes users' text. Each front end does, for its own medium.

pub mod job;
pub mod node;
pub mod policy;
pub mod report;
pub mod shares;
pub mod time;
pub mod values;
pub mod why;
