//! What is kept for those who watch: events, counters, the latest evictions, and samples of shares.

use std::collections::BTreeMap;

use apportion_api::Progress;
use apportion_api::overview::{Counters, EvictionRow, Histogram, Overview};
use apportion_engine::{Amounts, JobId, JobRange, Role, Share, Time, names};
use apportion_store::Result;
use apportion_store::records::{Change, Event, Eviction, Happening, Sample};

use super::{Scheduler, Timer};
use crate::convert::seconds;
use crate::samples::{self, INTERVAL_MS};
use apportion_front::rows::{numbers, share_row};

const EVICTIONS_KEPT: usize = 20;
const WAIT_BOUNDS: [f64; 10] =
    [1.0, 10.0, 60.0, 180.0, 600.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 259_200.0];
const WORK_BOUNDS: [f64; 9] = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0];

#[derive(Debug)]
pub(super) struct Chronicle {
    /// This batch's events.
    pub(super) unwritten: Vec<Event>,
    /// Oldest first.
    pub(super) evictions: Vec<Eviction>,
    has_new_evictions: bool,
    is_sampling: bool,
    pub(super) counters: Counters,
}

impl Chronicle {
    pub(super) fn new() -> Self {
        let counters = Counters {
            jobs: Progress::default(),
            evictions: 0,
            lost_cpu_s: 0.0,
            waits: Histogram::new(&WAIT_BOUNDS),
            cycles: Histogram::new(&WORK_BOUNDS),
            commits: Histogram::new(&WORK_BOUNDS),
        };
        Self {
            unwritten: Vec::new(),
            evictions: Vec::new(),
            has_new_evictions: false,
            is_sampling: false,
            counters,
        }
    }
}

fn is_top(share: &&Share) -> bool {
    !share.path.contains('/')
}

fn held_by_all(shares: &[Share]) -> Amounts {
    let mut held = Amounts::new();
    for (resource, amount) in shares.iter().filter(is_top).flat_map(|it| &it.held) {
        *held.entry(resource.clone()).or_default() += amount;
    }
    held
}

impl Scheduler {
    pub(super) fn note(&mut self, happening: Happening) {
        self.chronicle.unwritten.push(Event(self.clock.now().millis(), happening));
    }

    pub(super) fn note_jobs(
        &mut self,
        change: Change,
        jobs @ JobRange { first, count }: JobRange,
        user: &str,
    ) {
        self.conditions.stir(jobs);
        self.frameworks.stir(jobs);
        let (counts, count) = (&mut self.chronicle.counters.jobs, u64::from(count));
        match change {
            Change::Submitted | Change::Requeued => counts.pending += count,
            Change::Started => counts.running += count,
            Change::Succeeded => counts.succeeded += count,
            Change::Failed => counts.failed += count,
            Change::Cancelled => counts.cancelled += count,
            Change::Updated | Change::Held | Change::Released | Change::Evicting => {}
        }
        self.note(Happening::Jobs(change, first.0, count, user.to_owned()));
    }

    pub(super) fn note_eviction(&mut self, eviction: Eviction) {
        let Chronicle { evictions, has_new_evictions, .. } = &mut self.chronicle;
        evictions.push(eviction);
        evictions.drain(..evictions.len().saturating_sub(EVICTIONS_KEPT));
        *has_new_evictions = true;
    }

    /// It was refused.
    pub(super) fn forget_eviction(&mut self, job: JobId) {
        self.chronicle.evictions.retain(|it| it.job != job.0);
        self.chronicle.has_new_evictions = true;
    }

    pub(super) fn write_chronicle(&mut self) -> Result<()> {
        if !self.running.is_empty() && !std::mem::replace(&mut self.chronicle.is_sampling, true) {
            let next = (self.clock.now().millis() + 1).next_multiple_of(INTERVAL_MS);
            self.timers.insert((Time::from_millis(next), Timer::Sample));
        }
        if std::mem::take(&mut self.chronicle.has_new_evictions) {
            self.store.set_evictions(&self.chronicle.evictions)?;
        }
        self.store.add_events(&std::mem::take(&mut self.chronicle.unwritten))
    }

    /// An idle server takes none, and so has no cause to wake.
    pub(super) fn take_sample(&mut self, at: Time) -> Result<()> {
        self.chronicle.is_sampling = false;
        let (shares, capacity) = (self.engine.shares(self.clock.now()), self.engine.capacity());
        let part = |(resource, held): (String, u64)| {
            let whole = *capacity.get(&resource).filter(|&&it| it > 0)?;
            Some((resource, held as f32 / whole as f32))
        };
        let resources = held_by_all(&shares).into_iter().filter_map(part).collect();
        let members = shares
            .into_iter()
            .filter(|it| it.role != Role::App && it.held_share + it.due_share > 0.0);
        let members = members.map(|it| {
            let [cpu, gpu] = [names::CPU, names::GPU]
                .map(|name| part((name.to_owned(), it.held[name])).map_or(0.0, |it| it.1));
            let path = if it.role == Role::Queue { it.path + "/" } else { it.path };
            (path, [it.held_share as f32, it.due_share as f32, cpu, gpu])
        });
        samples::add(
            &mut self.store,
            at.millis(),
            &Sample { until: at.millis(), members: members.collect(), resources },
        )
    }

    /// With the present day, whose waits are for the caller to fill in.
    pub(crate) fn overview(&mut self) -> (Overview, u32) {
        let now = self.clock.now();
        let (shares, mut nodes, mut unused_gpus) = (self.engine.shares(now), BTreeMap::new(), 0);
        for node in self.nodes.iter().filter(|it| !it.record.removed) {
            *nodes.entry(self.state_of(node).to_string()).or_default() += 1;
            unused_gpus += node.unused_gpus.values().map(|it| it.len() as u64).sum::<u64>();
        }
        let paused =
            || self.engine.is_paused().then(|| "an administrator has paused cycles".to_owned());
        let eviction = |it: &Eviction| EvictionRow {
            at: seconds(it.at),
            job: it.job,
            user: it.user.clone(),
            ran_s: seconds(it.at.saturating_sub(it.started)),
            claimant: it.claimant,
        };
        let overview = Overview {
            at: seconds(now.millis()),
            capacity: numbers(&self.engine.capacity()),
            held: numbers(&held_by_all(&shares)),
            running: self.running.len() as u64,
            waiting: shares.iter().filter(is_top).map(|it| it.waiting).sum(),
            shares: shares.into_iter().map(share_row).collect(),
            nodes,
            unused_gpus,
            standstill: self.outage().or_else(paused),
            mean_wait_s: None,
            max_wait_s: None,
            evictions: self.chronicle.evictions.iter().rev().map(eviction).collect(),
            counters: self.chronicle.counters.clone(),
        };
        (overview, self.today())
    }
}
