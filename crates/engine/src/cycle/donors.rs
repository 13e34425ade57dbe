//! Whom reclaim may take from, and in what order: the tests of an eviction, and the owners above
//! their dues, furthest first.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use super::paper::{Loss, Paper};
use crate::allocation::Phase;
use crate::dues::Weights;
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::sortable;
use crate::resources::{ResourceSet, Resources};
use crate::tree::{Lineage, MemberId, ROOT, Role};

/// A waiting job's standing as a claimant, were it to be booked `total`.
pub(super) struct Claimant<'a> {
    engine: &'a Engine,
    pub(super) lineage: Lineage,
    kind: ResourceSet,
    total: Resources,
    /// From this depth down, its owners stay within their dues. So it may take only from jobs
    /// that share at least this much of its lineage.
    reach: usize,
}

impl<'a> Claimant<'a> {
    /// `None` if the job would take its own app past its due.
    pub(super) fn new(
        engine: &'a Engine,
        app: MemberId,
        kind: ResourceSet,
        total: Resources,
    ) -> Option<Self> {
        let tree = &engine.tree;
        let lineage = tree.lineage(app);
        let within_due = |&&id: &&MemberId| {
            let after = tree[id].standing.plus(&total);
            Weights::BOTH.iter().all(|it| it.due(&tree[id]).covers(&after, kind, &tree.scale))
        };
        let reach = lineage.len() - lineage.iter().rev().take_while(within_due).count();
        (reach < lineage.len()).then_some(Self { engine, lineage, kind, total, reach })
    }

    /// Whether its claim stays within a guarantee at or below `depth`.
    fn is_guaranteed(&self, depth: usize) -> bool {
        let mut owners = self.lineage[depth..].iter().map(|&id| &self.engine.tree[id]);
        owners.any(|owner| owner.guarantees(self.kind, &owner.standing.plus(&self.total)))
    }

    /// Whether `rival`, left with `left`, has a weighted share no smaller than `own` will.
    fn stays_behind(&self, own: MemberId, rival: MemberId, left: &Resources) -> bool {
        let tree = &self.engine.tree;
        let ours = tree.scale.share_of(&tree[own].standing.plus(&self.total));
        let theirs = tree.scale.share_of(left);
        let holds = |it: &Weights| {
            sortable(theirs / it.of(&tree[rival])) >= sortable(ours / it.of(&tree[own]))
        };
        Weights::BOTH.iter().all(holds)
    }

    /// Whether any job below `rival`, a sibling of the owner at `depth`, might pass the tests.
    fn may_take_below(&self, depth: usize, rival: MemberId, paper: &Paper) -> bool {
        depth >= self.reach
            && (self.stays_behind(self.lineage[depth], rival, &paper.standing(rival))
                || self.is_guaranteed(depth))
    }

    /// The tests of an eviction, for a job that would free some of the `lacking` resources.
    pub(super) fn may_evict(&self, job: JobId, lacking: ResourceSet, paper: &Paper) -> bool {
        let Engine { tree, allocations, .. } = self.engine;
        let victim = &allocations.by_job[&job];
        let owners = tree.lineage(victim.app);
        let depth = owners.iter().zip(&self.lineage).take_while(|(a, b)| a == b).count();
        if !self.engine.is_evictable(job) || depth < self.reach || depth == self.lineage.len() {
            return false;
        }
        let above_due = |&id: &MemberId| {
            let standing = paper.standing(id);
            let exceeded = |weights: &Weights| {
                let due = weights.due(&tree[id]);
                lacking.iter().any(|it| due.is_exceeded(&standing, it, &tree.scale))
            };
            Weights::BOTH.iter().all(exceeded)
        };
        let stays_behind =
            |own, rival| self.stays_behind(own, rival, &paper.standing(rival).minus(&victim.total));
        // Users of different queues have no common scale, so the test between them only keeps a
        // large job from being thrown away for a claim that is small beside it.
        let proportionate = || {
            let own = &tree[self.lineage[depth]];
            let unmet =
                tree.scale.share(|it| own.due.amounts.get(it) - own.standing.get(it) as f64);
            let size = tree.scale.share_of(&victim.total);
            tree[owners[depth]].role != Role::Queue
                || sortable(size) <= sortable(unmet.max(tree.scale.share_of(&self.total)))
                || stays_behind(self.lineage[self.lineage.len() - 2], tree.user_of(victim.app))
        };
        owners[depth..].iter().all(above_due)
            && (stays_behind(self.lineage[depth], owners[depth]) && proportionate()
                || self.is_guaranteed(depth))
    }
}

