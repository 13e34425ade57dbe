//! What is kept of a pod.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use apportion_engine::Amounts;
use apportion_server::pods::{End, Terms};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;

use crate::labels::{self, Group, Labels};
use crate::rules::{self, Aversion, Rules};
use crate::{SCHEDULER, requests};

pub(crate) const SCHEDULED: &str = "PodScheduled";
/// As for any name in the share tree.
const LONGEST_APP: usize = 128;

pub(crate) type Uid = Arc<str>;
pub(crate) type Key = Arc<str>;

/// Which pod, for a call. Another may have its name by then.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reference {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: Uid,
}

#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) reference: Reference,
    pub(crate) created: Option<Timestamp>,
    /// Where it is bound, or is being bound.
    pub(crate) node: Option<String>,
    pub(crate) is_bound: bool,
    pub(crate) needs: Amounts,
    /// Such as `TCP/80`. Which of the node's addresses it is on is not looked at.
    pub(crate) ports: BTreeSet<String>,
    pub(crate) aversions: Vec<Aversion>,
    pub(crate) end: Option<End>,
    /// It has been deleted, or an eviction is under way.
    pub(crate) is_leaving: bool,
    /// With none, it is another scheduler's.
    pub(crate) own: Option<Box<Own>>,
}

/// The rest, of a pod that is ours to place.
#[derive(Debug)]
pub(crate) struct Own {
    /// Of its unit.
    pub(crate) key: Key,
    pub(crate) version: String,
    pub(crate) group: Option<Group>,
    pub(crate) terms: Terms,
    pub(crate) labels: Labels,
    pub(crate) rules: Rules,
    pub(crate) claims: Vec<String>,
    /// What is wrong with it, whatever the cluster is like.
    pub(crate) fault: Option<String>,
    pub(crate) is_gated: bool,
    /// When its kubelet took it in.
    pub(crate) admitted: Option<Timestamp>,
    /// The uid of its controller.
    pub(crate) maker: Option<String>,
    /// The message of its condition `PodScheduled`.
    pub(crate) explanation: Option<String>,
}

impl Pod {
    /// Whether it has room on a node.
    pub(crate) fn is_placed(&self) -> bool {
        self.node.is_some() && self.end.is_none()
    }

    pub(crate) fn waits(&self) -> bool {
        self.node.is_none() && self.end.is_none() && !self.is_leaving && !self.own().is_gated
    }

    /// A watch can be behind what has been done to a pod. And one that has room keeps the terms on
    /// which it got that, whatever becomes of its labels and its owner.
    pub(crate) fn succeed(&mut self, former: &Self) {
        // No binding lands once it has been deleted, though a finalizer may keep it for good.
        let may_be_bound = former.is_bound || (self.own.is_some() && !self.is_leaving);
        self.node = self.node.take().or_else(|| former.node.clone().filter(|_| may_be_bound));
        self.is_bound |= former.is_bound;
        self.is_leaving |= former.is_leaving;
        if let (Some(own), Some(former), true) = (&mut self.own, &former.own, former.node.is_some())
        {
            (own.key, own.group) = (Arc::clone(&former.key), former.group.clone());
            own.terms.clone_from(&former.terms);
        }
    }

    pub(crate) fn has_same_room_as(&self, former: &Self) -> bool {
        let is_admitted = |pod: &Self| pod.own.as_ref().is_some_and(|it| it.admitted.is_some());
        self.is_placed()
            && former.is_placed()
            && (&self.node, &self.needs, self.is_leaving, is_admitted(self))
                == (&former.node, &former.needs, former.is_leaving, is_admitted(former))
    }

    pub(crate) fn own(&self) -> &Own {
        self.own.as_ref().expect("only pods of ours are in units")
    }
}

impl From<core::Pod> for Pod {
    fn from(core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let [namespace, name, uid] = [&metadata.namespace, &metadata.name, &metadata.uid]
            .map(|it| it.clone().unwrap_or_default());
        let reference = Reference { namespace, name, uid: uid.into() };
        let is_leaving = metadata.deletion_timestamp.is_some();
        let sidecars = spec.init_containers.iter().flatten().filter(|it| requests::is_sidecar(it));
        let ports = spec.containers.iter().chain(sidecars).flat_map(|it| it.ports.iter().flatten());
        let port = |it: &core::ContainerPort| {
            let number = it.host_port.filter(|&it| it > 0)?;
            Some(format!("{}/{number}", it.protocol.as_deref().unwrap_or("TCP")))
        };
        let is_ours = spec.scheduler_name.as_deref() == Some(SCHEDULER);
        // Another scheduler is evicting pods there for it, and would go on if we took the room.
        let nominated = status
            .nominated_node_name
            .clone()
            .filter(|it| !it.is_empty() && !is_ours && !is_leaving);
        Self {
            created: metadata.creation_timestamp.as_ref().map(|it| it.0),
            node: spec.node_name.clone().or(nominated),
            is_bound: spec.node_name.is_some(),
            needs: requests::of_pod(&spec, &status),
            ports: ports.filter_map(port).collect(),
            aversions: Aversion::of(&spec, &reference.namespace),
            end: end_of(&status, is_leaving),
            is_leaving,
            own: is_ours.then(|| Box::new(Own::new(&reference, metadata, &spec, status))),
            reference,
        }
    }
}

