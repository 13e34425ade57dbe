//! Takes borrowed share back, for work that has waited and is within its due.
//!
//! Nothing is evicted until the claimant is shown, on paper, to fit on real nodes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::claimant::Claimant;
use super::donors::Donors;
use super::paper::{Loss, Paper};
use super::reservations::Booking;
use super::{Decision, Means};
use crate::allocation::{Part, Parts, Phase, total_of};
use crate::backlog::BatchId;
use crate::cluster::{Horizon, Node, NodeId};
use crate::engine::{Effect, Engine};
use crate::job::JobId;
use crate::order::{Need, Rank, Sieve, Stop};
use crate::resources::{Ceiling, ResourceId, ResourceSet, Resources};
use crate::shapes::{Shape, ShapeId};
use crate::time::Time;
use crate::tree::{MemberId, ROOT, Role, Tree};

/// When one victim is not enough, this many nodes are compared for the least lost work.
const NODES_COMPARED: usize = 4;

/// What a cycle places or claims may justify further claims. They are looked for this much later.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// Passes over apps that are not under their dues.
struct Content<'a>(&'a Tree);

impl Sieve for Content<'_> {
    fn skips_member(&self, rank: Rank, _: ResourceSet) -> bool {
        rank.need == Need::Served && self.0[rank.member].role == Role::App
    }

    fn skips_shape(&self, _: ShapeId) -> bool {
        false
    }
}

impl Engine {
    /// Returns whether any claim was made.
    pub(super) fn reclaim(&mut self) -> bool {
        if self.tree[ROOT].due.rationed {
            self.wake_if_history_matters();
            self.order.begin_walk();
            if self.next_claimant().is_some() {
                self.count_on_expiring_jobs();
                self.count_just_placed();
                self.plan_reservations();
                return self.make_claims();
            }
        }
        false
    }

    fn make_claims(&mut self) -> bool {
        let mut donors = Donors::new(self);
        // Nodes that could not be cleared for the last claimant, which its like need not try.
        let mut hopeless = (None, FxHashSet::default());
        let (mut claimed, mut failed) = (false, false);
        self.order.begin_walk();
        while let Some((stop, batch)) = self.next_claimant() {
            if hopeless.0.replace((stop.app, stop.shape)) != Some((stop.app, stop.shape)) {
                hopeless.1.clear();
            }
            let outright = Draft::new(self, batch, false).plan(&mut donors, &mut hopeless.1);
            let as_loan = || {
                let shape = &self.shapes[stop.shape];
                let may_borrow = self.may_borrow(shape)
                    && !self.allocations.is_spared(self.backlog[batch].next_job())
                    && self
                        .reservations
                        .shapes()
                        .any(|held| !shape.least.covers(&self.shapes[held].least));
                may_borrow
                    .then(|| Draft::new(self, batch, true))?
                    .plan(&mut donors, &mut FxHashSet::default())
            };
            match outright.or_else(as_loan) {
                Some(decision) => {
                    self.apply(decision);
                    claimed = true;
                }
                None => {
                    self.order.pass(stop);
                    failed = true;
                }
            }
        }
        if claimed || (failed && !self.upkeep.just_placed.is_empty()) {
            self.wake_at(self.now + SECOND_LOOK);
        }
        claimed
    }

    /// The next job in order that has waited long enough, and would stay within its due.
    fn next_claimant(&mut self) -> Option<(Stop, BatchId)> {
        let after = self.policy.reclaim.after?;
        loop {
            let stop = self.order.next(&Content(&self.tree))?;
            let shape = &self.shapes[stop.shape];
            if shape.most > 0
                && self.admits_protected(stop.app, shape)
                && Claimant::new(self, stop.app, shape.kind, shape.least.clone()).is_some()
            {
                let id = self.backlog.first_of(stop.app, stop.shape);
                let setbacks = self.allocations.setbacks.get(&self.backlog[id].next_job());
                let since =
                    setbacks.map_or(Time::ZERO, |it| it.requeued).max(self.backlog[id].ready);
                if since + after <= self.now {
                    return Some((stop, id));
                }
                self.wake_at(since + after);
            }
            self.order.pass(stop);
        }
    }

