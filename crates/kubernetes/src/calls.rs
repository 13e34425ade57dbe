//! Writes to the API server. Each names its pod's uid, and is safe to repeat.

use std::time::Duration;

use apportion_server::pods::Stop;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Client, Resource};
use serde_json::{Value, json};

use crate::SCHEDULER;
use crate::pod::{Reference, SCHEDULED};

/// The condition of a pod that is evicted for good, by which its Job can tell that from making way.
pub(crate) const STOPPED: &str = "apportion/Stopped";
const LONGEST_CALL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub(crate) pod: Reference,
    pub(crate) verb: Verb,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verb {
    /// To this node.
    Bind(String),
    Evict {
        stop: Stop,
        was_refused: bool,
    },
    /// Sets its condition, unless it has changed since this version: it may have been bound.
    Explain {
        text: String,
        /// An autoscaler should add some for it.
        wants_nodes: bool,
        version: String,
    },
    /// Makes an event.
    Remark {
        reason: Reason,
        text: String,
    },
}

/// The first two are those of Kubernetes's own scheduler, which tools look for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    Scheduled,
    FailedScheduling,
    Evicted,
    EvictionRefused,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    Done,
    /// It did nothing, and would do nothing if it were tried again now.
    Refused(String),
    /// It may or may not have been done, or the pod has changed.
    Unknown(String),
}

fn request(
    Call { pod, verb }: &Call,
) -> Result<http::Request<Vec<u8>>, kube::core::request::Error> {
    let Reference { namespace, name, uid } = pod;
    let pods = Request::new(core::Pod::url_path(&(), Some(namespace)));
    let (plain, now) = (PostParams::default(), Timestamp::now().strftime("%FT%TZ").to_string());
    let bytes = |body: Value| body.to_string().into_bytes();
    match verb {
        Verb::Bind(node) => {
            let body = json!({"metadata": {"name": name, "uid": &**uid}, "target": {"kind": "Node", "name": node}});
            pods.create_subresource("binding", name, &plain, bytes(body))
        }
        Verb::Evict { stop, .. } => {
            let options = json!({"gracePeriodSeconds": stop.within.as_secs(), "preconditions": {"uid": &**uid}});
            let body = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options});
            pods.create_subresource("eviction", name, &plain, bytes(body))
        }
        Verb::Explain { text, wants_nodes, version } => {
            let reason = if *wants_nodes { "Unschedulable" } else { "Waiting" };
            let condition = json!({"type": SCHEDULED, "status": "False", "reason": reason, "message": text, "lastTransitionTime": now});
            set_condition(pod, condition, Some(version))
        }
        Verb::Remark { reason, text } => {
            let body = json!({
                "metadata": {"generateName": format!("{SCHEDULER}-")},
                "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": &**uid},
                "type": if *reason == Reason::Scheduled { "Normal" } else { "Warning" },
                "reason": format!("{reason:?}"),
                "message": text,
                "source": {"component": SCHEDULER},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            });
            Request::new(core::Event::url_path(&(), Some(namespace))).create(&plain, bytes(body))
        }
    }
}

fn set_condition(
    Reference { namespace, name, uid }: &Reference,
    condition: Value,
    version: Option<&str>,
) -> Result<http::Request<Vec<u8>>, kube::core::request::Error> {
    let mut body = json!({"metadata": {"uid": &**uid}, "status": {"conditions": [condition]}});
    if let Some(it) = version {
        body["metadata"]["resourceVersion"] = it.into();
    }
    let pods = Request::new(core::Pod::url_path(&(), Some(namespace)));
    pods.patch_subresource("status", name, &PatchParams::default(), &Patch::Strategic(body))
}

pub(crate) async fn make(client: Client, call: Call) -> (Call, Outcome) {
    let send = async {
        if let Verb::Evict { stop: Stop { is_final: true, .. }, was_refused: false } = call.verb {
            let mark = set_condition(&call.pod, json!({"type": STOPPED, "status": "True"}), None);
            client.request_text(mark.map_err(kube::Error::BuildRequest)?).await?;
        }
        client.request_text(request(&call).map_err(kube::Error::BuildRequest)?).await
    };
    let outcome = match tokio::time::timeout(LONGEST_CALL, send).await {
        Ok(Ok(_)) => Outcome::Done,
        Ok(Err(kube::Error::Api(status))) => match (&call.verb, status.code) {
            // That is how a disruption budget refuses, and how two that cover one pod do.
            (Verb::Evict { .. }, 429 | 500) if status.message.to_lowercase().contains("budget") => {
                Outcome::Refused(status.message)
            }
            (_, 400 | 403 | 422) => Outcome::Refused(status.message),
            _ => Outcome::Unknown(status.message),
        },
        Ok(Err(error)) => Outcome::Unknown(error.to_string()),
        Err(elapsed) => Outcome::Unknown(elapsed.to_string()),
    };
    (call, outcome)
}
