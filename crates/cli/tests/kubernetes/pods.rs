//! Making pods, and looking at them.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::cluster::{Cluster, merge, pod};
use crate::site::{Site, eventually};

pub(crate) fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn is_live(pod: &Value) -> bool {
    ["Pending", "Running"].contains(&text(pod, "/status/phase"))
}

pub(crate) fn millicpus(pod: &Value) -> i64 {
    let stated = text(pod, "/spec/containers/0/resources/requests/cpu");
    stated
        .strip_suffix('m')
        .map_or_else(|| 1000 * stated.parse().unwrap_or(0), |it| it.parse().unwrap())
}

pub(crate) fn labelled(pod: Value, labels: Value) -> Value {
    merge(pod, json!({"metadata": {"labels": labels}}))
}

impl Cluster {
    /// A ReplicaSet of pods of one CPU, with `more` laid over each.
    pub(crate) fn add_replicas(&self, namespace: &str, name: &str, count: u32, more: Value) {
        let template = json!({"metadata": {"labels": {"set": name}}, "spec": pod("", "1")["spec"]});
        let spec = json!({"replicas": count, "selector": {"matchLabels": {"set": name}}, "template": merge(template, more)});
        let line = format!("POST /apis/apps/v1/namespaces/{namespace}/replicasets");
        self.api.call(&line, json!({"metadata": {"name": name}, "spec": spec}));
    }

    /// Those that have room on a node.
    pub(crate) fn placed(&self) -> Vec<Value> {
        self.api.list("pods?fieldSelector=spec.nodeName!%3D").into_iter().filter(is_live).collect()
    }

    /// How many of them have each value there.
    pub(crate) fn count_by(&self, pointer: &str) -> Value {
        json!(self.placed().iter().counts_by(|it| text(it, pointer)))
    }

    #[track_caller]
    pub(crate) fn await_counts(&self, pointer: &str, counts: Value) {
        eventually(&format!("the pods on nodes were {counts}"), || {
            self.count_by(pointer) == counts
        });
    }

    /// On the fullest node.
    pub(crate) fn most_millicpus(&self) -> i64 {
        let placed = self.placed();
        let by_node = placed.iter().map(|it| (text(it, "/spec/nodeName"), millicpus(it)));
        by_node.into_grouping_map().sum().into_values().max().unwrap_or(0)
    }

    pub(crate) fn pod(&self, path: &str) -> Value {
        self.api.call(&format!("GET namespaces/{}", path.replace('/', "/pods/")), Value::Null)
    }

    /// `path` is its namespace and its name.
    #[track_caller]
    pub(crate) fn await_node_of(&self, path: &str) -> String {
        eventually(&format!("{path} was bound"), || self.pod(path)["spec"]["nodeName"].is_string());
        text(&self.pod(path), "/spec/nodeName").to_owned()
    }

    /// Waits until its condition and an event both say that this is why it waits.
    #[track_caller]
    pub(crate) fn await_wait(&self, path: &str, cause: &str) {
        let name = path.split_once('/').unwrap().1;
        let is_it = |event: &Value| {
            event["involvedObject"]["name"] == name && text(event, "/message").contains(cause)
        };
        eventually(&format!("{path} waited since {cause}"), || {
            let pod = self.pod(path);
            assert!(pod["spec"]["nodeName"].is_null(), "{path} was bound, though {cause}");
            text(&pod, "/status/conditions/0/message").contains(cause)
                && self.events("FailedScheduling").iter().any(is_it)
        });
    }

    pub(crate) fn events(&self, reason: &str) -> Vec<Value> {
        self.api.list(&format!("events?fieldSelector=reason%3D{reason}"))
    }

    /// As if its kubelet had already stopped it.
    pub(crate) fn delete_pod(&self, path: &str) {
        self.api.call(
            &format!("DELETE namespaces/{}?gracePeriodSeconds=0", path.replace('/', "/pods/")),
            Value::Null,
        );
    }

    pub(crate) fn end_pod(&self, path: &str, code: i32) {
        let main = json!({"name": "main", "image": "none", "imageID": "", "state": {"terminated": {"exitCode": code}}});
        let status = json!({"phase": if code == 0 { "Succeeded" } else { "Failed" }, "containerStatuses": [main]});
        self.api.call(
            &format!("PATCH namespaces/{}/status", path.replace('/', "/pods/")),
            json!({"status": status}),
        );
    }

    /// Waits until each pod of ours that is on a node has one running job, on that node, and no more run.
    #[track_caller]
    pub(crate) fn await_agreement(&self, site: &Site) {
        eventually("the books agreed with the cluster", || {
            let (placed, jobs) = (self.placed(), site.jobs("--state running"));
            let ours = placed.iter().filter(|it| it["spec"]["schedulerName"] == "apportion");
            let pods: BTreeMap<_, _> =
                ours.map(|it| (text(it, "/metadata/name"), text(it, "/spec/nodeName"))).collect();
            jobs.len() == pods.len()
                && pods == jobs.iter().map(|it| (text(it, "/name"), text(it, "/nodes/0"))).collect()
        });
    }
}

/// The id of the latest job of this pod or group, once there is one.
pub(crate) fn job_of(site: &Site, name: &str) -> u64 {
    let find = || {
        site.jobs("--all")
            .iter()
            .filter(|it| it["name"] == name)
            .filter_map(|it| it["id"].as_u64())
            .max()
    };
    eventually(&format!("{name} had a job"), || find().is_some());
    find().unwrap()
}
