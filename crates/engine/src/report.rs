//! What the engine shows of itself, by name.

use std::collections::BTreeMap;

use crate::accounts::AccountName;
use crate::allocation::Phase;
use crate::cluster::{NodeId, NodeSpec};
use crate::dues::{Due, Weights};
use crate::engine::Engine;
use crate::job::JobId;
use crate::policy::{Credential, Limits};
use crate::resources::{Amounts, Ceiling, Resources};
use crate::time::Time;
use crate::tree::{LEAST_REAL_PRIORITY, LEAST_WEIGHT, MemberId, ROOT, Role};

/// One member of the share tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// Names from the root down, joined by `/`.
    pub path: String,
    /// What it is.
    pub role: Role,
    /// Its weight, before history.
    pub weight: f64,
    /// Jobs that run in its subtree.
    pub running: u32,
    /// Jobs in its subtree that wait only for room or for a limit.
    pub waiting: u64,
    /// Jobs and arrays in its subtree that have not ended, held ones included.
    pub submissions: u32,
    /// What it holds.
    pub held: Amounts,
    /// What it would hold in a perfectly fair division, history aside, in the same units.
    pub due: BTreeMap<String, f64>,
    /// What it is guaranteed, of the resources in which it is.
    pub guarantee: Amounts,
    /// The most that it may hold, of the resources in which there is a most.
    pub max: Amounts,
    /// `held` as a share of the cluster, by the policy's measure.
    pub held_share: f64,
    /// `due` in the same way.
    pub due_share: f64,
    /// `guarantee` in the same way.
    pub guarantee_share: f64,
    /// `max` in the same way, if it bounds a resource that is measured.
    pub max_share: Option<f64>,
    /// Faded holdings over faded capacity since records began, from 0 to 1.
    pub usage: f64,
    /// For a user, how the orders other than `fair` see them.
    pub priorities: Option<Priorities>,
}

/// A user's history as HTCondor and Slurm state it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Priorities {
    /// Faded holdings in CPUs or units of billing, and at least a half. Lower is better.
    pub real: f64,
    /// Multiplies that into the effective priority.
    pub factor: f64,
    /// Their place by Fair Tree, from 1 for the first down to nearly 0.
    pub tree_rank: f64,
}

impl Priorities {
    /// The real priority of someone with no history.
    pub const LEAST_REAL: f64 = LEAST_REAL_PRIORITY;
}

/// By what right a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// It is within its owner's due.
    Own,
    /// Its app is above its due, and it is among the youngest jobs that make up the excess.
    Borrowed,
    /// It is in room that is reserved for a waiting job.
    Loan,
    /// It is nice, and so makes way for any other.
    Nice,
}

impl Engine {
    /// The share tree, each member before its children, the root left out. Dues are worked out
    /// afresh, and asking changes no decision.
    pub fn shares(&mut self, now: Time) -> Vec<Share> {
        self.advance(now);
        self.settle();
        let mut dues: BTreeMap<_, _> = self.dues(Weights::Plain).into_iter().collect();
        let base = self.full_history();
        let usage = |id| self.tree.scale.share_within(&self.reading_of(id), &base);
        let ranks: BTreeMap<_, _> = self.tree.fair_tree_ranks(&usage).into_iter().collect();
        let mut shares = Vec::new();
        let mut unvisited: Vec<_> = self.tree[ROOT].children.values().rev().copied().collect();
        while let Some(id) = unvisited.pop() {
            let rank = ranks.get(&id).copied().unwrap_or(0.0);
            shares.push(self.share(id, &dues.remove(&id).unwrap_or_default(), rank));
            unvisited.extend(self.tree[id].children.values().rev());
        }
        shares
    }

    pub(crate) fn share_of_member(&self, id: MemberId) -> Share {
        let due = self.dues(Weights::Plain).into_iter().find(|due| due.0 == id);
        self.share(id, &due.map(|due| due.1).unwrap_or_default(), self.tree[id].tree_rank)
    }

