//! Room given to a job: pledged to it, in use by it, or about to be freed. Every change to what
//! the nodes and the tree hold is made here.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::accounts::BadgeId;
use crate::backlog::{Batch, BatchId, GroupKey};
use crate::cluster::{NodeId, Occupant, Term};
use crate::engine::{Effect, Engine};
use crate::job::{JobId, JobRange};
use crate::resources::{ResourceId, Resources};
use crate::shapes::ShapeId;
use crate::table::Id;
use crate::time::Time;
use crate::tree::MemberId;

/// What a job has on one of its nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// The node.
    pub node: NodeId,
    /// What is booked there.
    pub amounts: Resources,
    /// The node's numbers for the job's GPUs.
    pub gpus: Vec<u32>,
}

impl Part {
    pub(crate) fn new(node: NodeId, amounts: Resources) -> Self {
        Self { node, amounts, gpus: Vec::new() }
    }
}

pub(crate) type Parts = SmallVec<Part, 1>;

pub(crate) fn total_of(parts: &[Part]) -> Resources {
    let mut total = Resources::default();
    parts.iter().for_each(|part| total += &part.amounts);
    total
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It starts when the leavers on its nodes have gone.
    Claimed,
    Running,
    /// Its time limit is within the grace, so a claimant may as well wait for it.
    Expiring,
    Evicted,
    Cancelled,
}

impl Phase {
    pub(crate) fn is_leaving(self) -> bool {
        matches!(self, Self::Expiring | Self::Evicted | Self::Cancelled)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub(crate) batch: BatchId,
    pub(crate) app: MemberId,
    /// Counted apart from its batch's, which may change under it.
    pub(crate) shape: ShapeId,
    pub(crate) badge: BadgeId,
    pub(crate) parts: Parts,
    pub(crate) total: Resources,
    pub(crate) phase: Phase,
    pub(crate) started: Time,
    pub(crate) priority: i32,
    pub(crate) protected: bool,
    /// It was served for its age, ahead of the order.
    pub(crate) aged: bool,
    /// The job in whose reserved room it was placed, as backfill or as a loan.
    pub(crate) in_room_of: Option<JobId>,
    /// The same, while that job can call the room in.
    pub(crate) loan_from: Option<JobId>,
}

/// The least is the youngest; then the one that its owner cares least about; then the latest. Its
/// first node comes along, so that a search can pass over it without looking it up.
pub(crate) type Youth = (Reverse<Time>, i32, Reverse<JobId>, NodeId);

impl Allocation {
    pub(crate) fn youth(&self, job: JobId) -> Youth {
        (Reverse(self.started), self.priority, Reverse(job), self.parts[0].node)
    }
}

/// What evictions have cost a job so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Setbacks {
    pub(crate) evictions: u32,
    pub(crate) requeued: Time,
}

/// A job evicted this often is left to finish, so that none is evicted for ever.
const MOST_EVICTIONS: u32 = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Allocations {
    pub(crate) by_job: FxHashMap<JobId, Box<Allocation>>,
    /// The jobs that reclaim may take, by app and shape. Within a shape the youngest has least to
    /// lose at any time, so the order never needs repair.
    pub(crate) evictable: BTreeMap<(MemberId, ShapeId), BTreeSet<Youth>>,
    /// The running jobs, by app, that hold GPUs which they do not use.
    pub(crate) idle: BTreeSet<(MemberId, JobId)>,
    pub(crate) claims: BTreeSet<(ShapeId, JobId)>,
    /// Nodes on which a claimant may now be able to start.
    pub(crate) claims_to_check: BTreeSet<NodeId>,
    /// The time limits of running jobs that are not yet leaving.
    pub(crate) deadlines: BTreeSet<(Time, JobId)>,
    /// The jobs that run in each waiting job's reserved room.
    pub(crate) loans: BTreeMap<JobId, BTreeSet<JobId>>,
    pub(crate) setbacks: BTreeMap<JobId, Setbacks>,
    /// The running jobs that their driver cannot evict for now.
    pub(crate) shielded: BTreeSet<JobId>,
    /// By user name, since a user may be in several queues.
    pub(crate) protected_jobs: BTreeMap<String, u32>,
    pub(crate) nice_jobs: u32,
}

