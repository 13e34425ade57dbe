//! The tests that an eviction must pass. Each holds both with history and without it.

use super::budget::Cost;
use super::paper::Paper;
use crate::allocation::Allocation;
use crate::audit::Stage;
use crate::dues::Weights;
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::{OrderBy, Sibling, sortable};
use crate::resources::{ResourceSet, Resources};
use crate::shapes::{Shape, ShapeId};
use crate::tree::{Lineage, MemberId, ROOT, Role};

/// A waiting job's standing as a claimant, were it to be booked `total`.
pub(super) struct Claimant<'a> {
    pub(super) engine: &'a Engine,
    pub(super) lineage: Lineage,
    pub(super) kind: ResourceSet,
    total: Resources,
    /// A bit for each depth from which its owners all stay within their dues, so that it may take
    /// from the siblings of the owner there.
    reach: u64,
    /// The dearest eviction that the budget allows it.
    affordable: Cost,
    /// The same, or any if a guarantee might cover the claim.
    pub(super) dearest: Cost,
}

/// What the tests need to know of a running job.
struct Victim<'a> {
    app: MemberId,
    total: &'a Resources,
    /// It was launched by an earlier cycle.
    launched: bool,
    /// It was served for its age while the claimant's user was already waiting.
    overtook: bool,
    /// It has more to lose than the budget can pay for.
    too_costly: bool,
}

/// How one of a job's owners would stand with it.
struct Footing {
    /// It is, and either the owner below it is too or its own guarantee covers the job.
    is_within_due: bool,
    is_guaranteed: bool,
}

impl Engine {
    /// Of an app and each owner above it but the root, were it to be booked `total`.
    fn footings(
        &self,
        app: MemberId,
        kind: ResourceSet,
        total: &Resources,
    ) -> impl Iterator<Item = Footing> {
        let (tree, mut is_within_due) = (&self.tree, true);
        tree.ancestors(app).take_while(|&id| id != ROOT).map(move |id| {
            let after = tree[id].standing.plus(total);
            // A queue gets its guarantee even if each member's part of it is less than one job.
            let is_guaranteed = tree[id].guarantees(kind, &after);
            let is_covered = |it: &Weights| it.due(&tree[id]).covers(&after, kind, &tree.scale);
            is_within_due =
                (is_within_due || is_guaranteed) && Weights::BOTH.iter().all(is_covered);
            Footing { is_within_due, is_guaranteed }
        })
    }

    /// Whether there is anyone from whom an app's job of this shape could take.
    pub(super) fn could_claim(&self, app: MemberId, shape: &Shape) -> bool {
        self.footings(app, shape.kind, &shape.least).any(|it| it.is_within_due)
    }

    /// A member's share over its weight, without history and with it, if it held `amounts`.
    pub(super) fn weighted_shares(
        &self,
        id: MemberId,
        amounts: &Resources,
        kind: ResourceSet,
    ) -> [u64; 2] {
        let share = self.tree.scale.size(kind, |it| amounts.get(it) as f64);
        Weights::BOTH.map(|weights| sortable(share / weights.of(&self.tree[id])))
    }
}

impl<'a> Claimant<'a> {
    /// `None` if there is nobody that it could take from.
    pub(super) fn new(
        engine: &'a Engine,
        app: MemberId,
        kind: ResourceSet,
        total: Resources,
    ) -> Option<Self> {
        let (tree, mut reach, mut guaranteed) = (&engine.tree, 0, false);
        for footing in engine.footings(app, kind, &total) {
            reach = reach << 1 | u64::from(footing.is_within_due);
            guaranteed |= footing.is_guaranteed;
        }
        (reach != 0).then(|| {
            let affordable = engine.affordable(tree.user_of(app), &total);
            let dearest = if guaranteed { Cost::High } else { affordable };
            Self { engine, lineage: tree.lineage(app), kind, total, reach, affordable, dearest }
        })
    }

    /// Whether it may take from the siblings of its owner at `depth`.
    pub(super) fn may_take_at(&self, depth: usize) -> bool {
        let parent = depth.checked_sub(1).map_or(ROOT, |above| self.lineage[above]);
        let parent = &self.engine.tree[parent];
        self.reach >> depth & 1 == 1 && parent.reclaim.acts_under(parent.order)
    }

