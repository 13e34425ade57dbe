//! Fair shares, with real processes.

use serde_json::{Value, json};

use crate::site::{Site, UNTIL_GO, eventually};

const QUICK: &str = "[reclaim]\nafter = '1s'\ngrace = '1s'\n";

#[test]
fn borrowed_share_comes_back() {
    let site = Site::up("--cpus 20", QUICK);
    let script = format!("echo attempt $APPORTION_ATTEMPT; {UNTIL_GO}");
    let apps = ["a", "b", "c", "d", "e"];
    let mut arrays =
        apps.map(|app| site.submit(&format!("--as bob --app {app} --array 1-4"), &script)).to_vec();
    assert_eq!(site.share("bob")["running"], 20);
    let bobs: Vec<_> = site.jobs("").iter().map(|row| row["id"].as_u64().unwrap()).collect();
    bobs.iter().for_each(|id| drop(site.await_line(&format!("apportion-{id}.out"))));

    arrays.push(site.submit("--as jane --array 1-20", &script));
    eventually("Jane had her half", || site.share("jane")["running"] == 10);
    let summary = |path: &str| {
        let share = site.share(path);
        json!([share["running"], share["held"]["cpu"], share["due"]["cpu"]])
    };
    assert_eq!(summary("jane/default"), json!([10, 10, 10]));
    assert_eq!(apps.map(|app| summary(&format!("bob/{app}"))), [(); 5].map(|()| json!([2, 2, 2])));

    site.write("go", "");
    site.run(&format!("wait {}", arrays.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")))
        .ok();
    let rows = site.jobs("--all");
    let evicted: Vec<&Value> = rows.iter().filter(|row| row["attempts"] != 1).collect();
    assert_eq!((rows.len(), evicted.len()), (40, 10));
    for id in evicted.iter().map(|row| row["id"].as_u64().unwrap()) {
        assert!(bobs.contains(&id));
        let log = site.run(&format!("logs {id}")).ok();
        assert_eq!(
            log.lines().filter(|line| line.starts_with("attempt")).collect::<Vec<_>>(),
            ["attempt 1", "attempt 2"]
        );
        assert!(site.run(&format!("show {id}")).ok().contains("evicted to return borrowed share"));
    }
}

#[test]
fn a_victim_gets_its_own_signal_and_its_grace_and_runs_again_whatever_its_code() {
    let site = Site::up("--cpus 2", QUICK);
    site.submit("--as bob --protect", UNTIL_GO);
    // The checkpoint is written by a child that outlasts both its parent and the policy's grace.
    let child = format!("(trap 'sleep 2; echo saved; exit' USR2; echo > ready; {UNTIL_GO}) 2>&- &");
    let script = format!("echo start $APPORTION_ATTEMPT; trap 'exit 0' USR2; {child} wait");
    let victim = site.submit("--as bob --signal USR2@90", &script);
    let dependant = site.submit(&format!("--as bob --after {victim}"), "true");
    site.await_line("ready");

    site.run("run --as jane -- true").ok();
    assert_eq!(site.job(dependant)["state"], "pending");
    site.write("go", "");
    site.run(&format!("wait {victim} {dependant}")).ok();
    assert_eq!(site.run(&format!("logs {victim}")).ok(), "start 1\nsaved\nstart 2\n");
}

#[test]
fn a_policy_applies_live_and_is_shown_in_amounts() {
    let site = Site::up("--cpus 10 --memory 100GiB", "");
    let policy = "[queue.physics]\nweight = 2\nguarantee = { cpu = '20% of cluster' }\n\
                  max = '60% of cluster'\nmembers = ['jane']\n\
                  [queue.'physics/hep']\nmax = { cpu = '50% of parent', memory = '512GiB' }\n";
    site.write("lab.toml", policy);
    let queues = &site.run("policy check --json lab.toml").json()["queues"];
    assert_eq!(queues[0]["guarantee"], json!({ "cpu": 2 }));
    assert_eq!(queues[1]["max"], json!({ "cpu": 3, "memory": 60_u64 << 30 }));
    assert!(site.run("policy check lab.toml").ok().contains("3 CPUs, 60GiB of memory"));
    site.write("slip.toml", "admins = ['@no-such-group']");
    assert!(site.run("policy check slip.toml").stderr.contains("no group named `no-such-group`"));
    let strangers = Vec::from_iter((0..1000).map(|it| format!("no-such-user-{it}")));
    site.write("slip.toml", format!("admins = {strangers:?}"));
    let warnings = site.run("policy check slip.toml").stderr;
    assert!(warnings.lines().count() == 21 && warnings.contains("lacks more"), "{warnings}");
    site.run("policy apply lab.toml").ok();
    assert_eq!(site.run("policy show").ok(), policy);

    let array = site.submit("--as jane --array 1-10", UNTIL_GO);
    assert_eq!(site.share("physics/jane/default")["running"], 6);
    assert_eq!(
        site.reason(array + 10),
        "physics holds 6 of its 6 CPUs, which is 60% of the cluster's 10; the job needs 1"
    );
    site.run("submit --queue physics/hep --cpus 4 -- true").refused("may hold at most 3 CPUs");
    site.run("submit --queue hep -- true").refused("did you mean `physics/hep`?");

    site.write("none.toml", "# nothing\n");
    assert!(site.run("policy apply none.toml").stderr.contains("queue physics is gone"));
    assert_eq!(site.share("physics")["running"], 10);
}

#[test]
fn cycles_can_be_paused_previewed_and_run_by_hand() {
    let mut site = Site::up("--cpus 2", "reclaim.after = '0s'");
    site.run("cycle pause").ok();
    site.crash_and_restart("up");
    site.await_server();
    site.submit("--as bob --array 1-2", UNTIL_GO);
    let preview = site.run("cycle run --dry-run").ok();
    assert!(preview.starts_with("start job 2 on ") && site.reason(2) == "scheduling is paused");
    assert_eq!(site.run("cycle run").ok(), preview);

    let claimant = site.submit("--as jane", "true");
    let plan = site.run("cycle run --json").json();
    assert_eq!(plan, json!([{ "action": "evict", "job": 3, "claimant": claimant }]));
    site.run(&format!("wait {claimant}")).ok();
    assert_eq!(site.job(3)["state"], "pending");
    site.run("cycle resume").ok();
    assert_eq!(site.job(3)["state"], "running");
    assert!(
        ["paused cycles", "ran a cycle", "resumed cycles"].iter().all(|it| site.log().contains(it))
    );

    site.write("manual.toml", "cycle.mode = 'manual'");
    site.run("policy apply manual.toml").ok();
    site.write("go", "");
    site.run("wait 1").ok();
    assert_eq!(site.reason(site.submit("", "true")), "waiting for the next cycle (cycle.mode)");
}

#[test]
fn usage_is_measured_against_capacity() {
    let site = Site::up("--cpus 10", "history.half_life = '200ms'");
    site.submit("--as bob", UNTIL_GO);
    eventually("usage read a tenth", || {
        (site.share("bob")["usage"].as_f64().unwrap() - 0.1).abs() < 1e-4
    });
    let drawn = site.run("shares").ok();
    assert!(drawn.lines().any(|line| line.starts_with("bob ") && line.contains("██·")), "{drawn}");
}

#[test]
fn simulate_prints_shares_a_summary_and_a_schedule() {
    let site = Site::new();
    let scenario = "nodes = [{ cpu = 2 }]\nuntil = '1h'\njobs = [\n\
        { user = '=bob,', count = 2, cpu = 1, runtime = '50m' },\n\
        { user = 'jane', at = '1m', cpu = 1, runtime = '30m' }]\n";
    site.write("scenario.toml", scenario);
    let report = site.run("simulate scenario.toml --json --schedule schedule.csv").json();
    assert_eq!(
        (&report["summary"]["jobs"], &report["summary"]["evictions"]),
        (&json!(3), &json!(1))
    );
    assert_eq!(report["shares"][0]["held"], json!({ "cpu": 1, "gpu": 0, "memory": 0 }));
    let expected = "id,user,submit,first_start,start,end,cpus,evictions\n\
        1,\"'=bob,\",0,0,0,3000,1,0\n2,\"'=bob,\",0,0,2010,,1,1\n3,jane,60,210,210,2010,1,0\n";
    assert_eq!(site.read("schedule.csv"), expected);

    site.write("never.toml", "reclaim.after = 'never'");
    assert_eq!(
        site.run("simulate scenario.toml --json --policy never.toml").json()["summary"]["evictions"],
        0
    );
    site.write("scenario.toml", format!("{scenario}expect = [{{ evictions = 2 }}]"));
    let unmet = site.run("simulate scenario.toml");
    assert!(
        unmet.code == 1 && unmet.stderr.contains("evictions should be 2, but is 1"),
        "{unmet:?}"
    );
}

#[test]
fn the_demo_plays_to_the_end_and_leaves_nothing() {
    let site = Site::new();
    let played = crate::site::run(site.command("demo").env("TMPDIR", &site.work)).ok();
    assert!(
        played.contains("██████████▒▒▒▒▒▒▒▒▒▒") && played.contains("40 of 40 jobs succeeded"),
        "{played}"
    );
    assert!(!site.state.exists() && std::fs::read_dir(&site.work).unwrap().next().is_none());
}