impl Allocations {
    pub(crate) fn is_spared(&self, job: JobId) -> bool {
        self.setbacks.get(&job).is_some_and(|setbacks| setbacks.evictions >= MOST_EVICTIONS)
            || self.shielded.contains(&job)
    }

    pub(crate) fn idle_of(&self, app: MemberId) -> impl Iterator<Item = JobId> {
        self.idle.range((app, JobId(0))..=(app, JobId(u64::MAX))).map(|&(_, job)| job)
    }

    pub(crate) fn is_idle(&self, job: JobId) -> bool {
        self.by_job.get(&job).is_some_and(|it| self.idle.contains(&(it.app, job)))
    }

    pub(crate) fn evictable_of(
        &self,
        app: MemberId,
    ) -> impl Iterator<Item = (ShapeId, &BTreeSet<Youth>)> {
        let from_app = self.evictable.range((app, ShapeId::from_index(0))..);
        from_app.take_while(move |(key, _)| key.0 == app).map(|(key, jobs)| (key.1, jobs))
    }
}

impl Engine {
    /// Takes a job from those that wait and pledges it room.
    pub(crate) fn allocate(&mut self, batch_id: BatchId, job: JobId, parts: Parts) {
        self.allocate_as(self.backlog[batch_id].shape, batch_id, job, parts);
    }

    /// The same, with a shape that need not be its batch's.
    pub(crate) fn allocate_as(
        &mut self,
        shape: ShapeId,
        batch_id: BatchId,
        job: JobId,
        parts: Parts,
    ) {
        let GroupKey { app, badge, .. } = self.backlog[batch_id].group();
        let total = total_of(&parts);
        let protected = self.shapes[shape].request.protected;

        self.shapes.retain(shape);
        self.allocations.nice_jobs += u32::from(self.tree[app].nice);
        self.update_tally(badge, |tally| {
            tally.jobs += 1;
            tally.allocated += &total;
        });
        self.tree.update(app, |member| member.standing += &total);
        let holdings = &mut self.tree[app].holdings;
        match holdings.iter_mut().find(|(kind, _)| *kind == total.kind()) {
            Some((_, held)) => *held += &total,
            None => holdings.push((total.kind(), total.clone())),
        }
        if protected {
            self.tree.update(app, |member| member.protected += &total);
            let user = self.tree[self.tree.user_of(app)].name.clone();
            *self.allocations.protected_jobs.entry(user).or_default() += 1;
        }
        self.forgive_loans(job.into());
        let allocation = Allocation {
            batch: batch_id,
            app,
            shape,
            badge,
            parts,
            total,
            phase: Phase::Claimed,
            started: self.now,
            priority: self.backlog[batch_id].priority,
            protected,
            aged: false,
            in_room_of: None,
            loan_from: None,
        };
        self.allocations.by_job.insert(job, Box::new(allocation));
        self.ageing.note_progress(self.tree.user_of(app), shape, self.now);
        self.update_batch(batch_id, |batch| {
            batch.waiting.remove(batch.offsets(job.into()));
            batch.allocated.insert(batch.offsets(job.into()));
        });
        self.update_activity(app);
    }

    /// Holds an allocation's room on its nodes until the leavers have gone.
    pub(crate) fn lodge_claim(&mut self, job: JobId) {
        let allocation = &self.allocations.by_job[&job];
        for part in &allocation.parts {
            self.cluster.update(part.node, |node| {
                node.pledged += &part.amounts;
                node.claimants.push((job, part.amounts.clone()));
            });
            self.allocations.claims_to_check.insert(part.node);
            // With its GPUs spoken for, what was kept for them is free.
            self.cluster.mark_promising(part.node);
        }
        self.tree.update(allocation.app, |member| member.pledged += &allocation.total);
        self.allocations.claims.insert((allocation.shape, job));
        self.sequence.rerank_lineage(&self.tree, allocation.app);
    }

