//! Nodes that are Kubernetes's, and have no agent.

use apportion_store::Result;
use apportion_store::records::{self, Accepts};

use super::POD_UID;
use crate::pods::{Closure, Host};
use crate::scheduler::Scheduler;
use crate::scheduler::nodes::{Node, NodeKey};

impl Node {
    pub(in crate::scheduler) fn is_for_pods(&self) -> bool {
        self.record.accepts == Accepts::Only(POD_UID)
    }
}

impl Scheduler {
    pub(super) fn host_names(&self) -> Vec<String> {
        let hosts = self.nodes.iter().filter(|it| it.is_for_pods() && !it.record.removed);
        hosts.map(|it| it.name().to_owned()).collect()
    }

    pub(super) fn find_host(&self, name: &str) -> Option<NodeKey> {
        self.nodes.find(name).filter(|&key| self.nodes[key].is_for_pods())
    }

    /// Nothing is placed on them until they are reported again.
    pub(in crate::scheduler) fn close_hosts(&mut self) {
        for key in self.nodes.keys() {
            if self.nodes[key].as_host.take().is_some() {
                self.nodes[key].silent_since = self.clock.now();
                self.refresh(key);
            }
        }
    }

    pub(super) fn put_host(
        &mut self,
        Host { name, capacity, labels, closure }: Host,
    ) -> Result<()> {
        let (now, known) = (self.clock.now(), self.nodes.find(&name));
        let former = known.map(|key| &self.nodes[key]).filter(|it| !it.record.removed);
        if former.is_some_and(|it| !it.is_for_pods()) {
            tracing::warn!("the node {name} of Kubernetes is left out: an agent has that name");
            return Ok(());
        }
        let (accepts, drain) =
            (Accepts::Only(POD_UID), former.and_then(|it| it.record.drain.clone()));
        let record = records::Node { name, capacity, labels, accepts, drain, ..Default::default() };
        let key = match known.filter(|&key| self.nodes[key].record == record) {
            Some(key) => key,
            None => {
                let node = Node { record, ..Node::default() };
                let id = match self.engine.set_node(now, &node.spec()) {
                    Ok(id) => id,
                    Err(error) => {
                        tracing::warn!(
                            "the node {} of Kubernetes is left out: {error}",
                            node.name()
                        );
                        return self.lose_host(node.name());
                    }
                };
                let key = self.nodes.put(node.record, now);
                self.nodes.by_id.insert(id, key);
                (self.nodes[key].id, self.nodes[key].is_open) = (Some(id), true);
                self.save_node(key).map(|()| key)?
            }
        };
        self.nodes[key].as_host = Some(closure.map_or(Ok(()), Err));
        self.refresh(key);
        Ok(())
    }

    pub(super) fn lose_host(&mut self, name: &str) -> Result<()> {
        let Some(key) = self.find_host(name) else { return Ok(()) };
        self.nodes[key].as_host = Some(Err(Closure::Deleted));
        self.refresh(key);
        self.remove_host_if_done(key)
    }

    /// A node that has been deleted stays on the books for as long as any job is on it.
    pub(super) fn remove_host_if_done(&mut self, key: NodeKey) -> Result<()> {
        let (now, node) = (self.clock.now(), &mut self.nodes[key]);
        if node.as_host != Some(Err(Closure::Deleted)) || !node.jobs.is_empty() {
            return Ok(());
        }
        // The engine forgets no node, so it is left with one that has nothing.
        (node.record.removed, node.record.capacity) = (true, Default::default());
        if let Ok(id) = self.engine.set_node(now, &node.spec()) {
            self.engine.take_node_down(now, id);
        }
        self.save_node(key)
    }
}
