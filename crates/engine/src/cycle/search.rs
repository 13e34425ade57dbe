//! Goes through the donors' jobs for one claimant, the best victim first, for as long as patience lasts.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::ControlFlow;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::budget::Cost;
use super::claimant::Claimant;
use super::donors::{Donor, Donors};
use super::paper::{Loss, Paper};
use crate::allocation::Youth;
use crate::cluster::NodeId;
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::sortable;
use crate::resources::ResourceSet;
use crate::shapes::ShapeId;
use crate::time::Time;
use crate::tree::{MemberId, Role};

/// How many owners and jobs one pass may look at in vain. A search may use half of what is left,
/// and always a little. This binds only where thousands of jobs run.
const PATIENCE: usize = 1 << 15;
const LEAST_PATIENCE: usize = 32;
/// What each claim earns for the like claims that follow it, so that a whole share comes back in one pass.
const EARNED: usize = 256;

#[derive(Default)]
pub(super) struct Patience {
    lost: Cell<usize>,
    /// What the search under way has looked at.
    spent: Cell<usize>,
    /// The last search was in vain, so it pays to rule out whole levels before the next.
    doubtful: Cell<bool>,
}

impl Patience {
    pub(super) fn spend(&self, looks: usize) {
        self.spent.set(self.spent.get() + looks);
    }

    fn for_one_search(&self) -> usize {
        (PATIENCE.saturating_sub(self.lost.get()) / 2).max(LEAST_PATIENCE)
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.for_one_search() == LEAST_PATIENCE
    }
}

/// A job that a claimant might evict, on one of its nodes.
#[derive(Clone, Copy)]
pub(super) struct Prospect {
    pub(super) job: JobId,
    pub(super) node: NodeId,
    /// The resources in which its owners are above their dues.
    pub(super) surplus: ResourceSet,
}

/// What a visitor makes of a prospect.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finding {
    /// Like claims need not be shown it again.
    Useless,
    Useful,
    /// The visitor has seen enough.
    Last,
}

pub(super) type Visit<'v, 'a> = &'v mut dyn FnMut(Prospect, &mut Paper<'a>) -> Finding;

/// One of an app's running jobs. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    loss: Loss,
    shape: ShapeId,
    started: Time,
    node: NodeId,
    /// The next of its shape has yet to be lined up.
    is_last: bool,
}

impl Candidate {
    fn new(
        engine: &Engine,
        shape: ShapeId,
        &(Reverse(started), priority, job, node): &Youth,
    ) -> Self {
        let (kind, typical) = (engine.shapes[shape].kind, &engine.shapes[shape].typical);
        let size = engine.tree.scale.size(kind, |it| typical.get(it));
        let work = sortable((engine.now - started).as_secs_f64() * size);
        Self { loss: (work, priority, job), shape, started, node, is_last: true }
    }

    fn first_of_each_shape(engine: &Engine, app: MemberId) -> Vec<Self> {
        let firsts = engine.allocations.evictable_of(app).filter_map(|(shape, jobs)| {
            let ripe = jobs.iter().find(|(Reverse(started), ..)| engine.is_ripe(app, *started))?;
            Some(Self::new(engine, shape, ripe))
        });
        let mut firsts = firsts.collect_vec();
        firsts.sort_unstable();
        firsts
    }

    fn next_of_its_shape(self, engine: &Engine, app: MemberId) -> Option<Self> {
        let youth = (Reverse(self.started), self.loss.1, self.loss.2, self.node);
        let jobs = engine.allocations.evictable.get(&(app, self.shape))?;
        Some(Self::new(engine, self.shape, jobs.range((Excluded(youth), Unbounded)).next()?))
    }
}

/// The jobs of one app that have yet to prove useless.
#[derive(Default)]
struct Line {
    /// How many of the first jobs of its shapes have been taken out.
    firsts: usize,
    others: BinaryHeap<Reverse<Candidate>>,
}

