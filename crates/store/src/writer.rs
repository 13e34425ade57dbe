//! The writer, its transactions, and the writes that are not of jobs.

use std::cell::Cell;
use std::ops::Deref;

use serde::Serialize;
use serde_bytes::Bytes;

use crate::database::Transaction;
use crate::jobs::Known;
use crate::reader::Reader;
use crate::records::{Act, Amendments, Invitation, Node, Restoration, Token, Usage};
use crate::row::{Value, values};
use crate::{Error, Location, Result, now};

/// Replaces a setting, given its name and its record.
pub(crate) const SET: &str =
    "INSERT INTO settings VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2";

/// The one connection that writes. Its own queries see what it has yet to commit.
///
/// A write that fails may be reported only by a later call. From then on the batch cannot be
/// committed, and must be rolled back.
pub struct Store {
    reader: Reader,
    epoch: u64,
    batch: Cell<Batch>,
    pub(crate) known: Known,
    /// A rollback may have made `known` untrue.
    stale: Cell<bool>,
    /// Erased secrets may linger in the write-ahead log.
    pub(crate) needs_scrub: bool,
    #[cfg(feature = "faults")]
    faults: Option<Box<dyn FnMut() -> bool + Send>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Batch {
    Empty,
    Open,
    /// Some of its writes are missing, so the rest must not be committed.
    Void,
}

impl Deref for Store {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Store").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}

impl Store {
    /// Opens a store, or makes one that only this user can read. On SQLite it takes over from any
    /// server that had it open. On PostgreSQL it fails with [`Error::Taken`] while one has.
    pub fn open(location: &Location) -> Result<Self> {
        let reader = Reader::lead(location)?;
        let epoch = reader.database.within(Transaction::Write, || {
            // From the time, so that agents who knew an earlier store accept this one's orders.
            let sql = "UPDATE server SET epoch = CASE epoch WHEN 0 THEN ?1 ELSE epoch + 1 END";
            reader.database.write(sql, values![now()])?;
            Ok(reader.header()?.epoch)
        })?;
        Ok(Self {
            reader,
            epoch,
            batch: Cell::new(Batch::Empty),
            known: Known::default(),
            stale: Cell::new(false),
            needs_scrub: true,
            #[cfg(feature = "faults")]
            faults: None,
        })
    }

    /// Higher than that of any server which had the store before.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Checks, without writing, that this server still has the store.
    pub fn confirm(&self) -> Result<()> {
        self.expect_epoch("SELECT epoch FROM server")
    }

    fn expect_epoch(&self, sql: &str) -> Result<()> {
        let epoch = self.one(sql, &[], |row| row.number(0))?;
        (epoch == Some(self.epoch)).ok_or(Error::Deposed)
    }

    /// From now on asks `fails` at each write, and both before and after each commit. If it says
    /// so, the call fails as on a full disk; so a commit that fails may have taken effect.
    #[cfg(feature = "faults")]
    pub fn inject_faults(&mut self, fails: Box<dyn FnMut() -> bool + Send>) {
        self.faults = Some(fails);
    }

    fn injected_fault(&mut self) -> Result<()> {
        #[cfg(feature = "faults")]
        if self.faults.as_mut().is_some_and(|fails| fails()) {
            return Err(Error::Database("database or disk is full".to_owned()));
        }
        Ok(())
    }

    /// Makes a change within the batch, and voids the batch if the change fails.
    pub(crate) fn change<T>(&mut self, make: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match self.batch.get() {
            Batch::Empty => self.begin().inspect_err(|_| self.rollback())?,
            Batch::Open => {}
            Batch::Void => {
                self.confirm()?;
                return Err(Error::Database("an earlier write of this batch failed".to_owned()));
            }
        }
        make(self).inspect_err(|_| self.batch.set(Batch::Void))
    }

    fn begin(&mut self) -> Result<()> {
        if self.stale.take() {
            self.known = Known::default();
        }
        self.database.begin(Transaction::Write)?;
        self.batch.set(Batch::Open);
        // An update locks the row, so no successor can raise the epoch before this batch ends.
        self.expect_epoch("UPDATE server SET epoch = epoch RETURNING epoch")
    }

