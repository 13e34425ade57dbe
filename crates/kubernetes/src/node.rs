//! What is kept of a node.

use apportion_engine::{Amounts, names};
use apportion_server::pods::Closure;
use k8s_openapi::api::core::v1 as core;

use crate::labels::Labels;
use crate::requests;
use crate::rules::Taint;

/// The engine gives each a number.
pub(crate) const MOST_GPUS: u64 = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) labels: Labels,
    pub(crate) taints: Vec<Taint>,
    pub(crate) allocatable: Amounts,
    pub(crate) closure: Option<Closure>,
}

impl From<core::Node> for Node {
    fn from(core::Node { metadata, spec, status }: core::Node) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let mut conditions = status.conditions.iter().flatten();
        let closures = [
            (conditions.any(|it| it.type_ == "Ready" && it.status != "True"), Closure::NotReady),
            (spec.unschedulable == Some(true), Closure::Cordoned),
        ];
        let taints = spec.taints.into_iter().flatten().filter(|it| it.effect != "PreferNoSchedule");
        let taint = |it: core::Taint| Taint {
            key: it.key,
            value: it.value.unwrap_or_default(),
            effect: it.effect,
        };
        let mut allocatable = requests::amounts(status.allocatable.as_ref());
        allocatable.entry(names::GPU.to_owned()).and_modify(|it| *it = MOST_GPUS.min(*it));
        // To the scheduler, a node that names no resource is one that people only log in to.
        allocatable.entry(names::CPU.to_owned()).or_default();
        Self {
            name: metadata.name.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            taints: taints.map(taint).collect(),
            allocatable,
            closure: closures.into_iter().find_map(|(holds, closure)| holds.then_some(closure)),
        }
    }
}
