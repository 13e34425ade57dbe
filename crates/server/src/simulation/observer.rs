//! Sees the processes on every machine and the answers to clients, and takes no one's word.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use apportion_agent::keeper::imitation::{Happening, Process};
use apportion_api::event::EventKind;
use apportion_api::keeper::{AttemptId, Status};
use apportion_store::Reader;
use apportion_store::records::{Ending, Submission, Verdict};
use itertools::Itertools;

use crate::events;
use crate::report::report;

use super::cluster::Work;
use super::host::{CPUS, GPUS};

#[derive(Default)]
pub(super) struct Observer {
    is_traced: bool,
    /// When each process was born, where, and whose it was.
    pub(super) diary: Vec<(u64, usize, AttemptId)>,
    /// With their hosts.
    alive: Vec<(usize, Process)>,
    /// The attempts and ranks that each host has run since it last lost power.
    born: BTreeSet<(usize, AttemptId, u32)>,
    /// The ranks of each attempt that have ever run.
    ranks: BTreeSet<(AttemptId, u32)>,
    /// The commands that ran to their own end, with their codes.
    finished: BTreeMap<AttemptId, i32>,
    acknowledged: BTreeMap<u64, Work>,
    cancelled: BTreeSet<u64>,
    /// Those whose exit codes may have died with a keeper.
    bereaved: BTreeSet<u64>,
    is_changed: bool,
}

impl Observer {
    pub(super) fn new(is_traced: bool) -> Self {
        Self { is_traced, ..Self::default() }
    }

    pub(super) fn trace(&self, now_ms: u64, host: usize, what: &impl Debug) {
        if self.is_traced {
            println!("{now_ms:>7} node{host} {:.200}", format!("{what:?}"));
        }
    }

    pub(super) fn answers(&self) -> u64 {
        self.acknowledged.len() as u64
    }

    pub(super) fn hosts_of(&self, job: u64) -> Vec<usize> {
        self.alive.iter().filter(|(_, it)| it.attempt.job == job).map(|&(host, _)| host).collect()
    }

    pub(super) fn starts_of(&self, job: u64) -> usize {
        self.ranks.iter().filter(|(attempt, rank)| attempt.job == job && *rank == 0).count()
    }

    pub(super) fn note_answer(&mut self, id: u64, work: Work) {
        assert!(self.acknowledged.insert(id, work).is_none(), "two submissions got the id {id}");
    }

    pub(super) fn note_cancellation(&mut self, job: u64) {
        self.cancelled.insert(job);
    }

    pub(super) fn note_lost_codes(&mut self, host: usize) {
        self.bereaved.extend(self.born.iter().filter(|it| it.0 == host).map(|it| it.1.job));
    }

    /// What was not synced there may run again, though never beside itself.
    pub(super) fn note_power_cut(&mut self, host: usize) {
        self.born.retain(|it| it.0 != host);
    }

    pub(super) fn watch(&mut self, now_ms: u64, host: usize, happenings: Vec<Happening>) {
        for happening in happenings {
            self.trace(now_ms, host, &happening);
            match happening {
                Happening::Born(process) => {
                    let (attempt, rank) = (process.attempt, process.place.rank);
                    assert!(self.born.insert((host, attempt, rank)), "{attempt:?} ran twice");
                    let nodes = self.acknowledged.get(&attempt.job).map_or(1, |work| work.nodes);
                    let is_whole = (1..nodes).all(|rank| self.ranks.contains(&(attempt, rank)));
                    assert!(rank > 0 || is_whole, "{attempt:?} began without all of its nodes");
                    self.ranks.insert((attempt, rank));
                    self.diary.push((now_ms, host, attempt));
                    self.alive.push((host, process));
                    self.is_changed = true;
                }
                Happening::Died(process, status) => {
                    self.alive
                        .retain(|(there, it)| (*there, it.attempt) != (host, process.attempt));
                    if let (Status::Exited(code), 0) = (status, process.place.rank) {
                        self.finished.insert(process.attempt, code);
                    }
                }
            }
        }
    }

