//! Offers. To the engine a framework's demand is waiting jobs of one CPU each, which are stored
//! nowhere: its units. Those that start on one node are an offer, so offers come in fair order.
//!
//! Nobody knows how much memory a framework wants. So a unit is booked very little, and an offer adds
//! what is spare on its node, which is not booked: the offer is rescinded if other work takes it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use apportion_api::FIRST_UNIT;
use apportion_engine::{
    Effect, JobId, JobRange, MILLICPUS_PER_CPU, NodeId, Outcome, Part, Time, names,
};
use itertools::Itertools;

use super::bids::Terms;
use super::{Framework, Frameworks, random_id};
use crate::framework::{Notice, Offer, Room};
use crate::scheduler::Scheduler;

/// Units that start within this long of each other are in one offer.
const GATHERING: Duration = Duration::from_millis(20);
/// An offer is rescinded after this long if other work waits, and otherwise after the longer time.
const SHORT_LEASE: Duration = Duration::from_secs(2);
const LONG_LEASE: Duration = Duration::from_secs(60);
/// How long a framework gets no offers after it has let one run out, or kept jobs waiting for as long.
const REST: Duration = Duration::from_secs(5);
/// Part of a node is refused no longer, since more of it may come free.
const LONGEST_PART_REFUSAL: Duration = Duration::from_secs(60);
/// A node that is declined would otherwise be offered again at once, and no other ever. This is
/// how often Mesos makes offers.
const LEAST_REFUSAL: Duration = Duration::from_secs(1);
/// The least that Mesos offers.
pub(super) const UNIT_MEMORY: u64 = 32 << 20;
/// Long enough to reclaim in, by default. After it, what is free is offered again.
const WAIT_FOR_MEMORY: Duration = Duration::from_mins(5);
/// After reclaiming for memory in vain, how long until a framework's word is taken again.
const DISTRUST: Duration = Duration::from_hours(1);

#[derive(Debug, Default)]
pub(super) struct Units {
    pub(super) count: u64,
    /// By the first of each run that has units still to start: its framework, and how many.
    pub(super) waiting: BTreeMap<JobId, (String, u32)>,
    /// Those that have started, and are in no offer yet.
    fresh: Vec<(String, JobId, Part)>,
    evicted: Vec<JobId>,
}

/// What a framework wants, and has been offered.
#[derive(Debug, Default)]
pub(super) struct Appetite {
    pub(super) is_suppressed: bool,
    /// Since when it has taken what it was offered.
    pub(super) eager_since: Option<Time>,
    /// It has said that it has new work, and has answered no offer since.
    pub(super) has_revived: bool,
    /// It then declined CPUs that came with little memory, so until then its units ask for their part of it.
    pub(super) wants_memory_until: Time,
    /// The same, but no REVIVE or SUPPRESS ends it: what it declines until then was reclaimed for it.
    answers_for_memory_until: Time,
    /// Until then nobody is evicted for it, unless it launches a task.
    distrusted_until: Time,
    /// No call ends it.
    pub(super) rests_until: Time,
    /// For how long it has held offers in vain while jobs waited, since it last launched or rested.
    wasted: Duration,
    /// Until when it wants nothing of each node.
    pub(super) refusals: BTreeMap<String, Time>,
    /// Its units that wait, and on what terms.
    pub(super) bids: (Vec<JobRange>, Option<Terms>),
    pub(super) offers: BTreeMap<String, Lease>,
}

#[derive(Debug)]
pub(super) struct Lease {
    node: NodeId,
    pub(super) units: Vec<(JobId, Part)>,
    spare_memory: u64,
    pub(super) made: Time,
}

/// Offers that have been given up, and whose room is free for the moment.
pub(super) struct Taken {
    pub(super) node: NodeId,
    pub(super) room: Room,
    pub(super) gpus: Vec<u32>,
    /// When it was first offered.
    made: Time,
}

impl Units {
    pub(super) fn forget(&mut self) {
        *self = Self { count: self.count, ..Self::default() };
    }

    /// Returns their framework.
    pub(super) fn count_off(&mut self, unit: JobId, count: u32) -> Option<String> {
        let (&first, (framework, left)) = self.waiting.range_mut(..=unit).next_back()?;
        *left -= count;
        let framework = framework.clone();
        if *left == 0 {
            self.waiting.remove(&first);
        }
        Some(framework)
    }
}