impl Line {
    fn pop(&mut self, firsts: &[Candidate]) -> Option<Candidate> {
        let is_best = |first: &&Candidate| self.others.peek().is_none_or(|other| **first < other.0);
        let first = firsts.get(self.firsts).filter(is_best).copied();
        self.firsts += usize::from(first.is_some());
        first.or_else(|| Some(self.others.pop()?.0))
    }
}

#[derive(Default)]
struct Passed {
    /// Nothing below these is of use.
    members: FxHashSet<MemberId>,
    lines: FxHashMap<MemberId, Line>,
}

/// How far the searches for like claims have got. Without it each would pass again all that the
/// last one did, and a large share would take time in proportion to its square.
#[derive(Default)]
pub(super) struct Trail {
    /// Among all jobs, and among those that hold something scarce.
    passed: [Passed; 2],
    earned: usize,
}

impl Trail {
    pub(super) fn reward(&mut self) {
        self.earned += EARNED;
    }

    pub(super) fn start_over(&mut self) {
        self.passed = Default::default();
    }
}

impl Donors {
    /// Shows `visit` the jobs below one of the claimant's owners that it might evict, best first.
    pub(super) fn search<'a>(
        &self,
        claimant: &Claimant<'a>,
        (owner, trail): (MemberId, &mut Trail),
        paper: &mut Paper<'a>,
        visit: Visit<'_, 'a>,
    ) {
        self.searches.update(|count| count + 1);
        // Jobs with GPUs are few among the rest, so they get a search of their own if need be.
        let (scarce, patience) = (claimant.kind - ResourceSet::COMMON, &self.patience);
        let holdings = [None].into_iter().chain((!scarce.is_empty()).then_some(Some(scarce)));
        for (holding, passed) in holdings.zip(&mut trail.passed) {
            let allowed = patience.for_one_search() + trail.earned;
            let (donors, useful, surpluses) = (self, 0, FxHashMap::default());
            let mut search = Search {
                donors,
                claimant,
                holding,
                allowed,
                passed,
                useful,
                surpluses,
                paper,
                visit,
            };
            let finished = search.below(owner, claimant.depth_below(owner)).is_continue();
            let spent = patience.spent.take();
            patience.doubtful.set(finished || spent >= allowed);
            if finished || spent >= LEAST_PATIENCE {
                patience.lost.update(|lost| lost + spent.saturating_sub(trail.earned));
                trail.earned = trail.earned.saturating_sub(spent);
            }
            if spent < allowed {
                break;
            }
        }
    }
}

struct Search<'s, 'a> {
    donors: &'s Donors,
    claimant: &'s Claimant<'a>,
    /// Only jobs that hold one of these.
    holding: Option<ResourceSet>,
    allowed: usize,
    passed: &'s mut Passed,
    /// How many prospects were.
    useful: usize,
    surpluses: FxHashMap<(MemberId, ShapeId), ResourceSet>,
    paper: &'s mut Paper<'a>,
    visit: Visit<'s, 'a>,
}

