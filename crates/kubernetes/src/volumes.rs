//! Which nodes can reach a pod's volumes.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;

use crate::rules::Selector;

/// An older way for a volume to say where it is. Several values have `__` between them.
/// Each has a present name and a former one.
const ZONE_LABELS: [[&str; 2]; 2] = [
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"],
    ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"],
];

#[derive(Debug, Default)]
pub(crate) struct Volumes {
    /// By namespace and name: its volume, or what keeps a pod from using it.
    claims: HashMap<(String, String), Result<String, &'static str>>,
    selectors: HashMap<String, Vec<Selector>>,
}

impl Volumes {
    pub(crate) fn note_claim(&mut self, claim: PersistentVolumeClaim, is_gone: bool) {
        let key = (claim.namespace().unwrap_or_default(), claim.name_any());
        let is_bound = claim.annotations().contains_key("pv.kubernetes.io/bind-completed");
        let spec = claim.spec.unwrap_or_default();
        let volume = match spec.volume_name.filter(|_| is_bound) {
            _ if is_gone => return drop(self.claims.remove(&key)),
            _ if claim.metadata.deletion_timestamp.is_some() => Err("is being deleted"),
            _ if spec.access_modes.iter().flatten().any(|it| it == "ReadWriteOncePod") => {
                Err("is ReadWriteOncePod, which Apportion does not implement")
            }
            Some(volume) => Ok(volume),
            None => Err("is not bound, and Apportion does not bind those that wait for a consumer"),
        };
        self.claims.insert(key, volume);
    }

    pub(crate) fn note_volume(&mut self, volume: PersistentVolume, is_gone: bool) {
        let affinity =
            volume.spec.as_ref().and_then(|it| it.node_affinity.as_ref()?.required.as_ref());
        let zones = ZONE_LABELS.into_iter().filter_map(|keys| {
            let values = keys.iter().find_map(|&key| volume.labels().get(key))?.split("__");
            Some(Selector::of_any_value(&keys, values).or_with_none_of(ZONE_LABELS.as_flattened()))
        });
        match is_gone {
            true => self.selectors.remove(&volume.name_any()),
            false => {
                let selectors = zones.chain(affinity.map(Selector::of_nodes)).collect();
                self.selectors.insert(volume.name_any(), selectors)
            }
        };
    }

    /// All that a node must match, for a pod with these claims.
    pub(crate) fn selectors(
        &self,
        namespace: &str,
        claims: &[String],
    ) -> Result<Vec<&Selector>, String> {
        let mut all = Vec::new();
        for claim in claims {
            let volume = self.claims.get(&(namespace.to_owned(), claim.clone()));
            let volume = volume.unwrap_or(&Err("does not exist")).as_ref().map_err(|it| *it);
            let selectors =
                volume.and_then(|it| self.selectors.get(it).ok_or("has lost its volume"));
            all.extend(selectors.map_err(|fault| format!("its volume claim {claim} {fault}"))?);
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_volumes_zone_holds_under_either_name_but_not_on_a_node_that_has_none() {
        let [[zone, former_zone], [region, _]] = ZONE_LABELS;
        let mut volumes = Volumes::default();
        let volume = json!({"metadata": {"name": "disk", "labels": {former_zone: "a__b"}}});
        volumes.note_volume(from_value(volume).unwrap(), false);
        let is_within_reach = |labels| {
            let labels = from_value(labels).unwrap();
            volumes.selectors["disk"].iter().all(|it| it.matches("node", &labels))
        };
        let nodes = [json!({zone: "b"}), json!({former_zone: "a"}), json!({})];
        assert_eq!(nodes.map(is_within_reach), [true; 3]);
        assert_eq!([json!({zone: "c"}), json!({region: "a"})].map(is_within_reach), [false; 2]);
    }
}
