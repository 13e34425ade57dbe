//! What the engine shows of itself, by name: shares, capacity, and usage to keep across a restart.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::cluster::NodeId;
use crate::dues::{Due, Weights};
use crate::engine::Engine;
use crate::history::Meter;
use crate::limits::Limits;
use crate::resources::{Amounts, Resources};
use crate::time::Time;
use crate::tree::{MemberId, ROOT, Role, Step};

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
    /// What it holds.
    pub held: Amounts,
    /// What it would hold in a perfectly fair division, history aside, in the same units.
    pub due: BTreeMap<String, f64>,
    /// `held` as a share of the cluster, by the policy's measure.
    pub held_share: f64,
    /// `due` in the same way.
    pub due_share: f64,
    /// Decayed holdings over decayed capacity since records began, from 0 to 1.
    pub usage: f64,
}

/// All history, as it stood at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageSnapshot {
    /// The moment.
    pub at: Time,
    /// The part of a full history that lay before records began.
    pub unrecorded: f64,
    /// Decayed capacity.
    pub capacity: BTreeMap<String, f64>,
    /// Decayed holdings.
    pub members: Vec<UsageRecord>,
}

/// One member's decayed holdings.
#[derive(Clone, Debug, PartialEq)]
pub struct UsageRecord {
    /// From the root down.
    pub path: Vec<Step>,
    /// By resource.
    pub average: BTreeMap<String, f64>,
}

impl Engine {
    /// The share tree, each member before its children, the root left out. Dues are worked out
    /// afresh, and asking changes no decision.
    pub fn shares(&mut self, now: Time) -> Vec<Share> {
        self.advance(now);
        self.settle();
        let dues = self.dues(Weights::Plain).into_iter().collect();
        let mut shares = Vec::new();
        self.report_children(ROOT, &dues, &mut shares);
        shares
    }

    /// Returns how many jobs wait below `parent`.
    fn report_children(
        &self,
        parent: MemberId,
        dues: &FxHashMap<MemberId, Due>,
        shares: &mut Vec<Share>,
    ) -> u64 {
        let (catalog, scale) = (&self.cluster.catalog, &self.tree.scale);
        let mut waiting = self.backlog.groups_of(parent).map(|group| group.offered).sum();
        for &id in self.tree[parent].children.values() {
            let member = &self.tree[id];
            let due = dues.get(&id).map(|due| due.amounts.clone()).unwrap_or_default();
            let row = shares.len();
            shares.push(Share {
                path: self.tree.path(id),
                role: member.role,
                weight: member.weight,
                running: member.running,
                waiting: 0,
                held: catalog.named(&member.held),
                due: catalog.named(&due),
                held_share: scale.share_of(&member.held),
                due_share: scale.share(|resource| due.get(resource)),
                usage: self.usage_of(id, &self.recorded_history()).min(1.0),
            });
            shares[row].waiting = self.report_children(id, dues, shares);
            waiting += shares[row].waiting;
        }
        waiting
    }

    /// The resources of the nodes that are up, and of any that are down with jobs on them.
    pub fn capacity(&self) -> Amounts {
        self.named(&self.cluster.capacity)
    }

    /// The policy's limits in amounts, for the cluster as it is.
    pub fn limits(&mut self) -> &Limits {
        self.settle();
        &self.upkeep.limits
    }

    /// Names the amounts of a vector that this engine gave out.
    pub fn named(&self, amounts: &Resources) -> Amounts {
        self.cluster.catalog.named(amounts)
    }

    /// One amount of a vector that this engine gave out.
    pub fn amount(&self, amounts: &Resources, resource: &str) -> u64 {
        self.cluster.catalog.find(resource).map_or(0, |resource| amounts.get(resource))
    }

    /// The name of a node.
    pub fn node_name(&self, node: NodeId) -> &str {
        &self.cluster[node].name
    }

    /// The node of this name.
    pub fn find_node(&self, name: &str) -> Option<NodeId> {
        self.cluster.find(name)
    }

    /// History, for [`Self::restore_usage`].
    pub fn usage_snapshot(&mut self, now: Time) -> UsageSnapshot {
        self.advance(now);
        let catalog = &self.cluster.catalog;
        let members = self.tree.members.iter().filter_map(|(id, member)| {
            let average = member.meter.reading(self.now, &member.held, self.policy.half_life);
            let step = |&it: &MemberId| (self.tree[it].role, self.tree[it].name.clone());
            let path = || self.tree.lineage(id).iter().map(step).collect();
            (!average.is_zero())
                .then(|| UsageRecord { path: path(), average: catalog.named(&average) })
        });
        UsageSnapshot {
            at: self.now,
            unrecorded: self.unrecorded,
            capacity: catalog.named(&self.capacity_meter.average),
            members: members.collect(),
        }
    }

    /// Takes up history in an engine that was made at the snapshot's moment, and has its nodes.
    pub fn restore_usage(&mut self, snapshot: &UsageSnapshot) {
        let catalog = &self.cluster.catalog;
        let meter = |average| Meter { average: catalog.dense(average), at: self.now };
        self.unrecorded = snapshot.unrecorded;
        self.capacity_meter = meter(&snapshot.capacity);
        for record in &snapshot.members {
            let member = self.tree.enter(record.path.iter().cloned(), &self.policy);
            self.tree[member].meter = meter(&record.average);
        }
    }
}
