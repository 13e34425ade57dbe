//! Waiting work in the order in which it is served, kept sorted as shares move.
//!
//! Each kind of job has its own copy of the tree, made of *lanes*, with only the members that
//! wait for that kind. A member can be at its due in CPUs and under it in GPUs, so it has a rank
//! for each kind; and when no GPU is free, all GPU work is passed over at once. Each tier has its
//! own copies in the same way.
//!
//! A subtree with one order throughout that compares jobs has one lane, in which all its work stands.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::ops::Bound::{Excluded, Unbounded};

use smallvec::SmallVec;

use super::{Basis, OrderBy, Sibling};
use crate::backlog::GroupKey;
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceSet, Resources};
use crate::shapes::{ShapeId, Shapes};
use crate::table::{Id, Table, define_id};
use crate::tree::{MemberId, ROOT, Tree, Turn};

define_id!(LaneId);

/// Whatever the order, work is served only if none in an earlier tier can use the room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Regular,
    BeyondSoftLimit,
    Nice,
    /// Its queue is full, so it is not served at all. It stands here only for reclaim within that queue.
    Capped,
}

impl Tier {
    pub(crate) fn is_served(tier: Option<Self>) -> bool {
        tier.is_some_and(|tier| tier != Self::Capped)
    }
}

/// Which copy of the tree.
pub(crate) type Track = (Tier, ResourceSet);

/// A member's place among its siblings; the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    key: [i64; 3],
    turn: Turn,
    pub(crate) member: MemberId,
}

impl Rank {
    fn of(tree: &Tree, id: MemberId, kind: ResourceSet) -> Self {
        Self {
            key: Sibling::key(tree, id, kind, &tree[id].standing),
            turn: tree[id].turn,
            member: id,
        }
    }
}

/// A group's place within its lane; the least goes first.
pub(crate) type Place = (i64, JobId);

#[derive(Clone, Debug)]
struct Lane {
    parent: Option<LaneId>,
    rank: Rank,
    children: BTreeSet<(Rank, LaneId)>,
    /// Its order, if that compares jobs.
    by_job: Option<OrderBy>,
    groups: BTreeMap<Place, GroupKey>,
    /// How far the walk numbered `walk` has got. Serving a member only ever moves it back, so
    /// what lies before the cursor stays passed.
    cursor: Cell<Cursor>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing<'a> {
    OfMember(&'a Rank),
    OfJob(Option<Place>),
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    walk: u64,
    child: Option<(Rank, LaneId)>,
    place: Option<Place>,
}

/// A group, as a walk meets it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stop {
    pub(crate) group: GroupKey,
    lane: LaneId,
    place: Place,
}

/// What a walk may pass without stopping.
pub(crate) trait Sieve {
    fn skips_member(&self, rank: Rank, kind: ResourceSet) -> bool;
    fn skips_shape(&self, shape: ShapeId) -> bool;
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sequence {
    lanes: Table<LaneId, Lane>,
    /// Each member's lanes, indexed as the tree is.
    by_member: Vec<SmallVec<(Track, LaneId), 2>>,
    walk: u64,
}

impl Sequence {
    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.len() == 0
    }

    /// Moves a group within the lane of `owner`. `None` is outside it.
    pub(crate) fn shift(
        &mut self,
        tree: &Tree,
        (owner, track, group): (MemberId, Track, GroupKey),
        from: Option<Place>,
        to: Option<Place>,
    ) {
        if from == to {
            return;
        }
        let id = self.open(tree, owner, track);
        let lane = &mut self.lanes[id];
        if let Some(from) = from {
            lane.groups.remove(&from);
        }
        lane.groups.extend(to.map(|to| (to, group)));
        // A group's next job may have a better key than the one just served.
        let cursor = lane.cursor.get_mut();
        if from > cursor.place && to.is_some_and(|to| Some(to) <= cursor.place) {
            cursor.place = None;
        }
        self.close_if_empty(id);
    }

    fn lanes_of(&self, member: MemberId) -> &[(Track, LaneId)] {
        self.by_member.get(member.index()).map_or(&[], |lanes| lanes)
    }

    fn open(&mut self, tree: &Tree, member: MemberId, track: Track) -> LaneId {
        if let Some(&(_, lane)) = self.lanes_of(member).iter().find(|lane| lane.0 == track) {
            return lane;
        }
        let parent = tree[member].parent.map(|parent| self.open(tree, parent, track));
        let rank = Rank::of(tree, member, track.1);
        let by_job = Some(tree[member].order).filter(|order| order.basis() == Basis::Jobs);
        let (children, groups, cursor) = Default::default();
        let lane = self.lanes.insert(Lane { parent, rank, by_job, children, groups, cursor });
        if self.by_member.len() <= member.index() {
            self.by_member.resize(member.index() + 1, SmallVec::new());
        }
        self.by_member[member.index()].push((track, lane));
        if let Some(parent) = parent {
            self.lanes[parent].children.insert((rank, lane));
        }
        lane
    }

