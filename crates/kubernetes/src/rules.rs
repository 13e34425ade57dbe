//! What a pod asks of its node, beyond room.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::labels::Labels;
use crate::node::Node;

/// One test of a label, or of a node's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Requirement {
    /// With none, it is of the name.
    key: Option<String>,
    operator: String,
    values: Vec<String>,
}

impl Requirement {
    fn equal(key: &str, value: &str) -> Self {
        Self {
            key: Some(key.to_owned()),
            operator: "In".to_owned(),
            values: vec![value.to_owned()],
        }
    }

    fn holds(&self, name: &str, labels: &Labels) -> bool {
        let value = self.key.as_ref().map_or(Some(name), |key| labels.get(key).map(|it| &**it));
        let is_in = value.is_some_and(|value| self.values.iter().any(|it| it == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match &*self.operator {
            "In" => is_in,
            "NotIn" => !is_in,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|it| it.is_gt()),
            "Lt" => order().is_some_and(|it| it.is_lt()),
            _ => false,
        }
    }
}

/// All the requirements of one of its terms must hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Selector(Vec<Vec<Requirement>>);

impl Selector {
    /// A term with no requirement matches nothing.
    pub(crate) fn of_nodes(selector: &core::NodeSelector) -> Self {
        let term = |term: &core::NodeSelectorTerm| {
            let labels =
                term.match_expressions.iter().flatten().map(|it| (Some(it.key.clone()), it));
            let all = labels.chain(term.match_fields.iter().flatten().map(|it| (None, it)));
            let requirement = |(key, it): (_, &core::NodeSelectorRequirement)| Requirement {
                key,
                operator: it.operator.clone(),
                values: it.values.clone().unwrap_or_default(),
            };
            all.map(requirement).collect::<Vec<_>>()
        };
        Self(selector.node_selector_terms.iter().map(term).filter(|it| !it.is_empty()).collect())
    }

    pub(crate) fn of_labels(labels: &Labels) -> Self {
        Self(vec![labels.iter().map(|(key, value)| Requirement::equal(key, value)).collect()])
    }

    pub(crate) fn of_any_value<'a>(keys: &[&str], values: impl Iterator<Item = &'a str>) -> Self {
        Self(
            values
                .flat_map(|value| keys.iter().map(|key| vec![Requirement::equal(key, value)]))
                .collect(),
        )
    }

    /// Also matches what has none of these labels.
    pub(crate) fn or_with_none_of(mut self, keys: &[&str]) -> Self {
        let absent = |&key: &&str| Requirement {
            key: Some(key.to_owned()),
            operator: "DoesNotExist".to_owned(),
            values: Vec::new(),
        };
        self.0.push(keys.iter().map(absent).collect());
        self
    }

    pub(crate) fn of_pods(selector: &LabelSelector) -> Self {
        let mut all = Self::of_labels(&selector.match_labels.clone().unwrap_or_default());
        all.0[0].extend(selector.match_expressions.iter().flatten().map(|it| Requirement {
            key: Some(it.key.clone()),
            operator: it.operator.clone(),
            values: it.values.clone().unwrap_or_default(),
        }));
        all
    }

    pub(crate) fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.0.iter().any(|term| term.iter().all(|it| it.holds(name, labels)))
    }
}

/// One that keeps pods off a node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Taint {
    pub(crate) key: String,
    pub(crate) value: String,
    pub(crate) effect: String,
}

/// What is empty matches any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Toleration {
    key: String,
    /// With none, any.
    value: Option<String>,
    effect: String,
}

impl Toleration {
    /// One with an operator that is unknown here tolerates nothing.
    fn read(it: &core::Toleration) -> Option<Self> {
        let value = match it.operator.as_deref().unwrap_or_default() {
            "Exists" => None,
            "Equal" | "" => Some(it.value.clone().unwrap_or_default()),
            _ => return None,
        };
        let [key, effect] = [&it.key, &it.effect].map(|it| it.clone().unwrap_or_default());
        Some(Self { key, value, effect })
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
            && self.value.as_ref().is_none_or(|it| *it == taint.value)
    }
}

