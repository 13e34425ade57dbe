//! The cluster as the watches have it, with the bindings that are under way.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use apportion_engine::Amounts;
use apportion_server::pods::Hosts;
use itertools::Itertools;

use crate::budgets::Budgets;
use crate::node::Node;
use crate::pod::{Pod, Uid};
use crate::requests;
use crate::rules::Rules;
use crate::volumes::Volumes;

/// Pods that are pinned to one node each would otherwise add an entry each, for ever.
const MOST_REMEMBERED: usize = 1000;

#[derive(Debug, Default)]
struct Residents {
    pods: BTreeSet<Uid>,
    needs: Amounts,
}

#[derive(Debug, Default)]
pub(crate) struct Mirror {
    nodes: BTreeMap<String, Node>,
    pods: HashMap<Uid, Pod>,
    /// The pods that have room on each node, whether or not that node is known.
    residents: HashMap<String, Residents>,
    /// Those of them that have aversions.
    averse: BTreeSet<Uid>,
    pub(crate) volumes: Volumes,
    pub(crate) budgets: Budgets,
    hosts_by_rules: HashMap<Rules, Result<Arc<Hosts>, String>>,
}

impl Mirror {
    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    /// Returns whether that changes anything.
    pub(crate) fn put_node(&mut self, name: &str, node: Option<Node>) -> bool {
        if self.nodes.get(name) == node.as_ref() {
            return false;
        }
        match node {
            Some(node) => self.nodes.insert(name.to_owned(), node),
            None => self.nodes.remove(name),
        };
        self.hosts_by_rules.clear();
        true
    }

    pub(crate) fn spend_budget(&mut self, uid: &str) {
        self.budgets.spend(&self.pods[uid]);
    }

