//! A node that says anything at all, to a real server.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use apportion_api::keeper::{AttemptId, Exit, Holding, Notice, Obstacle, Place, Status};
use apportion_api::node::{Arrival, Beat, Condition, FromAgent, GpuReading, NodeInfo, ToAgent};
use apportion_api::{Hello, Role, folder, frame};
use fastrand::Rng;
use serde::Serialize;
use serde_json::Value;

use crate::mutation::{for_each_case, mutate};
use crate::site::Site;

fn arrival() -> Hello {
    let capacity =
        [("cpu", 4000), ("memory", 1 << 30), ("gpu", 2)].map(|it| (it.0.to_owned(), it.1)).into();
    let info = NodeInfo {
        name: "liar".to_owned(),
        capacity,
        labels: ["liar".to_owned()].into(),
        release: apportion_api::RELEASE.to_owned(),
        ..NodeInfo::default()
    };
    Role::Agent(Box::new(Arrival { info, lease_ms: Some(0), ..Arrival::default() })).into()
}

fn messages(attempt: AttemptId) -> [FromAgent; 8] {
    let exit = |status| Exit {
        peak_memory: Some(1),
        cpu_ms: Some(1),
        elapsed_ms: Some(1),
        ..Exit::without_running(status)
    };
    let place = Place { rank: 0, gpus: vec![0] };
    [
        FromAgent::Inventory(vec![Holding { attempt, place, is_over: false }]),
        FromAgent::Notice(Notice::Started(attempt)),
        FromAgent::Notice(Notice::Leased(Some(1))),
        FromAgent::Notice(Notice::Ended(attempt, exit(Status::Signalled(9)))),
        FromAgent::Notice(Notice::Ended(
            attempt,
            exit(Status::NotLaunched(Obstacle::Files, "no".to_owned())),
        )),
        FromAgent::Beat(Beat::default()),
        FromAgent::Condition(Condition { unhealthy: None, gpus: vec![GpuReading::default(); 3] }),
        FromAgent::Renew(vec![4; 32].into()),
    ]
}

/// Keeps a message's form, so that it gets past the decoder.
fn distort(value: &mut Value, random: &mut Rng) {
    match value {
        Value::Number(_) if random.u8(..6) == 0 => {
            *value = [0, 1, 2, i32::MAX as u64, u32::MAX.into(), i64::MAX as u64, u64::MAX]
                [random.usize(..7)]
            .into();
        }
        Value::Array(items) => items.iter_mut().for_each(|it| distort(it, random)),
        Value::Object(fields) => fields.values_mut().for_each(|it| distort(it, random)),
        _ => {}
    }
}

fn send(stream: &mut UnixStream, message: &impl Serialize, random: &mut Rng) {
    let (mut value, mut bytes) = (serde_json::to_value(message).unwrap(), Vec::new());
    distort(&mut value, random);
    frame::write(&mut bytes, &value).unwrap();
    if random.u8(..12) == 0 {
        let body = mutate(&[&bytes[4..]], random);
        bytes = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
    }
    // The server is right to hang up.
    let _ = stream.write_all(&bytes);
}

#[test]
fn no_frame_from_an_agent_ends_the_server() {
    let mut site = Site::up("--cpus 1", "");
    let mut admitted = 0;
    for_each_case(150, |random| {
        let mut stream = folder::connect(&site.state).unwrap();
        stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        send(&mut stream, &arrival(), random);
        let _ = frame::write(&mut stream, &FromAgent::Beat(Beat::default()));
        admitted += u32::from(matches!(frame::read(&mut stream), Ok(ToAgent::Echo { .. })));
        let _ = frame::write(&mut stream, &FromAgent::Inventory(Vec::new()));
        let job = site.run("submit --constraint liar -- true").stdout.trim().parse().unwrap_or(1);
        for _ in 0..6 {
            let message = random.choice(messages(AttemptId { job, number: 1 })).unwrap();
            send(&mut stream, &message, random);
        }
        site.run("nodes").ok();
        drop(stream);
        site.run(&format!("cancel {job}"));
        site.run("node remove liar");
    });
    assert!(admitted > 0);
    // Whatever it stored must not stop the next start either.
    site.crash_and_restart("up");
    site.await_server();
    site.run("node remove liar");
    assert_eq!(site.run("run -- echo well").ok(), "well\n");
}
