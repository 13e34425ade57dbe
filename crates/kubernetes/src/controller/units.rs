//! A unit's life: what the scheduler is told of it, given how its pods are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use apportion_engine::{Amounts, names};
use apportion_notation::explain::counted;
use apportion_server::pods::{Booking, End, Hosts, News, Report, Terms, Ticket, Work};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::orders::own_stop;
use super::{Controller, Timer};
use crate::node::MOST_GPUS;
use crate::pod::{Key, Pod, Uid};
use crate::{layout, requests};

/// A group that has lost a pod keeps its room this long for the replacement.
const WAIT_FOR_REPLACEMENT: Duration = Duration::from_secs(60);
/// How a waiting group is best laid out depends on other schedulers' pods, which come and go.
const LAYOUT_LIFE: Duration = Duration::from_secs(30);

/// What the scheduler has of a unit.
#[derive(Debug, Default)]
pub(super) enum Stage {
    #[default]
    Unreported,
    /// It waits, on these terms if they were given since the link was made.
    Reported(Option<Box<Work>>),
    Booked(Booking),
}

#[derive(Debug, Default)]
pub(super) struct Unit {
    pub(super) members: BTreeSet<Uid>,
    pub(super) life: u64,
    pub(super) stage: Stage,
    /// Its pods have been placed in its booking.
    pub(super) has_begun: bool,
    pub(super) is_stopping: bool,
    /// Since when it has had fewer pods than its size.
    pub(super) short_since: Option<Instant>,
    /// The end that tells most of those of its pods, and when that pod was made.
    pub(super) end: Option<(End, Option<Timestamp>)>,
    /// Why it could not be bound, and until when it is left alone.
    pub(super) setback: Option<(String, Instant)>,
    /// What its waiting pods should say.
    pub(super) explanation: Option<String>,
    /// The scheduler last said that more nodes would not help.
    pub(super) waits_by_policy: bool,
    pub(super) next_layout: Option<Instant>,
}

impl Unit {
    pub(super) fn has_all_it_needs(&self) -> bool {
        matches!(self.stage, Stage::Booked(_)) && self.members.len() == 1
    }

    /// That of the latest pod, which may have replaced another; among pods made together, a failure.
    pub(super) fn note_end(&mut self, end: &End, created: Option<Timestamp>) {
        let weight = |end: &End, created| (created, *end != End::Exited(0));
        if self.end.as_ref().is_none_or(|it| weight(&it.0, it.1) < weight(end, created)) {
            self.end = Some((end.clone(), created));
        }
    }
}

/// A unit's pods, oldest first.
pub(super) struct Census<'a> {
    pub(super) placed: Vec<&'a Pod>,
    pub(super) waiting: Vec<&'a Pod>,
    /// Of those that the same controller made.
    succeeded: usize,
    /// As the oldest that has not ended says.
    pub(super) size: usize,
}

pub(super) fn uids(pods: &[&Pod]) -> Vec<Uid> {
    pods.iter().map(|it| Arc::clone(&it.reference.uid)).collect()
}

fn size_of(pod: &Pod) -> usize {
    pod.own().group.as_ref().map_or(1, |it| it.size as usize)
}

impl Census<'_> {
    /// How many must start together, now that some of the group may have done their part.
    pub(super) fn wanted(&self) -> usize {
        self.size - self.succeeded % self.size
    }

    /// The nodes of those that are placed, and the most that they have on one.
    fn footprint(&self) -> Booking {
        let by_node =
            self.placed.iter().into_group_map_by(|it| it.node.clone().unwrap_or_default());
        let mut part = Amounts::new();
        for pods in by_node.values() {
            requests::raise(&mut part, &requests::sum(pods.iter().map(|it| &it.needs)));
        }
        Booking { nodes: by_node.into_keys().sorted().collect(), part }
    }
}

fn work(pods: &[&Pod], (nodes, part): (usize, Amounts), hosts: Arc<Hosts>) -> Box<Work> {
    let (first, all) = (pods[0].own(), || pods.iter().map(|it| &it.own().terms));
    let terms = Terms {
        protect: all().any(|it| it.protect),
        grace: all().map(|it| it.grace).max().unwrap_or_default(),
        time: all().map(|it| it.time).reduce(|a, b| Some(a?.max(b?))).flatten(),
        ..first.terms.clone()
    };
    Box::new(Work {
        namespace: pods[0].reference.namespace.clone(),
        name: first.group.as_ref().map_or(&pods[0].reference.name, |it| &it.name).clone(),
        terms,
        part,
        nodes: nodes as u32,
        hosts,
        started_ms: pods
            .iter()
            .filter_map(|it| it.own().admitted?.as_millisecond().try_into().ok())
            .min(),
        ports: pods.iter().flat_map(|it| it.ports.iter().cloned()).collect(),
    })
}

