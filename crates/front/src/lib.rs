//! What the command line and the dashboard say alike: wire types to and from words.
//!
//! Nothing here escapes users' text. Each front end does, for its own medium.

pub mod job;
pub mod node;
pub mod policy;
pub mod report;
pub mod rows;
pub mod shares;
pub mod time;
pub mod values;
pub mod why;

/// What stands in a table for a cell with nothing to say.
pub fn or_dash(text: impl Into<Option<String>>) -> String {
    text.into().filter(|it| !it.is_empty()).unwrap_or_else(|| "-".to_owned())
}
