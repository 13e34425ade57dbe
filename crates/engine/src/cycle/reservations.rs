//! Room gathered for the first blocked jobs, which others may use only if they do not delay them.
//!
//! Reservations are given out afresh in each round of placement, and planned only once some other
//! job might fit, since until then they forbid nothing.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::paper::Paper;
use super::{Decision, Means};
use crate::allocation::{Part, Parts, Phase, total_of};
use crate::backlog::{BatchId, GroupKey};
use crate::cluster::{Cluster, NodeId, Term};
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceId, Resources};
use crate::shapes::{Shape, ShapeId};
use crate::time::Time;

/// Up to this many nodes, a plan looks at all of them and so finds the earliest start.
const SMALL_CLUSTER: usize = 256;
/// Beyond that, at the last plan's nodes and this many more of the emptiest in each class.
const SPARE_CANDIDATES: usize = 4;

/// One node's part in a reservation.
#[derive(Clone, Debug)]
pub(crate) struct Booking {
    pub(crate) holder: JobId,
    pub(super) shape: ShapeId,
    start: Time,
    end: Time,
    need: Resources,
    /// What the node will have to spare when the holder starts.
    pub(super) slack: Resources,
}

#[derive(Clone, Debug)]
struct Reservation {
    holder: JobId,
    shape: ShapeId,
    start: Option<Time>,
    nodes: Vec<NodeId>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reservations {
    current: Vec<Reservation>,
    planned: usize,
    /// The holders that have theirs for their age.
    pub(super) aged: Vec<JobId>,
    bookings: FxHashMap<NodeId, SmallVec<Booking, 1>>,
    /// Where room has been gathering, which a new plan should not forget.
    former_nodes: Vec<NodeId>,
    /// Nodes that will have room in the next round which they did not have in this one.
    to_revisit: Vec<NodeId>,
}

impl Reservations {
    pub(super) fn len(&self) -> usize {
        self.current.len()
    }

    pub(super) fn shapes(&self) -> impl Iterator<Item = ShapeId> {
        self.current.iter().map(|reservation| reservation.shape)
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = JobId> {
        self.current.iter().map(|reservation| reservation.holder)
    }

    pub(crate) fn start_of(&self, job: JobId) -> Option<Time> {
        self.current.iter().find(|reservation| reservation.holder == job)?.start
    }

    /// The bookings that `need` on `node` until `end` would delay.
    pub(crate) fn delayed<'a>(
        &'a self,
        node: NodeId,
        need: &Resources,
        end: Time,
    ) -> impl Iterator<Item = &'a Booking> {
        let bookings = self.bookings.get(&node).into_iter().flatten();
        bookings.filter(move |booking| end > booking.start && !booking.slack.covers(need))
    }

    /// A job that will still run when a holder starts uses up slack, unless it can be called in.
    pub(super) fn note_taken(&mut self, part: &Part, end: Time, lender: Option<JobId>) {
        for booking in self.bookings.get_mut(&part.node).into_iter().flatten() {
            if end > booking.start && Some(booking.holder) != lender {
                booking.slack = booking.slack.minus(&part.amounts);
            }
        }
    }

    pub(super) fn revisit(&mut self, node: NodeId) {
        self.to_revisit.push(node);
    }

    pub(super) fn cancel(&mut self, job: JobId, cluster: &mut Cluster) {
        let Some(index) = self.current.iter().position(|it| it.holder == job) else { return };
        self.planned -= usize::from(index < self.planned);
        for node in self.current.remove(index).nodes {
            self.bookings.entry(node).or_default().retain(|booking| booking.holder != job);
            cluster.mark_promising(node);
        }
    }

    /// Withdraws every reservation, so that the round can give them to whoever is first now.
    pub(super) fn reopen(&mut self, cluster: &mut Cluster) {
        let nodes: Vec<_> = self.current.drain(..).flat_map(|it| it.nodes).collect();
        nodes.iter().chain(&self.to_revisit).for_each(|&node| cluster.mark_promising(node));
        if !nodes.is_empty() {
            self.former_nodes = nodes;
            self.former_nodes.sort_unstable();
        }
        self.to_revisit.clear();
        self.bookings.clear();
        self.aged.clear();
        self.planned = 0;
    }
}

impl Engine {
    /// When a job that starts now is sure to have ended.
    pub(crate) fn planned_end(&self, shape: &Shape) -> Time {
        shape.request.time_limit.map_or(Time::NEVER, |limit| self.now + limit)
    }

