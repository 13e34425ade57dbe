//! The agents that are connected, and what they report.

use std::collections::{BTreeMap, BTreeSet};

use apportion_api::node::{
    AttemptId, FromAgent, LogChunk, NodeInfo, Notice, Order, StopCause, ToAgent,
};
use apportion_api::{Credentials, Failure};
use apportion_engine::{Engine, JobId, NodeId, names};
use apportion_notation::{label, name, quantity};
use apportion_store::records;
use serde_bytes::ByteBuf;
use tokio::sync::{mpsc, oneshot};

use super::{Fault, Scheduler};
use crate::convert;

type LogAnswer = Result<LogChunk, String>;

/// One connection of one agent. Dropping it hangs up.
#[derive(Debug)]
pub(crate) struct AgentLink {
    pub(crate) connection: u64,
    pub(crate) info: NodeInfo,
    pub(crate) sender: mpsc::UnboundedSender<ToAgent>,
}

#[derive(Debug)]
struct Agent {
    link: AgentLink,
    log_requests: BTreeMap<u64, oneshot::Sender<LogAnswer>>,
}

#[derive(Debug, Default)]
pub(super) struct Agents {
    by_node: BTreeMap<NodeId, Agent>,
    by_connection: BTreeMap<u64, NodeId>,
    tickets: u64,
}

impl Agents {
    pub(super) fn send(&self, node: NodeId, message: ToAgent) {
        // What an absent agent misses is worked out again from its inventory.
        if let Some(agent) = self.by_node.get(&node) {
            let _ = agent.link.sender.send(message);
        }
    }

    fn insert(&mut self, node: NodeId, agent: Agent) {
        self.by_connection.insert(agent.link.connection, node);
        self.by_node.insert(node, agent);
    }

    pub(super) fn disconnect_all(&mut self) -> Vec<NodeId> {
        self.by_connection.clear();
        std::mem::take(&mut self.by_node).into_keys().collect()
    }

    /// A new engine has its own ids for the nodes.
    pub(super) fn renumber(&mut self, engine: &Engine) {
        self.by_connection.clear();
        for agent in std::mem::take(&mut self.by_node).into_values() {
            if let Some(node) = engine.find_node(&agent.link.info.name) {
                self.insert(node, agent);
            }
        }
    }

    pub(super) fn has_gpus(&self, node: NodeId) -> bool {
        let gpus = self.by_node.get(&node).and_then(|it| it.link.info.capacity.get(names::GPU));
        gpus.is_some_and(|&gpus| gpus > 0)
    }

    pub(super) fn check_accepts(&self, uid: u32) -> Result<(), Failure> {
        let mut agents = self.by_node.values();
        if self.by_node.is_empty() || agents.any(|agent| agent.link.info.accepts.includes(uid)) {
            return Ok(());
        }
        Err(Failure::Forbidden(match uid {
            0 => "no node here runs root's jobs: submit as another user, or start an agent as root with --allow-root",
            _ => "no node here can run your jobs: an agent that is not root runs only its own user's",
        }.to_owned()))
    }
}

