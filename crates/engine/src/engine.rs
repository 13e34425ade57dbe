//! The engine's state, and the events that a driver tells it of.

use std::time::Duration;

use roaring::RoaringBitmap;
use smallvec::SmallVec;

use crate::accounts::Accounts;
use crate::ageing::Ageing;
use crate::allocation::{Allocation, Allocations, Part, Phase, Setbacks};
use crate::audit::Stage;
use crate::backlog::{Backlog, Batch, BatchId, GroupKey};
use crate::cluster::{Cluster, NodeId, NodeSpec};
use crate::cycle::{Reservations, Upkeep};
use crate::dependencies::Dependencies;
use crate::gates::Gates;
use crate::job::{JobId, JobRange, Request, Submission};
use crate::maintenance::Maintenance;
use crate::order::Sequence;
use crate::policy::Policy;
use crate::resources::{ResourceId, Resources, TooManyResources};
use crate::settings::Resolved;
use crate::shapes::Shapes;
use crate::tasks::Tasks;
use crate::time::Time;
use crate::tree::Tree;
use crate::usage::Records;

/// What the driver must do.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Launch a job, and call [`Engine::finish`] when it has ended or could not be launched.
    Start {
        /// The job.
        job: JobId,
        /// What it has on each node.
        parts: SmallVec<Part, 1>,
    },
    /// Warn a running job, and kill it if it outlasts its grace.
    Evict(Eviction),
    /// End a running job that was cancelled.
    Stop(JobId),
    /// Record that jobs which were not running will never run.
    Cancelled {
        /// The jobs.
        jobs: JobRange,
        /// Why.
        cause: Cancellation,
    },
}

/// A running job must make way for a waiting one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eviction {
    /// The victim.
    pub job: JobId,
    /// The job that gets the room.
    pub claimant: JobId,
    /// The time between the warning and the kill.
    pub grace: Duration,
    /// The victim ran in the claimant's reserved room, rather than above its owner's due.
    pub loan: bool,
}

/// Why waiting jobs were cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancellation {
    /// By [`Engine::cancel`].
    Requested,
    /// They waited for this job, which did not succeed.
    Dependency(JobId),
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The job is done, and those that wait for it may run.
    Succeeded,
    /// The job is over, and those that wait for it are cancelled.
    Failed,
    /// The job waits again.
    Requeued,
}

/// A job that was already running when the engine was made.
#[derive(Clone, Debug)]
pub struct Adoption {
    /// A job that has been submitted.
    pub job: JobId,
    /// What it asked for when it started.
    pub request: Request,
    /// Its nodes, each with its GPUs there.
    pub nodes: Vec<(NodeId, Vec<u32>)>,
    /// When it started.
    pub started: Time,
    /// It has been told to make way.
    pub evicted: bool,
}

/// The scheduler. Times passed to it should not go back; one that does is taken as the latest.
#[derive(Clone, Debug, Default)]
pub struct Engine {
    pub(crate) now: Time,
    pub(crate) policy: Policy,
    pub(crate) cluster: Cluster,
    pub(crate) resolved: Resolved,
    pub(crate) maintenance: Vec<Maintenance>,
    pub(crate) records: Records,
    pub(crate) tree: Tree,
    pub(crate) accounts: Accounts,
    pub(crate) shapes: Shapes,
    pub(crate) backlog: Backlog,
    pub(crate) dependencies: Dependencies,
    pub(crate) sequence: Sequence,
    pub(crate) gates: Gates,
    pub(crate) ageing: Ageing,
    pub(crate) allocations: Allocations,
    pub(crate) reservations: Reservations,
    pub(crate) upkeep: Upkeep,
    pub(crate) effects: Vec<Effect>,
    /// See [`Self::forgo_shortcuts`].
    pub(crate) exhaustive: Option<Stage>,
}

impl Engine {
    /// An engine with no nodes and no jobs, whose records begin at `now`.
    pub fn new(now: Time, policy: Policy) -> Self {
        let mut engine = Self { now, records: Records::new(now), ..Self::default() };
        engine.cluster.closures.now = now;
        engine.set_policy(now, policy);
        engine
    }

    /// The policy in force.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether there are kinds of resource to spare for all that a policy counts.
    pub fn check_counted(&self, policy: &Policy) -> Result<(), TooManyResources> {
        let mut catalog = self.cluster.catalog.clone();
        policy.counted.keys().try_for_each(|it| catalog.intern(it).map(drop))
    }