    /// Reserves for a batch's next job. If its loans are all that is in the way, calls them in.
    pub(super) fn reserve(&mut self, batch: BatchId) -> Option<Decision> {
        let (holder, shape) = (self.backlog[batch].next_job(), self.backlog[batch].shape);
        if self.shapes[shape].most == 0
            || self.cluster.is_closed_to(&self.shapes[shape])
            || self.reservations.holders().contains(&holder)
        {
            return None;
        }
        self.reservations.current.push(Reservation {
            holder,
            shape,
            start: None,
            nodes: Vec::new(),
        });
        if !self.allocations.loans.contains_key(&holder) || !self.resolved.evicts {
            return None;
        }
        self.plan_reservations();
        self.call_in_loans(batch, self.reservations.current.last()?)
    }

    fn call_in_loans(&self, batch: BatchId, reservation: &Reservation) -> Option<Decision> {
        reservation.start.filter(|&start| start <= self.now)?;
        let shape = &self.shapes[reservation.shape];
        let is_open =
            |&node: &NodeId| self.stays_open_for_claim(self.backlog[batch].app, shape, node);
        reservation.nodes.iter().all(is_open).then_some(())?;
        let borrowers = self.allocations.loans[&reservation.holder].iter().copied();
        let borrowers = borrowers.filter(|job| {
            let borrower = &self.allocations.by_job[job];
            borrower.phase == Phase::Running && self.is_ripe(borrower.app, borrower.started)
        });
        let mut paper = Paper::new(self);
        borrowers.sorted_by_key(|&job| self.loss(job)).for_each(|job| paper.take(job));
        let fit = |paper: &Paper, node| {
            let room = paper.room_with_victims(node, &self.cluster[node].room_soon);
            self.cluster.fit_beside(shape, node, &room, |_, job| paper.stays(job))
        };
        let parts = reservation.nodes.iter().map(|&node| Some(Part::new(node, fit(&paper, node)?)));
        let parts: Parts = parts.collect::<Option<_>>()?;
        let (GroupKey { app, badge, .. }, total) = (self.backlog[batch].group(), total_of(&parts));
        if paper.broken_cap(app, &total).is_some() || !self.accounts_admit(badge, &total) {
            return None;
        }
        paper.drop_spare_victims(app, &parts, |paper, node| fit(paper, node).is_some());
        Some(Decision { batch, parts, means: Means::CallIn(paper.victims), lender: None })
    }

    pub(crate) fn plan_reservations(&mut self) {
        while let Some(reservation) = self.reservations.current.get(self.reservations.planned) {
            let bookings = self.plan(reservation);
            let start = bookings.first().map(|(_, booking)| booking.start);
            let reservation = &mut self.reservations.current[self.reservations.planned];
            reservation.start = start;
            reservation.nodes = bookings.iter().map(|&(node, _)| node).collect();
            for (node, booking) in bookings {
                self.reservations.bookings.entry(node).or_default().push(booking);
            }
            self.reservations.planned += 1;
            // If it has not started by then, the plan has slipped, and more may backfill.
            self.wake_at(start.unwrap_or(Time::NEVER));
        }
    }

    /// Books the nodes on which the holder can start soonest.
    fn plan(
        &self,
        &Reservation { holder, shape: shape_id, .. }: &Reservation,
    ) -> Vec<(NodeId, Booking)> {
        let shape = &self.shapes[shape_id];
        let ready_at = |node: NodeId| {
            let mut rooms = self.rooms_to_come(node, holder);
            let (time, _) = rooms.find(|(time, room)| {
                self.cluster
                    .fit_beside(shape, node, room, |term, _| term.end(self.now) > *time)
                    .is_some()
            })?;
            // Among equals, stay where room has been gathering.
            Some((time, self.reservations.former_nodes.binary_search(&node).is_err(), node))
        };
        let mut ready: Vec<_> = self.candidates(holder, shape).filter_map(ready_at).collect();
        ready.sort_unstable();
        let wanted = shape.request.nodes as usize;
        let Some(start) = self.first_start(shape, &ready) else { return Vec::new() };
        // Those that are ready last, so that nodes which are idle now stay open to others.
        let is_open =
            |node| self.cluster.closures.next_opening(node, &shape.request, start) == start;
        ready.retain(|&(time, _, node)| time <= start && is_open(node));
        ready.sort_by_key(|&(time, ..)| std::cmp::Reverse(time));

        let end = Term::new(start, shape.request.time_limit).end(start);
        let book = |&(_, _, node): &(Time, bool, NodeId)| {
            let by_then = self.rooms_to_come(node, holder).take_while(|(time, _)| *time <= start);
            let (_, room) = by_then.last().expect("the first room is the present one");
            let class = self.cluster.class_of(node);
            let need = class.need(&shape.ask);
            let room = room.minus(
                &self.cluster.withheld(node, &shape.ask, |term, _| term.end(self.now) > start),
            );
            let slack =
                room.minus(&class.room_required(&shape.ask, &need, room.get(ResourceId::GPU)));
            (node, Booking { holder, shape: shape_id, start, end, need, slack })
        };
        ready.iter().take(wanted).map(book).collect()
    }