    pub(crate) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.get(uid)
    }

    pub(crate) fn remove_pod(&mut self, uid: &str) -> Option<Pod> {
        let pod = self.pods.remove(uid)?;
        self.averse.remove(uid);
        if let Some(node) = &pod.node
            && let Some(residents) = self.residents.get_mut(node)
            && residents.pods.remove(uid)
        {
            requests::subtract(&mut residents.needs, &pod.needs);
            if residents.pods.is_empty() {
                self.residents.remove(node);
            }
        }
        Some(pod)
    }

    pub(crate) fn add_pod(&mut self, pod: Pod) {
        let uid = &pod.reference.uid;
        if let Some(node) = pod.node.as_ref().filter(|_| pod.is_placed()) {
            let residents = self.residents.entry(node.clone()).or_default();
            residents.pods.insert(Arc::clone(uid));
            requests::add(&mut residents.needs, &pod.needs);
            self.averse.extend((!pod.aversions.is_empty()).then(|| Arc::clone(uid)));
        }
        self.pods.insert(Arc::clone(uid), pod);
    }

    /// Does nothing to one that has gone.
    pub(crate) fn change_pod(&mut self, uid: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(mut pod) = self.remove_pod(uid) {
            change(&mut pod);
            self.add_pod(pod);
        }
    }

    pub(crate) fn residents(&self, node: &str) -> impl Iterator<Item = &Pod> {
        self.residents.get(node).into_iter().flat_map(|it| &it.pods).map(|uid| &self.pods[uid])
    }

    pub(crate) fn has_room_for(&self, node: &Node, pod: &Pod) -> bool {
        let used = |name: &str| {
            self.residents.get(&node.name).map_or(0, |it| requests::amount(&it.needs, name))
        };
        let fits = |(name, &need): (&String, &u64)| {
            need.saturating_add(used(name)) <= requests::amount(&node.allocatable, name)
        };
        pod.needs.iter().all(fits)
    }

    /// What a node has beside those of its pods that `count`.
    pub(crate) fn room(&self, node: &Node, counts: impl Fn(&Pod) -> bool) -> Amounts {
        let used =
            requests::sum(self.residents(&node.name).filter(|it| counts(it)).map(|it| &it.needs));
        let left = |(name, all): (&String, &u64)| {
            (name.clone(), all.saturating_sub(requests::amount(&used, name)))
        };
        node.allocatable.iter().map(left).collect()
    }

    /// The labels of the nodes from which other pods keep this one.
    fn forbidden(&self, pod: &Pod) -> BTreeSet<(&String, &String)> {
        let others = self.averse.iter().map(|uid| &self.pods[uid]);
        let aversions = others.flat_map(|other| other.aversions.iter().map(move |it| (other, it)));
        aversions
            .filter(|(_, it)| it.is_to(&pod.reference.namespace, &pod.own().labels))
            .filter_map(|(other, it)| {
                self.node(other.node.as_ref()?)?.labels.get_key_value(&it.topology)
            })
            .collect()
    }

    /// Gives what keeps a pod off a node, room apart. It fails if that is the same for all nodes.
    pub(crate) fn judge<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> Result<impl Fn(&Node) -> Option<&'static str> + 'a, String> {
        let own = pod.own();
        own.fault.clone().map_or(Ok(()), Err)?;
        let selectors = self.volumes.selectors(&pod.reference.namespace, &own.claims)?;
        let forbidden = self.forbidden(pod);
        Ok(move |node: &Node| {
            let takes_port = |other: &Pod| !other.ports.is_disjoint(&pod.ports);
            if !selectors.iter().all(|it| it.matches(&node.name, &node.labels)) {
                Some("where its volumes are")
            } else if forbidden.iter().any(|&(key, value)| node.labels.get(key) == Some(value)) {
                Some("another pod's anti-affinity")
            } else if !pod.ports.is_empty() && self.residents(&node.name).any(takes_port) {
                Some("a host port that is in use")
            } else {
                own.rules.objection(node)
            }
        })
    }

    /// The nodes that each of these pods may use, or why there are none.
    pub(crate) fn hosts(&mut self, uids: &[Uid]) -> Result<Arc<Hosts>, String> {
        let pods = uids.iter().map(|uid| &self.pods[uid]).collect_vec();
        let rules = &pods[0].own().rules;
        let is_plain = pods.iter().all(|&pod| {
            let own = pod.own();
            own.rules == *rules
                && own.fault.is_none()
                && own.claims.is_empty()
                && pod.ports.is_empty()
                && self.forbidden(pod).is_empty()
        });
        if !is_plain {
            return self.find_hosts(&pods);
        }
        if let Some(known) = self.hosts_by_rules.get(rules) {
            return known.clone();
        }
        let (found, rules) = (self.find_hosts(&pods[..1]), rules.clone());
        if self.hosts_by_rules.len() >= MOST_REMEMBERED {
            self.hosts_by_rules.clear();
        }
        self.hosts_by_rules.insert(rules, found.clone());
        found
    }

    fn find_hosts(&self, pods: &[&Pod]) -> Result<Arc<Hosts>, String> {
        let judges: Vec<_> = pods.iter().map(|pod| self.judge(pod)).try_collect()?;
        let verdicts = self.nodes().map(|node| (&node.name, judges.iter().find_map(|it| it(node))));
        let (allowed, barred): (Vec<_>, Vec<_>) = verdicts.partition(|it| it.1.is_none());
        if allowed.is_empty() {
            let counts = barred.iter().filter_map(|it| it.1).counts().into_iter().sorted();
            let causes =
                counts.map(|(cause, count)| format!("{count} ruled out by {cause}")).join(", ");
            return Err(format!("none of the {} nodes will do: {causes}", self.nodes.len()));
        }
        let names = |nodes: Vec<(&String, _)>| nodes.into_iter().map(|it| it.0.clone()).collect();
        Ok(Arc::new(match allowed.len() < barred.len() {
            true => Hosts::Only(names(allowed)),
            false => Hosts::AllBut(names(barred)),
        }))
    }
}