    pub(super) fn check_instant(&mut self) {
        if !std::mem::take(&mut self.is_changed) {
            return;
        }
        for [(host, one), (other_host, other)] in self.alive.iter().array_combinations() {
            let is_one_attempt = one.attempt == other.attempt && one.place.rank != other.place.rank;
            assert!(
                one.attempt.job != other.attempt.job || is_one_attempt,
                "two attempts overlap: {one:?}, {other:?}"
            );
            let share_gpu =
                host == other_host && one.place.gpus.iter().any(|it| other.place.gpus.contains(it));
            assert!(!share_gpu, "a GPU is given twice: {one:?}, {other:?}");
        }
        for (host, processes) in self.alive.iter().map(|(host, it)| (host, it)).into_group_map() {
            let fits = processes.iter().map(|it| it.millicpus).sum::<u64>() <= CPUS * 1000
                && processes.iter().flat_map(|it| &it.place.gpus).all(|&gpu| gpu < GPUS);
            assert!(fits, "node{host} is over-committed: {processes:?}");
        }
    }

    /// Each acknowledged job is on the books once, and ended there as it was seen to.
    pub(super) fn check_outcomes(&self, store: &Reader) {
        assert!(self.alive.is_empty(), "still alive: {:?}", self.alive);
        let stored = store.submissions(0, true, u32::MAX).unwrap();
        assert!(
            stored.iter().map(|it| &it.id).eq(self.acknowledged.keys()),
            "a job was lost or made twice"
        );
        for (submission, work) in stored.iter().zip(self.acknowledged.values()) {
            let (job, counts) = (submission.id, submission.counts);
            assert!(
                counts.running == 0 && counts.succeeded + counts.failed + counts.cancelled == 1,
                "{submission:?}"
            );
            let course = store.course(job..=job).unwrap();
            let attempts = course.attempts_of(job);
            let last = AttemptId { job, number: attempts.len() as u32 };
            let is_right =
                match attempts.last().and_then(|it| it.end.as_ref()).map(|end| &end.ending) {
                    _ if course.verdict_of(job) == Some(Verdict::Cancelled) => {
                        self.cancelled.contains(&job)
                    }
                    Some(Ending::Exited(code)) => {
                        *code == work.exit_code && self.finished.get(&last) == Some(code)
                    }
                    Some(Ending::Unknown | Ending::PeerEnded(_)) => self.bereaved.contains(&job),
                    _ => false,
                };
            let endings =
                attempts.iter().flat_map(|it| &it.end).map(|end| &end.ending).dedup_with_count();
            assert!(is_right, "job {job}, {work:?}, ended wrongly: {:?}", endings.collect_vec());
        }
        check_totals(store, &stored);
    }
}

/// Whatever failed on the way, the totals and the events have each attempt once.
fn check_totals(store: &Reader, stored: &[Submission]) {
    let (mut cpu_ms, mut starts) = (0, 0);
    for Submission { id, job, .. } in stored {
        for attempt in store.course(*id..=*id).unwrap().attempts_of(*id) {
            let length = attempt.end.as_ref().unwrap().at as i64 - attempt.started as i64;
            cpu_ms += length * (job.millicpus * attempt.nodes.len() as u64 / 1000) as i64;
            starts += 1;
        }
    }
    let total = report(store, &Default::default()).unwrap().1;
    assert_eq!(total.succeeded + total.failed + total.cancelled, stored.len() as u64);
    assert_eq!((total.hours["cpu"] * 3_600_000.0).round() as i64, cpu_ms);
    let mut kinds = Vec::new();
    while let more @ [_, ..] = &events::after(store, kinds.len() as u64).unwrap()[..] {
        kinds.extend(more.iter().map(|it| it.kind));
    }
    assert_eq!(kinds.iter().filter(|&&it| it == EventKind::Started).count(), starts);
}