    /// When enough of the nodes, the soonest ready first, have room and no maintenance in the way.
    fn first_start(&self, shape: &Shape, ready: &[(Time, bool, NodeId)]) -> Option<Time> {
        let (closures, last) = (&self.cluster.closures, shape.request.nodes as usize - 1);
        let mut start = ready.get(last)?.0;
        while !closures.is_empty() {
            let opening = |&(time, _, node): &(Time, _, _)| {
                closures.next_opening(node, &shape.request, time.max(start))
            };
            let later = ready.iter().map(opening).sorted_unstable().nth(last)?;
            if std::mem::replace(&mut start, later) == later {
                break;
            }
        }
        Some(start)
    }

    fn candidates(&self, holder: JobId, shape: &Shape) -> impl Iterator<Item = NodeId> {
        let mut nodes = SmallVec::<NodeId, 8>::from(&self.reservations.former_nodes[..]);
        if !shape.request.only_nodes.is_empty() {
            nodes.extend(shape.request.only_nodes.iter().filter_map(|it| self.cluster.find(it)));
        } else {
            let small = self.cluster.nodes.len() <= SMALL_CLUSTER;
            let each =
                if small { usize::MAX } else { shape.request.nodes as usize + SPARE_CANDIDATES };
            for class in self.cluster.classes_for(&shape.ask) {
                // Nodes that drain for maintenance are the emptiest, and would crowd out the rest.
                let is_open = |&node: &NodeId| {
                    self.cluster.closures.admit(node, &shape.request)
                        && shape.request.accepts(self.cluster[node].name())
                };
                nodes.extend(class.now.emptiest().filter(|it| small || is_open(it)).take(each));
            }
        }
        for borrower in self.allocations.loans.get(&holder).into_iter().flatten() {
            nodes.extend(self.allocations.by_job[borrower].parts.iter().map(|part| part.node));
        }
        nodes.sort_unstable();
        nodes.dedup();
        nodes.retain(|node| self.cluster.could_host(shape, *node));
        nodes.into_iter()
    }

    /// A node's room now, and after each planned departure. The holder's loans count as gone,
    /// and claimants and earlier reservations as already running.
    fn rooms_to_come(&self, id: NodeId, holder: JobId) -> impl Iterator<Item = (Time, Resources)> {
        let node = &self.cluster[id];
        let loans = self.allocations.loans.get(&holder);
        let lent = move |job: JobId| loans.is_some_and(|borrowers| borrowers.contains(&job));
        let draining = !node.leaving.is_zero();
        let stays = move |job: JobId| {
            !(lent(job) || draining && self.allocations.by_job[&job].phase.is_leaving())
        };
        let mut used = node.used_soon();
        if loans.is_some() {
            node.occupants
                .iter()
                .filter(|(key, _)| lent(key.1))
                .for_each(|(_, it)| used -= &it.amounts);
        }
        let bookings = self.reservations.bookings.get(&id).into_iter().flatten();
        let bookings = bookings.map(|it| (it.end, &it.need));
        bookings.clone().for_each(|(_, need)| used += need);
        let claims = node.claimants.iter().map(|(job, need)| {
            let claim = &self.allocations.by_job[job];
            let limit = self.shapes[claim.shape].request.time_limit;
            let start = self.now + self.tree[claim.app].reclaim.grace;
            (if lent(*job) { start } else { Term::new(start, limit).end(start) }, need)
        });
        let expected = bookings.chain(claims).sorted_by_key(|&(end, _)| end);

        let capacity = &self.cluster.class_of(id).capacity;
        let staying = node.departures(self.now).filter(move |&(_, job, _)| stays(job));
        let departures =
            staying.map(|(end, _, part)| (end, part)).merge_by(expected, |a, b| a.0 <= b.0);
        [(self.now, capacity.minus(&used))].into_iter().chain(departures.map(move |(end, part)| {
            used -= part;
            (end, capacity.minus(&used))
        }))
    }
}
