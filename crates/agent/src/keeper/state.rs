//! All the attempts of one keeper.

use std::collections::BTreeMap;
use std::io;

use apportion_api::keeper::{
    AttemptId, Exit, Holding, Inventory, LEASE_GRACE_MS, Launch, Notice, Obstacle, Order, Place,
    Status, StopCause,
};
use apportion_api::node::Echo;
use apportion_api::{Consumption, RELEASE};
use rustix::process::{Pid, Signal};

use super::attempt::{Attempt, Finding, Pending};
use super::journal::{Journal, Mandate, Opened, Record, Slot};
use super::kernel::{Failure, Kernel, Reaped};
use crate::cgroup::Limits;

/// The server has an exit on its disk within moments. Only one that it is slow to take is synced.
const SYNC_AFTER_MS: u64 = 200;
const RETRY_AFTER_MS: u64 = 1000;
/// After so many, a shortage is the node's fault, and the job had better run on another.
const MOST_TRIES: u32 = 30;
/// Timers stand still while the machine sleeps, and a lease does not.
const LEASE_LOOK_MS: u64 = 1000;

/// An attempt of which no process is left.
#[derive(Debug)]
struct Ended {
    slot: Option<Slot>,
    place: Place,
    exit: Exit,
}

#[derive(Debug)]
pub(super) struct Keeper<K> {
    pub(super) kernel: K,
    journal: Journal,
    mandate: Mandate,
    running: BTreeMap<AttemptId, Attempt>,
    /// Their room is not free until this process has cleared away after them. With none, that has
    /// yet to begin, and waits for an agent to say how.
    vacating: BTreeMap<AttemptId, (Slot, Record, Option<Pid>)>,
    /// Until the server says to forget them.
    ended: BTreeMap<AttemptId, Ended>,
    /// Launches that the node was too short of something for, and when to try again.
    postponed: BTreeMap<AttemptId, (u64, Pending)>,
    is_set_up: bool,
    pub(super) is_evacuating: bool,
    sync_at_ms: Option<u64>,
    notices: Vec<Notice>,
}

impl<K: Kernel> Keeper<K> {
    /// Takes up whatever a predecessor left.
    pub(super) fn recover(kernel: K, (journal, mut mandate, records): Opened) -> Self {
        if mandate.boot != kernel.boot() {
            (mandate.boot, mandate.renewed_ms) = (kernel.boot().to_owned(), 0);
        }
        let mut keeper = Self {
            kernel,
            journal,
            mandate,
            running: BTreeMap::new(),
            vacating: BTreeMap::new(),
            ended: BTreeMap::new(),
            postponed: BTreeMap::new(),
            is_set_up: false,
            is_evacuating: false,
            sync_at_ms: None,
            notices: Vec::new(),
        };
        for (slot, mut record) in records {
            if record.boot != keeper.kernel.boot() {
                let rebooted = Exit::without_running(Status::Rebooted);
                record.exit.get_or_insert(Exit {
                    stopped: record.stopped,
                    opened_log: true,
                    ..rebooted
                });
            }
            // It is no longer as its job left it, if it is there at all.
            record.kill_at_ms = record.kill_at_ms.or(record.exit.as_ref().map(|_| 0));
            match record.exit {
                Some(_) => drop(keeper.vacating.insert(record.attempt, (slot, record, None))),
                None => {
                    drop(keeper.running.insert(record.attempt, Attempt::new(slot, record, None)))
                }
            }
        }
        keeper
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.vacating.values().all(|it| it.2.is_none())
    }

