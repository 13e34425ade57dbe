//! Whom reclaim looks to, and in what order: the owners above their dues, furthest first.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::ControlFlow;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::claimant::Claimant;
use super::paper::Paper;
use crate::allocation::{Phase, Youth};
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceSet, Resources};
use crate::tree::{MemberId, ROOT, Role};

/// How many owners and jobs one pass may look at in vain. A search may use half of what is left,
/// and always a little. This binds only where many thousands of jobs run.
const PATIENCE: usize = 1 << 15;
const LEAST_PATIENCE: usize = 32;

impl Engine {
    pub(crate) fn is_evictable(&self, job: JobId) -> bool {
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
}

/// The apps above their dues, and the members above them. Good for one pass of reclaim.
pub(super) struct Donors {
    members: FxHashMap<MemberId, Donor>,
    patience: Cell<usize>,
    /// What the search under way has looked at.
    spent: Cell<usize>,
}

/// Is shown a job, and breaks when it has seen enough.
pub(super) type Visit<'v, 'a> = &'v mut dyn FnMut(JobId, &mut Paper<'a>) -> ControlFlow<()>;

impl Donors {
    pub(super) fn new(engine: &Engine) -> Self {
        let mut donors = Self {
            members: FxHashMap::default(),
            patience: Cell::new(PATIENCE),
            spent: Cell::new(0),
        };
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
        self.members.insert(id, Donor { excess, children });
        Some(excess)
    }

    pub(super) fn includes(&self, app: MemberId) -> bool {
        self.members.get(&app).is_some_and(|donor| donor.excess > 0)
    }

    /// Follows a job that was taken on paper, or put back.
    pub(super) fn follow(&mut self, engine: &Engine, job: JobId, paper: &Paper) {
        for id in engine.tree.ancestors(engine.allocations.by_job[&job].app) {
            let (Some(donor), Some(parent)) = (self.members.get_mut(&id), engine.tree[id].parent)
            else {
                continue;
            };
            let excess = engine.excess(id, &paper.standing(id));
            let former = std::mem::replace(&mut donor.excess, excess);
            let siblings = &mut self.members.entry(parent).or_default().children;
            siblings.remove(&(Reverse(former), id));
            siblings.insert((Reverse(excess), id));
        }
    }

    /// Shows `visit` the jobs that the claimant might evict, best first.
    pub(super) fn search<'a>(
        &self,
        claimant: &Claimant<'a>,
        paper: &mut Paper<'a>,
        visit: Visit<'_, 'a>,
    ) {
        // Jobs with GPUs are few among the rest, so they get a search of their own if need be.
        let scarce = claimant.kind - ResourceSet::COMMON;
        for holding in [None].into_iter().chain((!scarce.is_empty()).then_some(Some(scarce))) {
            let allowed = (self.patience.get() / 2).max(LEAST_PATIENCE);
            let mut search = Search { donors: self, claimant, holding, allowed, paper, visit };
            let finished = search.below(ROOT, Some(0)).is_continue();
            let spent = self.spent.take();
            if finished || spent >= LEAST_PATIENCE {
                self.patience.set(self.patience.get().saturating_sub(spent));
            }
            if spent < allowed {
                break;
            }
        }
    }

    /// Counts jobs that a visitor has looked at for itself.
    pub(super) fn spend(&self, jobs: usize) {
        self.spent.set(self.spent.get() + jobs);
    }
}

struct Search<'s, 'a> {
    donors: &'s Donors,
    claimant: &'s Claimant<'a>,
    /// Only jobs that hold one of these.
    holding: Option<ResourceSet>,
    allowed: usize,
    paper: &'s mut Paper<'a>,
    visit: Visit<'s, 'a>,
}

impl<'a> Search<'_, 'a> {
    fn spend(&mut self) -> ControlFlow<()> {
        self.donors.spend(1);
        if self.donors.spent.get() >= self.allowed {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// `depth` is that of the member's children, while it is one of the claimant's own owners.
    fn below(&mut self, id: MemberId, depth: Option<usize>) -> ControlFlow<()> {
        let Some(donor) = self.donors.members.get(&id) else { return ControlFlow::Continue(()) };
        if self.claimant.engine.tree[id].role == Role::App && depth.is_none() {
            return self.among_jobs_of(id);
        }
        for &(Reverse(excess), child) in &donor.children {
            if let Some(depth) = depth.filter(|&depth| self.claimant.lineage[depth] == child) {
                self.below(child, Some(depth + 1))?;
            } else if excess > 0 && depth.is_none_or(|depth| depth >= self.claimant.reach) {
                self.spend()?;
                if self.claimant.might_take_from(child, depth, self.paper) {
                    self.below(child, None)?;
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn among_jobs_of(&mut self, app: MemberId) -> ControlFlow<()> {
        let engine = self.claimant.engine;
        let shapes = engine.allocations.evictable_of(app).filter(|&(shape, _)| {
            self.holding.is_none_or(|scarce| !(engine.shapes[shape].kind & scarce).is_empty())
                && self.claimant.might_evict(app, shape, self.paper)
        });
        let losses =
            |(_, jobs): (_, &'a BTreeSet<Youth>)| jobs.iter().map(|it| engine.loss(it.2.0));
        let by_shape: Vec<_> = shapes.map(losses).collect();
        for (_, _, Reverse(job)) in by_shape.into_iter().kmerge() {
            if !self.paper.has_taken(job) {
                self.spend()?;
                (self.visit)(job, self.paper)?;
            }
        }
        ControlFlow::Continue(())
    }
}