    fn share(&self, id: MemberId, due: &Due, tree_rank: f64) -> Share {
        let (member, catalog, scale) = (&self.tree[id], &self.cluster.catalog, &self.tree.scale);
        let (max, used) = (self.max_of(id), self.reading_of(id));
        let name = |it| catalog.name(it).to_owned();
        let bounded: Resources = max.iter().collect();
        Share {
            path: self.tree.path(id),
            role: member.role,
            weight: if member.weight > LEAST_WEIGHT { member.weight } else { 0.0 },
            running: member.running,
            waiting: self.waiting_below(id),
            submissions: member.submissions,
            held: catalog.named(&member.held),
            due: catalog.named(&due.amounts),
            guarantee: member.guarantee.iter().map(|(it, amount)| (name(it), amount)).collect(),
            max: max.iter().map(|(it, amount)| (name(it), amount)).collect(),
            held_share: scale.share_of(&member.held),
            due_share: scale.share(|resource| due.amounts.get(resource)),
            guarantee_share: scale.share_of(&member.guarantee),
            max_share: max
                .iter()
                .any(|(it, _)| scale.measured.contains(it))
                .then(|| scale.share_of(&bounded).min(1.0)),
            usage: scale.share_within(&used, &self.recorded_history()).min(1.0),
            priorities: (member.role == Role::User).then(|| Priorities {
                real: self.real_priority(&used),
                factor: member.factor,
                tree_rank,
            }),
        }
    }

    fn waiting_below(&self, id: MemberId) -> u64 {
        let own = self.backlog.groups_of(id).map(|(_, group)| group.offered);
        own.chain(self.tree[id].active.iter().map(|&child| self.waiting_below(child))).sum()
    }

    /// A user's is that of their accounts, which they have only while they have jobs.
    fn max_of(&self, id: MemberId) -> Ceiling {
        let mut max = self.tree[id].max.clone();
        let accounts = self.tree[id].badges.iter().flat_map(|&badge| self.accounts.of(badge));
        for account in accounts.filter(|it| it.name.credential == Credential::User) {
            account.hard.max.iter().for_each(|(resource, most)| max.lower(resource, most));
        }
        max
    }

    /// The usage of each user over all queues, each queue, and each tag, from 0 to 1.
    pub fn usages(&mut self, now: Time) -> BTreeMap<AccountName, f64> {
        self.advance(now);
        self.settle();
        self.usage_by_credential()
    }

    /// By what right a job runs. `None` if it does not.
    pub fn tenure(&self, job: JobId) -> Option<Tenure> {
        let allocation =
            self.allocations.by_job.get(&job).filter(|it| it.phase != Phase::Claimed)?;
        if self.tree[allocation.app].nice {
            return Some(Tenure::Nice);
        }
        if allocation.loan_from.is_some() {
            return Some(Tenure::Loan);
        }
        let (_, due) = self.dues(Weights::Plain).into_iter().find(|due| due.0 == allocation.app)?;
        let mut held = self.tree[allocation.app].held.clone();
        for (shape, jobs) in self.allocations.evictable_of(allocation.app) {
            held = held.minus(
                &self.shapes[shape].least.times(jobs.range(..allocation.youth(job)).count() as u64),
            );
        }
        let mut resources = allocation.total.kind().iter();
        let is_borrowed = resources.any(|it| due.is_exceeded(&held, it, &self.tree.scale));
        Some(if is_borrowed { Tenure::Borrowed } else { Tenure::Own })
    }

    /// The resources of the nodes that are up, and of any that are down with jobs on them.
    pub fn capacity(&self) -> Amounts {
        self.named(&self.cluster.capacity)
    }

    /// The most of each resource that any one node has.
    pub fn largest_node(&self) -> Amounts {
        let mut largest = Resources::default();
        for (resource, amount) in
            self.cluster.classes.iter().flat_map(|(_, it)| it.build.own.iter())
        {
            largest.set(resource, amount.max(largest.get(resource)));
        }
        self.named(&largest)
    }

    /// The nodes that count towards [`Self::capacity`].
    pub fn nodes(&self) -> impl Iterator<Item = &NodeSpec> {
        self.cluster.nodes.iter().filter(|(_, node)| node.counted).map(|(_, node)| &*node.spec)
    }

    /// The policy's limits in amounts, for the cluster as it is.
    pub fn limits(&mut self) -> &Limits {
        self.settle();
        &self.resolved.limits
    }

    /// Names the amounts of a vector that this engine gave out.
    pub fn named(&self, amounts: &Resources) -> Amounts {
        self.cluster.catalog.named(amounts)
    }

    /// One amount of a vector that this engine gave out.
    pub fn amount(&self, amounts: &Resources, resource: &str) -> u64 {
        self.cluster.catalog.find(resource).map_or(0, |resource| amounts.get(resource))
    }

    /// The jobs for which room on a node is being freed.
    pub fn claimants(&self, node: NodeId) -> impl Iterator<Item = JobId> {
        self.cluster[node].claimants.iter().map(|it| it.0)
    }

    /// The name of a node.
    pub fn node_name(&self, node: NodeId) -> &str {
        self.cluster[node].name()
    }

    /// The node of this name.
    pub fn find_node(&self, name: &str) -> Option<NodeId> {
        self.cluster.find(name)
    }
}
