//! The server's durable state, in SQLite or PostgreSQL.
//!
//! One [`Store`] writes, in a transaction that opens with the first write and lasts until
//! [`Store::commit`], so that one sync covers a whole batch. Any number of [`Reader`]s see what
//! has been committed, and never wait for the writer.
//!
//! Every query is written once, in SQL that both databases accept. Only `database` tells them apart.

mod copy;
mod courses;
mod database;
mod error;
mod events;
mod frameworks;
mod history;
mod jobs;
mod location;
mod lookup;
mod reader;
pub mod records;
mod retention;
mod row;
mod schema;
mod search;
mod servers;
mod tables;
mod writer;

use std::time::{SystemTime, UNIX_EPOCH};

pub use copy::{backup, restore, transfer};
pub use courses::Courses;
pub use error::{Error, Result};
pub use history::Account;
pub use location::Location;
pub use lookup::Submissions;
pub use reader::Reader;
pub use search::{Search, Stage};
pub use servers::announce;
pub use writer::Store;

/// The version of the schema and of the records in it.
const FORMAT: u32 = 1;

/// In milliseconds since 1970.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
