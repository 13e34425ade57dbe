//! The nodes: what is on record of each, what its agent says, and so whether it takes jobs.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use apportion_api::Failure;
use apportion_api::keeper::{AttemptId, Holding};
use apportion_api::node::{Condition, NodeInfo, ToAgent};
use apportion_engine::{Constraint, JobId, LabelTest, NodeId, NodeSpec, Time};
use apportion_store::records::{self, Accepts};
use tokio::sync::mpsc;

use super::Scheduler;
use super::pods::POD_UID;
use super::questions::Asker;
use crate::pods::Closure;

/// The default partition, unless all nodes have one label.
const EVERY_NODE: &str = "all";
/// Labels that start with this say whose jobs a node refuses, so that placement knows.
pub(super) const BARRIER_PREFIX: &str = "runs=";

/// A node, for as long as the server runs. The engine's ids last only as long as one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeKey(u32);

/// One connection of one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId(u64);

/// An agent that is connected. Dropping it hangs up.
#[derive(Debug)]
pub(super) struct Agent {
    pub(super) connection: ConnectionId,
    pub(super) sender: mpsc::UnboundedSender<ToAgent>,
    pub(super) info: NodeInfo,
    pub(super) condition: Condition,
    pub(super) clock_offset_ms: i64,
    pub(super) admission: Admission,
    pub(super) askers: BTreeMap<u64, Asker>,
    /// Attempts that its keeper runs and the books do not have.
    pub(super) strangers: BTreeSet<AttemptId>,
}

/// How far an agent has got in.
#[derive(Debug)]
pub(super) enum Admission {
    /// It has yet to say what it runs.
    Arrived,
    /// It has said, and a restored server waits for the other nodes to.
    Waiting(Vec<Holding>),
    /// The books have been squared with what it runs.
    Joined,
}

/// A node's run of launches that failed through its own fault.
#[derive(Debug, Default)]
pub(super) struct Failures {
    pub(super) count: u32,
    /// How often each job has failed there, whatever else it launched meanwhile.
    pub(super) by_job: BTreeMap<JobId, u32>,
    /// Those whose last launch there failed.
    pub(super) users: BTreeSet<u32>,
    pub(super) last: String,
    pub(super) set_aside_until: Option<Time>,
}

#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) record: records::Node,
    /// With none, it has never offered anything.
    pub(super) id: Option<NodeId>,
    pub(super) agent: Option<Agent>,
    /// Whether Kubernetes lets it take pods, if it is theirs and they are in contact.
    pub(super) as_host: Option<Result<(), Closure>>,
    /// Its agent was last turned away for that.
    pub(super) is_in_another_folder: bool,
    /// Nothing that renewed its lease was sent after this.
    pub(super) silent_since: Time,
    pub(super) jobs: BTreeSet<JobId>,
    pub(super) failures: Failures,
    /// Whether the engine may place jobs on it.
    pub(super) is_open: bool,
    /// By number, with why.
    pub(super) withheld_gpus: BTreeMap<u32, String>,
    pub(super) unused_gpus: BTreeMap<JobId, Vec<u32>>,
}

impl Node {
    pub(super) fn name(&self) -> &str {
        &self.record.name
    }

    pub(super) fn is_in_contact(&self) -> bool {
        self.agent.is_some() || self.as_host.is_some()
    }

    pub(super) fn has_joined(&self) -> bool {
        matches!(self.agent, Some(Agent { admission: Admission::Joined, .. }))
    }

    pub(super) fn runs_jobs(&self) -> bool {
        !self.record.removed && !self.record.capacity.is_empty()
    }

    pub(super) fn accepts(&self, uid: u32) -> bool {
        self.runs_jobs() && !bars(self.record.accepts, uid)
    }

    /// Whether a job's [`records::Job::origin`] is this machine.
    pub(super) fn is_origin(&self, origin: Option<&str>) -> bool {
        origin.map_or(self.record.enrolment.is_none(), |origin| origin == self.name())
    }

    fn may_take_jobs(&self) -> bool {
        let is_sound =
            |agent: &Agent| agent.condition.unhealthy.is_none() && agent.strangers.is_empty();
        let is_ready = self.has_joined() && self.agent.as_ref().is_some_and(is_sound);
        self.runs_jobs()
            && (is_ready || self.as_host == Some(Ok(())))
            && self.record.drain.is_none()
            && self.failures.set_aside_until.is_none()
    }

    pub(super) fn spec(&self) -> NodeSpec {
        let records::Node { name, capacity, gpu_model, mut labels, accepts, .. } =
            self.record.clone();
        labels.extend(barrier(accepts));
        NodeSpec { name, capacity, gpu_model, labels }
    }
}

fn bars(accepts: Accepts, uid: u32) -> bool {
    !crate::convert::accepts(accepts).includes(uid)
}

fn barrier(accepts: Accepts) -> Option<String> {
    match accepts {
        Accepts::Everyone => None,
        Accepts::AllButRoot => Some(format!("{BARRIER_PREFIX}all-but-root")),
        Accepts::Only(POD_UID) => Some(format!("{BARRIER_PREFIX}pods")),
        Accepts::Only(uid) => Some(format!("{BARRIER_PREFIX}only-uid-{uid}")),
    }
}

#[derive(Debug, Default)]
pub(super) struct Nodes {
    all: Vec<Node>,
    by_name: BTreeMap<String, NodeKey>,
    pub(super) by_id: BTreeMap<NodeId, NodeKey>,
    by_connection: BTreeMap<ConnectionId, NodeKey>,
    connections: u64,
    /// Those that the jobs in the engine know of.
    pub(super) kinds: BTreeSet<Accepts>,
    /// Until some node's record changes.
    partitions: OnceCell<Vec<String>>,
}

