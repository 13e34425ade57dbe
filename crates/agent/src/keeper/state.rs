//! All the attempts of one keeper.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use apportion_api::node::{AttemptId, Exit, Launch, Notice, Order, Status};
use rustix::process::getpid;

use super::attempt::{Attempt, Finding};
use super::journal::{Journal, Record, Slot};
use super::pool::Pool;
use super::spawn::{self, Failure};
use super::{KEEPER_VARIABLE, processes, reap};
use crate::cgroup::{Hierarchy, Limits};

/// The server has an exit on its disk within moments. Only one that it is slow to take is synced.
const SYNC_AFTER_MS: u64 = 200;
const RETRY_AFTER_MS: u64 = 1000;

#[derive(Debug)]
pub(super) struct Keeper {
    folder: OsString,
    boot: String,
    cgroups: Option<Pool>,
    journal: Journal,
    running: BTreeMap<AttemptId, Attempt>,
    /// Until the server says to forget them.
    ended: BTreeMap<AttemptId, (Option<Slot>, Exit)>,
    /// Launches that the node was too short of something for, and when to try again.
    postponed: BTreeMap<AttemptId, (u64, Box<Launch>)>,
    sync_at_ms: Option<u64>,
    notices: Vec<Notice>,
}

impl Keeper {
    /// Takes up whatever a predecessor left.
    pub(super) fn recover(folder: &Path, cgroups: Option<Pool>) -> io::Result<Self> {
        let (journal, records) = Journal::open(&folder.join("journal"))?;
        let mut keeper = Self {
            folder: folder.into(),
            boot: procfs::sys::kernel::random::boot_id().map_err(io::Error::other)?,
            cgroups,
            journal,
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            postponed: BTreeMap::new(),
            sync_at_ms: None,
            notices: Vec::new(),
        };
        for (slot, record) in records {
            let rebooted = (record.boot != keeper.boot).then(|| Exit {
                stopped: record.stopped,
                opened_log: true,
                ..Exit::without_running(Status::Rebooted)
            });
            match record.exit.clone().or(rebooted) {
                Some(exit) => drop(keeper.ended.insert(record.attempt, (Some(slot), exit))),
                None => {
                    drop(keeper.running.insert(record.attempt, Attempt::new(slot, record, None)))
                }
            }
        }
        Ok(keeper)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.journal.sync()
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Tells a new agent all that there is. The server orders postponed launches again.
    pub(super) fn greet(&mut self) {
        self.postponed.clear();
        let inventory = self.running.keys().chain(self.ended.keys()).copied().collect();
        let started = self.running.iter().filter(|(_, attempt)| attempt.launching.is_none());
        self.notices = vec![Notice::Inventory(inventory)];
        self.notices.extend(started.map(|(&id, _)| Notice::Started(id)));
        self.notices
            .extend(self.ended.iter().map(|(&id, (_, exit))| Notice::Ended(id, exit.clone())));
    }

    pub(super) fn obey(&mut self, order: Order, now_ms: u64) {
        match order {
            Order::Launch(mut launch) => {
                if !self.running.contains_key(&launch.attempt)
                    && !self.ended.contains_key(&launch.attempt)
                {
                    let folder = self.folder.to_string_lossy().into_owned();
                    launch.variables.push((KEEPER_VARIABLE.to_owned(), folder));
                    self.launch(launch, now_ms);
                }
            }
            Order::Stop { attempt: id, cause, grace_ms } => {
                // A job that has just finished by itself keeps its result.
                self.reap(now_ms);
                if let Some(attempt) = self.running.get_mut(&id) {
                    attempt.stop(cause, grace_ms, now_ms, &self.folder);
                    let _ = self.journal.write(attempt.slot, &attempt.record);
                } else if self.postponed.remove(&id).is_some() {
                    let exit =
                        Exit { stopped: Some(cause), ..Exit::without_running(Status::Unknown) };
                    self.report(id, None, exit, now_ms);
                }
            }
            Order::Forget(id) => {
                if let Some((Some(slot), _)) = self.ended.remove(&id) {
                    self.journal.remove(slot);
                }
                self.sync_at_ms.take_if(|_| self.ended.is_empty());
            }
        }
    }

    /// The record goes first, so that a successor knows of every attempt that may have run.
    fn launch(&mut self, launch: Box<Launch>, now_ms: u64) {
        let Launch { millicpus, memory, memory_is_limit, .. } = *launch;
        let limits = Limits { millicpus, memory, memory_is_limit };
        let cgroup = match self.cgroups.as_mut().map(|pool| pool.take(limits)).transpose() {
            Ok(cgroup) => cgroup,
            Err(error) => {
                let failure = Failure::new("make the job's cgroup", error);
                if failure.passing {
                    return self.postpone(launch, now_ms);
                }
                let exit = Exit::without_running(Status::NotLaunched(failure.message));
                return self.report(launch.attempt, None, exit, now_ms);
            }
        };
        let mut record = Record {
            attempt: launch.attempt,
            boot: self.boot.clone(),
            uid: launch.credentials.uid,
            pid: None,
            cgroup,
            limits,
            started_ms: now_ms,
            deadline_ms: launch.time_limit_ms.map(|limit| now_ms + limit),
            limit_grace_ms: launch.limit_grace_ms,
            warning: launch.warning,
            stopped: None,
            kill_at_ms: None,
            exit: None,
        };
        let Ok(slot) = self.journal.add(&record) else {
            return self.take_back(None, &record, launch, now_ms);
        };
        let Ok((pid, report)) = spawn::spawn(&launch, record.cgroup.as_ref()) else {
            return self.take_back(Some(slot), &record, launch, now_ms);
        };
        record.pid = Some(pid.as_raw_pid());
        let _ = self.journal.write(slot, &record);
        self.running.insert(record.attempt, Attempt::new(slot, record, Some((launch, report))));
    }

    /// The node is short of disk, memory or processes, and nothing has run.
    fn take_back(&mut self, slot: Option<Slot>, record: &Record, launch: Box<Launch>, now_ms: u64) {
        record.cgroup.iter().for_each(Hierarchy::remove);
        slot.into_iter().for_each(|slot| self.journal.remove(slot));
        self.postpone(launch, now_ms);
    }

    fn postpone(&mut self, launch: Box<Launch>, now_ms: u64) {
        self.postponed.insert(launch.attempt, (now_ms + RETRY_AFTER_MS, launch));
    }

    fn end(&mut self, slot: Slot, mut record: Record, exit: Exit, now_ms: u64) {
        record.exit = Some(exit.clone());
        if let Err(error) = self.journal.write(slot, &record) {
            tracing::error!("cannot record the exit of job {}: {error}", record.attempt.job);
        }
        let untouched = exit.status == Status::Exited(0)
            && exit.stopped.is_none()
            && record.kill_at_ms.is_none();
        match (record.cgroup, &mut self.cgroups) {
            (Some(cgroup), Some(pool)) if untouched => {
                pool.give_back(cgroup, record.limits, exit.peak_memory.unwrap_or(0), now_ms);
            }
            (cgroup, _) => cgroup.iter().for_each(Hierarchy::remove),
        }
        self.report(record.attempt, Some(slot), exit, now_ms);
    }

    fn report(&mut self, id: AttemptId, slot: Option<Slot>, exit: Exit, now_ms: u64) {
        self.notices.push(Notice::Ended(id, exit.clone()));
        self.ended.insert(id, (slot, exit));
        self.sync_at_ms.get_or_insert(now_ms + SYNC_AFTER_MS);
    }

    /// Collects every child that has ended.
    pub(super) fn reap(&mut self, now_ms: u64) {
        while let Some((pid, status, peak)) = reap::next() {
            for attempt in self.running.values_mut() {
                if attempt.child() == Some(pid) {
                    attempt.status = Some(status.clone());
                    attempt.sampled_peak = attempt.sampled_peak.max(peak);
                } else if let Some(index) = attempt.strays.iter().position(|&stray| stray == pid) {
                    attempt.strays.swap_remove(index);
                } else {
                    continue;
                }
                attempt.next_look_ms = now_ms;
            }
            if self.cgroups.is_none() {
                self.assign_strays(now_ms);
            }
        }
    }

    /// With no cgroup, a child of ours that we did not start was left by a job whose first process
    /// has ended. Its session says which; failing that, it is the job that just lost a process.
    fn assign_strays(&mut self, now_ms: u64) {
        for pid in processes::children(getpid()) {
            let known = |it: &Attempt| it.child() == Some(pid) || it.strays.contains(&pid);
            if !self.running.values().any(known) {
                let session = processes::session(pid);
                let likelihood = |it: &&mut Attempt| {
                    (it.pid() == session, it.status.is_some(), it.next_look_ms == now_ms)
                };
                let unconfined = self.running.values_mut().filter(|it| !it.orphaned);
                unconfined.max_by_key(likelihood).into_iter().for_each(|it| it.strays.push(pid));
            }
        }
    }

    /// Does all that is due, and returns when there will next be something.
    pub(super) fn tend(&mut self, now_ms: u64) -> u64 {
        let due = self.running.iter().filter(|(_, attempt)| attempt.next_look_ms <= now_ms);
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            let mut attempt = self.running.remove(&id).expect("it was just listed");
            let stopped = attempt.record.stopped;
            match attempt.look(now_ms, &self.folder) {
                Finding::Ended(exit) => self.end(attempt.slot, attempt.record, exit, now_ms),
                Finding::TryAgain(launch) => {
                    self.take_back(Some(attempt.slot), &attempt.record, launch, now_ms)
                }
                finding => {
                    if attempt.record.stopped != stopped {
                        let _ = self.journal.write(attempt.slot, &attempt.record);
                    }
                    self.notices
                        .extend(matches!(finding, Finding::Started).then_some(Notice::Started(id)));
                    self.running.insert(id, attempt);
                }
            }
        }
        let retries: Vec<_> = self.postponed.extract_if(.., |_, (at, _)| *at <= now_ms).collect();
        retries.into_iter().for_each(|(_, (_, launch))| self.launch(launch, now_ms));
        if self.sync_at_ms.take_if(|at| *at <= now_ms).is_some() {
            let _ = self.journal.sync();
        }
        let looks = self.running.values().map(|attempt| attempt.next_look_ms);
        let retries = self.postponed.values().map(|(at, _)| *at);
        let tidying = self.cgroups.as_mut().and_then(|pool| pool.tend(now_ms));
        looks.chain(retries).chain(self.sync_at_ms).chain(tidying).min().unwrap_or(u64::MAX)
    }
}