    /// The depth of a member's children, if it is one of the claimant's owners.
    pub(super) fn depth_below(&self, id: MemberId) -> Option<usize> {
        if id == ROOT { Some(0) } else { Some(self.lineage.iter().position(|&it| it == id)? + 1) }
    }

    fn user(&self) -> MemberId {
        self.lineage[self.lineage.len() - 2]
    }

    /// Whether its claim stays within a guarantee at or below `depth`.
    fn is_guaranteed(&self, depth: usize) -> bool {
        let mut owners = self.lineage[depth..].iter().map(|&id| &self.engine.tree[id]);
        owners.any(|owner| owner.guarantees(self.kind, &owner.standing.plus(&self.total)))
    }

    /// Whether `rival`, left with `left` by losing a job of this `kind`, has a weighted share no
    /// smaller than `own` will.
    fn stays_behind(
        &self,
        own: MemberId,
        rival: MemberId,
        left: &Resources,
        kind: ResourceSet,
    ) -> bool {
        let kinds = kind & self.kind;
        self.stays_within(own, kinds, self.engine.weighted_shares(rival, left, kinds))
    }

    /// Whether the siblings' order, too, would serve `own` with this job no later than `rival` left
    /// with `left`. Otherwise each job that ends would undo the eviction.
    fn is_preferred(&self, own: MemberId, rival: MemberId, left: &Resources) -> bool {
        let tree = &self.engine.tree;
        let key = |id, held| Sibling::key(tree, id, self.kind, held);
        tree[own].parent.is_some_and(|parent| tree[parent].order == OrderBy::FAIR)
            || key(own, &tree[own].standing.plus(&self.total)) <= key(rival, left)
    }

    /// Whether an owner, with this job counted, would be above neither of these shares.
    fn stays_within(&self, own: MemberId, kinds: ResourceSet, theirs: [u64; 2]) -> bool {
        let standing = self.engine.tree[own].standing.plus(&self.total);
        let ours = self.engine.weighted_shares(own, &standing, kinds);
        ours[0] <= theirs[0] && ours[1] <= theirs[1]
    }

    /// The resources, among `lacking`, in which a member is above its due. Room that is only
    /// pledged, or only just placed, is no reason to lose work that runs.
    pub(super) fn above_due(
        &self,
        id: MemberId,
        lacking: ResourceSet,
        launched: bool,
        paper: &Paper,
    ) -> ResourceSet {
        let Engine { tree, upkeep, .. } = self.engine;
        let mut held = paper.standing(id).minus(&tree[id].pledged);
        if let Some(placed) = upkeep.just_placed.get(&id).filter(|_| launched) {
            held = held.minus(placed);
        }
        let exceeded = |it| {
            Weights::BOTH
                .iter()
                .all(|weights| weights.due(&tree[id]).is_exceeded(&held, it, &tree.scale))
        };
        lacking.iter().filter(|&it| exceeded(it)).collect()
    }

    /// What the claimant might lack on some node.
    fn might_lack(&self) -> ResourceSet {
        self.kind | self.engine.cluster.catalog.facets
    }

    /// False if a sibling of the owner at `depth` that is left with no more than these weighted
    /// shares, by the largest measure, could not lose a job to it.
    pub(super) fn might_outrank(&self, depth: usize, theirs: [u64; 2]) -> bool {
        self.stays_within(self.lineage[depth], self.kind, theirs)
            || self.is_guaranteed(depth)
            || self.engine.allocations.nice_jobs > 0
            || self.engine.is_exhaustive(Stage::Reclaim)
    }

    /// False if no job below `rival` could pass. `depth` is given for a sibling of an owner.
    pub(super) fn might_take_from(
        &self,
        rival: MemberId,
        depth: Option<usize>,
        paper: &Paper,
    ) -> bool {
        let theirs =
            || self.engine.weighted_shares(rival, &paper.standing(rival), ResourceSet::default());
        depth.is_none_or(|depth| self.might_outrank(depth, theirs()))
            && (self.engine.is_exhaustive(Stage::Reclaim)
                || !self.above_due(rival, self.might_lack(), false, paper).is_empty())
    }

