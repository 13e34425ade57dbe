//! The part of every node's kubelet: it admits pods that fit, fails those that do not, and lets
//! deleted ones go. Nothing runs.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::Api;
use crate::pods::{is_live, millicpus, text};

/// It stops when this is dropped.
pub(crate) struct Kubelets(#[expect(dead_code, reason = "only its end is heard")] mpsc::Sender<()>);

impl Kubelets {
    pub(crate) fn start(api: &Api) -> Self {
        let (api, (alive, stop)) = (api.clone(), mpsc::channel());
        std::thread::spawn(move || {
            while stop.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                let _ = tend(&api);
            }
        });
        Self(alive)
    }
}

fn tend(api: &Api) -> Result<(), String> {
    let list =
        |kind| api.attempt(&format!("GET {kind}"), &Value::Null).map(|mut it| it["items"].take());
    let (nodes, pods) = (list("nodes")?, list("pods")?);
    let cpus = |node: &Value| text(node, "/status/allocatable/cpu").parse::<i64>().unwrap();
    let nodes = nodes.as_array().into_iter().flatten();
    let mut room: BTreeMap<_, _> =
        nodes.map(|it| (text(it, "/metadata/name"), 1000 * cpus(it))).collect();
    let mut pods: Vec<_> = pods.as_array().into_iter().flatten().collect();
    pods.sort_by_key(|it| it["status"]["phase"] != "Running");
    for pod in pods {
        let Some(room) = room.get_mut(text(pod, "/spec/nodeName")) else { continue };
        let path = format!(
            "namespaces/{}/pods/{}",
            text(pod, "/metadata/namespace"),
            text(pod, "/metadata/name")
        );
        let set = |status| api.attempt(&format!("PATCH {path}/status"), &json!({"status": status}));
        if pod["metadata"]["deletionTimestamp"].is_string() {
            is_live(pod).then(|| set(json!({"phase": "Failed"}))).transpose()?;
            api.attempt(&format!("DELETE {path}?gracePeriodSeconds=0"), &Value::Null)?;
        } else if pod["status"]["phase"] == "Pending" && *room < millicpus(pod) {
            set(json!({"phase": "Failed", "reason": "OutOfcpu"}))?;
        } else if is_live(pod) {
            *room -= millicpus(pod);
            if pod["status"]["phase"] == "Pending" {
                let (ready, now) = (
                    json!([{"type": "Ready", "status": "True"}]),
                    &pod["metadata"]["creationTimestamp"],
                );
                set(json!({"phase": "Running", "startTime": now, "conditions": ready}))?;
            }
        }
    }
    Ok(())
}