    fn close_if_empty(&mut self, id: LaneId) {
        if self.lanes[id].groups.is_empty() && self.lanes[id].children.is_empty() {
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
        for &((_, kind), id) in self.by_member.get(member.index()).into_iter().flatten() {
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
        let lanes = self
            .lanes_of(member)
            .iter()
            .filter(|((tier, _), _)| [Tier::Regular, Tier::Capped].contains(tier));
        lanes.filter_map(|&((_, kind), lane)| Some((kind, self.least_next(lane, shapes)?)))
    }

    fn least_next(&self, lane: LaneId, shapes: &Shapes) -> Option<Resources> {
        let Lane { groups, children, .. } = &self.lanes[lane];
        let own = groups.values().next().map(|group| shapes[group.shape].least.clone());
        let below = children.iter().filter_map(|&(_, it)| self.least_next(it, shapes));
        own.into_iter().chain(below).reduce(|a, b| a.zip(&b, u64::min))
    }

    /// Starts again from the front.
    pub(crate) fn begin_walk(&mut self) {
        self.walk += 1;
    }

    /// The first work of a tier that this walk has not passed. It is met again until it is passed.
    pub(crate) fn next(&self, engine: &Engine, tier: Tier, sieve: &impl Sieve) -> Option<Stop> {
        let roots = self.lanes_of(ROOT).iter().filter(|&&((of, kind), lane)| {
            of == tier && !sieve.skips_member(self.lanes[lane].rank, kind)
        });
        let firsts = roots.filter_map(|&(track, lane)| self.first_in(engine, lane, track, sieve));
        let standings = |stop: &Stop| self.standings(engine, tier, stop);
        firsts.min_by(|a, b| standings(a).cmp(&standings(b)))
    }

    pub(crate) fn pass(&self, stop: Stop) {
        let cursor = Cursor { walk: self.walk, child: None, place: Some(stop.place) };
        self.lanes[stop.lane].cursor.set(cursor);
    }

    fn first_in(
        &self,
        engine: &Engine,
        id: LaneId,
        track @ (tier, kind): Track,
        sieve: &impl Sieve,
    ) -> Option<Stop> {
        fn after<T>(passed: Option<T>) -> (Bound<T>, Bound<T>) {
            (passed.map_or(Unbounded, Excluded), Unbounded)
        }
        let lane = &self.lanes[id];
        let mut cursor = lane.cursor.get();
        if cursor.walk != self.walk {
            cursor = Cursor { walk: self.walk, ..Cursor::default() };
        }
        let mut first = None;
        for (&place, &group) in lane.groups.range(after(cursor.place)) {
            if !sieve.skips_shape(group.shape) {
                first = Some(Stop { group, lane: id, place });
                break;
            }
            cursor.place = Some(place);
        }
        if let Some(order) = lane.by_job {
            lane.cursor.set(cursor);
            let children =
                lane.children.iter().filter(|&&(rank, _)| !sieve.skips_member(rank, kind));
            let below = children.filter_map(|&(_, child)| {
                let stop = self.first_in(engine, child, track, sieve)?;
                Some((self.best(engine, child, tier, order), stop))
            });
            let own = first.map(|stop| (Some(stop.place), stop));
            return below.chain(own).min_by_key(|&(best, _)| best).map(|(_, stop)| stop);
        }
        for &(rank, child) in lane.children.range(after(cursor.child)) {
            if !sieve.skips_member(rank, kind) {
                first = self.first_in(engine, child, track, sieve);
                if first.is_some() {
                    break;
                }
            }
            cursor.child = Some((rank, child));
        }
        lane.cursor.set(cursor);
        first
    }

    /// The best job below a lane by its parent's order. This takes time in proportion to the
    /// subtree, but only a queue whose order differs from its parent's needs it.
    fn best(&self, engine: &Engine, lane: LaneId, tier: Tier, order: OrderBy) -> Option<Place> {
        let Lane { groups, children, .. } = &self.lanes[lane];
        // Work that a limit holds back counts for nothing, whether or not a walk has met it yet.
        let own = groups.values().filter(|&&it| !engine.is_kept_from(it, tier));
        let own =
            own.map(|&it| engine.place_by(order, &engine.backlog[engine.backlog.oldest_of(it)]));
        let below = children.iter().filter_map(|&(_, it)| self.best(engine, it, tier, order));
        own.chain(below).min()
    }

    /// Where it stands among its siblings at each level, from the top down.
    fn standings(&self, engine: &Engine, tier: Tier, stop: &Stop) -> SmallVec<Standing<'_>, 8> {
        let mut standings = SmallVec::from([Standing::OfJob(Some(stop.place))]);
        let mut lane = stop.lane;
        while let Some(parent) = self.lanes[lane].parent {
            standings.push(match self.lanes[parent].by_job {
                None => Standing::OfMember(&self.lanes[lane].rank),
                Some(order) => Standing::OfJob(self.best(engine, lane, tier, order)),
            });
            lane = parent;
        }
        standings.reverse();
        standings
    }

    /// Checks every rank against a fresh one, and returns the groups.
    pub(crate) fn audit(&self, tree: &Tree) -> BTreeSet<(GroupKey, Tier, Place)> {
        let mut groups = BTreeSet::new();
        for &((tier, kind), id) in self.by_member.iter().flatten() {
            let lane = &self.lanes[id];
            assert!(!lane.groups.is_empty() || !lane.children.is_empty(), "an empty lane is open");
            if let Some(parent) = lane.parent {
                assert_eq!(lane.rank, Rank::of(tree, lane.rank.member, kind));
                assert!(self.lanes[parent].children.contains(&(lane.rank, id)));
            }
            groups.extend(lane.groups.iter().map(|(&place, &group)| (group, tier, place)));
        }
        groups
    }
}