    /// Replaces the policy. A queue that it drops stays, with no settings, until its jobs end.
    pub fn set_policy(&mut self, now: Time, policy: Policy) {
        self.advance(now);
        self.convert_history(self.policy.fading, policy.fading);
        self.policy = policy;
        if self.cluster.arrange(&self.policy) {
            let claims: Vec<_> = self.allocations.claims.iter().map(|&(_, job)| job).collect();
            claims.into_iter().for_each(|job| self.abandon_claim(job));
        }
        self.review_made_queues();
        self.unsettle();
        self.settle();
        self.upkeep.refresh_usage_now();
    }

    /// Adds a node, or changes the one of that name, and brings it up.
    pub fn set_node(&mut self, now: Time, spec: &NodeSpec) -> Result<NodeId, TooManyResources> {
        self.advance(now);
        let node = self.cluster.set(spec)?;
        self.close_if_named(node, &spec.name);
        self.abandon_claims_on(node);
        Ok(node)
    }

    /// Starts nothing more on a node until it is set again. Its running jobs stay on the books.
    pub fn take_node_down(&mut self, now: Time, node: NodeId) {
        self.advance(now);
        self.cluster.set_up(node, false);
        self.abandon_claims_on(node);
    }

    /// Gives these of a node's GPUs to no job, in place of any that were withheld before. One that a
    /// job has is left to it.
    pub fn withhold_gpus(&mut self, now: Time, node: NodeId, gpus: impl IntoIterator<Item = u32>) {
        self.advance(now);
        self.abandon_claims_on(node);
        let gpus = RoaringBitmap::from_iter(gpus) - &self.cluster[node].gpus_in_use;
        let kinds =
            [ResourceId::GPU].into_iter().chain(self.cluster.class_of(node).build.gpu_model);
        let amounts: Resources = kinds.map(|resource| (resource, gpus.len())).collect();
        self.cluster.update(node, |node| {
            node.used -= &node.withheld.0;
            node.used += &amounts;
            node.withheld = (amounts, gpus);
        });
        self.cluster.mark_promising(node);
    }

    fn abandon_claims_on(&mut self, node: NodeId) {
        while let Some(&(job, _)) = self.cluster[node].claimants.last() {
            self.abandon_claim(job);
        }
        self.unsettle();
    }

    /// Queues jobs. One that can never run waits for ever; [`Self::check`] finds those first.
    pub fn submit(&mut self, now: Time, submission: &Submission) -> Result<(), TooManyResources> {
        self.advance(now);
        let GroupKey { app, shape, badge } = self.admit(submission)?;
        for &jobs in &submission.after {
            self.dependencies.add(submission.jobs.first, jobs);
        }
        let batch = self.backlog.insert(Batch {
            jobs: submission.jobs,
            app,
            shape,
            badge,
            priority: submission.priority,
            throttle: submission.throttle,
            notice: submission.notice,
            ready: self.now,
            unmet_dependencies: submission.after.len() as u32,
            waiting: Tasks::default(),
            held: Tasks::default(),
            allocated: Tasks::default(),
            offered: 0,
        });
        self.update_batch(batch, |batch| {
            batch.ready = submission.submitted;
            batch.waiting.insert(0..submission.jobs.count);
        });
        Ok(())
    }

    /// Counts one more submission of its owner and its request.
    pub(crate) fn admit(&mut self, submission: &Submission) -> Result<GroupKey, TooManyResources> {
        let app = self.enter_app(&submission.owner);
        let shape =
            self.shapes.acquire(&submission.request, &self.tree[app].access, &mut self.cluster)?;
        self.tree.update(app, |member| member.submissions += 1);
        self.split_floor(self.tree.user_of(app));
        self.upkeep.reclaimed.clear();
        Ok(GroupKey {
            app,
            shape,
            badge: self.acquire_badge(self.tree.user_of(app), &submission.owner),
        })
    }

    /// The reverse of [`Self::admit`].
    pub(crate) fn dismiss(&mut self, GroupKey { app, shape, badge }: GroupKey) {
        self.shapes.release(shape, &self.cluster.catalog);
        self.tree.update(app, |member| member.submissions -= 1);
        self.split_floor(self.tree.user_of(app));
        self.accounts.badges[badge].submissions -= 1;
    }

    /// Keeps those of `jobs` that are waiting from starting, and returns them.
    pub fn hold(&mut self, now: Time, jobs: JobRange) -> Vec<JobRange> {
        self.advance(now);
        let Some(id) = self.backlog.batch_of(jobs.first) else { return Vec::new() };
        self.abandon_claims_among(id, jobs);
        let moved = self.backlog[id].among(&self.backlog[id].waiting, jobs);
        self.update_batch(id, |batch| {
            for &run in &moved {
                batch.waiting.remove(batch.offsets(run));
                batch.held.insert(batch.offsets(run));
            }
        });
        moved
    }

