//! All that a keeper asks of its machine, so that a simulation can stand in for it.

use std::io;
use std::path::PathBuf;

use apportion_api::keeper::{Launch, Obstacle, Status};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use super::journal::Record;
use crate::cgroup::Hierarchy;

/// Keeps a failure within one atomic write to a pipe, and within a slot of the journal.
const LONGEST_MESSAGE: usize = 1500;

/// Why a job could not be started.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) obstacle: Obstacle,
    pub(super) message: String,
    /// The node is short of something, and may not be in a moment.
    pub(super) passing: bool,
}

impl Failure {
    pub(super) fn new(obstacle: Obstacle, action: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let shortages = [libc::ENOSPC, libc::EMFILE, libc::ENFILE, libc::EAGAIN, libc::ENOMEM];
        let passing = error.raw_os_error().is_some_and(|code| shortages.contains(&code));
        let action = &action[..action.floor_char_boundary(LONGEST_MESSAGE)];
        Self { obstacle, message: format!("cannot {action}: {error}"), passing }
    }
}

/// What is set up for an attempt, and must be cleared away after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Quarters {
    pub(super) cgroup: Option<Hierarchy>,
    /// Bit N is set if GPU N is closed to it.
    pub(super) hidden_gpus: u64,
    pub(super) scratch: PathBuf,
}

/// A child that has ended. Its figures include the descendants that it waited for.
#[derive(Debug)]
pub(super) struct Reaped {
    pub(super) pid: Pid,
    pub(super) status: Status,
    /// The most bytes that any one process of it held.
    pub(super) peak_memory: u64,
    pub(super) cpu_ms: u64,
}

pub(super) trait Kernel {
    /// Differs after each restart of the machine.
    fn boot(&self) -> &str;

    fn house(&mut self, launch: &Launch) -> io::Result<Quarters>;

    /// Starts an attempt's first process, or one of its steps.
    fn spawn(&mut self, launch: &Launch, record: &Record) -> io::Result<Pid>;

    /// Whether a first process has got as far as its program. `None` while it is on its way.
    fn outcome_of_spawn(&mut self, pid: Pid) -> Option<Result<(), Failure>>;

    /// The next child that has ended.
    fn reap(&mut self) -> Option<Reaped>;

    /// The keeper's children that no cgroup accounts for, each with its session.
    fn loose_children(&self) -> Vec<(Pid, Option<Pid>)>;

    /// `roots` and all their descendants.
    fn with_descendants(&self, roots: Vec<Pid>) -> Vec<Pid>;

    /// The processes of an attempt that has no cgroup, and whose keeper has died.
    fn orphans(&self, record: &Record) -> Vec<Pid>;

    fn signal(&mut self, pid: Pid, signal: Signal);

    /// The bytes that these processes use. It need be exact only near `limit`.
    fn memory(&self, pids: &[Pid], limit: Option<u64>) -> u64;

    /// The CPU time of these processes, and of the descendants that they have waited for.
    fn cpu_ms(&self, pids: &[Pid]) -> u64;

    /// Clears away after an attempt. Returns the child that is doing it, if it takes time.
    fn vacate(&mut self, record: &Record, now_ms: u64) -> Option<Pid>;
}
