//! Walks the order and starts what fits. The first jobs that do not fit get reservations.

use itertools::Itertools;

use super::{Decision, Means};
use crate::allocation::Parts;
use crate::audit::Stage;
use crate::backlog::{BatchId, GroupKey};
use crate::cluster::{Horizon, NodeId};
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::{Rank, Sieve, Tier};
use crate::resources::{Ceiling, ResourceSet, Resources};
use crate::shapes::{Shape, ShapeId};
use crate::tree::{MemberId, ROOT};

/// With no more promising nodes than this, looking at each is quicker than the index.
const FEW_NODES: usize = 16;

/// Why a job was not placed.
pub(crate) enum Miss {
    /// Room would not help.
    Limited,
    /// No node has room for its shape.
    NoRoom,
    /// It may not borrow reserved room, though another of its shape might.
    MayNotBorrow,
}

#[derive(PartialEq)]
pub(super) enum Served {
    No,
    Yes,
    /// And that may have made room for work that the walk has passed.
    AndFreedRoom,
}

/// Passes over work that cannot start, unless it is wanted for a reservation.
struct Hopeless<'a> {
    engine: &'a Engine,
    reserving: bool,
}

impl Sieve for Hopeless<'_> {
    fn skips_member(&self, rank: Rank, kind: ResourceSet) -> bool {
        let Engine { cluster, shapes, .. } = self.engine;
        if rank.member != ROOT || self.engine.is_exhaustive(Stage::Placement) {
            return false;
        }
        let lacks = |&node: &NodeId| !(kind - cluster[node].room_now.kind()).is_empty();
        !self.reserving
            && !shapes.any_untried()
            && cluster.promising.len() <= FEW_NODES
            && cluster.promising.iter().all(lacks)
    }

    fn skips_shape(&self, shape: ShapeId) -> bool {
        !self.reserving && !self.engine.may_fit(&self.engine.shapes[shape])
    }
}

impl Engine {
    pub(super) fn place(&mut self) {
        loop {
            self.upkeep.round += 1;
            self.redeem_claims();
            self.review_gates();
            self.reservations.reopen(&mut self.cluster);
            let freed_room = self.serve_by_age() || self.serve_in_order();
            if !(self.review_gates() | freed_room) {
                break;
            }
        }
    }

    pub(super) fn is_reserving(&self) -> bool {
        self.reservations.len() < self.policy.backfill.reservations
    }

    /// Stops at once, with true, if a start makes room: that is first for the work that has been passed.
    fn serve_in_order(&mut self) -> bool {
        self.sequence.begin_walk();
        for tier in [Tier::Regular, Tier::BeyondSoftLimit, Tier::Nice] {
            // Room is not kept idle for work that only has what others leave.
            let may_reserve = tier != Tier::Nice;
            while (may_reserve && self.is_reserving())
                || self.is_exhaustive(Stage::Placement)
                || self.anything_may_fit()
            {
                let sieve =
                    Hopeless { engine: self, reserving: may_reserve && self.is_reserving() };
                let Some(stop) = self.sequence.next(self, tier, &sieve) else { break };
                if self.is_gated(stop.group, tier) {
                    continue;
                }
                match self.serve(self.backlog.first_of(stop.group)) {
                    Served::No => self.sequence.pass(stop),
                    Served::Yes => {}
                    Served::AndFreedRoom => return true,
                }
            }
        }
        false
    }

    /// Moves a group on if a limit now keeps it from the tier that it was met in. One that belongs
    /// in a better tier is served where it is, since the walk has left that tier behind.
    pub(super) fn is_gated(&mut self, group: GroupKey, tier: Tier) -> bool {
        let is_gated = self.is_kept_from(group, tier);
        if is_gated {
            self.regate(group);
        }
        is_gated
    }

    /// Gives a batch's next job room if there is any, and otherwise perhaps a reservation.
    pub(super) fn serve(&mut self, batch: BatchId) -> Served {
        let decision = match self.find_room(batch) {
            Ok(decision) => decision,
            Err(Miss::Limited) => return Served::No,
            Err(miss) => {
                if matches!(miss, Miss::NoRoom) {
                    self.shapes.mark_failed(self.backlog[batch].shape, self.upkeep.round);
                }
                let may_reserve = self.is_reserving() && !self.tree[self.backlog[batch].app].nice;
                match may_reserve.then(|| self.reserve(batch)).flatten() {
                    Some(decision) => decision,
                    None => return Served::No,
                }
            }
        };
        let job = self.backlog[batch].next_job();
        let mut freed_room = self.reservations.holders().contains(&job);
        for part in &decision.parts {
            if self.cluster.class_of(part.node).releases_kept_room(&part.amounts) {
                self.reservations.revisit(part.node);
                freed_room = true;
            }
        }
        self.apply(decision);
        if freed_room { Served::AndFreedRoom } else { Served::Yes }
    }

