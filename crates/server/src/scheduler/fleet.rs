//! What administrators do to nodes, and the listing of them.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::time::Duration;

use apportion_api::keeper::{self, Order};
use apportion_api::node::{Refusal, ToAgent};
use apportion_api::roster::{AgentStatus, NodeAction, NodeState, NodeStatus};
use apportion_api::{Failure, Response};
use apportion_engine::{Amounts, LONGEST_NOTICE, names};
use apportion_notation::explain::NodeStates;
use apportion_notation::explain::counted;
use apportion_notation::name;
use apportion_notation::quantity::show_duration;
use apportion_store::records::{Decree, Ending, StopCause};
use itertools::Itertools;

use super::agents::another_folder;
use super::agents::reported;
use super::nodes::{Admission, Failures, Node, NodeKey};
use super::{Fault, Scheduler};
use crate::convert::{self, seconds};
use crate::pods::Closure;
use apportion_front::rows::{number, numbers};

const LONGEST_REASON: usize = 1000;

pub(super) fn check_reason(reason: Option<&String>) -> Result<(), String> {
    match reason {
        Some(it) if it.len() > LONGEST_REASON || !it.chars().all(name::is_printable) => {
            Err(format!("a reason is one line of at most {LONGEST_REASON} bytes"))
        }
        _ => Ok(()),
    }
}

fn because(reason: Option<&String>) -> String {
    reason.map(|reason| format!(": {reason}")).unwrap_or_default()
}

impl Scheduler {
    pub(super) fn find_nodes(&self, names: &[String]) -> Result<BTreeSet<NodeKey>, String> {
        let find = |name: &String| {
            self.nodes.find(name).filter(|&key| !self.nodes[key].record.removed).ok_or_else(|| {
                let known = self.nodes.iter().filter(|node| !node.record.removed).map(Node::name);
                let hint = name::nearest(name, known).map(|it| format!("; did you mean `{it}`?"));
                format!("no node is named `{name}`{}", hint.unwrap_or_default())
            })
        };
        names.iter().map(find).collect()
    }

    /// Returns what was done.
    pub(super) fn act_on_nodes(
        &mut self,
        names: &[String],
        action: &NodeAction,
        decree: &Decree,
    ) -> Result<String, Fault> {
        check_reason(decree.reason.as_ref()).map_err(Failure::Invalid)?;
        super::validation::first_of([(names.is_empty(), "name at least one node")])
            .map_err(Failure::Invalid)?;
        let keys = self.find_nodes(names).map_err(Failure::Invalid)?;
        keys.iter()
            .try_for_each(|&key| check_action(&self.nodes[key], action))
            .map_err(Failure::Invalid)?;
        let jobs = keys
            .iter()
            .flat_map(|&key| &self.nodes[key].jobs)
            .filter(|it| !self.running[it].is_cancelled())
            .unique()
            .count() as u64;
        for &key in &keys {
            self.act_on_node(key, action, decree)?;
            self.save_node(key)?;
            self.refresh(key);
        }
        if matches!(action, NodeAction::Remove) {
            self.rebuild()?;
        }
        let with_jobs = |what: &str| {
            if jobs > 0 { format!(" ({} {what})", counted(jobs, "job")) } else { String::new() }
        };
        let names = keys.iter().map(|&key| self.nodes[key].name()).join(", ");
        let done = match action {
            NodeAction::Drain { evict: false } => {
                format!("drained {names}{}", with_jobs("left to finish"))
            }
            NodeAction::Drain { evict: true } => {
                format!("drained {names}{}", with_jobs("sent back to wait"))
            }
            NodeAction::Resume => format!("resumed {names}"),
            NodeAction::Remove => format!("removed {names}{}", with_jobs("sent back to wait")),
            NodeAction::Revoke => {
                format!("revoked the certificate of {names}{}", with_jobs("left on the books"))
            }
            NodeAction::Trust(trust) => format!("trusted {names} for {trust}"),
        };
        Ok(done + &because(decree.reason.as_ref()))
    }

