//! The keeper's record of its attempts, which a successor picks up.
//!
//! Each attempt has a slot of fixed size that is rewritten in place. So the file never needs
//! compacting, and an exit can be recorded on a full disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use apportion_api::Warning;
use apportion_api::node::{AttemptId, Exit, StopCause};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Hierarchy, Limits};

/// A page, so that a write cannot be torn by the death of the writer.
const SLOT_BYTES: usize = 4096;
const SLOTS_AT_FIRST: usize = 32;

/// Times are milliseconds of the monotonic clock, which means something only within one boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) attempt: AttemptId,
    pub(super) boot: String,
    pub(super) uid: u32,
    pub(super) pid: Option<i32>,
    pub(super) cgroup: Option<Hierarchy>,
    pub(super) limits: Limits,
    pub(super) started_ms: u64,
    pub(super) deadline_ms: Option<u64>,
    pub(super) limit_grace_ms: u64,
    pub(super) warning: Option<Warning>,
    pub(super) stopped: Option<StopCause>,
    pub(super) kill_at_ms: Option<u64>,
    pub(super) exit: Option<Exit>,
}

impl Record {
    pub(super) fn memory_limit(&self) -> Option<u64> {
        self.limits.memory_is_limit.then_some(self.limits.memory)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(usize);

#[derive(Debug)]
pub(super) struct Journal {
    file: File,
    slots: usize,
    free: Vec<Slot>,
}

impl Journal {
    pub(super) fn open(path: &Path) -> io::Result<(Self, Vec<(Slot, Record)>)> {
        let mut options = File::options();
        let mut file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let mut journal = Self { file, slots: bytes.len() / SLOT_BYTES, free: Vec::new() };
        let mut records = Vec::new();
        for (index, slot) in bytes.chunks_exact(SLOT_BYTES).enumerate() {
            match rmp_serde::from_slice(slot) {
                Ok(record) => records.push((Slot(index), record)),
                Err(_) => journal.free.push(Slot(index)),
            }
        }
        while journal.slots < SLOTS_AT_FIRST && journal.grow().is_ok() {}
        Ok((journal, records))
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

    pub(super) fn write(&self, slot: Slot, record: &Record) -> io::Result<()> {
        self.put(slot, &rmp_serde::to_vec_named(record).map_err(io::Error::other)?)
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        // If this fails, a successor reports the exit again, and is told again to forget it.
        let _ = self.put(slot, &[0]);
        self.free.push(slot);
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// A record says where it ends, so what follows it in the slot does not matter.
    fn put(&self, slot: Slot, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > SLOT_BYTES {
            return Err(io::Error::other("the record is larger than its slot"));
        }
        self.file.write_all_at(bytes, (slot.0 * SLOT_BYTES) as u64)
    }
}