    pub(crate) fn withdraw_claim(&mut self, job: JobId) {
        let allocation = &self.allocations.by_job[&job];
        for part in &allocation.parts {
            self.cluster.update(part.node, |node| {
                node.pledged -= &part.amounts;
                node.claimants.retain(|(claimant, _)| *claimant != job);
            });
            self.allocations.claims_to_check.insert(part.node);
            self.cluster.mark_promising(part.node);
        }
        self.tree.update(allocation.app, |member| member.pledged -= &allocation.total);
        self.allocations.claims.remove(&(allocation.shape, job));
    }

    /// Returns a claimant to those that wait.
    pub(crate) fn abandon_claim(&mut self, job: JobId) {
        self.withdraw_claim(job);
        self.stop_counting_on(job);
        self.deallocate(job, true);
    }

    /// Starts an allocation, after checking that its nodes really have the room.
    pub(crate) fn start(&mut self, job: JobId) {
        let allocation = self.allocations.by_job.get_mut(&job).expect("the job is allocated");
        for part in &mut allocation.parts {
            let node = &self.cluster[part.node];
            let free = self.cluster.class_of(part.node).capacity.minus(&node.used);
            assert!(node.up && free.covers(&part.amounts), "job {job} overfills {}", node.name());
            part.gpus = node.idle_gpus(part.amounts.get(ResourceId::GPU));
        }
        self.effects.push(Effect::Start { job, parts: allocation.parts.clone() });
        self.occupy(job, self.now);
    }

    /// Books an allocation as running since `started`.
    pub(crate) fn occupy(&mut self, job: JobId, started: Time) {
        let spared = self.allocations.is_spared(job);
        let allocation = self.allocations.by_job.get_mut(&job).expect("the job is allocated");
        (allocation.phase, allocation.started) = (Phase::Running, started);
        let term = Term::new(started, self.shapes[allocation.shape].request.time_limit);
        for part in &allocation.parts {
            self.cluster.update(part.node, |node| {
                node.used += &part.amounts;
                node.gpus_in_use.extend(&part.gpus);
                let (app, amounts) = (allocation.app, part.amounts.clone());
                let queue = Arc::clone(&self.tree[app].queue);
                node.occupants.insert((term, job), Occupant { app, queue, amounts });
            });
        }
        if !allocation.protected && !spared {
            let evictable = self.allocations.evictable.entry((allocation.app, allocation.shape));
            evictable.or_default().insert(allocation.youth(job));
        }
        if let Term::Until(deadline) = term {
            self.allocations.deadlines.insert((deadline, job));
        }
        self.tree.update_held(allocation.app, self.now, self.policy.fading, |member| {
            member.held += &allocation.total;
            member.running += 1;
        });
        self.sequence.rerank_lineage(&self.tree, allocation.app);
        let (badge, total) = (allocation.badge, allocation.total.clone());
        self.update_tally_held(badge, |held| *held += &total);
    }

    pub(crate) fn record_loan(&mut self, borrower: JobId, holder: JobId) {
        self.allocation_mut(borrower).loan_from = Some(holder);
        self.allocations.loans.entry(holder).or_default().insert(borrower);
    }

    /// These jobs wait no longer, so those that run in their reserved room may stay.
    pub(crate) fn forgive_loans(&mut self, holders: JobRange) {
        let loans = self.allocations.loans.extract_if(holders.first..=holders.last(), |_, _| true);
        for borrower in loans.flat_map(|(_, borrowers)| borrowers).collect::<Vec<_>>() {
            self.allocation_mut(borrower).loan_from = None;
        }
    }

    /// Counts a running job's room as about to be freed, for the reason that `phase` gives.
    pub(crate) fn mark_leaving(&mut self, job: JobId, phase: Phase) {
        self.note_change();
        if std::mem::replace(&mut self.allocation_mut(job).phase, phase).is_leaving() {
            return;
        }
        self.stop_counting_on(job);
        let allocation = &self.allocations.by_job[&job];
        for part in &allocation.parts {
            self.cluster.update(part.node, |node| node.leaving += &part.amounts);
        }
        self.tree.update(allocation.app, |member| member.standing -= &allocation.total);
        self.sequence.rerank_lineage(&self.tree, allocation.app);
        self.open_maximums(allocation.app);
    }