impl Engine {
    fn is_evictable(&self, job: JobId) -> bool {
        let allocation = &self.allocations.by_job[&job];
        allocation.phase == Phase::Running
            && !allocation.protected
            && !self.allocations.is_spared(job)
    }

    /// How far a member that holds `standing` is above its due, as a fraction of the cluster.
    pub(super) fn excess(&self, id: MemberId, standing: &Resources) -> u64 {
        let (due, scale) = (&self.tree[id].due, &self.tree.scale);
        let exceeded = standing.iter().filter(|&(it, _)| due.is_exceeded(standing, it, scale));
        let parts =
            exceeded.map(|(it, held)| scale.fraction(it, held as f64 - due.amounts.get(it)));
        // Coarse, so that rounding in the dues does not decide between equals.
        (parts.fold(0.0, f64::max) * 1e7).ceil() as u64
    }
}

#[derive(Default)]
struct Donor {
    excess: u64,
    children: BTreeSet<(Reverse<u64>, MemberId)>,
    /// In an app: its jobs that may be evicted. Sorted only if they are looked at.
    jobs: OnceCell<BTreeSet<Loss>>,
}

/// The apps above their dues, and the members above them. Good for one pass of reclaim.
pub(super) struct Donors(FxHashMap<MemberId, Donor>);

impl Donors {
    pub(super) fn new(engine: &Engine) -> Self {
        let mut donors = Self(FxHashMap::default());
        donors.gather(engine, ROOT);
        donors
    }

    /// Returns the member's excess, if it is or has a donor.
    fn gather(&mut self, engine: &Engine, id: MemberId) -> Option<u64> {
        let member = &engine.tree[id];
        let entry = |&child: &MemberId| Some((Reverse(self.gather(engine, child)?), child));
        let children: BTreeSet<_> = member.active.iter().filter_map(entry).collect();
        let excess = engine.excess(id, &member.standing);
        if children.is_empty() && (member.role != Role::App || excess == 0) {
            return None;
        }
        self.0.insert(id, Donor { excess, children, jobs: OnceCell::new() });
        Some(excess)
    }

    /// Follows a job that was taken on paper, or put back.
    pub(super) fn follow(&mut self, engine: &Engine, job: JobId, paper: &Paper) {
        let app = engine.allocations.by_job[&job].app;
        if let Some(jobs) = self.0.get_mut(&app).and_then(|donor| donor.jobs.get_mut()) {
            if paper.has_taken(job) {
                jobs.remove(&engine.loss(job));
            } else {
                jobs.insert(engine.loss(job));
            }
        }
        for id in engine.tree.ancestors(app) {
            let (Some(donor), Some(parent)) = (self.0.get_mut(&id), engine.tree[id].parent) else {
                continue;
            };
            let excess = engine.excess(id, &paper.standing(id));
            let former = std::mem::replace(&mut donor.excess, excess);
            let siblings = &mut self.0.entry(parent).or_default().children;
            siblings.remove(&(Reverse(former), id));
            siblings.insert((Reverse(excess), id));
        }
    }

    /// Shows `visit` the jobs that the claimant might evict, best first, until it breaks.
    pub(super) fn search<'a>(
        &self,
        claimant: &Claimant,
        paper: &mut Paper<'a>,
        visit: &mut dyn FnMut(JobId, &mut Paper<'a>) -> ControlFlow<()>,
    ) {
        let _ = self.search_below(ROOT, Some(0), claimant, paper, visit);
    }

    /// `depth` is that of the member's children, while it is one of the claimant's own owners.
    fn search_below<'a>(
        &self,
        id: MemberId,
        depth: Option<usize>,
        claimant: &Claimant,
        paper: &mut Paper<'a>,
        visit: &mut dyn FnMut(JobId, &mut Paper<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let Some(donor) = self.0.get(&id) else { return ControlFlow::Continue(()) };
        let engine = claimant.engine;
        if engine.tree[id].role == Role::App && depth.is_none() {
            let jobs = donor.jobs.get_or_init(|| {
                let evictable = engine.allocations.of_app(id).filter(|&it| engine.is_evictable(it));
                evictable.map(|job| engine.loss(job)).collect()
            });
            return jobs.iter().try_for_each(|&(_, _, Reverse(job))| {
                if paper.has_taken(job) { ControlFlow::Continue(()) } else { visit(job, paper) }
            });
        }
        for &(Reverse(excess), child) in &donor.children {
            match depth {
                Some(depth) if claimant.lineage[depth] == child => {
                    self.search_below(child, Some(depth + 1), claimant, paper, visit)?;
                }
                Some(depth) if !claimant.may_take_below(depth, child, paper) => {}
                _ if excess > 0 => self.search_below(child, None, claimant, paper, visit)?,
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}