    /// Whether there is an exit that the server does not yet have on its disk.
    pub(super) fn has_exits(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.journal.sync()
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Tells a new agent all that there is. The server orders postponed launches again.
    pub(super) fn greet(&mut self) -> Inventory {
        if self.mandate.journal.is_none() {
            let named = Mandate { journal: Some(fastrand::u64(..)), ..self.mandate.clone() };
            if self.journal.set_mandate(&named).and_then(|()| self.journal.sync()).is_ok() {
                self.mandate = named;
            }
        }
        self.is_set_up = true;
        self.postponed.clear();
        let started = self.running.iter().filter(|(_, attempt)| attempt.launching.is_none());
        self.notices = started.map(|(&id, _)| Notice::Started(id)).collect();
        self.notices.extend(self.ended.iter().map(|(&id, it)| Notice::Ended(id, it.exit.clone())));
        let records = self
            .running
            .values()
            .map(|it| &it.record)
            .chain(self.vacating.values().map(|it| &it.1));
        let ended = self.ended.iter().map(|(&id, ended)| Holding {
            attempt: id,
            place: ended.place.clone(),
            is_over: true,
        });
        let live =
            |it: &Record| Holding { attempt: it.attempt, place: it.place.clone(), is_over: false };
        Inventory {
            attempts: records.map(live).chain(ended).collect(),
            journal: self.mandate.journal,
            epoch: self.mandate.epoch,
            lease_ms: self.mandate.lease_ms,
            release: RELEASE.to_owned(),
        }
    }

    /// The server counts on a lease only once it is told that any successor would keep it too.
    pub(super) fn renew(&mut self, epoch: u64, Echo { uptime_ms, lease_ms, .. }: Echo) {
        let renewed = Mandate { epoch, lease_ms, renewed_ms: uptime_ms, ..self.mandate.clone() };
        if (epoch, lease_ms) == (self.mandate.epoch, self.mandate.lease_ms) {
            // If this fails, a successor merely stops jobs sooner.
            let _ = lease_ms.map(|_| self.journal.set_mandate(&renewed));
        } else if self.journal.set_mandate(&renewed).and_then(|()| self.journal.sync()).is_ok() {
            self.notices.push(Notice::Leased(lease_ms));
        } else {
            // The server allows for the former length until it hears otherwise.
            return self.mandate.renewed_ms = uptime_ms;
        }
        self.mandate = renewed;
    }

    fn lease_end_ms(&self) -> Option<u64> {
        Some(self.mandate.renewed_ms.saturating_add(self.mandate.lease_ms?))
    }

    pub(super) fn obey(&mut self, order: Order, now_ms: u64) {
        match order {
            Order::Launch(launch) => {
                let id = &launch.attempt;
                let is_known = self.running.contains_key(id)
                    || self.vacating.contains_key(id)
                    || self.ended.contains_key(id)
                    || self.postponed.contains_key(id);
                if !is_known {
                    self.launch(Pending { launch, tries: 0 }, now_ms);
                }
            }
            Order::Stop { attempt, cause, grace_ms } => self.stop(attempt, cause, grace_ms, now_ms),
            Order::Signal(id, number, audience) => {
                if let Some((attempt, signal)) =
                    self.running.get_mut(&id).zip(Signal::from_named_raw(number))
                {
                    attempt.signal(signal, audience, &mut self.kernel);
                }
            }
            Order::Forget(id) => {
                if let Some(Ended { slot: Some(slot), .. }) = self.ended.remove(&id) {
                    self.journal.remove(slot);
                }
                self.sync_at_ms.take_if(|_| self.ended.is_empty() && self.vacating.is_empty());
            }
        }
    }

    fn stop(&mut self, id: AttemptId, cause: StopCause, grace_ms: u64, now_ms: u64) {
        // A job that has just finished by itself keeps its result.
        self.reap(now_ms);
        if let Some(attempt) = self.running.get_mut(&id) {
            attempt.stop(cause, grace_ms, now_ms, &mut self.kernel);
            let _ = self.journal.write(attempt.slot, &attempt.record);
        } else if let Some((_, pending)) = self.postponed.remove(&id) {
            self.give_up(&pending.launch, Status::Unknown, Some(cause), now_ms);
        }
    }

    /// Stops every job, to wait again, and any that it is sent from now on.
    pub(super) fn evacuate(&mut self, grace_ms: u64, now_ms: u64) {
        self.is_evacuating = true;
        for id in Vec::from_iter(self.running.keys().chain(self.postponed.keys()).copied()) {
            self.stop(id, StopCause::Requeued, grace_ms, now_ms);
        }
    }

    fn give_up(
        &mut self,
        launch: &Launch,
        status: Status,
        stopped: Option<StopCause>,
        now_ms: u64,
    ) {
        let exit = Exit { stopped, ..Exit::without_running(status) };
        self.report(
            launch.attempt,
            Ended { slot: None, place: launch.place.clone(), exit },
            now_ms,
        );
    }

    /// The record goes first, so that a successor knows of every attempt that may have run.
    fn launch(&mut self, pending: Pending, now_ms: u64) {
        let launch = &pending.launch;
        if self.is_evacuating {
            return self.give_up(launch, Status::Unknown, Some(StopCause::Requeued), now_ms);
        }
        if self.lease_end_ms().is_some_and(|end| end <= now_ms) {
            let status = Status::NotLaunched(Obstacle::Node, "its lease has ended".to_owned());
            return self.give_up(launch, status, None, now_ms);
        }
        let quarters = match self.kernel.house(launch) {
            Ok(quarters) => quarters,
            Err(error) => {
                let failure = Failure::new(Obstacle::Node, "make the job's cgroup", error);
                return self.postpone(pending, failure, now_ms);
            }
        };
        let mut record = Record {
            attempt: launch.attempt,
            boot: self.kernel.boot().to_owned(),
            place: launch.place.clone(),
            uid: launch.credentials.uid,
            user: launch.user.clone(),
            pid: None,
            quarters,
            has_terminal: launch.attachment.is_some(),
            limits: Limits::of(launch),
            started_ms: now_ms,
            deadline_ms: launch.time_limit_ms.map(|limit| now_ms + limit),
            limit_grace_ms: launch.limit_grace_ms,
            warning: launch.warning,
            stopped: None,
            kill_at_ms: None,
            exit: None,
            vacated: false,
        };
        let slot = match self.journal.add(&record) {
            Ok(slot) => slot,
            Err(error) => {
                let failure = Failure::new(Obstacle::Node, "write the keeper's journal", error);
                return self.take_back(None, &record, pending, failure, now_ms);
            }
        };
        match self.kernel.spawn(launch, &record) {
            Ok(pid) => record.pid = Some(pid.as_raw_pid()),
            Err(error) => {
                let failure = Failure::new(Obstacle::Node, "start a process", error);
                return self.take_back(Some(slot), &record, pending, failure, now_ms);
            }
        }
        let _ = self.journal.write(slot, &record);
        self.running.insert(record.attempt, Attempt::new(slot, record, Some(pending)));
    }

    pub(super) fn measure(&self, id: AttemptId) -> Option<Consumption> {
        Some(self.running.get(&id)?.measure(&self.kernel))
    }

    /// Starts another process within a running attempt.
    pub(super) fn start_step(&mut self, launch: &Launch) -> Result<(), String> {
        let attempt = self.running.get_mut(&launch.attempt);
        let attempt =
            attempt.filter(|it| it.status.is_none() && it.record.uid == launch.credentials.uid);
        let attempt = attempt.ok_or("the job has ended there")?;
        let pid = self.kernel.spawn(launch, &attempt.record);
        attempt.strays.push(pid.map_err(|error| format!("cannot start a process: {error}"))?);
        Ok(())
    }

    /// Nothing has run.
    fn take_back(
        &mut self,
        slot: Option<Slot>,
        record: &Record,
        pending: Pending,
        failure: Failure,
        now_ms: u64,
    ) {
        self.kernel.vacate(record, now_ms);
        if let Some(slot) = slot {
            self.journal.remove(slot);
        }
        self.postpone(pending, failure, now_ms);
    }

    fn postpone(&mut self, mut pending: Pending, failure: Failure, now_ms: u64) {
        pending.tries += 1;
        if failure.passing && pending.tries < MOST_TRIES {
            self.postponed.insert(pending.launch.attempt, (now_ms + RETRY_AFTER_MS, pending));
        } else {
            // Everyone is shown a node's faults, and the rest of this message is about the user's files.
            let message = match failure.obstacle {
                Obstacle::Node => failure.message,
                _ => format!(
                    "it ran short: {}",
                    failure.message.rsplit(": ").next().unwrap_or_default()
                ),
            };
            self.give_up(
                &pending.launch,
                Status::NotLaunched(Obstacle::Node, message),
                None,
                now_ms,
            );
        }
    }

    fn vacate(&mut self, slot: Slot, record: Record, now_ms: u64) {
        let tidier = match self.is_set_up && !record.vacated {
            true => self.kernel.vacate(&record, now_ms),
            false => None,
        };
        if tidier.is_none() && (self.is_set_up || record.vacated) {
            return self.conclude(slot, record, now_ms);
        }
        self.record(slot, &record);
        self.sync_at_ms.get_or_insert(now_ms + SYNC_AFTER_MS);
        self.vacating.insert(record.attempt, (slot, record, tidier));
    }

    fn record(&mut self, slot: Slot, record: &Record) {
        if let Err(error) = self.journal.write(slot, record) {
            tracing::error!("cannot record the exit of job {}: {error}", record.attempt.job);
        }
    }

    fn conclude(&mut self, slot: Slot, mut record: Record, now_ms: u64) {
        record.vacated = true;
        self.record(slot, &record);
        let exit = record.exit.expect("it has ended");
        self.report(record.attempt, Ended { slot: Some(slot), place: record.place, exit }, now_ms);
    }

    fn report(&mut self, id: AttemptId, ended: Ended, now_ms: u64) {
        self.notices.push(Notice::Ended(id, ended.exit.clone()));
        self.ended.insert(id, ended);
        self.sync_at_ms.get_or_insert(now_ms + SYNC_AFTER_MS);
    }

    /// Collects every child that has ended.
    pub(super) fn reap(&mut self, now_ms: u64) {
        while let Some(Reaped { pid, status, peak_memory, cpu_ms }) = self.kernel.reap() {
            for attempt in self.running.values_mut() {
                if attempt.child() == Some(pid) {
                    attempt.status = Some(status.clone());
                    attempt.sampled_peak = attempt.sampled_peak.max(peak_memory);
                } else if let Some(index) = attempt.strays.iter().position(|&stray| stray == pid) {
                    attempt.strays.swap_remove(index);
                } else {
                    continue;
                }
                attempt.reaped_cpu_ms += cpu_ms;
                attempt.next_look_ms = now_ms;
            }
            let tidied = self.vacating.extract_if(.., |_, it| it.2 == Some(pid)).next();
            if let Some((_, (slot, record, _))) = tidied {
                self.conclude(slot, record, now_ms);
            }
            self.assign_strays(now_ms);
        }
    }

    /// With no cgroup, a child of ours that we did not start was left by a job whose first process
    /// has ended. Its session says which; failing that, it is the job that just lost a process.
    fn assign_strays(&mut self, now_ms: u64) {
        for (pid, session) in self.kernel.loose_children() {
            let known = |it: &Attempt| it.child() == Some(pid) || it.strays.contains(&pid);
            if !self.running.values().any(known)
                && self.vacating.values().all(|it| it.2 != Some(pid))
            {
                let likelihood = |it: &&mut Attempt| {
                    (
                        it.record.first_process() == session,
                        it.status.is_some(),
                        it.next_look_ms == now_ms,
                    )
                };
                let unconfined = self.running.values_mut().filter(|it| !it.orphaned);
                if let Some(it) = unconfined.max_by_key(likelihood) {
                    it.strays.push(pid);
                }
            }
        }
    }

    /// Returns when to look again.
    fn enforce_lease(&mut self, now_ms: u64) -> Option<u64> {
        let end_ms = self.lease_end_ms().filter(|_| !self.running.is_empty())?;
        if now_ms < end_ms {
            return Some(end_ms.min(now_ms + LEASE_LOOK_MS));
        }
        let kill_at_ms = end_ms + LEASE_GRACE_MS;
        let late = self
            .running
            .iter()
            .filter(|(_, it)| it.record.kill_at_ms.is_none_or(|at| at > kill_at_ms.max(now_ms)));
        for id in late.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.stop(id, StopCause::LeaseEnded, kill_at_ms.saturating_sub(now_ms), now_ms);
        }
        None
    }