/// Those that depend on the node alone, so that pods which have the same can share the answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rules {
    selectors: Vec<Selector>,
    tolerations: Vec<Toleration>,
}

impl Rules {
    pub(crate) fn of(spec: &core::PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required =
            affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let plain = spec.node_selector.as_ref().map(Selector::of_labels);
        Self {
            selectors: plain.into_iter().chain(required.map(Selector::of_nodes)).collect(),
            tolerations: spec.tolerations.iter().flatten().filter_map(Toleration::read).collect(),
        }
    }

    pub(crate) fn objection(&self, node: &Node) -> Option<&'static str> {
        let is_tolerated = |taint| self.tolerations.iter().any(|it| it.tolerates(taint));
        if !self.selectors.iter().all(|it| it.matches(&node.name, &node.labels)) {
            Some("its node selector or affinity")
        } else {
            (!node.taints.iter().all(is_tolerated)).then_some("a taint that it does not tolerate")
        }
    }
}

/// A pod's demand that certain others stay out of its part of the cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Aversion {
    pods: Selector,
    /// With none, any. Namespaces are not watched, so a selector of them is taken to match all.
    namespaces: Option<Vec<String>>,
    /// The nodes that have the same value of this label are that part.
    pub(crate) topology: String,
}

fn anti_affinity(spec: &core::PodSpec) -> impl Iterator<Item = &core::PodAffinityTerm> {
    let stated = spec.affinity.iter().filter_map(|it| it.pod_anti_affinity.as_ref());
    stated.flat_map(|it| it.required_during_scheduling_ignored_during_execution.iter().flatten())
}

impl Aversion {
    pub(crate) fn of(spec: &core::PodSpec, own_namespace: &str) -> Vec<Self> {
        let read = |term: &core::PodAffinityTerm| {
            let named = term.namespaces.clone().filter(|it| !it.is_empty());
            let named = named.unwrap_or_else(|| vec![own_namespace.to_owned()]);
            Some(Self {
                pods: Selector::of_pods(term.label_selector.as_ref()?),
                namespaces: term.namespace_selector.is_none().then_some(named),
                topology: term.topology_key.clone(),
            })
        };
        anti_affinity(spec).filter_map(read).collect()
    }

    pub(crate) fn is_to(&self, namespace: &str, labels: &Labels) -> bool {
        self.namespaces.as_ref().is_none_or(|all| all.iter().any(|it| it == namespace))
            && self.pods.matches("", labels)
    }
}

/// The first hard constraint of a pod that is not implemented.
pub(crate) fn unimplemented(spec: &core::PodSpec) -> Option<&'static str> {
    let affinity = spec.affinity.iter().filter_map(|it| it.pod_affinity.as_ref());
    let mut affinity = affinity
        .flat_map(|it| it.required_during_scheduling_ignored_during_execution.iter().flatten());
    let mut spread = spec.topology_spread_constraints.iter().flatten();
    let is_exclusive = |it: &core::Volume| {
        it.aws_elastic_block_store.is_some()
            || it.gce_persistent_disk.is_some()
            || it.iscsi.is_some()
            || it.rbd.is_some()
    };
    let found = [
        (affinity.next().is_some(), "required pod affinity"),
        (anti_affinity(spec).next().is_some(), "required pod anti-affinity"),
        (spread.any(|it| it.when_unsatisfiable != "ScheduleAnyway"), "required topology spread"),
        (spec.resource_claims.iter().flatten().next().is_some(), "resource claims"),
        (spec.scheduling_group.is_some(), "schedulingGroup"),
        (spec.volumes.iter().flatten().any(is_exclusive), "disks that are named in the pod itself"),
    ];
    found.into_iter().find_map(|(has_it, name)| has_it.then_some(name))
}