impl Own {
    fn new(
        pod: &Reference,
        metadata: ObjectMeta,
        spec: &core::PodSpec,
        status: core::PodStatus,
    ) -> Self {
        let seconds = |it: i64| Duration::from_secs(it.try_into().unwrap_or(0));
        let mut owners = metadata.owner_references.into_iter().flatten();
        let controller = owners.find(|it| it.controller == Some(true));
        let job = controller.as_ref().filter(|it| it.kind == "Job").map(|it| it.name.clone());
        let is_fit = |it: &String| {
            it.len() <= LONGEST_APP && apportion_notation::name::check("app", it).is_ok()
        };
        let mut terms = Terms {
            app: job.filter(is_fit),
            protect: controller.is_none(),
            priority: spec.priority.unwrap_or(0),
            time: spec.active_deadline_seconds.map(seconds),
            grace: seconds(spec.termination_grace_period_seconds.unwrap_or(0)),
            ..Terms::default()
        };
        let labels = metadata.labels.unwrap_or_default();
        let (group, fault) = match labels::of_pod(&labels, &mut terms) {
            Ok(group) => (group, None),
            Err(fault) => (None, Some(fault)),
        };
        let lacking =
            rules::unimplemented(spec).map(|it| format!("Apportion does not implement {it}"));
        let claim = |it: &core::Volume| match &it.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => it.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name, it.name)),
        };
        let mut conditions = status.conditions.into_iter().flatten();
        Self {
            key: match &group {
                Some(group) => format!("{}/{}", pod.namespace, group.name).into(),
                None => Arc::clone(&pod.uid),
            },
            version: metadata.resource_version.unwrap_or_default(),
            group,
            terms,
            labels,
            rules: Rules::of(spec),
            claims: spec.volumes.iter().flatten().filter_map(claim).collect(),
            fault: fault.or(lacking),
            is_gated: spec.scheduling_gates.iter().flatten().next().is_some(),
            admitted: status.start_time.map(|it| it.0),
            maker: controller.map(|it| it.uid),
            explanation: conditions.find(|it| it.type_ == SCHEDULED).and_then(|it| it.message),
        }
    }
}

fn end_of(status: &core::PodStatus, is_deleted: bool) -> Option<End> {
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let containers = containers.into_iter().flatten().flatten();
    let mut exits = containers.filter_map(|it| it.state.as_ref()?.terminated.as_ref());
    let failure = exits.rfind(|it| it.exit_code != 0);
    Some(match (status.phase.as_deref()?, status.reason.as_deref(), failure) {
        ("Succeeded", ..) => End::Exited(0),
        ("Failed", ..) if is_deleted => End::Withdrawn,
        ("Failed", Some("DeadlineExceeded"), _) => End::TimeLimit,
        ("Failed", None, Some(exit)) if exit.reason.as_deref() == Some("OOMKilled") => {
            End::OutOfMemory
        }
        ("Failed", None, Some(exit)) => End::Exited(exit.exit_code),
        ("Failed", reason, _) => {
            End::Rejected(format!("its node failed it: {}", reason.unwrap_or("unknown")))
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn nominated(scheduler: &str, node: &str) -> Pod {
        let spec = json!({"schedulerName": scheduler, "containers": []});
        let pod = json!({"spec": spec, "status": {"nominatedNodeName": node}});
        serde_json::from_value::<core::Pod>(pod).unwrap().into()
    }

    #[test]
    fn another_schedulers_pod_has_room_for_as_long_as_it_is_nominated() {
        let (former, mut later) = (nominated("other", "one"), nominated("other", ""));
        assert!(former.is_placed() && !former.is_bound);
        later.succeed(&former);
        assert!(!later.is_placed());
        assert!(nominated(SCHEDULER, "one").waits());
    }
}
