//! The cluster in Slurm's terms. A partition is the nodes with a label that has no `=`.

use anyhow::Result;
use apportion_api::roster::NodeStatus;
use apportion_engine::Policy;
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use itertools::Itertools;

use crate::connection::Connection;

/// The default partition, unless all nodes have one label.
const EVERY_NODE: &str = "all";
/// The account of jobs that are in no queue.
pub(super) const ROOT: &str = "root";

pub(super) struct Cluster {
    /// Those that run jobs, with `n9` before `n10`.
    pub(super) nodes: Vec<NodeStatus>,
    pub(super) default_partition: String,
}

pub(super) fn amount(node: &NodeStatus, resource: &str) -> u64 {
    node.capacity.get(resource).map_or(0, |it| it.0 as u64)
}

impl Cluster {
    pub(super) fn read(connection: &mut Connection) -> Result<Self> {
        let mut nodes = connection.nodes()?;
        nodes.retain(|it| !it.capacity.is_empty());
        nodes.sort_by_cached_key(|it| apportion_front::node::natural(&it.name));
        let mut labels =
            nodes.first().into_iter().flat_map(|it| &it.labels).filter(|it| !it.contains('='));
        let common = labels.find(|&label| nodes.iter().all(|it| it.labels.contains(label)));
        Ok(Self { default_partition: common.map_or(EVERY_NODE, |it| it).to_owned(), nodes })
    }

    /// The default one first.
    pub(super) fn partitions(&self) -> impl Iterator<Item = &str> {
        let labels =
            self.nodes.iter().flat_map(|it| &it.labels).filter(|it| !it.contains('=')).sorted();
        [&self.default_partition].into_iter().chain(labels).unique().map(String::as_str)
    }

    pub(super) fn is_in(&self, node: &NodeStatus, partition: &str) -> bool {
        partition == self.default_partition || node.labels.contains(partition)
    }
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