    pub(crate) fn write(&mut self, sql: &str, parameters: &[Value]) -> Result<()> {
        self.change(|store| {
            store.injected_fault()?;
            store.database.write(sql, parameters)
        })
    }

    /// Syncs every write since the last commit to disk. Returns whether there were any. After an
    /// error they have either all taken effect or none has, and only a read can tell which.
    pub fn commit(&mut self) -> Result<bool> {
        if self.batch.get() == Batch::Empty {
            return Ok(false);
        }
        let committed = self.change(|store| {
            store.write_totals()?;
            store.injected_fault()?;
            store.database.commit()?;
            store.batch.set(Batch::Empty);
            store.injected_fault()
        });
        committed.map(|()| true).inspect_err(|_| self.rollback())
    }

    /// Undoes every write since the last commit.
    pub fn rollback(&self) {
        self.database.rollback();
        self.batch.set(Batch::Empty);
        self.stale.set(true);
    }

    /// Adds a node, or replaces the one of that name.
    pub fn put_node(&mut self, node: &Node) -> Result<()> {
        let sql = "INSERT INTO nodes VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET record = ?2";
        self.write(sql, values![node.name.as_str(), Value::record(node)])
    }

    /// Replaces the policy's text.
    pub fn set_policy(&mut self, text: &str) -> Result<()> {
        self.set("policy", &text)
    }

    /// Replaces what commands have added to the policy.
    pub fn set_amendments(&mut self, amendments: &Amendments) -> Result<()> {
        self.set("amendments", amendments)
    }

    /// Records something that an administrator did.
    pub fn add_act(&mut self, key: Option<&[u8]>, act: &Act) -> Result<()> {
        let sql = "INSERT INTO acts VALUES (coalesce((SELECT max(id) FROM acts), 0) + 1, ?1, ?2)";
        self.write(sql, values![key, Value::record(act)])
    }

    /// Records whether cycles are paused.
    pub fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.set("paused", &paused)
    }

    /// Records the private key that signs the cluster's certificates.
    pub fn set_authority(&mut self, key: &[u8]) -> Result<()> {
        self.set("authority", &Bytes::new(key))
    }

    /// Replaces the invitations.
    pub fn set_invitations(&mut self, invitations: &[Invitation]) -> Result<()> {
        self.set("invitations", &invitations)
    }

    /// Adds a token.
    pub fn add_token(&mut self, token: &Token) -> Result<()> {
        let sql = "INSERT INTO tokens VALUES (?1, ?2) ON CONFLICT (id) DO NOTHING";
        self.write(sql, values![token.id.as_str(), Value::record(token)])
    }

    /// Removes one.
    pub fn remove_token(&mut self, id: &str) -> Result<()> {
        self.write("DELETE FROM tokens WHERE id = ?1", values![id])
    }

    /// Records that a restored state is, or is no longer, unsettled.
    pub fn set_restoration(&mut self, restoration: Option<Restoration>) -> Result<()> {
        self.set("restoration", &restoration)
    }

    /// Replaces history.
    pub fn set_usage(&mut self, usage: &Usage) -> Result<()> {
        self.set("usage", usage)
    }

    pub(crate) fn set(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write(SET, values![name, Value::record(value)])
    }

    /// Whether [`Self::scrub`] has work to do.
    pub fn needs_scrub(&self) -> bool {
        self.needs_scrub
    }

    /// Empties SQLite's write-ahead log, where erased secrets linger. Between transactions only. If a
    /// reader is in the way or the disk is full, it stays needed.
    pub fn scrub(&mut self) {
        self.needs_scrub = !self.database.scrub();
    }

    /// Checks that there is room to work in, after a write has failed.
    pub fn probe(&mut self) -> Result<()> {
        self.rollback();
        let written = (|| {
            self.set("probe", &Bytes::new(&[1; 256 << 10]))?;
            self.commit()?;
            self.write("DELETE FROM settings WHERE name = 'probe'", &[])?;
            self.commit()
        })();
        self.rollback();
        if written.is_err() {
            self.scrub();
        }
        written.map(drop)
    }
}