    /// The resources for lack of which some job of this app and shape might be evicted.
    pub(super) fn surplus(&self, app: MemberId, shape: ShapeId, paper: &Paper) -> ResourceSet {
        let shape = &self.engine.shapes[shape];
        let frees = shape.kind | self.engine.cluster.catalog.facets;
        self.surplus_of(app, &shape.least, self.might_lack() & frees, paper)
    }

    /// The same among `lacking`, for jobs that hold `total` or more.
    pub(super) fn surplus_of(
        &self,
        app: MemberId,
        total: &Resources,
        lacking: ResourceSet,
        paper: &Paper,
    ) -> ResourceSet {
        let victim = Victim { app, total, launched: false, overtook: false, too_costly: false };
        self.grounds(&victim, lacking, paper)
    }

    /// Whether this job, which frees some of the `lacking` resources, may be evicted.
    pub(super) fn may_evict(
        &self,
        job: JobId,
        allocation: &Allocation,
        lacking: ResourceSet,
        paper: &Paper,
    ) -> bool {
        let Engine { tree, now, .. } = self.engine;
        let victim = Victim {
            app: allocation.app,
            total: &allocation.total,
            launched: allocation.started < *now,
            overtook: allocation.aged && tree[self.user()].active_since <= allocation.started,
            too_costly: self.affordable < Cost::High
                && self.engine.cost(allocation) > self.affordable,
        };
        (!victim.too_costly || self.dearest == Cost::High)
            && self.engine.is_ripe(allocation.app, allocation.started)
            && !self.grounds(&victim, lacking, paper).is_empty()
            && self.engine.is_evictable(job)
    }

    /// Those of the `lacking` resources for which the victim passes every test.
    fn grounds(&self, victim: &Victim, lacking: ResourceSet, paper: &Paper) -> ResourceSet {
        let tree = &self.engine.tree;
        let owners = tree.lineage(victim.app);
        let depth = owners.iter().zip(&self.lineage).take_while(|(a, b)| a == b).count();
        if depth == self.lineage.len() || !self.may_take_at(depth) {
            return ResourceSet::default();
        }
        let (owners, kind) = (&owners[depth..], victim.total.kind());
        let left = |id: MemberId| paper.standing(id).minus(victim.total);
        // Work that a guarantee covers would come straight back by a claim of its own.
        let covered = |&id: &MemberId| tree[id].guarantees(kind, &paper.standing(id));
        let left_short = |&id: &MemberId| tree[id].is_under_guarantee(kind, &left(id));
        // Users of different queues have no common scale, so the test between them only keeps a
        // large job from being thrown away for a claim that is small beside it.
        let proportionate = || {
            let (own, user) = (&tree[self.lineage[depth]], tree.user_of(victim.app));
            let unmet =
                tree.scale.share(|it| own.due.amounts.get(it) - own.standing.get(it) as f64);
            let claim = unmet.max(tree.scale.share_of(&self.total));
            tree[owners[0]].role != Role::Queue
                || sortable(tree.scale.share_of(victim.total)) <= sortable(claim)
                || self.stays_behind(self.user(), user, &left(user), kind)
        };
        // Those whom a job overtook for its age would evict it at once, and it would starve anyway.
        let fair = || {
            !victim.overtook
                && !victim.too_costly
                && !self
                    .engine
                    .upkeep
                    .reclaimed
                    .contains(&(victim.app, self.lineage[self.lineage.len() - 1]))
                && self.stays_behind(self.lineage[depth], owners[0], &left(owners[0]), kind)
                && self.is_preferred(self.lineage[depth], owners[0], &left(owners[0]))
                && proportionate()
                && !owners.iter().any(left_short)
        };
        let surplus = owners.iter().try_fold(lacking, |surplus, &id| {
            Some(self.above_due(id, surplus, victim.launched, paper)).filter(|it| !it.is_empty())
        });
        let passes = |_: &ResourceSet| {
            tree[victim.app].nice
                || (!owners.iter().any(covered) && (fair() || self.is_guaranteed(depth)))
        };
        surplus.filter(passes).unwrap_or_default()
    }
}