    pub(super) fn find_room(&mut self, batch: BatchId) -> Result<Decision, Miss> {
        let GroupKey { app, shape, badge } = self.backlog[batch].group();
        let headroom = self.headroom_to_start(app, badge, &Resources::default());
        if !headroom.admits(&self.shapes[shape].least)
            || !self.admits_protected(app, &self.shapes[shape])
        {
            return Err(Miss::Limited);
        }
        if !self.may_fit(&self.shapes[shape]) {
            return Err(Miss::NoRoom);
        }
        self.plan_reservations();
        let job = self.backlog[batch].next_job();
        let (parts, lender) = self.find_parts(job, app, &self.shapes[shape], &headroom)?;
        Ok(Decision { batch, parts, means: Means::Start, lender })
    }

    /// Room for a job now, and the holder of the reservation from which it would be a loan.
    pub(crate) fn find_parts(
        &self,
        job: JobId,
        app: MemberId,
        shape: &Shape,
        headroom: &Ceiling,
    ) -> Result<(Parts, Option<JobId>), Miss> {
        let end = self.planned_end(shape);
        let lenders = self.reservations.holders().filter(|_| self.may_borrow(shape));
        let mut capped = false;
        for lender in [None].into_iter().chain(lenders.map(Some)) {
            let accept = |node, need: &Resources| {
                let mut delayed = self.reservations.delayed(node, need, end);
                delayed.all(|it| Some(it.holder) == lender || it.holder == job)
            };
            let found = self.cluster.search(shape, Horizon::Now, headroom, accept);
            capped |= found.capped;
            if found.parts.len() == shape.request.nodes as usize {
                if lender.is_some() && !self.could_be_called_in(job, app) {
                    return Err(Miss::MayNotBorrow);
                }
                return Ok((found.parts, lender));
            }
        }
        Err(if capped { Miss::Limited } else { Miss::NoRoom })
    }

    /// A loan ends in an eviction, so it is not for protected jobs, nor where nothing is evicted.
    pub(super) fn may_borrow(&self, shape: &Shape) -> bool {
        let request = &shape.request;
        let evicts = self.resolved.evicts && !self.resolved.plain;
        request.time_limit.is_none() && !request.protected && evicts
    }

    /// The same, of what is particular to one job.
    pub(super) fn could_be_called_in(&self, job: JobId, app: MemberId) -> bool {
        self.tree[app].reclaim.ripe_at().is_some_and(|age| age.is_zero())
            && !self.allocations.is_spared(job)
    }

    /// False only if a search would fail.
    fn may_fit(&self, shape: &Shape) -> bool {
        let promising = &self.cluster.promising;
        let fits =
            |&node: &NodeId| self.cluster.fit(shape, node, &self.cluster[node].room_now).is_some();
        self.is_exhaustive(Stage::Placement)
            || (shape.failed_in_round != self.upkeep.round
                && (shape.untried || promising.len() > FEW_NODES || promising.iter().any(fits)))
    }

    /// False only if every search would fail, which ends the walk long before the order does.
    fn anything_may_fit(&mut self) -> bool {
        while let Some(&node) = self.cluster.promising.last() {
            let usable = |(shape, need): (&Shape, Resources)| {
                let mut delayed = self.reservations.delayed(node, &need, self.planned_end(shape));
                shape.failed_in_round != self.upkeep.round
                    && (self.may_borrow(shape) || delayed.next().is_none())
            };
            if self.shapes.fitting(&self.cluster, node).any(usable) {
                return true;
            }
            self.cluster.drop_last_promising();
        }
        // One new shape far back in the order would otherwise have every walk go that far.
        while let Some(id) = self.shapes.untried_in_doubt(self.upkeep.round) {
            let shape = &self.shapes[id];
            let found = self.cluster.search(shape, Horizon::Now, &Ceiling::default(), |_, _| true);
            let fits = found.parts.len() == shape.request.nodes as usize;
            self.shapes.note_trial(id, fits.then_some(self.upkeep.round));
        }
        self.shapes.any_untried()
    }
}
