//! `simulate` on logs and on the server's own history.

use serde_json::json;

use crate::site::Site;

/// Bob fills four CPUs twice over, and Jane comes a minute later.
fn site_with_log(jane: &str) -> Site {
    let site = Site::new();
    let bob = "bob,0,3600,1,hep\n".repeat(8);
    site.write("log.csv", format!("user,submit,runtime,cpus,account\n{bob}{jane},60,600,1,art\n"));
    site.write("fifo.toml", "order = 'fifo'");
    site.write("fair.toml", "queue.'physics/hep'.weight = 1");
    site
}

#[test]
fn a_comparison_shows_who_gains_and_loses_by_user_and_queue() {
    let site = site_with_log("jane");
    let line = "simulate log.csv --cpus 4 --policy fifo.toml --compare fair.toml";
    let both = site.run(&format!("{line} --json")).json();
    let jane = |run: &serde_json::Value| run["users"][1]["mean_wait_s"].clone();
    assert_eq!([jane(&both), jane(&both["compared"])], [json!(7140), json!(150)]);
    assert_eq!(both["compared"]["summary"]["light_user_wait_s"], 0);
    assert_eq!(
        (&both["queues"][0]["name"], &both["queues"][0]["jobs"]),
        (&json!("physics/hep"), &json!(8))
    );

    let text = site.run(line).ok();
    let row = |name: &str| text.lines().find(|it| it.starts_with(name)).unwrap();
    assert!(row("jane").ends_with("gains 1h56m") && row("physics/hep").contains("loses"), "{text}");
    assert!(text.contains("the mean wait falls for 1 of 2 users, and rises for 1"), "{text}");
    assert_eq!(site.run(line).ok(), text);
}

#[test]
fn a_policy_gets_no_credit_for_jobs_that_it_refuses() {
    let site = site_with_log("jane");
    site.write("strict.toml", "user.bob.max_waiting = 3");
    let line = "simulate log.csv --cpus 4 --compare strict.toml";
    assert!(site.run(line).ok().contains("of the 4 jobs that both accept"));
    assert_eq!(site.run(&format!("{line} --json")).json()["users"][0]["mean_wait_s"], 0);
    site.run("simulate log.csv --cpus 0.5").refused("no job of the log can run");
}

#[test]
fn names_from_a_log_stay_text_in_a_report_that_needs_nothing_else() {
    let site = site_with_log("=<img src=x>");
    site.run("simulate log.csv --cpus 4 --compare fifo.toml --html r.html --schedule s.csv").ok();
    let page = site.read("r.html");
    assert!(page.contains("=&lt;img src=x&gt;") && !page.contains("<img") && !page.contains("//"));
    assert_eq!(page.matches("<svg").count(), 7);
    assert!(site.read("s.csv").contains(",'=<img src=x>,"));
    site.run("simulate log.csv --cpus 4 --schedule ./log.csv").refused("would be overwritten");
}

#[test]
fn a_server_replays_its_own_history_on_its_own_nodes_or_others() {
    let site = Site::up("--cpus 2", "queue.lab.max_time = '1h'");
    let array = site.submit("--queue lab --cpus 2 --array 1-3", "sleep 0.05");
    site.run(&format!("wait {array}")).ok();
    let held = site.submit("--hold", "true");
    let same = site.run("simulate --history --json").json();
    assert_eq!(
        (&same["queues"][0]["name"], &same["queues"][0]["jobs"]),
        (&json!("lab"), &json!(3))
    );
    let skipped =
        format!("skipped 1 of the log's jobs: it has not ended (the first is job {held})");
    assert_eq!(same["warnings"], json!([skipped]));
    assert!(same["summary"]["max_wait_s"].as_f64().unwrap() > 0.0);
    assert_eq!(site.run("simulate --history --cpus 6 --json").json()["summary"]["max_wait_s"], 0);
}

#[test]
fn yarns_names_for_queues_are_known_and_a_doubtful_log_is_not_passed_over() {
    let site = Site::new();
    site.write("policy.toml", "[queue.'physics/hep']");
    let replay = |rows: &str| {
        site.write("log.csv", format!("user,submit,runtime,cpus,queue,name\n{rows}"));
        site.run("simulate log.csv --cpus 2 --policy policy.toml --compare default --json")
    };
    assert_eq!(
        replay("bob,0,1h,1,root.physics.hep,a\n").json()["queues"][0]["name"],
        "physics/hep"
    );
    assert!(replay("bob,0,1h,1,psychics,a\n").stderr.contains("a queue that the policy lacks"));
    replay("bob,0,1h,1,,\"a\njane,0,1h,1,,b\n").refused("a quote is not closed");
}