impl Appetite {
    pub(super) fn renew(&mut self, now: Time, is_suppressed: bool) {
        self.is_suppressed = is_suppressed;
        if self.distrusted_until <= now {
            self.eager_since.get_or_insert(now);
        }
        self.refusals.clear();
        (self.has_revived, self.wants_memory_until) = (false, Time::ZERO);
    }

    pub(super) fn revive(&mut self, now: Time) {
        self.renew(now, false);
        self.has_revived = true;
    }

    fn rest(&mut self, now: Time) {
        (self.eager_since, self.rests_until, self.wasted) = (None, now + REST, Duration::ZERO);
    }

    /// Offers that are each declined in time could otherwise keep a wide job from its room for ever.
    fn note_waste(&mut self, now: Time, waste: Option<Duration>) {
        self.wasted = waste.map_or(Duration::ZERO, |it| self.wasted + it);
        if self.wasted >= SHORT_LEASE {
            self.rest(now);
        }
    }

    /// Returns the ids of its offers.
    pub(super) fn forget(&mut self) -> Vec<String> {
        self.bids = Default::default();
        std::mem::take(&mut self.offers).into_keys().collect()
    }

    /// More of the node is free than it refused.
    pub(super) fn reconsider(&mut self, node: &str) {
        self.refusals.remove(node);
    }
}

impl Frameworks {
    /// Keeps the effects that are of units, and gives back any other.
    pub(in crate::scheduler) fn intercept(&mut self, effect: Effect, now: Time) -> Option<Effect> {
        match effect {
            Effect::Start { job, mut parts } if job.0 >= FIRST_UNIT => {
                let framework = self.units.count_off(job, 1).expect("the unit was waiting");
                self.units.fresh.push((framework, job, parts.remove(0)));
                self.wake_at(now + GATHERING);
            }
            Effect::Evict(it) if it.job.0 >= FIRST_UNIT => {
                self.units.evicted.push(it.job);
                self.wake_at(now);
            }
            other => return Some(other),
        }
        None
    }
}

