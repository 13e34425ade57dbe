//! What can go wrong.

use std::path::PathBuf;

use crate::FORMAT;

/// Why the store could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The database refused, for want of disk space perhaps.
    #[error("{0}")]
    Database(String),
    /// From the file system.
    #[error("{0}")]
    File(#[from] std::io::Error),
    /// The URL, or a file that it names, is of no use.
    #[error("{0}")]
    Address(String),
    /// The database is down, starting, or cut off.
    #[error("cannot reach the database: {0}")]
    Unreachable(String),
    /// What is stored is not what was written. The text says where.
    #[error(
        "it is damaged ({0}); keep it aside, and bring back the latest sound backup with \
         `apportion restore`"
    )]
    Damaged(String),
    /// A job that was asked for is not there, or no longer has what was asked for.
    #[error("no record of that is stored")]
    Missing,
    /// The store is from a later version of Apportion.
    #[error(
        "it has format {0}, and this version of Apportion knows only up to {FORMAT}; install the later version, or restore a backup that this one made"
    )]
    TooNew(u32),
    /// Another server holds the database's lock.
    #[error("another server is using this database")]
    Taken,
    /// This server may write no more, unless it opens the store again.
    #[error("another server has taken over, or this one has lost its connection to the database")]
    Deposed,
    /// A server was pointed at a backup.
    #[error(
        "it is a backup, and a server that ran on it would give out job ids a second time; \
         bring it back with `apportion restore`"
    )]
    IsBackup,
    /// A restore was pointed at something else.
    #[error("{0} is not a backup; `apportion backup` makes one")]
    NotBackup(PathBuf),
    /// The same, or at a backup that cannot be read.
    #[error("it is damaged, or is no backup ({0}); use another that `apportion backup` made")]
    Unsound(String),
    /// The state has been transferred.
    #[error("its state was moved to {0}; start the server with `--store` and that address")]
    Moved(String),
    /// A transfer stopped between closing its source and opening its target.
    #[error(
        "the move was cut short at its last step ({0}); if the new store is empty, run the same \
         command again"
    )]
    Unfinished(Box<Error>),
    /// There is nothing to read or copy.
    #[error("{0} has no state; is that where the server keeps it?")]
    Empty(String),
    /// The target of a copy is in use.
    #[error(
        "{0} already exists or has state, which is never overwritten; move that aside, or name another place"
    )]
    Occupied(String),
}

impl Error {
    /// Whether opening the store may succeed later, with nothing put right.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Taken | Self::Unreachable(_) | Self::Deposed)
    }
}

/// The result of using the store.
pub type Result<T> = std::result::Result<T, Error>;
