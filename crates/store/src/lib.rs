//! The server's durable state, in SQLite.
//!
//! One [`Store`] writes, in a transaction that opens with the first write and lasts until
//! [`Store::commit`], so that one sync covers a whole batch. Any number of [`Reader`]s see what
//! has been committed, and never wait for the writer.

mod reader;
pub mod records;
mod writer;

pub use reader::Reader;
pub use writer::Store;

/// Why the store could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// From SQLite, a full disk included.
    #[error("{0}")]
    Database(#[from] rusqlite::Error),
    /// From the file system.
    #[error("{0}")]
    File(#[from] std::io::Error),
    /// A record cannot be understood.
    #[error("a stored record is damaged: {0}")]
    Damaged(#[from] rmp_serde::decode::Error),
    /// The file is from a later version of Apportion.
    #[error("it has format {0}, and this version of Apportion knows only up to {FORMAT}")]
    TooNew(u32),
    /// Another server has opened the store since this one did.
    #[error("another server has taken over")]
    Deposed,
}

/// The version of the schema and of the records in it.
const FORMAT: u32 = 1;

/// The result of using the store.
pub type Result<T> = std::result::Result<T, Error>;