impl Scheduler {
    /// Takes in a node whose keeper has `inventory`, and makes good whatever either side missed.
    pub(crate) fn join(&mut self, link: AgentLink, inventory: Vec<AttemptId>) -> Result<(), Fault> {
        let info = &link.info;
        let known = self.engine.find_node(&info.name);
        if known.is_some_and(|node| self.agents.by_node.contains_key(&node)) {
            return Err(Failure::Invalid(format!(
                "a node named {} is already connected",
                info.name
            ))
            .into());
        }
        validate(info).map_err(Failure::Invalid)?;
        let agent = |link| Agent { link, log_requests: BTreeMap::new() };
        if let Err(failure) = self.check_writable() {
            // It is kept only so that jobs can be cancelled, and joins properly afterwards.
            self.agents.insert(known.ok_or(failure)?, agent(link));
            return Ok(());
        }
        let NodeInfo { name, capacity, gpu_model, labels, .. } = info.clone();
        let record = records::Node { name, capacity, gpu_model, labels };
        let node = self.engine.set_node(self.clock.now(), &convert::node_spec(record.clone()));
        let node = node.map_err(|error| Failure::Invalid(error.to_string()))?;
        self.store.put_node(&record)?;
        self.agents.insert(node, agent(link));
        self.usage_is_stale = true;

        let mut unexpected = BTreeSet::from_iter(inventory);
        let here = self.running.iter().filter(|(_, running)| running.node == node);
        for (job, number) in here.map(|(&job, running)| (job, running.number)).collect::<Vec<_>>() {
            if unexpected.remove(&AttemptId { job: job.0, number }) {
                self.repeat_stop(job);
            } else {
                self.resume(job)?;
            }
        }
        // Most have ended and been recorded, and only the word to forget them was lost.
        for attempt in unexpected {
            let stop = Order::Stop { attempt, cause: StopCause::Cancelled, grace_ms: 0 };
            self.outbox.push((node, ToAgent::Order(stop)));
        }
        Ok(())
    }

    /// Its jobs stay as they are: silence does not say that they have stopped.
    pub(crate) fn leave(&mut self, connection: u64) {
        if let Some(node) = self.agents.by_connection.remove(&connection) {
            self.agents.by_node.remove(&node);
            self.engine.take_node_down(self.clock.now(), node);
        }
    }

    pub(crate) fn hear(&mut self, connection: u64, message: FromAgent) -> Result<(), Fault> {
        let Some(&node) = self.agents.by_connection.get(&connection) else { return Ok(()) };
        let is_current = |scheduler: &Self, id: AttemptId| {
            scheduler
                .running
                .get(&JobId(id.job))
                .is_some_and(|it| (it.node, it.number) == (node, id.number))
        };
        match message {
            FromAgent::Notice(Notice::Started(id)) if is_current(self, id) => {
                self.running.entry(JobId(id.job)).and_modify(|running| running.log_is_open = true);
                self.log_opened = true;
            }
            FromAgent::Notice(Notice::Ended(id, exit)) => {
                self.check_writable()?;
                if is_current(self, id) {
                    self.end(JobId(id.job), exit)?;
                }
                self.outbox.push((node, ToAgent::Order(Order::Forget(id))));
            }
            FromAgent::Notice(_) => {}
            FromAgent::Log { ticket, result } => {
                let agent = self.agents.by_node.get_mut(&node);
                if let Some(asker) = agent.and_then(|agent| agent.log_requests.remove(&ticket)) {
                    let _ = asker.send(result);
                }
            }
        }
        Ok(())
    }

    /// Asks a node for part of a file. The answer's sender is dropped if the node is out of contact.
    pub(crate) fn read_log(
        &mut self,
        node: &str,
        credentials: Credentials,
        path: ByteBuf,
        offset: u64,
    ) -> oneshot::Receiver<LogAnswer> {
        let (asker, answer) = oneshot::channel();
        self.agents.tickets += 1;
        let ticket = self.agents.tickets;
        if let Some(agent) =
            self.engine.find_node(node).and_then(|it| self.agents.by_node.get_mut(&it))
        {
            agent.log_requests.insert(ticket, asker);
            let _ = agent.link.sender.send(ToAgent::ReadLog { ticket, credentials, path, offset });
        }
        answer
    }
}

fn validate(info: &NodeInfo) -> Result<(), String> {
    name::check("node name", &info.name)?;
    info.gpu_model.iter().try_for_each(|model| name::check("GPU model", model))?;
    info.labels.iter().try_for_each(|it| label::label(it).map(drop))?;
    info.capacity.keys().try_for_each(|resource| name::check_resource(resource))?;
    quantity::check_node(&info.capacity)
}