impl Controller {
    pub(super) fn census(&self, key: &str) -> Census<'_> {
        let all =
            self.members(&self.units[key]).sorted_by_key(|it| (it.created, &it.reference.name));
        let (ended, live): (Vec<_>, Vec<_>) = all.partition(|it| it.end.is_some());
        let maker = live.first().map(|it| &it.own().maker);
        let has_succeeded =
            |pod: &&&Pod| pod.end == Some(End::Exited(0)) && Some(&pod.own().maker) == maker;
        Census {
            size: live.first().map_or(1, |it| size_of(it)),
            succeeded: ended.iter().filter(has_succeeded).count(),
            placed: live.iter().copied().filter(|it| it.is_placed()).collect(),
            waiting: live.into_iter().filter(|it| it.waits()).collect(),
        }
    }

    pub(super) fn tell(&mut self, key: &Key, news: News) {
        let ticket = Ticket { key: Arc::clone(key), life: self.units[key].life };
        self.reports.push(Report::Unit(ticket, news));
    }

    /// What follows is a new job, for which no order of the old one counts.
    pub(super) fn end_life(&mut self, key: &Key, otherwise: End) {
        if matches!(self.units[key].stage, Stage::Unreported) {
            return;
        }
        let end = self.unit(key).end.take().map_or(otherwise, |it| it.0);
        self.tell(key, News::Ended(end));
        self.lives += 1;
        let (life, unit) = (self.lives, self.unit(key));
        let (members, setback) = (std::mem::take(&mut unit.members), unit.setback.take());
        *unit = Unit { members, life, setback, ..Unit::default() };
    }

    pub(super) fn review_unit(&mut self, key: &Key) {
        let (unit, census) = (&self.units[key], self.census(key));
        let is_over = match &unit.stage {
            Stage::Booked(_) if census.placed.is_empty() => {
                unit.has_begun || unit.is_stopping || census.waiting.len() < census.wanted()
            }
            // It has been resized, or someone else has bound it. A group's room is not all in use.
            Stage::Booked(booking) => {
                let used = census.footprint();
                !(used.nodes.iter().all(|it| booking.nodes.contains(it))
                    && requests::covers(&booking.part, &used.part)
                    && (census.size > 1 || requests::covers(&used.part, &booking.part)))
            }
            Stage::Reported(_) => !census.placed.is_empty(),
            Stage::Unreported => false,
        };
        let is_placed = !census.placed.is_empty();
        if is_over {
            self.end_life(key, End::Withdrawn);
        }
        match self.units[key].stage {
            Stage::Booked(_) => self.review_booked(key),
            _ if is_placed => self.adopt(key),
            _ => self.offer(key),
        }
        self.explain(key);
        if self.units[key].members.is_empty() {
            self.units.remove(key);
        }
    }

    fn review_booked(&mut self, key: &Key) {
        let Census { placed, waiting, succeeded, size } = self.census(key);
        let (has_begun, has_vacancy) = (!placed.is_empty(), placed.len() < size);
        let is_short = has_begun && placed.len() + succeeded < size;
        let replaceable = placed
            .iter()
            .copied()
            .filter(|it| !it.own().terms.protect && !it.is_leaving)
            .collect_vec();
        let (any_waits, replaceable, now) = (!waiting.is_empty(), uids(&replaceable), self.now);
        let unit = self.unit(key);
        unit.has_begun |= has_begun;
        unit.short_since.take_if(|_| !is_short);
        unit.explanation = match (unit.is_stopping, has_vacancy) {
            _ if !has_begun => None,
            (true, _) => Some("its group's former pods have yet to stop".to_owned()),
            (_, true) => Some("it does not fit in the room that its group has".to_owned()),
            _ => Some(format!("its group has its {}", counted(size as u64, "pod"))),
        };
        if any_waits
            && has_vacancy
            && !unit.is_stopping
            && unit.setback.as_ref().is_none_or(|it| it.1 <= now)
        {
            unit.explanation.take_if(|_| unit.short_since.is_none());
            self.agenda.start(key);
        }
        match self.units[key].short_since {
            None if is_short => {
                self.unit(key).short_since = Some(now);
                self.wake_in(WAIT_FOR_REPLACEMENT, Timer::Unit(Arc::clone(key)));
            }
            Some(since) if since + WAIT_FOR_REPLACEMENT <= now && !replaceable.is_empty() => {
                self.unit(key).is_stopping = true;
                let cause = format!("its group has had fewer than its {size} pods for a minute");
                replaceable.iter().for_each(|uid| self.evict(uid, &own_stop(cause.clone())));
            }
            _ => {}
        }
    }

    /// One that no node could hold will be turned down by its kubelet, and is no job meanwhile.
    fn adopt(&mut self, key: &Key) {
        let census = self.census(key);
        let booking = census.footprint();
        let mut nodes = booking.nodes.iter().map(|it| self.mirror.node(it));
        let fits = |pod: &&Pod| {
            let node = pod.node.as_ref().and_then(|it| self.mirror.node(it));
            let runs = pod.own().admitted.is_some()
                && requests::amount(&pod.needs, names::GPU) <= MOST_GPUS;
            node.is_some_and(|node| runs || requests::covers(&node.allocatable, &pod.needs))
        };
        if !(nodes.all(|it| it.is_some()) && census.placed.iter().all(fits)) {
            return;
        }
        let (layout, anywhere) =
            ((booking.nodes.len(), booking.part.clone()), Hosts::AllBut([].into()));
        let work = work(&census.placed, layout, Arc::new(anywhere));
        self.begin_life(key);
        self.tell(key, News::Runs(work, booking.nodes.clone()));
        self.stirred_nodes.extend(booking.nodes.iter().cloned());
        self.unit(key).stage = Stage::Booked(booking);
        self.review_booked(key);
    }

    fn begin_life(&mut self, key: &Key) {
        if matches!(self.units[key].stage, Stage::Unreported) {
            self.lives += 1;
            (self.unit(key).life, self.unit(key).end) = (self.lives, None);
            self.unit(key).explanation = None;
        }
    }

    fn offer(&mut self, key: &Key) {
        let plan = match &self.units[key] {
            Unit { setback: Some((cause, until)), .. } if *until > self.now => Err(cause.clone()),
            Unit { is_stopping: true, .. } => Err("it has been cancelled".to_owned()),
            _ => self.plan(key),
        };
        match plan {
            Ok(work) => {
                // The scheduler may have ruled a node out for a port that is free again.
                let is_known = work.ports.is_empty()
                    && matches!(&self.units[key].stage, Stage::Reported(Some(it)) if *it == work);
                if !is_known {
                    self.begin_life(key);
                    self.unit(key).stage = Stage::Reported(Some(work.clone()));
                    self.tell(key, News::Waits(work));
                }
            }
            Err(obstacle) => {
                self.end_life(key, End::Withdrawn);
                self.unit(key).explanation = Some(obstacle);
                self.unit(key).waits_by_policy = false;
            }
        }
    }

    /// The job that a unit's waiting pods make, or why they make none.
    fn plan(&mut self, key: &Key) -> Result<Box<Work>, String> {
        let census = self.census(key);
        let (wanted, Census { waiting, size, .. }) = (census.wanted(), census);
        if let Some(other) = waiting.iter().find(|it| size_of(it) != size) {
            return Err(format!(
                "the pods of its group give both {size} and {} as its size",
                size_of(other)
            ));
        }
        let Some(chosen) = waiting.get(..wanted).map(uids) else {
            return Err(format!(
                "its group has {} of its {size} pods",
                waiting.len() + size - wanted
            ));
        };
        let whose = if size > 1 { "for its group as a whole, " } else { "" };
        let hosts = self.mirror.hosts(&chosen).map_err(|cause| format!("{whose}{cause}"))?;
        let now = self.now;
        if size > 1 && self.units[key].next_layout.is_none_or(|it| it <= now) {
            self.unit(key).next_layout = Some(now + LAYOUT_LIFE);
            self.wake_in(LAYOUT_LIFE, Timer::Unit(Arc::clone(key)));
        }
        let pods = chosen.iter().filter_map(|uid| self.mirror.pod(uid)).collect_vec();
        let needs = pods
            .iter()
            .map(|it| &it.needs)
            .sorted_by_key(|it| layout::largest_first(it))
            .collect_vec();
        let layout = match size == 1 || !pods.iter().flat_map(|it| &it.ports).all_unique() {
            true => layout::apart(&needs),
            false => {
                let nodes = self
                    .mirror
                    .nodes()
                    .filter(|it| it.closure.is_none() && hosts.include(&it.name));
                let rooms = nodes.map(|node| self.mirror.room(node, |pod| pod.own.is_none()));
                layout::choose(&needs, &rooms.collect_vec())
            }
        };
        Ok(work(&pods, layout, hosts))
    }
}
