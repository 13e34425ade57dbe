//! The cluster in Slurm's terms. A partition is the nodes with a label that has no `=`.

use anyhow::Result;
use apportion_api::JobRow;
use apportion_api::roster::NodeStatus;
use apportion_engine::Policy;
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use itertools::Itertools;

use super::fields;
use crate::connection::Connection;

/// The account of jobs that are in no queue.
pub(super) const ROOT: &str = "root";

pub(super) struct Partitions {
    pub(super) default: String,
    others: Vec<String>,
}

impl Partitions {
    pub(super) fn read(connection: &mut Connection) -> Result<Self> {
        let mut others = connection.partitions()?;
        Ok(Self { default: others.remove(0), others })
    }

    /// The default one first.
    pub(super) fn all(&self) -> impl Iterator<Item = &str> {
        [&self.default].into_iter().chain(&self.others).map(String::as_str)
    }
}

pub(super) struct Cluster {
    pub(super) nodes: Vec<NodeStatus>,
    pub(super) partitions: Partitions,
}

impl Cluster {
    pub(super) fn read(connection: &mut Connection) -> Result<Self> {
        Ok(Self { nodes: nodes(connection)?, partitions: Partitions::read(connection)? })
    }

    pub(super) fn is_in(&self, node: &NodeStatus, partition: &str) -> bool {
        partition == self.partitions.default || node.labels.contains(partition)
    }
}

/// Of those that a running job asked for, the first that has its first node.
pub(super) fn partition_of(connection: &mut Connection, row: &JobRow) -> Result<String> {
    let partitions = Partitions::read(connection)?;
    let asked = fields::partition(row, &partitions.default).to_owned();
    if !asked.contains(',') {
        return Ok(asked);
    }
    let cluster = Cluster { nodes: nodes(connection)?, partitions };
    let node = cluster.nodes.iter().find(|it| it.name == row.nodes[0]);
    let used = asked.split(',').find(|it| node.is_some_and(|node| cluster.is_in(node, it)));
    Ok(used.unwrap_or(&cluster.partitions.default).to_owned())
}

/// Those that run jobs, with `n9` before `n10`.
pub(super) fn nodes(connection: &mut Connection) -> Result<Vec<NodeStatus>> {
    let mut nodes = connection.nodes()?;
    nodes.retain(|it| !it.capacity.is_empty());
    nodes.sort_by_cached_key(|it| apportion_front::node::natural(&it.name));
    Ok(nodes)
}

pub(super) fn amount(node: &NodeStatus, resource: &str) -> u64 {
    node.capacity.get(resource).map_or(0, |it| it.0 as u64)
}

pub(super) fn policy(connection: &mut Connection, orders: Orders) -> Result<Policy> {
    let document = Document { name: "the policy".to_owned(), text: connection.policy()?.0 };
    Ok(policy::read(&document, &Default::default(), orders)?)
}

/// Slurm's accounts have no paths, so the last part of one will do if no other queue has it.
pub(super) fn queue_of(account: &str, policy: &Policy) -> Option<String> {
    let named = policy
        .queues
        .iter()
        .map(|it| &*it.path)
        .filter(|it| it.rsplit('/').next() == Some(account));
    let path =
        if policy.has_queue(account) { account } else { named.exactly_one().unwrap_or(account) };
    (path != ROOT || policy.has_queue(ROOT)).then(|| path.to_owned())
}

pub(super) fn account_of(queue: &str) -> &str {
    if queue.is_empty() { ROOT } else { queue }
}

pub(super) fn is_account(queue: &str, account: &str) -> bool {
    account_of(queue) == account || queue.rsplit('/').next() == Some(account)
}