    fn count_just_placed(&mut self) {
        self.upkeep.just_placed.clear();
        for effect in &self.effects {
            if let Effect::Start { job, .. } = effect {
                let allocation = &self.allocations.by_job[job];
                for member in self.tree.ancestors(allocation.app) {
                    *self.upkeep.just_placed.entry(member).or_default() += &allocation.total;
                }
            }
        }
    }

    /// Waiting for a job that ends within the grace is as quick as evicting one, and loses nothing.
    fn count_on_expiring_jobs(&mut self) {
        while let Some(&(deadline, job)) = self.allocations.deadlines.first()
            && deadline <= self.now + self.policy.reclaim.grace
        {
            self.mark_leaving(job, Phase::Expiring);
        }
    }
}

/// A claim in the making.
struct Draft<'a> {
    engine: &'a Engine,
    batch: BatchId,
    app: MemberId,
    shape: &'a Shape,
    parts: Parts,
    claimed: FxHashSet<NodeId>,
    /// It may take reserved room, as a loan.
    borrows: bool,
}

impl<'a> Draft<'a> {
    fn new(engine: &'a Engine, batch: BatchId, borrows: bool) -> Self {
        let (app, shape) = (engine.backlog[batch].app, &engine.shapes[engine.backlog[batch].shape]);
        Self {
            engine,
            batch,
            app,
            shape,
            parts: Parts::new(),
            claimed: FxHashSet::default(),
            borrows,
        }
    }

    fn plan(mut self, donors: &mut Donors, hopeless: &mut FxHashSet<NodeId>) -> Option<Decision> {
        let tree = &self.engine.tree;
        // A maximum that shrinks evicts nothing.
        if tree.ancestors(self.app).any(|it| !tree[it].max.admits(&tree[it].standing)) {
            return None;
        }
        let mut paper = Paper::new(self.engine);
        let found =
            self.find_nodes(donors, &mut paper, hopeless) && self.make_headroom(donors, &mut paper);
        let taken = paper.victims.clone();
        if found {
            let total = total_of(&self.parts);
            let within_maximums = |paper: &Paper| self.over_max(&total, paper).is_none();
            let fits_on = |paper: &Paper, node| self.lacking(node, paper).is_empty();
            paper.drop_spare_victims(&self.parts, fits_on, within_maximums);
        } else {
            paper.rewind(0);
        }
        for job in taken.into_iter().filter(|&job| !paper.has_taken(job)) {
            donors.follow(self.engine, job, &paper);
        }
        let delayed = self.parts.iter().flat_map(|part| self.larger_holders(part.node));
        let lender = delayed.map(|booking| booking.holder).next().filter(|_| self.borrows);
        let means = Means::Reclaim(paper.victims);
        found.then_some(Decision { batch: self.batch, parts: self.parts, means, lender })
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
        let cluster = &self.engine.cluster;
        !self.claimed.contains(&node)
            && cluster.fit(self.shape, node, &cluster.class_of(node).capacity).is_some()
    }

    /// The reservations on a node that the claimant would delay, of jobs larger than itself. Were
    /// it free to take their room, small jobs within their due would starve them.
    fn larger_holders(&self, node: NodeId) -> SmallVec<[&'a Booking; 1]> {
        let Engine { reservations, shapes, .. } = self.engine;
        let need = self.need(node);
        let delayed = reservations.delayed(node, &need, self.engine.planned_end(self.shape));
        delayed.filter(|booking| !self.shape.least.covers(&shapes[booking.shape].least)).collect()
    }

