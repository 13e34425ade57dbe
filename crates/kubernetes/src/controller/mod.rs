//! Keeps the scheduler's books and the cluster in step. It has no I/O, and is told the time.
//!
//! Every pod on a node is counted once: within a unit's booking, or else against the node's capacity.

mod agenda;
mod nodes;
mod orders;
mod units;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use apportion_server::pods::{Books, Host, Report};
use indexmap::IndexSet;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use tokio::time::Instant;

use self::agenda::Agenda;
use self::units::{Stage, Unit};
use crate::mirror::Mirror;
use crate::node::Node;
use crate::pod::{Key, Pod};

#[expect(clippy::large_enum_variant, reason = "one is kept only until it has been seen")]
pub(crate) enum Object {
    Node(Node),
    Pod(Pod),
    Claim(PersistentVolumeClaim),
    Volume(PersistentVolume),
    Budget(PodDisruptionBudget),
}

/// Something to look at later. It may be moot by then.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Unit(Key),
    Overfull(String),
}

/// Which of the units that have no room a change may matter to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    /// Those with host ports or volumes.
    Some,
    All,
}

pub(crate) struct Controller {
    now: Instant,
    mirror: Mirror,
    units: HashMap<Key, Unit>,
    lives: u64,
    /// The nodes on the scheduler's books, each with what was last reported of it.
    hosts: HashMap<String, Option<Host>>,
    stirred_units: IndexSet<Key>,
    stirred_nodes: BTreeSet<String>,
    concern: Option<Concern>,
    timers: BTreeSet<(Instant, Timer)>,
    /// Of units. They follow those of nodes, which they may name.
    reports: Vec<Report>,
    agenda: Agenda,
}

impl Controller {
    pub(crate) fn new(Books { hosts, units }: Books, now: Instant) -> Self {
        let unit = |(key, booking): (Key, Option<_>)| {
            let stage = booking.map_or(Stage::Reported(None), Stage::Booked);
            (key, Unit { stage, ..Unit::default() })
        };
        Self {
            now,
            mirror: Mirror::default(),
            lives: 0,
            stirred_units: units.iter().map(|it| Arc::clone(&it.0)).collect(),
            units: units.into_iter().map(unit).collect(),
            stirred_nodes: hosts.iter().cloned().collect(),
            hosts: hosts.into_iter().map(|name| (name, None)).collect(),
            concern: None,
            timers: BTreeSet::new(),
            reports: Vec::new(),
            agenda: Agenda::default(),
        }
    }

    pub(crate) fn see(&mut self, object: Object, is_gone: bool) {
        match object {
            Object::Node(node) => {
                let name = node.name.clone();
                if self.mirror.put_node(&name, (!is_gone).then_some(node)) {
                    self.stirred_nodes.insert(name);
                    self.concern = Some(Concern::All);
                }
            }
            Object::Budget(budget) => self.mirror.budgets.note(&budget, is_gone),
            Object::Pod(pod) => self.see_pod(pod, is_gone),
            Object::Claim(claim) => {
                self.mirror.volumes.note_claim(claim, is_gone);
                self.concern = self.concern.max(Some(Concern::Some));
            }
            Object::Volume(volume) => {
                self.mirror.volumes.note_volume(volume, is_gone);
                self.concern = self.concern.max(Some(Concern::Some));
            }
        }
    }

    fn see_pod(&mut self, mut pod: Pod, is_gone: bool) {
        let uid = Arc::clone(&pod.reference.uid);
        let former = self.mirror.remove_pod(&uid);
        if let Some(former) = &former {
            pod.succeed(former);
            // As most are: that it is bound, or how its containers do.
            if !is_gone && pod.has_same_room_as(former) {
                return self.mirror.add_pod(pod);
            }
            if let Some(unit) = self.stir(former) {
                unit.members.remove(&uid);
            }
        }
        if former.as_ref().is_some_and(Pod::is_placed) != (pod.is_placed() && !is_gone) {
            self.note_move(&pod);
        }
        if let Some(unit) = self.stir(&pod) {
            unit.members.extend((!is_gone).then_some(uid));
            if former.is_none_or(|it| it.end.is_none())
                && let Some(end) = &pod.end
            {
                unit.note_end(end, pod.created);
            }
        }
        if !is_gone && (pod.own.is_some() || pod.is_placed()) {
            self.mirror.add_pod(pod);
        }
    }

    /// Has a pod's node and its unit looked at, and returns the unit.
    fn stir(&mut self, pod: &Pod) -> Option<&mut Unit> {
        self.stirred_nodes.extend(pod.node.clone());
        let key = &pod.own.as_ref()?.key;
        self.stirred_units.insert(Arc::clone(key));
        Some(self.units.entry(Arc::clone(key)).or_default())
    }

    /// A pod has come to a node or left one, which may bar others or let them in.
    fn note_move(&mut self, pod: &Pod) {
        let concerns = [
            (!pod.ports.is_empty()).then_some(Concern::Some),
            (!pod.aversions.is_empty()).then_some(Concern::All),
        ];
        self.concern = concerns.into_iter().fold(self.concern, Ord::max);
    }

    fn wake_in(&mut self, delay: Duration, timer: Timer) {
        self.timers.insert((self.now + delay, timer));
    }

    pub(crate) fn next_wakeup(&self) -> Option<Instant> {
        self.timers.first().map(|it| it.0).into_iter().chain(self.agenda.next_retry()).min()
    }

    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = now;
        while self.timers.first().is_some_and(|it| it.0 <= now) {
            match self.timers.pop_first().expect("it was just seen").1 {
                Timer::Unit(key) => self.stirred_units.extend([key]),
                Timer::Overfull(node) => self.relieve(&node),
            }
        }
        self.agenda.revive_retries(now);
    }

    pub(crate) fn has_news(&self) -> bool {
        self.concern.is_some()
            || !(self.stirred_units.is_empty()
                && self.stirred_nodes.is_empty()
                && self.reports.is_empty())
    }

    /// Looks at all that has changed.
    pub(crate) fn take_reports(&mut self) -> Vec<Report> {
        if let Some(concern) = self.concern.take() {
            let is_particular = |pod: &Pod| !pod.ports.is_empty() || !pod.own().claims.is_empty();
            let concerned = self.units.iter().filter(|(_, unit)| {
                !unit.has_all_it_needs()
                    && (concern == Concern::All || self.members(unit).any(is_particular))
            });
            let concerned = concerned.map(|it| Arc::clone(it.0)).collect_vec();
            self.stirred_units.extend(concerned);
        }
        // A list comes in order of name, and jobs get their places in line in this order.
        let mut keys = std::mem::take(&mut self.stirred_units);
        keys.retain(|key| self.units.contains_key(key));
        keys.sort_by_cached_key(|key| self.members(&self.units[key]).map(|it| it.created).min());
        keys.iter().for_each(|key| self.review_unit(key));
        let names = std::mem::take(&mut self.stirred_nodes);
        let mut reports = names.into_iter().filter_map(|name| self.review_node(name)).collect_vec();
        reports.append(&mut self.reports);
        reports
    }

    fn members<'a>(&'a self, unit: &'a Unit) -> impl Iterator<Item = &'a Pod> {
        unit.members.iter().filter_map(|uid| self.mirror.pod(uid))
    }

    fn unit(&mut self, key: &str) -> &mut Unit {
        self.units.get_mut(key).expect("a unit is dropped only at the end of its review")
    }
}