    /// Lets those of `jobs` that are held wait again, and returns them.
    pub fn release(&mut self, now: Time, jobs: JobRange) -> Vec<JobRange> {
        self.advance(now);
        let Some(id) = self.backlog.batch_of(jobs.first) else { return Vec::new() };
        let moved = self.backlog[id].among(&self.backlog[id].held, jobs);
        self.update_batch(id, |batch| {
            for &run in &moved {
                batch.held.remove(batch.offsets(run));
                batch.waiting.insert(batch.offsets(run));
            }
        });
        moved
    }

    /// Cancels those of `jobs` that have not ended, and all that depend on them. Returns how many
    /// of `jobs` that was.
    pub fn cancel(&mut self, now: Time, jobs: JobRange) -> u64 {
        self.advance(now);
        let Some(id) = self.backlog.batch_of(jobs.first) else { return 0 };
        self.abandon_claims_among(id, jobs);
        let running = self.backlog[id].allocated_among(jobs);
        for &job in &running {
            self.mark_leaving(job, Phase::Cancelled);
            self.effects.push(Effect::Stop(job));
        }
        let withdrawn = self.withdraw(id, jobs);
        let cause = Cancellation::Requested;
        self.effects.extend(withdrawn.iter().map(|&jobs| Effect::Cancelled { jobs, cause }));
        let waiting: u64 = withdrawn.iter().map(|jobs| u64::from(jobs.count)).sum();
        self.conclude(id, &withdrawn, false);
        waiting + running.len() as u64
    }

    /// A job that was started has stopped, and its room is free.
    pub fn finish(&mut self, now: Time, job: JobId, outcome: Outcome) {
        self.advance(now);
        self.vacate(job);
        self.allocations.shielded.remove(&job);
        let allocation = self.deallocate(job, outcome == Outcome::Requeued);
        if outcome == Outcome::Requeued {
            let setbacks = self.allocations.setbacks.entry(job).or_default();
            setbacks.evictions += u32::from(allocation.phase == Phase::Evicted);
            setbacks.requeued = self.now;
        } else {
            self.allocations.setbacks.remove(&job);
            self.ageing.note_progress(
                self.tree.user_of(allocation.app),
                allocation.shape,
                self.now,
            );
            self.conclude(allocation.batch, &[job.into()], outcome == Outcome::Succeeded);
        }
    }

    /// Marks a running job as holding GPUs that it does not use, or takes the mark off. Of its app's
    /// jobs, reclaim then evicts it first. The mark ends with the attempt, and any other job is ignored.
    pub fn set_idle(&mut self, now: Time, job: JobId, idle: bool) {
        self.advance(now);
        let Allocations { by_job, idle: marks, .. } = &mut self.allocations;
        if let Some(running) = by_job.get(&job).filter(|it| it.phase == Phase::Running) {
            if idle {
                marks.insert((running.app, job));
            } else {
                marks.remove(&(running.app, job));
            }
        }
    }

    /// Keeps reclaim off a running job, or lets it back. If the job had been evicted, that is taken
    /// back, and those who were to have its room look for other room.
    pub fn set_shielded(&mut self, now: Time, job: JobId, shielded: bool) {
        self.advance(now);
        let Some(allocation) = self.allocations.by_job.get(&job) else { return };
        let is_reprieved = allocation.phase == Phase::Evicted && shielded;
        if allocation.phase != Phase::Running && !is_reprieved {
            return;
        }
        let Allocation { batch, shape, parts, started, .. } = Allocation::clone(allocation);
        if is_reprieved {
            parts.iter().for_each(|part| self.abandon_claims_on(part.node));
        }
        self.shapes.retain(shape);
        self.vacate(job);
        self.deallocate(job, true);
        match shielded {
            true => self.allocations.shielded.insert(job),
            false => self.allocations.shielded.remove(&job),
        };
        self.allocate_as(shape, batch, job, parts);
        self.shapes.release(shape, &self.cluster.catalog);
        self.occupy(job, started);
        self.abandon_claims_past_limits();
    }

    /// In a restore: these tasks of a submission just made had already ended.
    pub fn restore_ended(&mut self, jobs: JobRange) {
        if let Some(id) = self.backlog.batch_of(jobs.first) {
            self.withdraw(id, jobs);
            self.close_if_ended(id);
        }
    }

    /// Takes out for good, with no effect, those of `jobs` that wait and have claimed no room.
    /// Returns how many that was.
    pub fn retract(&mut self, now: Time, jobs: JobRange) -> u32 {
        self.advance(now);
        let Some(id) = self.backlog.batch_of(jobs.first) else { return 0 };
        let withdrawn = self.withdraw(id, jobs);
        self.close_if_ended(id);
        withdrawn.iter().map(|it| it.count).sum()
    }

