//! Works out one claim on paper: which nodes, and which victims.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::by_age::{AGES_OF_PATIENCE, WIDE};
use super::claimant::Claimant;
use super::donors::Donors;
use super::lessons::{Lesson, Lessons};
use super::paper::Paper;
use super::reservations::Booking;
use super::search::{Finding, Prospect, Trail};
use super::tenants::Tenant;
use super::{Decision, Means};
use crate::allocation::{Allocation, Part, Parts, total_of};
use crate::audit::Stage;
use crate::backlog::BatchId;
use crate::cluster::{Horizon, NodeId};
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{Ceiling, ResourceId, ResourceSet, Resources};
use crate::shapes::{Shape, ShapeId};
use crate::tree::{MemberId, ROOT};

/// When one victim is not enough, this many nodes are compared for the least lost work, if they
/// turn up within so many more victims.
const NODES_COMPARED: usize = 4;
const LOOKS_FOR_BETTER: usize = 32;
/// After so many like claims the first will do, since those that follow would take the others anyway.
const MANY_CLAIMS: usize = 1000;

/// A light claim is slight if its time limit allows it less than this many seconds of the cluster.
const SLIGHT: f64 = 1000.0;

/// A claim in the making.
pub(super) struct Draft<'a> {
    engine: &'a Engine,
    batch: BatchId,
    app: MemberId,
    shape_id: ShapeId,
    shape: &'a Shape,
    parts: Parts,
    claimed: FxHashSet<NodeId>,
    /// It may take reserved room, as a loan.
    borrows: bool,
    /// It may delay a holder that can spare the room.
    is_slight: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(engine: &'a Engine, batch: BatchId, borrows: bool) -> Self {
        let (app, shape_id) = (engine.backlog[batch].app, engine.backlog[batch].shape);
        let shape = &engine.shapes[shape_id];
        Self {
            engine,
            batch,
            app,
            shape_id,
            shape,
            parts: Parts::new(),
            claimed: FxHashSet::default(),
            borrows,
            is_slight: engine.is_light(engine.tree.user_of(app), &shape.least)
                && shape.request.time_limit.is_some_and(|limit| {
                    engine.tree.scale.share_of(&shape.least) * limit.as_secs_f64() < SLIGHT
                }),
        }
    }

    pub(super) fn plan(mut self, donors: &mut Donors, lessons: &mut Lessons) -> Option<Decision> {
        if self.engine.is_past_a_cap(self.app) {
            return None;
        }
        lessons.by_claimant.get_mut(&self.key()).into_iter().for_each(Lesson::forget_if_cheap);
        let mut paper = Paper::new(self.engine);
        let found = self.find_nodes(donors, &mut paper, lessons)
            && self
                .engine
                .accounts_admit(self.engine.backlog[self.batch].badge, &total_of(&self.parts))
            && self.make_headroom(donors, &mut paper);
        let taken = paper.victims.clone();
        if found {
            let fits_on = |paper: &Paper, node| self.lacking(node, paper).is_empty();
            paper.drop_spare_victims(self.app, &self.parts, fits_on);
        } else {
            paper.rewind(0);
        }
        for job in taken.into_iter().filter(|&job| !paper.has_taken(job)) {
            donors.follow(self.engine, job, &paper);
        }
        let delayed = self.parts.iter().flat_map(|part| self.larger_holders(part.node));
        let lender = delayed.map(|booking| booking.holder).next().filter(|_| self.borrows);
        if !paper.victims.is_empty() {
            lessons.need_victims.clear();
        }
        if let Some(lesson) = lessons.by_claimant.get_mut(&self.key()).filter(|_| found) {
            lesson.claims += 1;
            lesson.trail.reward();
            // What was passed for being on a node that this job already had may suit the next.
            if self.parts.len() > 1 {
                lesson.trail.start_over();
            }
        }
        let means = Means::Reclaim(paper.victims);
        found.then_some(Decision { batch: self.batch, parts: self.parts, means, lender })
    }

    fn key(&self) -> (MemberId, ShapeId, bool) {
        (self.app, self.shape_id, self.borrows)
    }

    fn missing_nodes(&self) -> usize {
        self.shape.request.nodes as usize - self.parts.len()
    }

    fn need(&self, node: NodeId) -> Resources {
        self.engine.cluster.class_of(node).need(&self.shape.ask)
    }

    fn claim(&mut self, node: NodeId) {
        if self.missing_nodes() > 0 && self.claimed.insert(node) {
            self.parts.push(Part::new(node, self.need(node)));
        }
    }

    fn may_use(&self, node: NodeId) -> bool {
        !self.claimed.contains(&node)
            && self.engine.cluster.could_host(self.shape, node)
            && self.engine.stays_open_for_claim(self.app, self.shape, node)
    }

    /// The reservations on a node that the claimant would delay, of jobs larger than itself. Were
    /// it free to take their room, small jobs within their due would starve them.
    fn larger_holders(&self, node: NodeId) -> SmallVec<&'a Booking, 1> {
        let Engine { reservations, shapes, .. } = self.engine;
        let need = self.need(node);
        let delayed = reservations.delayed(node, &need, self.engine.planned_end(self.shape));
        let is_larger = |it: &&Booking| !self.shape.least.covers(&shapes[it.shape].least);
        delayed
            .filter(is_larger)
            .filter(|it| !(self.is_slight && self.can_spare_room(it)))
            .collect()
    }

    /// A holder that leaves half the cluster to others soon finds other room, and for a wider one
    /// all would stand idle meanwhile. Its patience has an end, so that it cannot starve.
    fn can_spare_room(&self, booking: &Booking) -> bool {
        let Engine { tree, shapes, backlog, policy, now, .. } = self.engine;
        let patience = policy.backfill.age.unwrap_or_default() * AGES_OF_PATIENCE;
        tree.scale.share_of(&shapes[booking.shape].least) <= WIDE
            && backlog
                .batch_of(booking.holder)
                .is_some_and(|it| backlog[it].ready + patience > *now)
    }

    /// Evicting a job from reserved room would free it only for the holder.
    fn would_gain_from(&self, victim: &Allocation, node: NodeId) -> bool {
        self.borrows
            || victim.in_room_of.is_none_or(|holder| {
                self.larger_holders(node).iter().all(|booking| booking.holder != holder)
            })
    }

    /// What the claimant is short of on a node.
    fn lacking(&self, node: NodeId, paper: &Paper) -> ResourceSet {
        let cluster = &self.engine.cluster;
        let need = self.need(node);
        let mut room = cluster[node].room_soon.clone();
        for booking in self.larger_holders(node).iter().filter(|_| !self.borrows) {
            room = room.zip(&booking.slack, u64::min);
        }
        let withheld = cluster.withheld(node, &self.shape.ask, |_, job| paper.stays(job));
        let (room, class) =
            (paper.room_with_victims(node, &room).minus(&withheld), cluster.class_of(node));
        let required = class.room_required(&self.shape.ask, &need, room.get(ResourceId::GPU));
        required.minus(&room).kind()
    }

    /// Nodes that need no eviction come first.
    fn find_nodes(
        &mut self,
        donors: &mut Donors,
        paper: &mut Paper<'a>,
        lessons: &mut Lessons,
    ) -> bool {
        let engine = self.engine;
        if !lessons.need_victims.contains(&(self.shape_id, self.borrows)) {
            let open =
                |node, _: &Resources| self.may_use(node) && self.lacking(node, paper).is_empty();
            let found = engine.cluster.search(self.shape, Horizon::Soon, &Ceiling::default(), open);
            found.parts.iter().for_each(|part| self.claim(part.node));
            lessons
                .need_victims
                .extend(found.parts.is_empty().then_some((self.shape_id, self.borrows)));
        }
        while self.missing_nodes() > 0 {
            let lesson = lessons.by_claimant.entry(self.key()).or_default();
            if engine.is_exhaustive(Stage::Reclaim) {
                lesson.trail.start_over();
            }
            let Some((node, victims)) = self.best_node_to_clear(donors, paper, lesson) else {
                return false;
            };
            self.claim(node);
            for &job in &victims {
                paper.take(job);
                donors.follow(engine, job, paper);
            }
            // A victim that spans nodes leaves all of them.
            for part in victims.iter().flat_map(|job| &engine.allocations.by_job[job].parts) {
                if self.may_use(part.node) && self.lacking(part.node, paper).is_empty() {
                    self.claim(part.node);
                }
            }
        }
        true
    }

    /// Tries the nodes of the best victims in turn.
    fn best_node_to_clear(
        &self,
        donors: &Donors,
        paper: &mut Paper<'a>,
        Lesson { hopeless, trail, claims }: &mut Lesson,
    ) -> Option<(NodeId, Vec<JobId>)> {
        let engine = self.engine;
        let claimant = Claimant::new(engine, self.app, self.shape.kind, self.shape.least.clone())?;
        let compared = if *claims < MANY_CLAIMS { NODES_COMPARED } else { 1 };
        let mut options = SmallVec::<(NodeId, Vec<JobId>), NODES_COMPARED>::new();
        // What is lacking on each node met so far; nothing, for one that is not worth another try.
        let mut lacks = FxHashMap::<NodeId, ResourceSet>::default();
        let mut looks_left = usize::MAX;
        let mut visit = |Prospect { job, node, surplus }, paper: &mut Paper<'a>| {
            let open = || !hopeless.contains(&node) && self.may_use(node);
            let lacking = lacks.entry(node).or_insert_with(|| {
                if open() { self.lacking(node, paper) } else { ResourceSet::default() }
            });
            if !(*lacking & surplus).is_empty()
                && self.is_useful(&claimant, job, node, *lacking, paper)
            {
                *lacking = ResourceSet::default();
                let might_give = |app, paper: &Paper| donors.might_give(app, &claimant, paper);
                match self.clear(node, job, donors, paper, might_give) {
                    Some(victims) if victims.len() == 1 || options.len() + 1 == compared => {
                        options.push((node, victims));
                        return Finding::Last;
                    }
                    Some(victims) => options.push((node, victims)),
                    None => drop(hopeless.insert(node)),
                }
            }
            looks_left =
                if options.is_empty() { looks_left } else { looks_left.min(LOOKS_FOR_BETTER) - 1 };
            if looks_left == 0 || hopeless.len() + options.len() >= engine.cluster.nodes.len() {
                Finding::Last
            } else if options.iter().any(|option| option.0 == node) {
                Finding::Useful
            } else {
                Finding::Useless
            }
        };
        donors.search(&claimant, (ROOT, trail), paper, &mut visit);
        let lost_work =
            |victims: &[JobId]| victims.iter().map(|&job| engine.work_done(job)).sum::<f64>();
        let least = options.iter().min_by(|a, b| lost_work(&a.1).total_cmp(&lost_work(&b.1)))?;
        let app = |victims: &[JobId]| engine.allocations.by_job[&victims[0]].app;
        let mut of_same_app = options.iter().filter(|it| app(&it.1) == app(&least.1));
        Some(of_same_app.find(|it| engine.allocations.is_idle(it.1[0])).unwrap_or(least).clone())
    }

    fn is_useful(
        &self,
        claimant: &Claimant,
        job: JobId,
        node: NodeId,
        lacking: ResourceSet,
        paper: &Paper,
    ) -> bool {
        let Some(victim) = self.engine.allocations.by_job.get(&job) else { return false };
        let mut parts = victim.parts.iter();
        let frees = parts.find(|part| part.node == node).map(|part| part.amounts.kind());
        self.would_gain_from(victim, node)
            && claimant.may_evict(job, victim, lacking & frees.unwrap_or_default(), paper)
    }

    /// The victims that make room on `node`, starting from `first`. Leaves the paper as it was.
    fn clear(
        &self,
        node: NodeId,
        first: JobId,
        donors: &Donors,
        paper: &mut Paper<'a>,
        might_give: impl Fn(MemberId, &Paper) -> bool,
    ) -> Option<Vec<JobId>> {
        let total = total_of(&self.parts).plus(&self.need(node).times(self.missing_nodes() as u64));
        let claimant = Claimant::new(self.engine, self.app, self.shape.kind, total)?;
        let before = paper.victims.len();
        self.is_useful(&claimant, first, node, self.lacking(node, paper), paper).then_some(())?;
        paper.take(first);
        let mut lacking = self.lacking(node, paper);
        if lacking.is_empty() {
            return Some(paper.rewind(before));
        }
        paper.rewind(before);

        let mut tenants = donors.tenants_of(self.engine, node);
        let givers = tenants.iter_mut().filter(|it| might_give(it.app, paper));
        let mut givers: Vec<_> = givers.map(|tenant| (tenant, Some(0))).collect();
        paper.take(first);
        let mut at_most = self.engine.cluster[node].room_soon.plus(&paper.freed(node));
        for (tenant, _) in &mut givers {
            at_most += &tenant.most_given(&claimant, (node, lacking), paper);
        }
        while (at_most.covers(&self.need(node)) || self.engine.is_exhaustive(Stage::Reclaim))
            && let Some(job) = self.best_of(&claimant, (node, lacking), &mut givers, donors, paper)
        {
            paper.take(job);
            lacking = self.lacking(node, paper);
            if lacking.is_empty() {
                return Some(paper.rewind(before));
            }
        }
        paper.rewind(before);
        None
    }

    /// The useful job whose owners are furthest above their dues. Each tenant comes with how many
    /// of its jobs have been passed, or `None` once all have.
    fn best_of(
        &self,
        claimant: &Claimant,
        (node, lacking): (NodeId, ResourceSet),
        tenants: &mut Vec<(&mut Tenant, Option<usize>)>,
        donors: &Donors,
        paper: &Paper,
    ) -> Option<JobId> {
        let engine = self.engine;
        let useful = |job| {
            donors.patience.spend(1);
            self.is_useful(claimant, job, node, lacking, paper)
        };
        tenants.retain(|&(_, passed)| passed.is_some());
        let excesses = |app| Reverse(donors.excesses(engine, app, paper));
        let mut best_first: Vec<_> =
            tenants.iter_mut().map(|it| (excesses(it.0.app), it)).collect();
        best_first.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let first_useful = |(_, (tenant, passed)): &mut (_, &mut (&mut Tenant, Option<_>))| {
            let found = tenant.first_useful(claimant, (node, lacking), (*passed)?, paper, useful);
            *passed = found.map(|it| it.0);
            found.map(|it| it.1)
        };
        let mut equals = best_first.chunk_by_mut(|a, b| a.0 == b.0);
        let least = equals.find_map(|equals| equals.iter_mut().filter_map(first_useful).min());
        let (_, _, Reverse(least)) = least?;
        let idle = engine.allocations.idle_of(engine.allocations.by_job[&least].app);
        let idle = idle.filter(|&job| !paper.has_taken(job) && useful(job));
        idle.min_by_key(|&job| engine.loss(job)).or(Some(least))
    }

    /// In a queue at its maximum, share comes back from within the queue, on whatever node.
    fn make_headroom(&self, donors: &mut Donors, paper: &mut Paper<'a>) -> bool {
        let engine = self.engine;
        let total = total_of(&self.parts);
        while let Some((queue, lacking)) = paper.broken_cap(self.app, &total) {
            let Some(claimant) = Claimant::new(engine, self.app, self.shape.kind, total.clone())
            else {
                return false;
            };
            let before = paper.victims.len();
            let mut visit = |Prospect { job, .. }, paper: &mut Paper<'a>| {
                let victim = &engine.allocations.by_job[&job];
                if !claimant.may_evict(job, victim, lacking & victim.total.kind(), paper) {
                    return Finding::Useless;
                }
                paper.take(job);
                Finding::Last
            };
            donors.search(&claimant, (queue, &mut Trail::default()), paper, &mut visit);
            let Some(&job) = paper.victims.get(before) else { return false };
            donors.follow(engine, job, paper);
        }
        true
    }
}
