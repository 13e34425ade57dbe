//! The keeper's record of its attempts, which a successor picks up.
//!
//! Each attempt has a slot of fixed size that is rewritten in place. So the file never needs
//! compacting, and an exit can be recorded on a full disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use apportion_api::Warning;
use apportion_api::keeper::{AttemptId, Exit, Place, StopCause};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::kernel::Quarters;
use crate::cgroup::Limits;

/// A page, so that a write cannot be torn by the death of the writer.
const SLOT_BYTES: usize = 4096;
const SLOTS_AT_FIRST: usize = 32;
const MANDATE: Slot = Slot(0);

/// By whose leave the keeper runs jobs, and for how long.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Mandate {
    /// Tells this journal from any other.
    pub(super) journal: Option<u64>,
    pub(super) epoch: u64,
    pub(super) lease_ms: Option<u64>,
    /// When the lease was last renewed, within this boot.
    pub(super) renewed_ms: u64,
    pub(super) boot: String,
}

/// Times are milliseconds since the machine started, so they mean something only within one boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) attempt: AttemptId,
    pub(super) boot: String,
    pub(super) place: Place,
    pub(super) uid: u32,
    pub(super) user: String,
    pub(super) pid: Option<i32>,
    pub(super) quarters: Quarters,
    pub(super) has_terminal: bool,
    pub(super) limits: Limits,
    pub(super) started_ms: u64,
    pub(super) deadline_ms: Option<u64>,
    pub(super) limit_grace_ms: u64,
    pub(super) warning: Option<Warning>,
    pub(super) stopped: Option<StopCause>,
    pub(super) kill_at_ms: Option<u64>,
    pub(super) exit: Option<Exit>,
    /// Its quarters have been cleared away.
    pub(super) vacated: bool,
}

impl Record {
    pub(super) fn first_process(&self) -> Option<Pid> {
        Pid::from_raw(self.pid?)
    }

    pub(super) fn memory_limit(&self) -> Option<u64> {
        self.limits.memory_is_limit.then_some(self.limits.memory)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(usize);

/// Where a journal is kept.
pub(super) trait Disk: std::fmt::Debug {
    fn write_at(&self, bytes: &[u8], offset: usize) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

impl Disk for File {
    fn write_at(&self, bytes: &[u8], offset: usize) -> io::Result<()> {
        self.write_all_at(bytes, offset as u64)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

#[derive(Debug)]
pub(super) struct Journal {
    disk: Box<dyn Disk>,
    slots: usize,
    free: Vec<Slot>,
}

/// A journal, and what a predecessor left in it.
pub(super) type Opened = (Journal, Mandate, Vec<(Slot, Record)>);

impl Journal {
    pub(super) fn open(path: &Path) -> io::Result<Opened> {
        let mut options = File::options();
        let mut file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Self::on(Box::new(file), &bytes))
    }

    /// `bytes` are what the disk has.
    pub(super) fn on(disk: Box<dyn Disk>, bytes: &[u8]) -> Opened {
        let mut journal = Self { disk, slots: (bytes.len() / SLOT_BYTES).max(1), free: Vec::new() };
        let mut records = Vec::new();
        for (index, slot) in bytes.as_chunks::<SLOT_BYTES>().0.iter().enumerate().skip(1) {
            match rmp_serde::from_slice(slot) {
                Ok(record) => records.push((Slot(index), record)),
                Err(_) => journal.free.push(Slot(index)),
            }
        }
        if bytes.is_empty() {
            let _ = journal.put(MANDATE, &[0; SLOT_BYTES]);
        }
        while journal.slots < SLOTS_AT_FIRST && journal.grow().is_ok() {}
        (journal, rmp_serde::from_slice(bytes).unwrap_or_default(), records)
    }

    fn grow(&mut self) -> io::Result<()> {
        self.put(Slot(self.slots), &[0; SLOT_BYTES])?;
        self.free.push(Slot(self.slots));
        self.slots += 1;
        Ok(())
    }

    pub(super) fn add(&mut self, record: &Record) -> io::Result<Slot> {
        if self.free.is_empty() {
            self.grow()?;
        }
        self.write(self.free[self.free.len() - 1], record)?;
        Ok(self.free.pop().expect("a slot was just written"))
    }

    pub(super) fn set_mandate(&self, mandate: &Mandate) -> io::Result<()> {
        self.write(MANDATE, mandate)
    }

    pub(super) fn write(&self, slot: Slot, record: &impl Serialize) -> io::Result<()> {
        self.put(slot, &rmp_serde::to_vec_named(record).map_err(io::Error::other)?)
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        // If this fails, a successor reports the exit again, and is told again to forget it.
        let _ = self.put(slot, &[0]);
        self.free.push(slot);
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.disk.sync()
    }

    /// A record says where it ends, so what follows it in the slot does not matter.
    fn put(&self, slot: Slot, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > SLOT_BYTES {
            return Err(io::Error::other("the record is larger than its slot"));
        }
        self.disk.write_at(bytes, slot.0 * SLOT_BYTES)
    }
}