    /// Evicting a job from reserved room would free it only for the holder.
    fn would_gain_from(&self, job: JobId, node: NodeId) -> bool {
        self.borrows
            || self.engine.allocations.by_job[&job].in_room_of.is_none_or(|holder| {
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
        room += &paper.freed(node);
        // A node that has shrunk may be overfull, and the first victims then free nothing.
        let class = cluster.class_of(node);
        room = room.minus(&cluster[node].used_soon().minus(&class.capacity));
        let required = class.room_required(&self.shape.ask, &need, room.get(ResourceId::GPU));
        required.minus(&room).kind()
    }

    /// Nodes that need no eviction come first.
    fn find_nodes(
        &mut self,
        donors: &mut Donors,
        paper: &mut Paper<'a>,
        hopeless: &mut FxHashSet<NodeId>,
    ) -> bool {
        let engine = self.engine;
        let open = |node, _: &Resources| self.lacking(node, paper).is_empty();
        let found = engine.cluster.search(self.shape, Horizon::Soon, &Ceiling::default(), open);
        found.parts.iter().for_each(|part| self.claim(part.node));
        while self.missing_nodes() > 0 {
            let Some((node, victims)) = self.best_node_to_clear(donors, paper, hopeless) else {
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
        hopeless: &mut FxHashSet<NodeId>,
    ) -> Option<(NodeId, Vec<JobId>)> {
        let engine = self.engine;
        let claimant = Claimant::new(engine, self.app, self.shape.kind, self.shape.least.clone())?;
        let mut options = SmallVec::<[(NodeId, Vec<JobId>); NODES_COMPARED]>::new();
        donors.search(&claimant, paper, &mut |job, paper| {
            for part in &engine.allocations.by_job[&job].parts {
                let node = part.node;
                let seen = hopeless.contains(&node) || options.iter().any(|it| it.0 == node);
                if seen || !self.may_use(node) {
                    continue;
                }
                let lacking = self.lacking(node, paper) & part.amounts.kind();
                if !claimant.may_evict(job, lacking, paper) || !self.would_gain_from(job, node) {
                    continue;
                }
                match self.clear(node, job, donors, paper) {
                    Some(victims) => options.push((node, victims)),
                    None => {
                        hopeless.insert(node);
                        donors.spend(engine.cluster[node].occupants.len());
                    }
                }
                if options.len() == NODES_COMPARED
                    || options.first().is_some_and(|it| it.1.len() == 1)
                {
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        });
        let lost_work =
            |victims: &[JobId]| victims.iter().map(|&job| engine.work_done(job)).sum::<f64>();
        options.into_iter().min_by(|a, b| lost_work(&a.1).total_cmp(&lost_work(&b.1)))
    }

    /// The victims that make room on `node`, starting from `first`. Leaves the paper as it was.
    fn clear(
        &self,
        node: NodeId,
        first: JobId,
        donors: &Donors,
        paper: &mut Paper<'a>,
    ) -> Option<Vec<JobId>> {
        let engine = self.engine;
        let total = total_of(&self.parts).plus(&self.need(node).times(self.missing_nodes() as u64));
        let claimant = Claimant::new(engine, self.app, self.shape.kind, total)?;
        let useful = |job: JobId, paper: &Paper, lacking: ResourceSet| {
            let mut parts = engine.allocations.by_job[&job].parts.iter();
            let frees = parts.find(|part| part.node == node).map(|part| part.amounts.kind());
            claimant.may_evict(job, lacking & frees.unwrap_or_default(), paper)
                && self.would_gain_from(job, node)
        };
        let before = paper.victims.len();
        let mut occupants = None;
        let mut next = Some(first).filter(|&job| useful(job, paper, self.lacking(node, paper)));
        while let Some(job) = next {
            paper.take(job);
            let lacking = self.lacking(node, paper);
            if lacking.is_empty() {
                return Some(paper.rewind(before));
            }
            if occupants.is_none() {
                occupants = self.candidates_on(node, donors, paper);
            }
            let Some(occupants) = &mut occupants else { break };
            next = self.best_of(occupants, paper, |job| useful(job, paper, lacking));
        }
        paper.rewind(before);
        None
    }

    /// The jobs on a node of each app above its due, the least loss last. `None` if even all of
    /// them would be too little.
    fn candidates_on(
        &self,
        node: NodeId,
        donors: &Donors,
        paper: &Paper,
    ) -> Option<BTreeMap<MemberId, Vec<Loss>>> {
        let Node { occupants, room_soon, .. } = &self.engine.cluster[node];
        let candidates = occupants.iter().filter(|&(&(_, job), it)| {
            it.app != self.app && donors.includes(it.app) && !paper.has_taken(job)
        });
        let mut at_most = room_soon.plus(&paper.freed(node));
        candidates.clone().for_each(|(_, occupant)| at_most += &occupant.amounts);
        at_most.covers(&self.need(node)).then(|| {
            let mut by_app = BTreeMap::<_, Vec<_>>::new();
            for (&(_, job), occupant) in candidates {
                by_app.entry(occupant.app).or_default().push(self.engine.loss(job));
            }
            by_app.values_mut().for_each(|jobs| jobs.sort_unstable_by(|a, b| b.cmp(a)));
            by_app
        })
    }

    /// The useful job whose owners are furthest above their dues. One that is of no use now never
    /// will be for this claim, so it is dropped.
    fn best_of(
        &self,
        occupants: &mut BTreeMap<MemberId, Vec<Loss>>,
        paper: &Paper,
        useful: impl Fn(JobId) -> bool,
    ) -> Option<JobId> {
        let engine = self.engine;
        let candidates = occupants.iter_mut().filter_map(|(&app, jobs)| {
            while jobs
                .pop_if(|(_, _, Reverse(job))| paper.has_taken(*job) || !useful(*job))
                .is_some()
            {}
            let loss = *jobs.last()?;
            let owners = engine.tree.lineage(app).into_iter();
            let excesses = owners.map(|id| engine.excess(id, &paper.standing(id)));
            Some((Reverse(excesses.collect::<SmallVec<[u64; 8]>>()), loss))
        });
        candidates.min().map(|(_, (_, _, Reverse(job)))| job)
    }

    /// The lowest owner that the claim would take past its maximum, and in which resources.
    fn over_max(&self, total: &Resources, paper: &Paper) -> Option<(MemberId, ResourceSet)> {
        let tree = &self.engine.tree;
        tree.ancestors(self.app).find_map(|id| {
            let after = paper.standing(id).plus(total);
            let broken = tree[id].max.iter().filter(|&(it, max)| after.get(it) > max);
            let broken: ResourceSet = broken.map(|(resource, _)| resource).collect();
            (!broken.is_empty()).then_some((id, broken))
        })
    }

    /// In a queue at its maximum, share comes back from within the queue, on whatever node.
    fn make_headroom(&self, donors: &mut Donors, paper: &mut Paper<'a>) -> bool {
        let engine = self.engine;
        let total = total_of(&self.parts);
        while let Some((queue, lacking)) = self.over_max(&total, paper) {
            let Some(claimant) = Claimant::new(engine, self.app, self.shape.kind, total.clone())
            else {
                return false;
            };
            let before = paper.victims.len();
            donors.search(&claimant, paper, &mut |job, paper| {
                let victim = &engine.allocations.by_job[&job];
                let inside = engine.tree.ancestors(victim.app).any(|owner| owner == queue);
                if inside && claimant.may_evict(job, lacking & victim.total.kind(), paper) {
                    paper.take(job);
                    return ControlFlow::Break(());
                }
                ControlFlow::Continue(())
            });
            let Some(&job) = paper.victims.get(before) else { return false };
            donors.follow(engine, job, paper);
        }
        true
    }
}