    /// Does all that is due, and returns when there will next be something.
    pub(super) fn tend(&mut self, now_ms: u64) -> u64 {
        let retries: Vec<_> = self.postponed.extract_if(.., |_, (at, _)| *at <= now_ms).collect();
        retries.into_iter().for_each(|(_, (_, pending))| self.launch(pending, now_ms));
        let lease_look = self.enforce_lease(now_ms);
        let due = self.running.iter().filter(|(_, attempt)| attempt.next_look_ms <= now_ms);
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            let mut attempt = self.running.remove(&id).expect("it was just listed");
            let recorded = (attempt.record.stopped, attempt.record.deadline_ms);
            match attempt.look(now_ms, &mut self.kernel) {
                Finding::Ended(exit) => {
                    self.vacate(
                        attempt.slot,
                        Record { exit: Some(exit), ..attempt.record },
                        now_ms,
                    );
                }
                Finding::TryAgain(pending, failure) => {
                    self.take_back(Some(attempt.slot), &attempt.record, pending, failure, now_ms)
                }
                finding => {
                    if (attempt.record.stopped, attempt.record.deadline_ms) != recorded {
                        let _ = self.journal.write(attempt.slot, &attempt.record);
                    }
                    self.notices
                        .extend(matches!(finding, Finding::Started).then_some(Notice::Started(id)));
                    self.running.insert(id, attempt);
                }
            }
        }
        let is_set_up = self.is_set_up;
        let waiting: Vec<_> =
            self.vacating.extract_if(.., |_, it| is_set_up && it.2.is_none()).collect();
        waiting.into_iter().for_each(|(_, (slot, record, _))| self.vacate(slot, record, now_ms));
        if self.sync_at_ms.take_if(|at| *at <= now_ms).is_some() {
            let _ = self.journal.sync();
        }
        let looks = self.running.values().map(|attempt| attempt.next_look_ms);
        let retries = self.postponed.values().map(|(at, _)| *at);
        looks.chain(retries).chain(self.sync_at_ms).chain(lease_look).min().unwrap_or(u64::MAX)
    }
}