impl Index<NodeKey> for Nodes {
    type Output = Node;

    fn index(&self, key: NodeKey) -> &Node {
        &self.all[key.0 as usize]
    }
}

impl IndexMut<NodeKey> for Nodes {
    fn index_mut(&mut self, key: NodeKey) -> &mut Node {
        &mut self.all[key.0 as usize]
    }
}

impl Nodes {
    /// In order of name, removed ones included.
    pub(super) fn keys(&self) -> Vec<NodeKey> {
        self.by_name.values().copied().collect()
    }

    /// In the same order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values().map(|&key| &self[key])
    }

    /// All but one, starting with the next after it.
    pub(super) fn after(&self, key: NodeKey) -> impl Iterator<Item = NodeKey> + use<> {
        (key.0 + 1..self.all.len() as u32).chain(0..key.0).map(NodeKey)
    }

    pub(super) fn find(&self, name: &str) -> Option<NodeKey> {
        self.by_name.get(name).copied()
    }

    pub(super) fn of_connection(&self, connection: ConnectionId) -> Option<NodeKey> {
        self.by_connection.get(&connection).copied()
    }

    /// Adds a node, or replaces the record of the one with that name.
    pub(super) fn put(&mut self, record: records::Node, now: Time) -> NodeKey {
        let key = self.find(&record.name).unwrap_or_else(|| {
            self.all.push(Node { silent_since: now, ..Node::default() });
            *self.by_name.entry(record.name.clone()).or_insert(NodeKey(self.all.len() as u32 - 1))
        });
        self[key].record = record;
        self.partitions.take();
        key
    }

    /// The labels that have no `=`. The first is one that all nodes have, or else stands for them all.
    pub(super) fn partitions(&self) -> &[String] {
        self.partitions.get_or_init(|| {
            let labels = || self.iter().filter(|it| it.runs_jobs()).map(|it| &it.record.labels);
            let all: BTreeSet<_> = labels().flatten().filter(|it| !it.contains('=')).collect();
            let common = all.iter().find(|&&label| labels().all(|it| it.contains(label)));
            let default = common.map_or(EVERY_NODE, |it| it);
            let others = all.iter().map(|it| it.as_str()).filter(|&it| it != default);
            [default].into_iter().chain(others).map(str::to_owned).collect()
        })
    }

    pub(super) fn connect(&mut self, key: NodeKey) -> ConnectionId {
        self.connections += 1;
        self.by_connection.insert(ConnectionId(self.connections), key);
        ConnectionId(self.connections)
    }

    pub(super) fn disconnect(&mut self, key: NodeKey, now: Time) -> Option<Agent> {
        let agent = self[key].agent.take()?;
        self.by_connection.remove(&agent.connection);
        self[key].silent_since = now;
        Some(agent)
    }

    /// What an absent agent misses is worked out again from its inventory.
    pub(super) fn send(&self, connection: ConnectionId, message: ToAgent) {
        if let Some(agent) = self.of_connection(connection).and_then(|key| self[key].agent.as_ref())
        {
            let _ = agent.sender.send(message);
        }
    }

    /// Keeps a user's jobs off the nodes that would refuse them.
    pub(super) fn barriers(&self, uid: u32) -> Constraint {
        if uid == POD_UID {
            let tests = barrier(Accepts::Only(uid)).map(|label| LabelTest { label, present: true });
            return Constraint(vec![Vec::from_iter(tests)]);
        }
        let labels = self.kinds.iter().filter(|&&it| bars(it, uid)).filter_map(|&it| barrier(it));
        Constraint(labels.map(|label| vec![LabelTest { label, present: false }]).collect())
    }

    pub(super) fn check_accepts(&self, uid: u32) -> Result<(), Failure> {
        if uid != POD_UID
            && (self.kinds.is_empty() || self.kinds.iter().any(|&kind| !bars(kind, uid)))
        {
            return Ok(());
        }
        Err(Failure::Forbidden(match uid {
            POD_UID => "your uid is kept for the pods of Kubernetes",
            _ if self.kinds.iter().eq([&Accepts::Only(POD_UID)]) => "every node here is Kubernetes's, so a job needs --image",
            0 => "no node here runs root's jobs: submit as another user, or start an agent as root with --allow-root",
            _ => "no node here can run your jobs: an agent that is not root runs only its own user's",
        }.to_owned()))
    }
}

impl Scheduler {
    /// Tells the engine if a node has begun or ceased to take jobs.
    pub(super) fn refresh(&mut self, key: NodeKey) {
        let (node, now) = (&mut self.nodes[key], self.clock.now());
        let is_open = node.may_take_jobs() && self.outage.is_none();
        match node.id.filter(|_| is_open != node.is_open) {
            Some(_) if is_open => drop(self.engine.set_node(now, &node.spec())),
            Some(id) => self.engine.take_node_down(now, id),
            None => return,
        }
        (node.is_open, self.usage_is_stale) = (is_open, true);
    }

    pub(super) fn save_node(&mut self, key: NodeKey) -> apportion_store::Result<()> {
        self.nodes.partitions.take();
        self.store.put_node(&self.nodes[key].record)
    }

    /// Queues a message, to go out once the batch is on disk.
    pub(super) fn tell(&mut self, key: NodeKey, message: ToAgent) {
        self.outbox.extend(self.nodes[key].agent.as_ref().map(|agent| (agent.connection, message)));
    }
}