    fn act_on_node(
        &mut self,
        key: NodeKey,
        action: &NodeAction,
        decree: &Decree,
    ) -> apportion_store::Result<()> {
        let node = &mut self.nodes[key];
        match *action {
            NodeAction::Drain { evict } => {
                node.record.drain = Some(decree.clone());
                self.refresh(key);
                if evict {
                    self.evict_all(key, decree)?;
                }
            }
            NodeAction::Resume => (node.record.drain, node.failures) = (None, Failures::default()),
            NodeAction::Remove => {
                (node.record.removed, node.failures) = (true, Failures::default());
                let fate = Ending::NodeRemoved(node.name().to_owned());
                self.dismiss(key, Refusal::Removed);
                for job in &self.nodes[key].jobs {
                    let running = self.running.get_mut(job).expect("it is on the node's books");
                    running.record.removed_nodes.push(self.nodes[key].name().to_owned());
                    self.store.update_attempt(
                        running.submission,
                        job.0,
                        running.number,
                        &running.record,
                    )?;
                }
                self.write_off(key, &fate)?;
            }
            NodeAction::Revoke => {
                node.record.revocation = Some(decree.clone());
                self.dismiss(key, Refusal::ForGood("its certificate was revoked".to_owned()));
            }
            NodeAction::Trust(trust) => {
                if let Some(it) = &mut node.record.enrolment {
                    it.trust = convert::trust_record(trust);
                }
            }
        }
        Ok(())
    }

    /// It is told for good only when it comes again, by which time this is on disk.
    fn dismiss(&mut self, key: NodeKey, refusal: Refusal) {
        if let Some(agent) = &self.nodes[key].agent {
            let _ = agent.sender.send(ToAgent::Refused(Refusal::ForNow(refusal.to_string())));
        }
        self.hang_up(key);
    }

    fn evict_all(&mut self, key: NodeKey, decree: &Decree) -> apportion_store::Result<()> {
        let grace = self.engine.policy().reclaim.grace;
        for job in self.nodes[key].jobs.clone() {
            if self.running[&job].record.stop.is_none() {
                let lead_ms =
                    self.load(job)?.submission.job.warning.map_or(0, |(_, lead_ms)| lead_ms);
                let lead = Duration::from_millis(lead_ms).min(LONGEST_NOTICE);
                self.stop(job, StopCause::Drained { by: decree.by.clone() }, grace.max(lead))?;
            }
        }
        for attempt in
            self.nodes[key].agent.iter().flat_map(|agent| agent.strangers.clone()).collect_vec()
        {
            let (cause, grace_ms) = (keeper::StopCause::Evicted, grace.as_millis() as u64);
            self.order(key, Order::Stop { attempt, cause, grace_ms });
        }
        self.order_stops()
    }

    pub(crate) fn node_rows(&self) -> Vec<NodeStatus> {
        let keys = self.nodes.keys().into_iter().filter(|&key| !self.nodes[key].record.removed);
        keys.map(|key| self.node_row(key)).collect()
    }

    pub(super) fn closed_nodes(&self) -> NodeStates {
        let closed = self.nodes.iter().filter(|it| it.runs_jobs() && !it.is_open);
        closed.map(|it| (it.name().to_owned(), self.state_of(it).to_string())).collect()
    }

    pub(crate) fn partitions(&self) -> Response {
        Response::Partitions(self.nodes.partitions().to_vec())
    }

    fn node_row(&self, key: NodeKey) -> NodeStatus {
        let node = &self.nodes[key];
        let causes = self.causes(node);
        let withheld =
            node.withheld_gpus.iter().map(|(gpu, cause)| format!("GPU {gpu} is withheld: {cause}"));
        let reason = causes.iter().map(|(_, text)| text.clone()).chain(withheld).join("; ");
        let mut occupants = BTreeMap::<String, u64>::new();
        let mut used: Amounts =
            [names::CPU, names::MEMORY, names::GPU].map(|it| (it.to_owned(), 0)).into();
        for running in node.jobs.iter().map(|job| &self.running[job]) {
            *occupants.entry(running.account.user.clone()).or_default() += running.millicpus;
            for (resource, amount) in running.booked(running.rank_of(key)) {
                *used.entry(resource).or_default() += amount;
            }
        }
        NodeStatus {
            name: node.name().to_owned(),
            state: self.state_of(node),
            reason: Some(reason).filter(|reason| !reason.is_empty()),
            capacity: numbers(&node.record.capacity),
            used: numbers(&used),
            jobs: node.jobs.iter().map(|job| job.0).collect(),
            occupants: occupants
                .into_iter()
                .map(|(user, it)| (user, number(names::CPU, it as f64)))
                .collect(),
            gpu_model: node.record.gpu_model.clone(),
            unused_gpus: node.unused_gpus.values().flatten().copied().sorted().collect(),
            withheld_gpus: node.withheld_gpus.keys().copied().collect(),
            labels: node.record.labels.clone(),
            trust: node.record.enrolment.as_ref().map(|it| convert::trust(it.trust)),
            agent: node.agent.as_ref().map(|agent| AgentStatus {
                release: agent.info.release.clone(),
                clock_offset_s: agent.clock_offset_ms as f64 / 1000.0,
                weaknesses: agent.info.weaknesses.iter().map(|it| reported(it)).collect(),
                certificate_expires: agent.info.certificate_expires_ms.map(seconds),
            }),
        }
    }