impl Scheduler {
    fn room_of<'a>(&self, units: impl Iterator<Item = &'a (JobId, Part)>) -> Room {
        units.fold(Room::default(), |room, (_, part)| Room {
            millicpus: room.millicpus + self.engine.amount(&part.amounts, names::CPU),
            memory: room.memory + self.engine.amount(&part.amounts, names::MEMORY),
            gpus: room.gpus + part.gpus.len() as u64,
        })
    }

    fn free(&mut self, units: &[(JobId, Part)]) {
        units
            .iter()
            .for_each(|(unit, _)| self.engine.finish(self.clock.now(), *unit, Outcome::Succeeded));
    }

    /// Takes those that are in no offer yet. One stays while more room on its node is being freed for
    /// its framework, which might decline the parts and have had jobs evicted for nothing.
    fn gathered_units(&mut self) -> Vec<(String, JobId, Part)> {
        let Units { waiting, fresh, evicted, .. } = &mut self.frameworks.units;
        let is_of = |unit: JobId, id: &String| {
            waiting.range(..=unit).next_back().is_some_and(|(_, (owner, _))| owner == id)
        };
        let is_whole = |(id, unit, part): &mut (String, JobId, Part)| {
            evicted.contains(unit) || !self.engine.claimants(part.node).any(|it| is_of(it, id))
        };
        let gathered = fresh.extract_if(.., is_whole).collect();
        if !fresh.is_empty() {
            self.frameworks.wake_at(self.clock.now() + SHORT_LEASE / 4);
        }
        gathered
    }

    pub(super) fn make_offers(&mut self) {
        let fresh = self.gathered_units().into_iter();
        let mut groups = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        fresh.for_each(|(id, unit, part)| {
            groups.entry(id).or_default().entry(part.node).or_default().push((unit, part))
        });
        let mut unoffered = BTreeMap::<NodeId, u64>::new();
        for (node, units) in groups.values().flatten() {
            *unoffered.entry(*node).or_default() += units.len() as u64;
        }
        for (id, nodes) in groups {
            let is_wanted = self
                .frameworks
                .by_id
                .get(&id)
                .is_some_and(|it| it.stream.is_some() && !it.appetite.is_suppressed);
            if !is_wanted {
                nodes.values().for_each(|units| self.free(units));
                continue;
            }
            let mut offers = Vec::new();
            for (node, units) in nodes {
                let record = &self.nodes[self.nodes.by_id[&node]].record;
                let (labels, mut room) =
                    (record.labels.iter().cloned().collect(), self.room_of(units.iter()));
                let spare = self.engine.spare(units[0].0);
                // An offer of the node's other CPUs would otherwise take memory from this one, and so end it.
                let kept = spare.millicpus_on_node / MILLICPUS_PER_CPU * UNIT_MEMORY;
                let [of_node, of_user] = self.promised_memory(&id, node);
                let (own, left) = (units.len() as u64, unoffered.entry(node).or_default());
                let spare_memory = (spare.memory_on_node.saturating_sub(of_node + kept) / *left
                    * own)
                    .min(spare.memory_under_limits.saturating_sub(of_user));
                (*left, room.memory) = (*left - own, room.memory + spare_memory);
                let offer = Offer { id: random_id(), node: record.name.clone(), labels, room };
                self.frameworks.get(&id).appetite.offers.insert(
                    offer.id.clone(),
                    Lease { node, units, spare_memory, made: self.clock.now() },
                );
                offers.push(offer);
            }
            self.frameworks.tell(&id, Notice::Offers(offers));
        }
        let evicted = std::mem::take(&mut self.frameworks.units.evicted);
        for id in
            self.frameworks.by_id.keys().filter(|_| !evicted.is_empty()).cloned().collect_vec()
        {
            self.rescind(&id, |_, lease| lease.units.iter().any(|it| evicted.contains(&it.0)));
        }
    }

    /// The spare memory that is in offers: on a node, and to those that may be under a limit with this one.
    fn promised_memory(&self, id: &str, node: NodeId) -> [u64; 2] {
        let (own, mut promised) = (&self.frameworks.by_id[id].record, [0, 0]);
        for Framework { record, appetite, .. } in self.frameworks.by_id.values() {
            let tops = [own, record].map(|it| it.model.queue.split('/').next());
            let is_kin = record.uid == own.uid || tops[0] == tops[1];
            for lease in appetite.offers.values() {
                promised[0] += lease.spare_memory * u64::from(lease.node == node);
                promised[1] += lease.spare_memory * u64::from(is_kin);
            }
        }
        promised
    }

    /// Whether all that it offers is still to be had.
    fn stands(&self, lease: &Lease) -> bool {
        let spare = self.engine.spare(lease.units[0].0);
        self.is_open(lease.node)
            && spare.memory_on_node.min(spare.memory_under_limits) >= lease.spare_memory
    }

    /// Returns whether there were any such.
    fn rescind(&mut self, id: &str, is_over: impl Fn(&Self, &Lease) -> bool) -> bool {
        let offers = &self.frameworks.by_id[id].appetite.offers;
        let over =
            offers.iter().filter(|it| is_over(self, it.1)).map(|it| it.0.clone()).collect_vec();
        for offer in &over {
            let lease =
                self.frameworks.get(id).appetite.offers.remove(offer).expect("it was just listed");
            self.free(&lease.units);
            self.frameworks.tell(id, Notice::Rescind(offer.clone()));
        }
        !over.is_empty()
    }

    pub(super) fn withdraw_offers(&mut self, id: &str) {
        self.rescind(id, |_, _| true);
        self.retract_bids(id);
    }

    fn is_open(&self, node: NodeId) -> bool {
        self.nodes.by_id.get(&node).is_some_and(|&key| self.nodes[key].is_open)
    }

    pub(super) fn tend_offers(&mut self, id: &str) {
        let now = self.clock.now();
        self.rescind(id, |it, lease| !it.stands(lease));
        if !self.frameworks.by_id[id].appetite.offers.is_empty() {
            let mut others = self
                .frameworks
                .by_id
                .values()
                .filter(|it| it.record.id != id && it.stream.is_some());
            let is_wanted = others
                .any(|it| it.appetite.eager_since.is_some() && !it.appetite.is_suppressed)
                || self.engine.any_waits_below(JobId(FIRST_UNIT));
            if self.rescind(id, |_, lease| {
                lease.made + if is_wanted { SHORT_LEASE } else { LONG_LEASE } <= now
            }) {
                self.frameworks.get(id).appetite.rest(now);
            }
        }
        self.bid(id);
        // That also finds new nodes, and the ends of its refusals.
        self.frameworks.wake_at(now + SHORT_LEASE / 4);
    }

    /// Gives up those of the offers that stand. Unless all do, and are of one node, none can be used.
    pub(super) fn take_offers(&mut self, id: &str, offers: &[String]) -> (Vec<Taken>, bool) {
        let appetite = &mut self.frameworks.get(id).appetite;
        let leases = offers.iter().filter_map(|it| appetite.offers.remove(it)).collect_vec();
        let is_whole = leases.len() == offers.len();
        let mut by_node = BTreeMap::<NodeId, Lease>::new();
        for lease in leases {
            match by_node.entry(lease.node) {
                Entry::Vacant(entry) => drop(entry.insert(lease)),
                Entry::Occupied(mut entry) => {
                    entry.get_mut().spare_memory += lease.spare_memory;
                    entry.get_mut().units.extend(lease.units);
                }
            }
        }
        let is_whole = is_whole && by_node.values().all(|it| self.stands(it));
        let take = |Lease { node, units, spare_memory, made }| {
            self.free(&units);
            let booked = self.room_of(units.iter());
            Taken {
                node,
                room: Room { memory: booked.memory + spare_memory, ..booked },
                gpus: units.into_iter().flat_map(|it| it.1.gpus).collect(),
                made,
            }
        };
        let taken = by_node.into_values().map(take).collect_vec();
        let is_usable = is_whole && taken.len() == 1;
        (taken, is_usable)
    }

    /// `left` is what it did not use.
    pub(super) fn note_answer(
        &mut self,
        id: &str,
        left: &Taken,
        has_launched: bool,
        refusal: Duration,
    ) {
        let (now, node) = (
            self.clock.now(),
            self.nodes.by_id.get(&left.node).map(|&key| &self.nodes[key].record),
        );
        let is_waste = !has_launched && self.engine.any_waits_below(JobId(FIRST_UNIT));
        let appetite = &mut self.frameworks.get(id).appetite;
        appetite.note_waste(now, is_waste.then(|| now - left.made + GATHERING));
        let is_lean = node.is_some_and(|it| {
            let of = |name| u128::from(it.capacity.get(name).copied().unwrap_or(0));
            u128::from(left.room.memory + UNIT_MEMORY) * of(names::CPU)
                < u128::from(left.room.millicpus) * of(names::MEMORY)
        });
        // A long refusal is of the node itself, and more memory there would not help.
        let may_want_memory = is_lean && !has_launched && refusal <= LONGEST_PART_REFUSAL;
        if std::mem::take(&mut appetite.has_revived)
            && may_want_memory
            && appetite.eager_since.is_some()
        {
            appetite.wants_memory_until = now + WAIT_FOR_MEMORY;
            appetite.answers_for_memory_until = appetite.wants_memory_until;
            return;
        }
        if has_launched {
            (appetite.distrusted_until, appetite.answers_for_memory_until) =
                (Time::ZERO, Time::ZERO);
        } else if appetite.answers_for_memory_until > now && !is_lean {
            appetite.distrusted_until = now + DISTRUST;
        }
        appetite.wants_memory_until = Time::ZERO;
        appetite.eager_since = has_launched.then(|| appetite.eager_since.unwrap_or(now));
        if let Some(node) = node.filter(|_| left.room.millicpus >= MILLICPUS_PER_CPU) {
            let is_whole = node
                .capacity
                .get(names::CPU)
                .is_some_and(|&it| it < left.room.millicpus + MILLICPUS_PER_CPU);
            let refusal = if is_whole { refusal } else { refusal.min(LONGEST_PART_REFUSAL) };
            let refusal = if has_launched { refusal } else { refusal.max(LEAST_REFUSAL) };
            appetite.refusals.insert(node.name.clone(), now + refusal);
        }
    }
}
