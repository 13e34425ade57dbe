//! A framework that holds its offers until it has one of each node. It then launches tasks which end
//! at once, and acknowledges each update.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::site::Site;
use crate::timing::timed;
use crate::{Times, stand_ins};

const CALL: &str = "POST /api/v1/scheduler";
const JSON: (&str, &str) = ("Content-Type", "application/json");

fn next_event(stream: &mut impl BufRead) -> Value {
    let mut length = String::new();
    stream.read_line(&mut length).expect("the stream goes on");
    let length = length.trim().parse().expect("each event follows its length");
    serde_json::from_reader(stream.take(length)).expect("it is JSON")
}

fn offers(event: &Value) -> impl Iterator<Item = &Value> {
    event["offers"]["offers"].as_array().into_iter().flatten()
}

fn task(number: u64) -> Value {
    let resources = [("cpus", 1), ("mem", 32)];
    json!({
        "name": "task",
        "task_id": {"value": number.to_string()},
        "resources": resources.map(|(name, value)| json!({"name": name, "scalar": {"value": value}})),
        "command": {"shell": false, "value": "true", "arguments": ["true"]},
    })
}

pub(crate) fn measure(tasks: u64) -> Times {
    let site = Site::server("");
    let nodes = tasks / 100;
    stand_ins::start_fleet(&site, nodes, &Arc::default());
    let api = site.api("");
    let subscribe =
        json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": {"name": "wide", "user": ""}}});
    let response = api.send(CALL, &[JSON], &subscribe);
    let stream_id = response.headers()["Mesos-Stream-Id"].to_str().expect("it is text").to_owned();
    let mut stream = BufReader::new(response.into_body().into_reader());
    let id = next_event(&mut stream)["subscribed"]["framework_id"].clone();
    let call = |kind: &str, body: Value| {
        let call = json!({"type": kind, "framework_id": id, kind.to_lowercase(): body});
        assert_eq!(api.send(CALL, &[JSON, ("Mesos-Stream-Id", &stream_id)], &call).status(), 202);
    };
    let (mut held, mut offered) = (Vec::new(), BTreeSet::new());
    let gathering = timed(|| {
        while (offered.len() as u64) < nodes {
            let event = next_event(&mut stream);
            offered.extend(offers(&event).map(|it| it["hostname"].to_string()));
            held.push(event);
        }
    });
    let (mut unlaunched, mut finished) = (0..tasks, 0);
    let running = timed(|| {
        while finished < tasks {
            let event = held.pop().unwrap_or_else(|| next_event(&mut stream));
            for offer in offers(&event) {
                let resources = offer["resources"].as_array().into_iter().flatten();
                let cpus =
                    resources.filter(|it| it["name"] == "cpus").map(|it| &it["scalar"]["value"]);
                let cpus = cpus.filter_map(Value::as_f64).sum::<f64>() as usize;
                let launched = Vec::from_iter(unlaunched.by_ref().take(cpus).map(task));
                let launch = json!({"type": "LAUNCH", "launch": {"task_infos": launched}});
                call("ACCEPT", json!({"offer_ids": [offer["id"]], "operations": [launch]}));
            }
            let status = &event["update"]["status"];
            assert!(status["state"] != "TASK_ERROR" && status["state"] != "TASK_LOST", "{status}");
            if status["uuid"].is_string() {
                let [task, agent, uuid] = ["task_id", "agent_id", "uuid"].map(|it| &status[it]);
                call("ACKNOWLEDGE", json!({"task_id": task, "agent_id": agent, "uuid": uuid}));
                finished += u64::from(status["state"] == "TASK_FINISHED");
            }
        }
    });
    site.abandon();
    vec![("gathering offers", gathering), ("running tasks", running)]
}
