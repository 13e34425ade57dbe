//! What each node has for the scheduler, and what is done when another scheduler has overfilled one.

use std::sync::Arc;
use std::time::Duration;

use apportion_server::pods::{Host, Report};
use itertools::Itertools;

use super::orders::own_stop;
use super::units::Stage;
use super::{Controller, Timer};
use crate::node::Node;
use crate::pod::Pod;
use crate::{labels, requests};

/// A kubelet turns down the pod that came too late, and is given this long to.
const KUBELETS_TURN: Duration = Duration::from_secs(3);

impl Controller {
    pub(super) fn is_in_a_job(&self, pod: &Pod) -> bool {
        let unit = pod.own.as_ref().and_then(|it| self.units.get(&it.key));
        unit.is_some_and(|it| matches!(it.stage, Stage::Booked(_)))
    }

    pub(super) fn review_node(&mut self, name: String) -> Option<Report> {
        let Some(node) = self.mirror.node(&name) else {
            return self.hosts.remove(&name).map(|_| Report::HostGone(name));
        };
        let host = Host {
            capacity: self.mirror.room(node, |pod| !self.is_in_a_job(pod)),
            labels: labels::of_node(&node.labels),
            closure: node.closure,
            name: name.clone(),
        };
        if !self.overfilled(node).is_empty() {
            self.wake_in(KUBELETS_TURN, Timer::Overfull(name.clone()));
        }
        let former = self.hosts.insert(name, Some(host.clone())).flatten();
        (former.as_ref() != Some(&host)).then_some(Report::Host(host))
    }

    /// The resources of which its pods have more than there is.
    fn overfilled(&self, node: &Node) -> Vec<String> {
        let staying = self.mirror.residents(&node.name).filter(|it| !it.is_leaving);
        let used = requests::sum(staying.map(|it| &it.needs)).into_iter();
        used.filter(|(name, it)| *it > requests::amount(&node.allocatable, name))
            .map(|it| it.0)
            .collect()
    }

    /// Takes back the latest of our pods that have lost nothing yet, and that will be made again.
    pub(super) fn relieve(&mut self, name: &str) {
        let can_go = |pod: &&Pod| {
            !pod.is_leaving
                && pod.own.as_ref().is_some_and(|it| it.admitted.is_none() && !it.terms.protect)
        };
        let latest_first =
            self.mirror.residents(name).filter(can_go).sorted_by_key(|it| it.created).rev();
        for uid in latest_first.map(|it| Arc::clone(&it.reference.uid)).collect_vec() {
            let overfilled =
                self.mirror.node(name).map(|it| self.overfilled(it)).unwrap_or_default();
            let would_help = |pod: &Pod| overfilled.iter().any(|it| pod.needs.contains_key(it));
            if self.mirror.pod(&uid).is_some_and(would_help) {
                tracing::warn!(
                    "{name} is overfilled, as by a race with another scheduler; evicting a pod"
                );
                self.evict(&uid, &own_stop(format!("another scheduler took its room on {name}")));
            }
        }
    }
}