    /// Takes a job that is going anyway out of all that might make it go.
    fn stop_counting_on(&mut self, job: JobId) {
        let allocation = self.allocations.by_job.get_mut(&job).expect("the job is allocated");
        self.allocations.idle.remove(&(allocation.app, job));
        if let Some(limit) = self.shapes[allocation.shape].request.time_limit {
            self.allocations.deadlines.remove(&(allocation.started + limit, job));
        }
        if let Entry::Occupied(mut jobs) =
            self.allocations.evictable.entry((allocation.app, allocation.shape))
        {
            jobs.get_mut().remove(&allocation.youth(job));
            if jobs.get().is_empty() {
                jobs.remove();
            }
        }
        if let Some(holder) = allocation.loan_from.take()
            && let Some(borrowers) = self.allocations.loans.get_mut(&holder)
        {
            borrowers.remove(&job);
            if borrowers.is_empty() {
                self.allocations.loans.remove(&holder);
            }
        }
    }

    /// Takes a job that has stopped off its nodes.
    pub(crate) fn vacate(&mut self, job: JobId) {
        self.stop_counting_on(job);
        let allocation = &self.allocations.by_job[&job];
        let term = Term::new(allocation.started, self.shapes[allocation.shape].request.time_limit);
        for part in &allocation.parts {
            self.cluster.update(part.node, |node| {
                node.used -= &part.amounts;
                if allocation.phase.is_leaving() {
                    node.leaving -= &part.amounts;
                }
                for &gpu in &part.gpus {
                    node.gpus_in_use.remove(gpu);
                }
                node.occupants.remove(&(term, job));
                if !node.claimants.is_empty() {
                    self.allocations.claims_to_check.insert(part.node);
                }
            });
            self.cluster.mark_promising(part.node);
        }
        self.tree.update_held(allocation.app, self.now, self.policy.fading, |member| {
            member.held -= &allocation.total;
            member.running -= 1;
        });
        let (badge, total) = (allocation.badge, allocation.total.clone());
        self.update_tally_held(badge, |held| *held -= &total);
    }

    /// The reverse of [`Self::allocate`], for a job that is on no node.
    pub(crate) fn deallocate(&mut self, job: JobId, requeue: bool) -> Box<Allocation> {
        let allocation = self.allocations.by_job.remove(&job).expect("the job is allocated");
        let (app, total) = (allocation.app, &allocation.total);
        if !allocation.phase.is_leaving() {
            self.tree.update(app, |member| member.standing -= total);
        }
        self.allocations.nice_jobs -= u32::from(self.tree[app].nice);
        self.update_tally(allocation.badge, |tally| {
            tally.jobs -= 1;
            tally.allocated -= total;
        });
        self.open_maximums(app);
        self.tree[app].holdings.retain_mut(|(kind, held)| {
            if *kind == total.kind() {
                *held -= total;
            }
            !held.is_zero()
        });
        if allocation.protected {
            self.tree.update(app, |member| member.protected -= total);
            let user = &self.tree[self.tree.user_of(app)].name;
            let count = self.allocations.protected_jobs.get_mut(user).expect("it was counted");
            *count -= 1;
            if *count == 0 {
                self.allocations.protected_jobs.remove(user);
            }
        }
        let Batch { ready, throttle, .. } = self.backlog[allocation.batch];
        self.update_batch(allocation.batch, |batch| {
            batch.allocated.remove(batch.offsets(job.into()));
            if requeue {
                // It goes back to its place in its user's line.
                batch.ready = if throttle.is_none() { ready } else { batch.ready };
                batch.waiting.insert(batch.offsets(job.into()));
            }
        });
        self.update_activity(app);
        self.sequence.rerank_lineage(&self.tree, app);
        self.shapes.release(allocation.shape, &self.cluster.catalog);
        allocation
    }

    pub(crate) fn allocation_mut(&mut self, job: JobId) -> &mut Allocation {
        self.allocations.by_job.get_mut(&job).expect("the job is allocated")
    }
}
