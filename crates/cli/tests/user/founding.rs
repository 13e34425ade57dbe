//! Four of the five cases under examples/, scaled down and run on a live server. Bob and Jane are in
//! `sharing.rs`.

use serde_json::json;

use crate::site::{Site, UNTIL_GO, eventually};

#[test]
fn seventy_percent_is_of_the_stated_measure() {
    let site = Site::up(
        "--cpus 10 --memory 40GiB",
        "measure = 'memory'\nqueue.etl.max = '70% of cluster'",
    );
    let array = site.submit("--queue etl --memory 3.5GiB --array 1-10", UNTIL_GO);
    assert_eq!(
        (&site.share("etl")["running"], &site.share("etl")["max"]),
        (&json!(8), &json!({ "memory": 28_u64 << 30 }))
    );
    site.run(&format!("cancel {array}")).ok();
    site.run(&format!("wait {array}"));

    site.apply("queue.etl.max = '70% of cluster'");
    let array = site.submit("--queue etl --memory 3.5GiB --array 1-10", UNTIL_GO);
    assert_eq!(site.share("etl")["running"], 7);
    assert!(
        site.reason(array + 10)
            .starts_with("etl holds 7 of its 7 CPUs, which is 70% of the cluster's 10")
    );
    assert!(site.run("policy check policy.toml").ok().contains("7 CPUs, 28GiB of memory"));
}

#[test]
fn priorities_no_history_cycles_by_hand_and_soft_quotas() {
    let groups = ["physics", "chemistry", "biology", "geology"];
    let quotas =
        groups.map(|it| format!("queue.{it} = {{ guarantee = {{ cpu = 2 }}, members = ['*'] }}\n"));
    let policy = "order = 'inverse-usage'\nhistory.half_life = 'off'\ncycle.mode = 'manual'\nreclaim = { after = 0, grace = 0 }\n";
    let site = Site::up("--cpus 8", &(policy.to_owned() + &quotas.concat()));
    site.run("usage set bob --factor 3000").ok();
    for user in ["bob", "jane"] {
        site.submit(&format!("--as {user} --queue physics --array 1-8"), UNTIL_GO);
    }
    assert_eq!(site.share("physics")["running"], 0);
    site.run("cycle run").ok();
    assert_eq!(
        [&site.share("physics/bob")["running"], &site.share("physics/jane")["running"]],
        [2, 6]
    );

    for group in &groups[1..] {
        site.submit(&format!("--as jane --queue {group} --array 1-8"), UNTIL_GO);
    }
    assert_eq!(site.run("cycle run").ok().matches("evict").count(), 6);
    eventually("each group had its quota", || {
        groups.iter().all(|it| site.share(it)["running"] == 2)
    });
}

#[test]
fn a_tenth_reads_a_tenth_at_every_sample() {
    for history in ["half_life = '1s'", "windows = { length = '300ms', count = 4, decay = 0.5 }"] {
        // Each node and its job arrive in one cycle, so that no idle capacity is on record.
        let mut site = Site::new();
        site.write("policy.toml", format!("history.{history}"));
        site.start("server --policy policy.toml");
        site.await_server();
        let reads = |site: &Site, expected: f64| {
            for _ in 0..10 {
                std::thread::sleep(std::time::Duration::from_millis(70));
                let usage = site.share("bob")["usage"].as_f64().unwrap();
                assert!((usage - expected).abs() < 0.001, "{history}: {usage}");
            }
        };
        let add_node = |site: &mut Site, name: &str, id| {
            site.start(&format!(
                "agent --name {name} --label {name} --cpus 10 --memory 10GiB --allow-root"
            ));
            site.await_state(id, "running");
            reads(site, 0.1);
        };
        let ids = ["first", "second"]
            .map(|name| site.submit(&format!("--as bob --constraint '{name}|none'"), UNTIL_GO));
        add_node(&mut site, "first", ids[0]);
        add_node(&mut site, "second", ids[1]);
        site.apply(&format!("history = {{ {history}, base = 'delivered' }}"));
        reads(&site, 1.0);
    }
}

#[test]
fn every_kind_of_maximum_holds() {
    let policy = "queue.physics.max = '40% of cluster'
        queue.'physics/hep'.max = '25% of parent'
        queue.biology.max = { cpu = '50% of cluster', memory = '10% of cluster' }
        queue.teaching.max = { cpu = 3 }
        queue.batch.weight = 2";
    let site = Site::up("--cpus 20 --memory 80GiB", policy);
    let expected = [("physics/hep", 2), ("physics", 8), ("biology", 2), ("teaching", 3)];
    for (queue, running) in expected {
        site.submit(&format!("--queue {queue} --array 1-20"), UNTIL_GO);
        assert_eq!(site.share(queue)["running"], running, "{queue}");
    }
    let drawn = site.run("shares").ok();
    assert!(
        drawn.lines().any(|line| line.starts_with("physics/") && line.contains("────××××××")),
        "{drawn}"
    );
    site.write("bare.toml", "queue.a.max = '50%'\nqueue.'a/b'.max = '50%'");
    let error = site.run("policy apply bare.toml").refused("50% of what?");
    assert!(
        error.contains(r#""50% of parent" is 5 CPUs"#)
            && error.contains(r#""50% of cluster" is 10 CPUs"#),
        "{error}"
    );
}
