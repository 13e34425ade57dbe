//! The order in which waiting work is served, kept sorted as shares move.
//!
//! Each kind of job has its own copy of the tree, made of *lanes*, with only the members that
//! wait for that kind. A member can be at its due in CPUs and under it in GPUs, so it has a rank
//! for each kind; and when no GPU is free, all GPU work is passed over at once.
//!
//! A subtree that is first-in, first-out throughout has one lane, in which all its work stands by age.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::ops::Bound::{Excluded, Unbounded};

use smallvec::SmallVec;

use crate::job::JobId;
use crate::policy::OrderBy;
use crate::resources::{ResourceSet, Resources};
use crate::shapes::{ShapeId, Shapes};
use crate::table::{Id, Table, define_id};
use crate::tree::{MemberId, ROOT, Tree, Turn};

define_id!(LaneId);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    UnderGuarantee,
    UnderDue,
    Served,
}

/// A member's place among its siblings; the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) need: Need,
    weighted_share: u64,
    weighted_usage: u64,
    turn: Turn,
    pub(crate) member: MemberId,
}

impl Rank {
    fn of(tree: &Tree, id: MemberId, kind: ResourceSet) -> Self {
        let member = &tree[id];
        let need = if member.is_under_guarantee(kind, &member.standing) {
            Need::UnderGuarantee
        } else if member.has_work_under_due(kind, &tree.scale) {
            Need::UnderDue
        } else {
            Need::Served
        };
        let share = tree.scale.size(kind, |it| member.standing.get(it) as f64);
        Self {
            need,
            weighted_share: sortable(share / member.weight_with_history),
            weighted_usage: sortable(member.usage / member.weight),
            turn: member.turn,
            member: id,
        }
    }
}

/// A number that is not negative, as an integer of the same order. The last digits are rounded
/// away, so that 0.15 / 3 ties with 0.05.
pub(crate) fn sortable(value: f64) -> u64 {
    (value.to_bits() + (1 << 15)) >> 16
}

/// A submission's place within its app; the least goes first.
pub(crate) type JobRank = (Reverse<i32>, JobId);

#[derive(Clone, Debug)]
struct Lane {
    parent: Option<LaneId>,
    rank: Rank,
    children: BTreeSet<(Rank, LaneId)>,
    order: OrderBy,
    /// Each waiting shape of each app whose work stands here, by its first submission.
    shapes: BTreeMap<JobRank, (MemberId, ShapeId)>,
    /// How far the walk numbered `walk` has got. Serving a member only ever moves it back, so
    /// what lies before the cursor stays passed.
    cursor: Cell<Cursor>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place<'a> {
    OfMember(&'a Rank),
    OfJob(JobRank),
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    walk: u64,
    child: Option<(Rank, LaneId)>,
    job: Option<JobRank>,
}

/// The waiting jobs of one app and shape, as a walk meets them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stop {
    pub(crate) app: MemberId,
    pub(crate) shape: ShapeId,
    lane: LaneId,
    job: JobRank,
}

/// What a walk may pass without stopping.
pub(crate) trait Sieve {
    fn skips_member(&self, rank: Rank, kind: ResourceSet) -> bool;
    fn skips_shape(&self, shape: ShapeId) -> bool;
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Order {
    lanes: Table<LaneId, Lane>,
    /// Each member's lanes, indexed as the tree is.
    by_member: Vec<SmallVec<[(ResourceSet, LaneId); 2]>>,
    walk: u64,
}

impl Order {
    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.len() == 0
    }

    /// Moves an app's waiting shape within its lane. `None` is not waiting.
    pub(crate) fn shift(
        &mut self,
        tree: &Tree,
        (app, shape, kind): (MemberId, ShapeId, ResourceSet),
        from: Option<JobRank>,
        to: Option<JobRank>,
    ) {
        if from == to {
            return;
        }
        let lane = self.open(tree, tree.line_of(app).unwrap_or(app), kind);
        let shapes = &mut self.lanes[lane].shapes;
        if let Some(from) = from {
            shapes.remove(&from);
        }
        shapes.extend(to.map(|to| (to, (app, shape))));
        self.close_if_empty(lane);
    }

