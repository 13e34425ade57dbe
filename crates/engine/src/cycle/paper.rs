//! Evictions on paper: what the nodes and the tree would look like without some jobs.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::allocation::{Allocation, Part, total_of};
use crate::cluster::NodeId;
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::sortable;
use crate::resources::{ResourceSet, Resources};
use crate::time::Time;
use crate::tree::MemberId;

/// What evicting a job would throw away; the least goes first. Among equals that is the job that
/// its owner cares less about, then the later one.
pub(super) type Loss = (u64, i32, Reverse<JobId>);

impl Engine {
    /// In seconds of the whole cluster.
    pub(super) fn work_done(&self, job: JobId) -> f64 {
        let allocation = &self.allocations.by_job[&job];
        self.work_since(allocation.started, &allocation.total)
    }

    pub(super) fn work_since(&self, started: Time, total: &Resources) -> f64 {
        let size = self.tree.scale.size(total.kind(), |it| total.get(it) as f64);
        (self.now - started).as_secs_f64() * size
    }

    pub(super) fn loss(&self, job: JobId) -> Loss {
        self.loss_of(job, &self.allocations.by_job[&job])
    }

    pub(super) fn loss_of(&self, job: JobId, victim: &Allocation) -> Loss {
        (sortable(self.work_since(victim.started, &victim.total)), victim.priority, Reverse(job))
    }
}

pub(super) struct Paper<'a> {
    engine: &'a Engine,
    /// In the order taken.
    pub(super) victims: Vec<JobId>,
    taken: FxHashSet<JobId>,
    by_node: FxHashMap<NodeId, Resources>,
    by_member: FxHashMap<MemberId, Resources>,
}

impl<'a> Paper<'a> {
    pub(super) fn new(engine: &'a Engine) -> Self {
        let (victims, taken, by_node, by_member) = Default::default();
        Self { engine, victims, taken, by_node, by_member }
    }

    pub(super) fn has_taken(&self, job: JobId) -> bool {
        self.taken.contains(&job)
    }

    pub(super) fn has_taken_from(&self, member: MemberId) -> bool {
        self.by_member.get(&member).is_some_and(|taken| !taken.is_zero())
    }

    /// Whether a running job is neither a victim nor leaving anyway.
    pub(super) fn stays(&self, job: JobId) -> bool {
        !self.has_taken(job) && !self.engine.allocations.by_job[&job].phase.is_leaving()
    }

    pub(super) fn freed(&self, node: NodeId) -> Resources {
        self.by_node.get(&node).cloned().unwrap_or_default()
    }

    /// What the victims add to `room` on a node. If it has shrunk under its jobs, that is less than
    /// they held.
    pub(super) fn room_with_victims(&self, node: NodeId, room: &Resources) -> Resources {
        let cluster = &self.engine.cluster;
        let overfull = cluster[node].used_soon().minus(&cluster.class_of(node).capacity);
        room.plus(&self.freed(node)).minus(&overfull)
    }

    pub(super) fn standing(&self, member: MemberId) -> Resources {
        let standing = &self.engine.tree[member].standing;
        self.by_member.get(&member).map_or_else(|| standing.clone(), |taken| standing.minus(taken))
    }

    pub(super) fn take(&mut self, job: JobId) {
        self.victims.push(job);
        self.count(job, true);
    }

    /// Puts back all but the first `kept` victims, and returns those put back.
    pub(super) fn rewind(&mut self, kept: usize) -> Vec<JobId> {
        let returned = self.victims.split_off(kept);
        returned.iter().for_each(|&job| self.count(job, false));
        returned
    }

    /// The lowest owner of an app that `total` more would take past its cap, and in which resources.
    pub(super) fn broken_cap(
        &self,
        app: MemberId,
        total: &Resources,
    ) -> Option<(MemberId, ResourceSet)> {
        let standing = |id, resource| self.standing(id).get(resource);
        let caps = self.engine.caps(app, &standing).into_iter();
        let broken =
            caps.filter(|it| standing(it.owner, it.resource) + total.get(it.resource) > it.most());
        let owner = broken.clone().next()?.owner;
        Some((owner, broken.filter(|cap| cap.owner == owner).map(|cap| cap.resource).collect()))
    }

    /// Puts back each victim that the claim can do without, the last taken first.
    pub(super) fn drop_spare_victims(
        &mut self,
        app: MemberId,
        parts: &[Part],
        fits_on: impl Fn(&Self, NodeId) -> bool,
    ) {
        let total = total_of(parts);
        let claimed: FxHashSet<NodeId> = parts.iter().map(|part| part.node).collect();
        for job in self.victims.clone().into_iter().rev() {
            self.count(job, false);
            let nodes = self.engine.allocations.by_job[&job].parts.iter().map(|part| part.node);
            let mut affected = nodes.filter(|node| claimed.contains(node));
            if !(affected.all(|node| fits_on(self, node)) && self.broken_cap(app, &total).is_none())
            {
                self.count(job, true);
            }
        }
        self.victims.retain(|job| self.taken.contains(job));
    }

    fn count(&mut self, job: JobId, taken: bool) {
        let change = |total: &mut Resources, amounts: &Resources| {
            if taken { *total += amounts } else { *total -= amounts }
        };
        let allocation = &self.engine.allocations.by_job[&job];
        for part in &allocation.parts {
            change(self.by_node.entry(part.node).or_default(), &part.amounts);
        }
        for member in self.engine.tree.ancestors(allocation.app) {
            change(self.by_member.entry(member).or_default(), &allocation.total);
        }
        if taken {
            self.taken.insert(job);
        } else {
            self.taken.remove(&job);
        }
    }
}
