//! Disruption budgets. The API server keeps to them pod by pod, so of a group it could evict some
//! and refuse the rest, which would ruin the group and free none of its room.

use std::collections::BTreeMap;

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;

use crate::pod::Pod;
use crate::rules::Selector;

/// By namespace and name: which pods each covers, and how many of them may go now.
#[derive(Debug, Default)]
pub(crate) struct Budgets(BTreeMap<String, BTreeMap<String, (Selector, usize)>>);

impl Budgets {
    pub(crate) fn note(&mut self, budget: &PodDisruptionBudget, is_gone: bool) {
        let all = self.0.entry(budget.namespace().unwrap_or_default()).or_default();
        let selector =
            budget.spec.as_ref().and_then(|it| it.selector.as_ref()).filter(|_| !is_gone);
        let allowed = budget.status.as_ref().and_then(|it| it.disruptions_allowed).unwrap_or(0);
        match selector {
            Some(it) => {
                all.insert(budget.name_any(), (Selector::of_pods(it), allowed.max(0) as usize))
            }
            None => all.remove(&budget.name_any()),
        };
        self.0.retain(|_, all| !all.is_empty());
    }

    /// The name of one that would not let all of a group's pods go.
    pub(crate) fn in_the_way(&self, pods: &[&Pod]) -> Option<&str> {
        let all = self.0.get(&pods.first()?.reference.namespace)?;
        // The API server refuses a pod that has several, whatever they allow.
        let has_several = |pod: &&Pod| all.values().filter(|it| covers(&it.0, pod)).count() > 1;
        let is_short = |(selector, allowed): &(Selector, usize)| {
            let mut covered = pods.iter().filter(|pod| covers(selector, pod));
            covered.clone().count() > *allowed || covered.any(has_several)
        };
        all.iter().find(|it| is_short(it.1)).map(|it| it.0.as_str())
    }

    /// Counts an eviction at once, since another may be decided before the watch tells of it.
    pub(crate) fn spend(&mut self, pod: &Pod) {
        let all =
            self.0.get_mut(&pod.reference.namespace).into_iter().flat_map(BTreeMap::values_mut);
        for (_, allowed) in all.filter(|it| covers(&it.0, pod)) {
            *allowed = allowed.saturating_sub(1);
        }
    }
}

/// Whether evicting a pod would count against a budget.
fn covers(selector: &Selector, pod: &Pod) -> bool {
    !pod.is_leaving && pod.own().admitted.is_some() && selector.matches("", &pod.own().labels)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde_json::{from_value, json};

    use super::*;

    fn running() -> Pod {
        let spec = json!({"schedulerName": crate::SCHEDULER, "containers": []});
        let pod = json!({"spec": spec, "status": {"startTime": "2030-01-01T00:00:00Z"}});
        from_value::<core::Pod>(pod).unwrap().into()
    }

    fn add(budgets: &mut Budgets, name: &str, allowed: u32) {
        let status = json!({"disruptionsAllowed": allowed});
        let budget =
            json!({"metadata": {"name": name}, "spec": {"selector": {}}, "status": status});
        budgets.note(&from_value(budget).unwrap(), false);
    }

    #[test]
    fn an_eviction_counts_before_the_watch_tells_of_it() {
        let (mut budgets, group) = (Budgets::default(), [&running(), &running()]);
        add(&mut budgets, "two", 2);
        assert_eq!(budgets.in_the_way(&group), None);
        budgets.spend(&running());
        assert_eq!(budgets.in_the_way(&group), Some("two"));
    }

    #[test]
    fn two_budgets_keep_a_pod_whatever_they_allow() {
        let mut budgets = Budgets::default();
        ["first", "second"].into_iter().for_each(|name| add(&mut budgets, name, 9));
        assert_eq!(budgets.in_the_way(&[&running()]), Some("first"));
    }
}