    pub(super) fn state_of(&self, node: &Node) -> NodeState {
        let usual = if node.runs_jobs() { NodeState::Up } else { NodeState::Login };
        self.causes(node).first().map_or(usual, |cause| cause.0)
    }

    /// Why a node takes no jobs, the weightiest cause first.
    fn causes(&self, node: &Node) -> Vec<(NodeState, String)> {
        let (now, agent) = (self.clock.now(), node.agent.as_ref());
        let decreed =
            |verb: &str, it: &Decree| format!("{verb} by {}{}", it.by, because(it.reason.as_ref()));
        let silence = node.as_host.is_none()
            && agent.is_none_or(|agent| matches!(agent.admission, Admission::Arrived));
        let drained = if node.jobs.is_empty() { NodeState::Drained } else { NodeState::Draining };
        let strangers = agent
            .map(|it| it.strangers.iter().map(|it| it.job).join(", "))
            .filter(|it| !it.is_empty());
        let set_aside = node.failures.set_aside_until.map(|until| show_duration(until - now));
        let causes = [
            node.record.revocation.as_ref().map(|it| (NodeState::Revoked, decreed("revoked", it))),
            (silence && node.is_in_another_folder)
                .then(|| (NodeState::Unreachable, another_folder(node.name()))),
            silence.then(|| {
                (
                    NodeState::Unreachable,
                    format!("out of contact for {}", show_duration(now - node.silent_since)),
                )
            }),
            node.as_host.and_then(Result::err).map(|closure| match closure {
                Closure::Cordoned => (drained, "cordoned".to_owned()),
                Closure::NotReady => (NodeState::Unhealthy, "not ready".to_owned()),
                Closure::Deleted => (NodeState::Unreachable, "deleted from Kubernetes".to_owned()),
            }),
            node.record.drain.as_ref().map(|it| (drained, decreed("drained", it))),
            agent
                .and_then(|it| it.condition.unhealthy.clone())
                .map(|it| (NodeState::Unhealthy, it)),
            set_aside.map(|it| {
                (NodeState::Failing, format!("set aside for another {it}: {}", node.failures.last))
            }),
            strangers.map(|it| {
                (
                    NodeState::Occupied,
                    format!(
                        "it waits for the end of jobs that are not on the books, \
                         which `node drain --evict` stops: {it}"
                    ),
                )
            }),
        ];
        causes.into_iter().flatten().collect()
    }
}

fn check_action(node: &Node, action: &NodeAction) -> Result<(), String> {
    let (name, is_local, is_connected) =
        (node.name(), node.record.enrolment.is_none(), node.agent.is_some());
    match action {
        NodeAction::Revoke | NodeAction::Trust(_) | NodeAction::Remove
            if node.as_host.is_some() =>
        {
            Err(format!("{name} is a node of Kubernetes, which says whether it is in the cluster"))
        }
        NodeAction::Revoke | NodeAction::Trust(_) if is_local => {
            Err(format!("{name} is on the server's own machine, and has no certificate"))
        }
        NodeAction::Remove if is_connected && !node.jobs.is_empty() => Err(format!(
            "{name} still runs {}; drain it first, with --evict if they must not finish",
            counted(node.jobs.len() as u64, "job")
        )),
        NodeAction::Remove if is_connected && is_local => Err(format!(
            "{name} is on the server's own machine, and would join again; stop its agent first"
        )),
        _ => Ok(()),
    }
}