    /// Whether any job with a lower id than this waits only for room or for a limit.
    pub fn any_waits_below(&self, job: JobId) -> bool {
        self.backlog.groups.iter().any(|(&key, group)| {
            group.offered > 0 && self.backlog[self.backlog.first_of(key)].jobs.first < job
        })
    }

    /// In a restore: this job had been evicted so often, and was last requeued then.
    pub fn restore_evictions(&mut self, job: JobId, evictions: u32, requeued: Time) {
        self.allocations.setbacks.insert(job, Setbacks { evictions, requeued });
    }

    /// This job of a submission just made is running: in a restore, or in room that was lent to its owner.
    pub fn adopt(&mut self, adoption: Adoption) -> Result<(), TooManyResources> {
        let batch = self.backlog.batch_of(adoption.job).expect("the job has been submitted");
        let access = &self.tree[self.backlog[batch].app].access;
        let shape = self.shapes.acquire(&adoption.request, access, &mut self.cluster)?;
        let ask = &self.shapes[shape].ask;
        let part =
            |(node, gpus)| Part { node, amounts: self.cluster.class_of(node).need(ask), gpus };
        self.allocate_as(
            shape,
            batch,
            adoption.job,
            adoption.nodes.into_iter().map(part).collect(),
        );
        self.shapes.release(shape, &self.cluster.catalog);
        self.occupy(adoption.job, adoption.started);
        if adoption.evicted {
            self.mark_leaving(adoption.job, Phase::Evicted);
        }
        Ok(())
    }

    /// What the driver has yet to take.
    pub fn effects(&self) -> &[Effect] {
        &self.effects
    }

    /// Hands over what the driver must do, in order.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub(crate) fn abandon_claims_among(&mut self, id: BatchId, jobs: JobRange) {
        for job in self.backlog[id].allocated_among(jobs) {
            if self.allocations.by_job[&job].phase == Phase::Claimed {
                self.abandon_claim(job);
            }
        }
    }

    /// Takes out for good those of `jobs` that are waiting or held, and returns them.
    fn withdraw(&mut self, id: BatchId, jobs: JobRange) -> Vec<JobRange> {
        let batch = &self.backlog[id];
        let (waiting, held) = (batch.among(&batch.waiting, jobs), batch.among(&batch.held, jobs));
        self.update_batch(id, |batch| {
            waiting.iter().for_each(|&run| batch.waiting.remove(batch.offsets(run)));
            held.iter().for_each(|&run| batch.held.remove(batch.offsets(run)));
        });
        let gone = [waiting, held].concat();
        for &jobs in &gone {
            self.forgive_loans(jobs);
            self.allocations.setbacks.extract_if(jobs.first..=jobs.last(), |_, _| true).count();
        }
        gone
    }

    /// Tells the dependants of jobs that have ended. A loop, since a chain can be very long.
    fn conclude(&mut self, id: BatchId, ended: &[JobRange], succeeded: bool) {
        self.upkeep.reclaimed.clear();
        let mut dependants = self.take_dependants(id, ended, succeeded);
        while let Some((dependant, awaited)) = dependants.pop() {
            let Some(id) = self.backlog.batch_of(dependant) else { continue };
            if succeeded {
                self.update_batch(id, |batch| batch.unmet_dependencies -= 1);
                continue;
            }
            let withdrawn = self.withdraw(id, self.backlog[id].jobs);
            let cause = Cancellation::Dependency(awaited);
            self.effects.extend(withdrawn.iter().map(|&jobs| Effect::Cancelled { jobs, cause }));
            dependants.extend(self.take_dependants(id, &withdrawn, false));
        }
    }

    fn take_dependants(
        &mut self,
        id: BatchId,
        ended: &[JobRange],
        succeeded: bool,
    ) -> Vec<(JobId, JobId)> {
        let batch = &self.backlog[id];
        let mut dependants = Vec::new();
        for &jobs in ended {
            dependants.extend(self.dependencies.take_on_tasks(jobs));
            if !succeeded || batch.has_ended() {
                let of_array = self.dependencies.take_on_array(batch.jobs.first);
                dependants.extend(of_array.into_iter().map(|dependant| (dependant, jobs.first)));
            }
        }
        self.close_if_ended(id);
        dependants
    }

    fn close_if_ended(&mut self, id: BatchId) {
        if self.backlog[id].has_ended() {
            let batch = self.backlog.remove(id);
            self.dismiss(batch.group());
        }
    }
}
