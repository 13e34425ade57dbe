//! What frameworks are sent.

use apportion_engine::MILLICPUS_PER_CPU;
use apportion_front::time;
use apportion_server::framework::{Fate, Notice, Offer, Room, Update};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use itertools::Itertools;
use serde_json::{Value, json};

pub(super) const MEGABYTE: u64 = 1 << 20;
pub(super) const HEARTBEAT: &str = "20\n{\"type\":\"HEARTBEAT\"}";

/// Its length, a line end, and the event on one line with nothing after it.
pub(super) fn record(event: &Value) -> String {
    let text = event.to_string();
    format!("{}\n{text}", text.len())
}

pub(super) fn error(message: &str) -> Value {
    json!({"type": "ERROR", "error": {"message": message}})
}

fn id(value: &str) -> Value {
    json!({ "value": value })
}

/// How to speak to one framework.
pub(super) struct Dialect {
    pub(super) framework: String,
    pub(super) role: String,
    /// Otherwise it knows only `TASK_LOST` for several fates.
    pub(super) knows_partitions: bool,
}

impl Dialect {
    pub(super) fn event(&self, notice: Notice) -> Value {
        match notice {
            Notice::Offers(offers) => {
                json!({"type": "OFFERS", "offers": {"offers": offers.iter().map(|it| self.offer(it)).collect_vec()}})
            }
            Notice::Rescind(offer) => {
                json!({"type": "RESCIND", "rescind": {"offer_id": id(&offer)}})
            }
            Notice::Reclaim(offer, grace) => {
                let mut offer = self.offer(&offer);
                offer["unavailability"] = json!({"start": {"nanoseconds": ((time::now() + grace.as_secs_f64()) * 1e9) as u64}});
                json!({"type": "INVERSE_OFFERS", "inverse_offers": {"inverse_offers": [offer]}})
            }
            Notice::Update(update) => {
                json!({"type": "UPDATE", "update": {"status": self.status(update)}})
            }
            Notice::Error(message) => error(&message),
        }
    }

    fn offer(&self, Offer { id: offer, node, labels, room }: &Offer) -> Value {
        let (Room { millicpus, memory, gpus }, allocation) = (*room, json!({"role": self.role}));
        let amounts = [
            ("cpus", millicpus as f64 / MILLICPUS_PER_CPU as f64),
            ("mem", (memory / MEGABYTE) as f64),
            ("gpus", gpus as f64),
        ];
        let resource = |(name, value)| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}, "role": "*", "allocation_info": allocation});
        let attribute = |label: &String| {
            let (name, value) = label.split_once('=').unwrap_or((label, "true"));
            json!({"name": name, "type": "TEXT", "text": id(value)})
        };
        json!({
            "id": id(offer),
            "framework_id": id(&self.framework),
            "agent_id": id(node),
            "hostname": node,
            "resources": amounts.into_iter().filter(|it| it.1 > 0.0).map(resource).collect_vec(),
            "attributes": labels.iter().map(attribute).collect_vec(),
            "allocation_info": allocation,
        })
    }

    fn status(
        &self,
        Update { task, node, fate, message, receipt, was_asked_for }: Update,
    ) -> Value {
        let or_lost = |state| if self.knows_partitions { state } else { "LOST" };
        let (state, reason) = match fate {
            Fate::Staging => ("STAGING", None),
            Fate::Running => ("RUNNING", None),
            Fate::Finished => ("FINISHED", None),
            Fate::Failed => ("FAILED", None),
            Fate::OutOfTime => ("FAILED", Some("MAX_COMPLETION_TIME_REACHED")),
            Fate::OutOfMemory => ("FAILED", Some("CONTAINER_LIMITATION_MEMORY")),
            Fate::Killed => ("KILLED", None),
            Fate::Preempted => ("KILLED", Some("CONTAINER_PREEMPTED")),
            Fate::Gone => (or_lost("GONE"), Some("AGENT_REMOVED")),
            Fate::Invalid => ("ERROR", Some("TASK_INVALID")),
            Fate::Dropped => (or_lost("DROPPED"), Some("INVALID_OFFERS")),
            Fate::Unknown => (or_lost("UNKNOWN"), None),
        };
        let source = if receipt.is_some() { "SOURCE_EXECUTOR" } else { "SOURCE_MASTER" };
        let mut status = json!({"task_id": id(&task), "state": format!("TASK_{state}"), "source": source, "timestamp": time::now()});
        let optional = [
            ("agent_id", node.as_deref().map(id)),
            ("message", message.map(Value::from)),
            (
                "reason",
                was_asked_for
                    .then_some("RECONCILIATION")
                    .or(reason)
                    .map(|it| format!("REASON_{it}").into()),
            ),
            ("uuid", receipt.map(|it| BASE64_STANDARD.encode(it).into())),
        ];
        optional
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .for_each(|(name, value)| status[name] = value);
        status
    }
}
