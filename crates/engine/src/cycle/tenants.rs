//! One donor's jobs on one node, as a claim that would clear the node sees them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::budget::Cost;
use super::claimant::Claimant;
use super::paper::{Loss, Paper};
use crate::audit::Stage;
use crate::cluster::{Node, NodeId};
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceSet, Resources};
use crate::tree::MemberId;

pub(super) struct Tenant {
    pub(super) app: MemberId,
    jobs: SmallVec<JobId, 2>,
    /// What they hold on the node.
    holds: Resources,
    /// The most of each resource that any one of them holds there.
    largest_job: Resources,
    /// Most tenants are never looked at closely, and this takes a look-up for each job.
    stakes: Option<Box<Stakes>>,
}

#[derive(Default)]
struct Stakes {
    /// The least loss last.
    jobs: SmallVec<(Loss, Cost), 2>,
    /// What those of each cost hold on the node.
    holds: [Resources; 3],
    /// The least of each resource that any one holds in all, if they are all of one kind.
    smallest_job: Option<Resources>,
}

impl Tenant {
    pub(super) fn all_on(node: &Node, is_donor: impl Fn(MemberId) -> bool) -> Vec<Self> {
        let room = node.occupants.len().min(28);
        let mut tenants = Vec::with_capacity(room);
        let mut places = FxHashMap::with_capacity_and_hasher(room, Default::default());
        for (&(_, job), occupant) in node.occupants.iter().filter(|(_, it)| is_donor(it.app)) {
            let place = *places.entry(occupant.app).or_insert_with(|| {
                let (jobs, holds, largest_job, stakes) = Default::default();
                tenants.push(Self { app: occupant.app, jobs, holds, largest_job, stakes });
                tenants.len() - 1
            });
            let tenant = &mut tenants[place];
            tenant.jobs.push(job);
            tenant.holds += &occupant.amounts;
            tenant.largest_job = tenant.largest_job.zip(&occupant.amounts, u64::max);
        }
        tenants
    }

    fn stakes(&mut self, engine: &Engine, node: NodeId) -> &mut Stakes {
        self.stakes.get_or_insert_with(|| {
            let (mut stakes, mut is_first) = (Box::<Stakes>::default(), true);
            for &job in &self.jobs {
                // One that had only just been placed is gone as soon as it is evicted.
                let Some(victim) = engine.allocations.by_job.get(&job) else { continue };
                let Some(part) = victim.parts.iter().find(|it| it.node == node) else { continue };
                let cost = engine.cost(victim);
                stakes.holds[cost as usize] += &part.amounts;
                stakes.jobs.push((engine.loss_of(job, victim), cost));
                stakes.smallest_job = match std::mem::take(&mut is_first) {
                    true => Some(victim.total.clone()),
                    false => (stakes.smallest_job.take())
                        .filter(|it| it.kind() == victim.total.kind())
                        .map(|it| it.zip(&victim.total, u64::min)),
                };
            }
            stakes.jobs.sort_unstable_by(|a, b| b.cmp(a));
            stakes
        })
    }

    /// The most that it could give up to a claimant that is short of `lacking`.
    pub(super) fn most_given(
        &mut self,
        claimant: &Claimant,
        (node, lacking): (NodeId, ResourceSet),
        paper: &Paper,
    ) -> Resources {
        let mut most = self.holds.clone();
        if claimant.dearest < Cost::High {
            let too_dear =
                &self.stakes(claimant.engine, node).holds[claimant.dearest as usize + 1..];
            too_dear.iter().for_each(|holds| most -= holds);
        }
        // Each victim but the last leaves it above its due.
        if let Some(it) = lacking.only() {
            let due = claimant.engine.tree[self.app].due.amounts.get(it) as u64;
            let surplus = paper.standing(self.app).get(it).saturating_sub(due);
            let last = if surplus > 0 { self.largest_job.get(it) } else { 0 };
            most.set(it, most.get(it).min(surplus + last));
        }
        most
    }

    /// The least loss among its jobs that are `useful`, and how many come before it. One that is
    /// of no use now never will be for this claim, so the next look starts after those `passed`.
    pub(super) fn first_useful(
        &mut self,
        claimant: &Claimant,
        (node, lacking): (NodeId, ResourceSet),
        passed: usize,
        paper: &Paper,
        useful: impl Fn(JobId) -> bool,
    ) -> Option<(usize, Loss)> {
        let (engine, app) = (claimant.engine, self.app);
        if passed >= self.jobs.len() || claimant.above_due(app, lacking, false, paper).is_empty() {
            return None;
        }
        let Stakes { jobs, smallest_job, .. } = self.stakes(engine, node);
        if passed == 0 {
            while jobs.pop_if(|((.., job), _)| !engine.is_evictable(job.0)).is_some() {}
        }
        let mut smallest_job =
            smallest_job.as_ref().filter(|_| !engine.is_exhaustive(Stage::Reclaim));
        for (place, &(loss @ (_, _, Reverse(job)), cost)) in
            jobs.iter().rev().enumerate().skip(passed)
        {
            if cost <= claimant.dearest && !paper.has_taken(job) {
                if useful(job) {
                    return Some((place, loss));
                }
                let is_too_large = |it| claimant.surplus_of(app, it, lacking, paper).is_empty();
                if place + 1 < jobs.len() && smallest_job.take().is_some_and(is_too_large) {
                    break;
                }
            }
        }
        None
    }
}
