//! The HTTP API. What takes several users, or a browser, is in the top folder `tests`.

use std::io::{BufRead, BufReader, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::site::http::Api;
use crate::site::{Site, UNTIL_GO, eventually};

const NONE: &Value = &Value::Null;

fn submit(site: &Site, api: &Api, mut job: Value) -> u64 {
    job["directory"] = site.work.to_str().into();
    api.ok("POST /v1/jobs", &job)["id"].as_u64().unwrap()
}

#[test]
fn a_job_is_submitted_once_followed_entered_and_awaited() {
    let site = Site::up("--cpus 2", "");
    let api = site.api("");
    let script = format!("echo $GREETING $USER $1; {UNTIL_GO}; echo é; exit 3");
    let job = json!({"script": script, "command": ["greet", "there"], "environment": {"GREETING": "hi", "USER": "u"},
                     "cpus": 0.5, "memory": "64MiB", "time": 600, "directory": site.work});
    for _ in 0..2 {
        let mut answer = api.send("POST /v1/jobs", &[("Idempotency-Key", "once")], &job);
        assert_eq!(answer.body_mut().read_to_string().unwrap(), r#"{"id":1,"notice":null}"#);
    }
    let mut log = BufReader::new(
        api.send("GET /v1/jobs/1/log?follow=true", &[], NONE).into_body().into_reader(),
    );
    let mut text = String::new();
    log.read_line(&mut text).unwrap();
    assert_eq!(text, "hi u there\n");
    let row = api.get("/v1/jobs/1/wait?timeout_s=0");
    assert_eq!(
        json!([row["state"], row["cpus"], row["memory"], row["time_limit_s"]]),
        json!(["running", 0.5, 64 << 20, 600])
    );
    assert!(api.get("/v1/jobs/1/consumption")["memory"].as_u64() > Some(0));

    let exec = |body| api.ok("POST /v1/jobs/1/exec", &body);
    assert_eq!(
        exec(json!({"command": ["sleep", "1000"], "timeout": 0.2}))["exit_code"],
        Value::Null
    );
    let command = ["sh", "-c", "cat; echo $APPORTION_JOB_ID >&2; exit 4"];
    assert_eq!(
        exec(json!({"command": command, "input": "in"})),
        json!({"exit_code": 4, "stdout": "in", "stderr": "1\n"})
    );
    site.write("go", "");
    assert_eq!(api.get("/v1/jobs/1/wait"), site.ended(1));
    log.read_to_string(&mut text).unwrap();
    assert_eq!(text, "hi u there\né\n");
    assert_eq!(
        [api.text("/v1/jobs/1/log?tail=3"), api.text("/v1/jobs/1/log?offset=5")],
        ["é\n", "there\né\n"]
    );
}

/// Reads until the output has `wanted`, or else until the step ends, and returns its exit code then.
fn read_step(api: &Api, step: &str, next: &mut u64, wanted: &str) -> Option<u64> {
    let mut text = String::new();
    loop {
        let answer = api.get(&format!("{step}?from={next}"));
        *next = answer["next"].as_u64().unwrap();
        let bytes = BASE64_STANDARD.decode(answer["stdout"].as_str().unwrap()).unwrap();
        text += &String::from_utf8(bytes).unwrap();
        if !answer["exit_code"].is_null() || (!wanted.is_empty() && text.contains(wanted)) {
            assert!(text.contains(wanted), "{text}");
            return answer["exit_code"].as_u64();
        }
    }
}

#[test]
fn terminals_are_typed_at_resized_and_signalled() {
    let site = Site::up("--cpus 2", "");
    let (api, size) = (site.api(""), json!({"rows": 30, "columns": 100}));
    submit(&site, &api, json!({"command": ["sh"], "terminal": size, "hold": true}));
    let own = "/v1/jobs/1/steps/terminal";
    api.refused(&format!("GET {own}"), NONE, 422, "yet to start");
    api.ok("POST /v1/jobs/1/release", NONE);
    site.await_state(1, "running");
    let started = api.ok("POST /v1/jobs/1/steps", &json!({"command": ["sh"], "terminal": size}));
    let second = format!("/v1/jobs/1/steps/{}", started["step"].as_str().unwrap());
    for (step, last, exit_code) in [(&*second, "exec sleep 1000", 128 + 15), (own, "exit 7", 7)] {
        let (call, mut next) = (|body| api.ok(&format!("POST {step}"), &body), 0);
        let type_in = |number: u64, line: &str| {
            let data = BASE64_STANDARD.encode(format!("{line}\n"));
            call(json!({"input": {"number": number, "data": data}}))
        };
        for _ in 0..2 {
            type_in(0, "count=$((count + 1)); stty size");
        }
        read_step(&api, step, &mut next, "30 100");
        call(json!({"resize": {"rows": 40, "columns": 90}}));
        api.refused(
            &format!("POST {step}"),
            &json!({"input": {"number": 2, "data": ""}}),
            422,
            "too soon",
        );
        type_in(1, "echo $count: $(stty size) $TERM");
        read_step(&api, step, &mut next, "1: 40 90 xterm");
        if step == own {
            type_in(2, last);
        } else {
            type_in(2, &format!("exec sh -c 'echo $((6 * 7)); {last}'"));
            read_step(&api, step, &mut next, "42");
            call(json!({"signal": 15}));
        }
        assert_eq!(read_step(&api, step, &mut next, ""), Some(exit_code));
        api.ok(&format!("DELETE {step}"), NONE);
        api.refused(&format!("GET {step}"), NONE, 422, "gone");
    }
    assert_eq!(api.get("/v1/jobs/1/wait")["exit_code"], 7);
    api.refused("GET /v1/jobs/1/steps/other", NONE, 404, "no step");
}

#[test]
fn a_requeued_job_runs_again_and_a_backup_has_both_attempts() {
    let site = Site::up("--cpus 2", "");
    let api = site.api("");
    submit(
        &site,
        &api,
        json!({"script": format!("trap 'echo signalled' USR1; echo ran; {UNTIL_GO}")}),
    );
    eventually("it runs", || api.text("/v1/jobs/1/log") == "ran\n");
    api.ok("POST /v1/jobs/1/signal", &json!({"signal": 10}));
    eventually("it was signalled", || api.text("/v1/jobs/1/log").contains("signalled"));
    api.ok("POST /v1/job-actions", &json!({"action": "requeue", "ids": [1]}));
    eventually("it runs again", || api.get("/v1/jobs/1")["attempts"] == 2);
    site.write("go", "");
    let row = api.get("/v1/jobs/1/wait");
    assert_eq!(json!([row["state"], row["attempts"]]), json!(["succeeded", 2]));

    let (mut answer, mut other) = (api.send("POST /v1/backups", &[], NONE), Site::new());
    std::fs::write(other.work.join("backup"), answer.body_mut().read_to_vec().unwrap()).unwrap();
    assert_eq!(api.get("/v1/audit")["items"][0]["action"], "took a backup");
    other.run("restore backup").ok();
    other.start("server");
    other.await_server();
    assert_eq!(other.ended(1), row);
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let site = Site::up("--cpus 2", "");
    let api = site.api("");
    for (job, status, cause) in [
        (json!({"command": ["true"], "cpu": 2}), 400, "unknown field `cpu`"),
        (json!({"command": "true"}), 400, "command: invalid type"),
        (json!([]), 400, "JSON object"),
        (json!({}), 422, "the command is empty"),
        (json!({"command": ["true"], "memory": "lots"}), 422, "memory: "),
        (json!({"command": ["true"], "cpus": 3}), 422, "3 CPUs"),
        (json!({"command": ["true"], "environment": {"A=B": ""}}), 422, "environment"),
    ] {
        api.refused("POST /v1/jobs", &job, status, cause);
    }
    api.refused("GET /v1/jobs?status=all", NONE, 400, "unknown field `status`");
    api.refused("GET /v1/jobs/one", NONE, 400, "one");
    api.refused("GET /v1/jobs/1", NONE, 404, "no job 1");
    api.refused("GET /v2", NONE, 404, "openapi.json");
    api.refused("DELETE /v1/jobs", NONE, 405, "other methods");
    assert!(site.jobs("--all").is_empty());
}

#[test]
fn pages_of_any_size_and_direction_add_up_to_the_jobs_that_match() {
    let site = Site::up("--cpus 2", "[queue.a]\n[queue.'a/b']\n[queue.ab]");
    let (api, mut random) = (site.api(""), fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        let array = random.choice([None, None, Some("1-1"), Some("1-7")]).unwrap();
        let job = json!({
            "command": [random.choice(["true", "false"])], "array": array, "hold": true,
            "name": random.choice([None, Some("Été 50%"), Some("a_b"), Some("axb")]),
            "queue": random.choice(["a", "a/b", "ab"]), "as": random.choice(["bob", "jane"]),
        });
        let id = submit(&site, &api, job)
            + array.map_or(0, |it| random.u64(0..=if it == "1-7" { 7 } else { 1 }));
        if let Some(verb) = random.choice([None, Some("cancel"), Some("release")]).unwrap() {
            api.ok(&format!("POST /v1/jobs/{id}/{verb}"), NONE);
            api.get(&format!("/v1/jobs/{id}/wait"));
        }
    }
    let all = site.jobs("--all");
    let text = |row: &Value, key: &str| row[key].as_str().unwrap().to_owned();
    type Test<'a> = &'a dyn Fn(&Value) -> bool;
    let filters: [(&str, Test); 9] = [
        ("state=all", &|_| true),
        ("state=active", &|it| it["state"] == "pending"),
        ("state=failed", &|it| it["state"] == "failed"),
        ("state=ended&user=bob", &|it| it["state"] != "pending" && it["user"] == "bob"),
        ("state=all&queue=a/", &|it| it["queue"] != "ab"),
        ("state=all&search=A_B", &|it| it["name"] == "a_b"),
        ("state=all&search=%25", &|it| text(it, "name").contains('%')),
        ("state=all&search=%C3%A9T%C3%89+jane", &|it| {
            text(it, "name").contains('É') && it["user"] == "jane"
        }),
        ("state=all&search=fals", &|it| it["name"] == "false"),
    ];
    for ((filter, matches), is_whole) in filters.into_iter().cartesian_product([false, true]) {
        let id = |row: &Value| row["array"].as_u64().filter(|_| is_whole).or(row["id"].as_u64());
        let mut expected = all.iter().filter(|it| matches(it)).map(id).dedup().collect_vec();
        assert!(!expected.is_empty(), "{filter}");
        for newest_first in [false, true] {
            for limit in [1, 3, 100] {
                let path = format!(
                    "/v1/jobs?{filter}&whole_arrays={is_whole}&newest_first={newest_first}&limit={limit}"
                );
                assert_eq!(
                    api.all(&path).iter().map(|it| it["id"].as_u64()).collect_vec(),
                    expected,
                    "{path}"
                );
            }
            expected.reverse();
        }
    }
    assert_eq!(
        site.jobs("--state failed,cancelled --search axb").len(),
        all.iter()
            .filter(
                |it| it["name"] == "axb" && ["failed", "cancelled"].contains(&&*text(it, "state"))
            )
            .count()
    );
}

/// Takes so many events, each as its id, kind and job.
fn stream(api: &Api, after: u64, count: usize) -> Vec<Value> {
    let response =
        api.send("GET /v1/events/stream", &[("Last-Event-ID", &after.to_string())], NONE);
    let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
    let events =
        lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    events.take(count).map(|it| json!([it["id"], it["kind"], it["job"]])).collect()
}

#[test]
fn events_resume_across_a_crash_with_none_lost_or_repeated() {
    let mut site = Site::up("--cpus 1", "");
    let api = site.api("");
    let start = api.get("/v1/events")["last"].as_u64().unwrap();
    let (first, second) = (site.submit("", UNTIL_GO), site.submit("--hold", "true"));
    site.crash_and_restart("up");
    site.await_server();
    let api = site.api_with(&api.token);
    site.run(&format!("cancel {second}")).ok();
    site.write("go", "");
    let kinds = [
        ("submitted", first),
        ("started", first),
        ("submitted", second),
        ("cancelled", second),
        ("succeeded", first),
    ];
    let expected = kinds
        .into_iter()
        .zip(start + 1..)
        .map(|((kind, job), id)| json!([id, kind, job]))
        .collect_vec();
    for seen in 0..expected.len() {
        assert_eq!(stream(&api, start + seen as u64, expected.len() - seen), expected[seen..]);
    }
    let last = start + expected.len() as u64;
    assert_eq!(api.get(&format!("/v1/events?after={last}")), json!({"events": [], "last": last}));
    assert_eq!(stream(&api, last + 1000, 1), [json!([last, "gap", null])]);
}

#[test]
fn administrators_do_all_that_the_command_line_does() {
    let mut site = Site::server("");
    let api = site.api("");
    let command =
        api.ok("POST /v1/invitations", &json!({}))["command"].as_str().unwrap().to_owned();
    let options =
        format!("{} --allow-root --cpus 4", command.strip_prefix("apportion agent ").unwrap());
    site.start(&site.agent_line("one", &options));
    site.await_node("one", "up");

    let (text, revision) = (
        "[queue.lab]\nmax = { cpu = '50% of cluster' }\nmembers = ['ME']"
            .replace("ME", api.get("/v1/me")["user"].as_str().unwrap()),
        api.get("/v1/policy")["revision"].clone(),
    );
    assert_eq!(
        api.ok("POST /v1/policy/check", &json!({"text": "\n\nwieght = 1"}))["fault"]["line"],
        3
    );
    assert_eq!(
        api.ok("POST /v1/policy/check", &json!({"text": text}))["limits"]["queues"][0]["max"]["cpu"],
        2
    );
    api.ok("PUT /v1/policy", &json!({"text": text, "replaces": revision}));
    api.refused(
        "PUT /v1/policy",
        &json!({"text": "", "replaces": revision}),
        409,
        "has been changed",
    );
    assert_eq!(site.run("policy show").ok(), text);

    api.ok("POST /v1/cycle", &json!({"action": "pause"}));
    let id = submit(&site, &api, json!({"command": ["true"], "queue": "lab"}));
    api.ok(&format!("PATCH /v1/jobs/{id}"), &json!({"cpus": 2, "time": "1h"}));
    assert_eq!(api.get(&format!("/v1/jobs/{id}/why"))["time_limit_s"], 3600);
    assert_eq!(
        api.ok("POST /v1/cycle", &json!({"action": "run"})),
        json!([{"action": "start", "job": id, "nodes": ["one"]}])
    );
    api.get(&format!("/v1/jobs/{id}/wait"));
    assert_eq!(
        api.ok("POST /v1/simulations", &json!({"since": "1h", "compare": ""}))["compared"]["summary"]
            ["jobs"],
        1
    );
    api.refused("POST /v1/simulations", &json!({"input": "[[jobs]]"}), 422, "no nodes");
    let files = json!({"files": {"fair-scheduler.xml": "<allocations><queue name='x'><weight>3</weight></queue></allocations>"}});
    assert!(api.ok("POST /v1/imports", &files)["policy"].as_str().unwrap().contains("weight = 3"));

    api.ok("POST /v1/usage", &json!({"who": "bob", "factor": 5}));
    api.ok("POST /v1/set-aside", &json!({"queue": "lab", "node": "one", "part": {"cpu": 1}}));
    api.ok("POST /v1/maintenance", &json!({"start": 4e9, "length": "1h"}));
    api.ok(
        "POST /v1/node-actions",
        &json!({"action": "drain", "nodes": ["one"], "reason": "dust"}),
    );
    for (path, command) in [("set-aside", "set-aside list"), ("maintenance", "maintenance list")] {
        let listed = api.all(&format!("/v1/{path}?limit=1"));
        assert_eq!(
            (listed.len(), json!(listed)),
            (1, site.run(&format!("{command} --json")).json())
        );
    }
    assert!(api.all("/v1/usage?limit=1").iter().any(|it| it["who"] == "bob" && it["factor"] == 5));
    assert_eq!(api.all("/v1/nodes?limit=1")[0]["state"], "drained");
    for action in ["drain", "resume", "drain"] {
        api.send(
            "POST /v1/node-actions",
            &[("Idempotency-Key", "same")],
            &json!({"action": action, "nodes": ["one"]}),
        );
    }
    assert_eq!(site.node("one")["state"], "up");
    api.ok("DELETE /v1/set-aside?queue=lab", NONE);
    api.ok("DELETE /v1/maintenance/1", NONE);
    let audit = api.all("/v1/audit?limit=2").into_iter().rev().collect_vec();
    assert_eq!((audit.len(), json!(audit)), (13, site.run("audit --json").json()));
}

#[test]
fn metrics_count_evictions_and_have_a_bounded_number_of_queues() {
    let queues = (0..300).map(|it| format!("[queue.q{it}]\n")).join("");
    let site =
        Site::up("--cpus 2", &format!("reclaim = {{ after = '0s', grace = '1s' }}\n{queues}"));
    let api = site.api("--read-only");
    let hog = site.submit("--as bob --array 1-2", UNTIL_GO);
    site.await_state(hog + 2, "running");
    site.ended(site.submit("--as jane", "true"));
    let lines = [
        "apportion_evictions_total 1.0",
        "apportion_wait_seconds_count 3",
        r#"apportion_jobs_total{state="running"} 4.0"#,
        r#"apportion_queue_held{queue="/",resource="cpu"} 2.0"#,
        r#"apportion_nodes{state="up"} 1.0"#,
    ];
    for line in lines {
        eventually(line, || api.text("/metrics").lines().any(|it| it == line));
    }
    let owner = site.api("");
    for queue in 0..300 {
        submit(
            &site,
            &owner,
            json!({"command": ["true"], "queue": format!("q{queue}"), "hold": true}),
        );
    }
    eventually("the queues were there", || {
        api.get("/v1/overview")["shares"].as_array().unwrap().len() > 900
    });
    assert_eq!(
        api.text("/metrics").lines().filter(|it| it.starts_with("apportion_queue_usage")).count(),
        201
    );
    assert_eq!(api.get("/v1/report?by=")[0]["evictions"], 1);
}

#[test]
fn a_listing_from_the_newest_has_the_last_tasks_of_a_long_array() {
    let site = Site::up("--cpus 1", "");
    site.run("cycle pause").ok();
    let array = site.submit("--array 1-50000", "true");
    let job = site.submit("", "true");
    let page = site.api("").get("/v1/jobs?newest_first=true&limit=1");
    assert_eq!(page["items"][0]["id"], job);
    assert_eq!(page["next"], array + 50_000);
}