    fn lanes_of(&self, member: MemberId) -> &[(ResourceSet, LaneId)] {
        self.by_member.get(member.index()).map_or(&[], |lanes| lanes)
    }

    fn open(&mut self, tree: &Tree, member: MemberId, kind: ResourceSet) -> LaneId {
        if let Some(&(_, lane)) = self.lanes_of(member).iter().find(|lane| lane.0 == kind) {
            return lane;
        }
        let parent = tree[member].parent.map(|parent| self.open(tree, parent, kind));
        let rank = Rank::of(tree, member, kind);
        let (children, shapes, cursor) = Default::default();
        let lane = self.lanes.insert(Lane {
            parent,
            rank,
            order: tree[member].order,
            children,
            shapes,
            cursor,
        });
        if self.by_member.len() <= member.index() {
            self.by_member.resize(member.index() + 1, SmallVec::new());
        }
        self.by_member[member.index()].push((kind, lane));
        if let Some(parent) = parent {
            self.lanes[parent].children.insert((rank, lane));
        }
        lane
    }

    fn close_if_empty(&mut self, id: LaneId) {
        if self.lanes[id].shapes.is_empty() && self.lanes[id].children.is_empty() {
            let lane = self.lanes.remove(id);
            self.by_member[lane.rank.member.index()].retain(|lane| lane.1 != id);
            if let Some(parent) = lane.parent {
                self.lanes[parent].children.remove(&(lane.rank, id));
                self.close_if_empty(parent);
            }
        }
    }

    /// Follows a change in what an app holds.
    pub(crate) fn rerank_lineage(&mut self, tree: &Tree, app: MemberId) {
        tree.ancestors(app).for_each(|member| self.rerank(tree, member));
    }

    pub(crate) fn rerank(&mut self, tree: &Tree, member: MemberId) {
        for &(kind, id) in self.by_member.get(member.index()).into_iter().flatten() {
            let Some(parent) = self.lanes[id].parent else { continue };
            let rank = Rank::of(tree, member, kind);
            let former = std::mem::replace(&mut self.lanes[id].rank, rank);
            if former != rank {
                self.lanes[parent].children.remove(&(former, id));
                self.lanes[parent].children.insert((rank, id));
            }
        }
    }

    /// For each kind that a member waits for, the least that the next job of any of its apps needs.
    pub(crate) fn next_jobs(
        &self,
        member: MemberId,
        shapes: &Shapes,
    ) -> impl Iterator<Item = (ResourceSet, Resources)> {
        self.lanes_of(member)
            .iter()
            .filter_map(|&(kind, lane)| Some((kind, self.least_next(lane, shapes)?)))
    }

    fn least_next(&self, lane: LaneId, shapes: &Shapes) -> Option<Resources> {
        let own =
            self.lanes[lane].shapes.values().next().map(|&(_, shape)| shapes[shape].least.clone());
        let below =
            self.lanes[lane].children.iter().filter_map(|&(_, it)| self.least_next(it, shapes));
        own.into_iter().chain(below).reduce(|a, b| a.zip(&b, u64::min))
    }

    /// Starts again from the front.
    pub(crate) fn begin_walk(&mut self) {
        self.walk += 1;
    }

    /// The first work in order that this walk has not passed. It is met again until it is passed.
    pub(crate) fn next(&self, sieve: &impl Sieve) -> Option<Stop> {
        let roots = self.lanes_of(ROOT).iter();
        let roots = roots.filter(|&&(kind, lane)| !sieve.skips_member(self.lanes[lane].rank, kind));
        let firsts = roots.filter_map(|&(kind, lane)| self.first_in(lane, kind, sieve));
        firsts.min_by(|a, b| self.places(a).cmp(&self.places(b)))
    }