impl Search<'_, '_> {
    fn spend(&mut self) -> ControlFlow<()> {
        self.donors.patience.spend(1);
        if self.donors.patience.spent.get() >= self.allowed {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// `depth` is that of the member's children, while it is one of the claimant's own owners.
    fn below(&mut self, id: MemberId, depth: Option<usize>) -> ControlFlow<()> {
        let Self { donors, claimant, .. } = *self;
        let Some(donor) = donors.get(id) else { return ControlFlow::Continue(()) };
        if claimant.engine.tree[id].role == Role::App {
            return match depth {
                None => self.among_jobs_of(id, donor),
                Some(_) => ControlFlow::Continue(()),
            };
        }
        let rivals_matter = depth.is_none_or(|depth| {
            let most_left = || donors.most_left(donor, claimant.engine, self.paper);
            claimant.may_take_at(depth)
                && (!donors.patience.doubtful.get() || claimant.might_outrank(depth, most_left()))
        });
        let own = depth.map(|depth| (claimant.lineage[depth], depth + 1));
        if !rivals_matter {
            return own
                .map_or(ControlFlow::Continue(()), |(own, depth)| self.below(own, Some(depth)));
        }
        for &(Reverse(excess), child) in &donor.children {
            if let Some((_, depth)) = own.filter(|&(own, _)| own == child) {
                self.below(child, Some(depth))?;
            } else if excess > 0 && !self.passed.members.contains(&child) {
                self.spend()?;
                let useful = self.useful;
                if claimant.might_take_from(child, depth, self.paper) {
                    self.below(child, None)?;
                }
                if self.useful == useful {
                    self.passed.members.insert(child);
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn among_jobs_of(&mut self, app: MemberId, donor: &Donor) -> ControlFlow<()> {
        let engine = self.claimant.engine;
        let idle = engine.allocations.idle_of(app).filter(|&job| engine.is_evictable(job));
        for job in idle.sorted_by_key(|&job| engine.loss(job)) {
            let victim = &engine.allocations.by_job[&job];
            let surplus = self.claimant.surplus(app, victim.shape, self.paper);
            self.show(Prospect { job, node: victim.parts[0].node, surplus }, victim.shape)?;
        }
        let firsts = donor.firsts.get_or_init(|| Candidate::first_of_each_shape(engine, app));
        let mut line = self.passed.lines.remove(&app).unwrap_or_default();
        let (mut kept, mut flow) = (SmallVec::<_, 8>::new(), ControlFlow::Continue(()));
        while flow.is_continue()
            && let Some(candidate) = line.pop(firsts)
        {
            let surplus = self.surplus(app, &candidate);
            if surplus.is_empty() {
                flow = self.spend();
                continue;
            }
            if candidate.is_last {
                line.others.extend(candidate.next_of_its_shape(engine, app).map(Reverse));
            }
            let (Candidate { loss: (.., Reverse(job)), node, .. }, useful) =
                (candidate, self.useful);
            flow = self.show(Prospect { job, node, surplus }, candidate.shape);
            if flow.is_break() || self.useful > useful {
                kept.push(Reverse(Candidate { is_last: false, ..candidate }));
            }
        }
        line.others.extend(kept);
        if flow.is_break() || !line.others.is_empty() {
            self.passed.lines.insert(app, line);
        }
        flow
    }

    /// If this is empty, so it is for all the later jobs of the candidate's shape.
    fn surplus(
        &mut self,
        app: MemberId,
        &Candidate { shape, started, .. }: &Candidate,
    ) -> ResourceSet {
        let Claimant { engine, dearest, .. } = *self.claimant;
        let (kind, least) = (engine.shapes[shape].kind, &engine.shapes[shape].least);
        if self.holding.is_some_and(|scarce| (kind & scarce).is_empty())
            || (dearest < Cost::High && engine.cost_of(app, least, started) > dearest)
        {
            return ResourceSet::default();
        }
        let surplus = self.surpluses.entry((app, shape));
        *surplus.or_insert_with(|| self.claimant.surplus(app, shape, self.paper))
    }

    /// Shows a job on each of its nodes, of which the prospect has the first.
    fn show(&mut self, first: Prospect, shape: ShapeId) -> ControlFlow<()> {
        if self.donors.is_taken(first.job) {
            return ControlFlow::Continue(());
        }
        self.spend()?;
        let engine = self.claimant.engine;
        let spans = engine.shapes[shape].request.nodes > 1;
        let others = spans.then(|| &engine.allocations.by_job[&first.job].parts[1..]);
        let others = others.into_iter().flatten().map(|part| part.node);
        [first.node].into_iter().chain(others).try_for_each(|node| {
            let finding = (self.visit)(Prospect { node, ..first }, self.paper);
            self.useful += usize::from(finding != Finding::Useless);
            if finding == Finding::Last {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })
    }
}