    pub(crate) fn pass(&self, stop: Stop) {
        let cursor = Cursor { walk: self.walk, child: None, job: Some(stop.job) };
        self.lanes[stop.lane].cursor.set(cursor);
    }

    fn first_in(&self, id: LaneId, kind: ResourceSet, sieve: &impl Sieve) -> Option<Stop> {
        fn after<T>(passed: Option<T>) -> (Bound<T>, Bound<T>) {
            (passed.map_or(Unbounded, Excluded), Unbounded)
        }
        let lane = &self.lanes[id];
        let mut cursor = lane.cursor.get();
        if cursor.walk != self.walk {
            cursor = Cursor { walk: self.walk, ..Cursor::default() };
        }
        let mut first = None;
        for (&job, &(app, shape)) in lane.shapes.range(after(cursor.job)) {
            if !sieve.skips_shape(shape) {
                first = Some(Stop { app, shape, lane: id, job });
                break;
            }
            cursor.job = Some(job);
        }
        if lane.order == OrderBy::Fifo {
            lane.cursor.set(cursor);
            let children =
                lane.children.iter().filter(|&&(rank, _)| !sieve.skips_member(rank, kind));
            let below = children
                .filter_map(|&(_, it)| Some((self.oldest(it), self.first_in(it, kind, sieve)?)));
            let own = first.map(|stop| (Some(stop.job.1), stop));
            return below.chain(own).min_by_key(|&(oldest, _)| oldest).map(|(_, stop)| stop);
        }
        for &(rank, child) in lane.children.range(after(cursor.child)) {
            if !sieve.skips_member(rank, kind) {
                first = self.first_in(child, kind, sieve);
                if first.is_some() {
                    break;
                }
            }
            cursor.child = Some((rank, child));
        }
        lane.cursor.set(cursor);
        first
    }

    /// Takes time in proportion to the subtree, but only a fair queue in a FIFO one needs it.
    fn oldest(&self, lane: LaneId) -> Option<JobId> {
        let Lane { shapes, children, .. } = &self.lanes[lane];
        let below = children.iter().filter_map(|&(_, child)| self.oldest(child));
        shapes.keys().map(|&(_, job)| job).chain(below).min()
    }

    /// Where it stands among its siblings at each level, from the top down.
    fn places(&self, stop: &Stop) -> SmallVec<[Place<'_>; 8]> {
        let mut places = SmallVec::from_elem(Place::OfJob(stop.job), 1);
        let mut lane = stop.lane;
        while let Some(parent) = self.lanes[lane].parent {
            places.push(match self.lanes[parent].order {
                OrderBy::Fair => Place::OfMember(&self.lanes[lane].rank),
                OrderBy::Fifo => {
                    Place::OfJob((Reverse(0), self.oldest(lane).unwrap_or(stop.job.1)))
                }
            });
            lane = parent;
        }
        places.reverse();
        places
    }

    /// Checks every rank against a fresh one, and returns the waiting shapes.
    pub(crate) fn audit(&self, tree: &Tree) -> BTreeSet<(MemberId, ShapeId, JobId)> {
        for &(kind, id) in self.by_member.iter().flatten() {
            let lane = &self.lanes[id];
            assert!(!lane.shapes.is_empty() || !lane.children.is_empty(), "an empty lane is open");
            if let Some(parent) = lane.parent {
                assert_eq!(lane.rank, Rank::of(tree, lane.rank.member, kind));
                assert!(self.lanes[parent].children.contains(&(lane.rank, id)));
            }
        }
        let lanes = self.lanes.iter().map(|(_, lane)| lane);
        lanes
            .flat_map(|it| it.shapes.iter().map(|(&(_, job), &(app, shape))| (app, shape, job)))
            .collect()
    }
}
