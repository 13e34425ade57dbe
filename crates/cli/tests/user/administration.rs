//! What administrators change while the server runs, and that it lasts.

use serde_json::{Value, json};

use crate::site::{Site, UNTIL_GO, eventually};

fn usage(site: &Site, who: &str) -> Value {
    let rows = site.run("usage --json").json();
    rows.as_array().unwrap().iter().find(|row| row["who"] == who).cloned().unwrap_or_default()
}

fn real(site: &Site, who: &str) -> f64 {
    (usage(site, who)["real_priority"].as_f64().unwrap() * 10.0).round() / 10.0
}

fn restart(site: &mut Site) {
    site.crash_and_restart("up");
    site.await_server();
}

#[test]
fn usage_is_set_adjusted_levelled_and_reset_and_all_of_it_lasts_and_is_logged() {
    let mut site = Site::up(
        "--cpus 10",
        "order = 'inverse-usage'\nhistory.half_life = '3000d'\nqos.high = {}",
    );
    for line in [
        "set bob --real 8 --factor 2000",
        "set jane --usage 20%",
        "adjust jane --by 2",
        "adjust bob --times 0.5",
        "set qos:high --usage 30%",
    ] {
        site.run(&format!("usage {line}")).ok();
    }
    restart(&mut site);
    assert_eq!([real(&site, "bob"), real(&site, "jane")], [4.0, 4.0]);
    assert!((usage(&site, "qos:high")["usage"].as_f64().unwrap() - 0.3).abs() < 1e-4);

    site.run("cycle pause").ok();
    site.submit("--as bob --array 1-9", UNTIL_GO);
    site.submit("--as jane --array 1-9", UNTIL_GO);
    site.run("usage set bob --factor 4000").ok();
    site.run("cycle run").ok();
    assert_eq!([&site.share("bob")["running"], &site.share("jane")["running"]], [2, 8]);

    site.run("usage set --all --real 3").ok();
    assert_eq!([real(&site, "bob"), real(&site, "jane")], [3.0, 3.0]);
    site.run("usage reset --all --settings").ok();
    restart(&mut site);
    assert_eq!((real(&site, "bob"), &usage(&site, "bob")["factor"]), (0.5, &json!(1000)));

    let me = site.job(1)["submitter"].clone();
    let acts = site.run("audit --json").json();
    let acts: Vec<_> = acts
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["user"] == me)
        .map(|it| it["action"].as_str().unwrap())
        .collect();
    assert_eq!(acts.len(), 11, "{acts:?}");
    assert_eq!(acts[1], "for bob, set the real priority to 8, set the factor to 2000");
    assert_eq!(acts[6], "paused cycles");
}

#[test]
fn a_ceiling_holds_and_one_that_is_leased_goes_back() {
    let mut site = Site::up("--cpus 4", "");
    site.run("usage set bob --ceiling 3").ok();
    site.run("usage set bob --ceiling 1 --for 1h").ok();
    restart(&mut site);
    let array = site.submit("--as bob --array 1-4", UNTIL_GO);
    assert_eq!(site.reason(array + 2), "user bob holds 1 of its 1 CPU; the job needs 1");
    site.run("usage set bob --ceiling 1 --for 1s").ok();
    eventually("the lasting ceiling was back", || site.share("bob")["running"] == 3);
    site.run("usage set bob --ceiling none").ok();
    assert_eq!(site.share("bob")["running"], 4);

    for (line, cause) in [
        ("set bob --floor 3 --ceiling 2", "above the ceiling"),
        ("set bob --factor 0.5", "from 1 to"),
        ("set bob --usage 150%", "more than 100%"),
        ("set bob --usage 10", "write a percentage"),
        ("set queue:none --usage 1%", "there is no queue `none`"),
        ("set bob --real 1 --for 1h", "a lease is for"),
        ("set group:staff --factor 2", "name the user alone"),
        ("set bob", "name what to set"),
    ] {
        site.run(&format!("usage {line}")).refused(cause);
    }
    assert_eq!(usage(&site, "bob")["floor"], Value::Null);
}

#[test]
fn part_of_a_node_is_set_aside_and_given_back_while_the_server_runs() {
    let mut site = Site::up("--cpus 4", "queue.lab.members = ['jane']\nqueue.open = {}");
    let node = site.ended(site.submit("", "true"))["nodes"][0].as_str().unwrap().to_owned();
    site.run(&format!("set-aside add lab {node} --cpus 5")).refused("has only 4 CPUs");
    site.run(&format!("set-aside add open {node}")).refused("has no `members`");
    site.run("set-aside add lab nowhere").refused("no node that is up is named `nowhere`");
    site.run(&format!("set-aside add lab {node} --cpus 3")).ok();
    restart(&mut site);
    assert_eq!(site.run("set-aside list --json").json()[0]["part"], json!({ "cpu": 3 }));

    let bobs = site.submit("--as bob --array 1-4", UNTIL_GO);
    site.submit("--as jane --cpus 2", UNTIL_GO);
    assert_eq!([&site.share("bob")["running"], &site.share("lab")["running"]], [1, 1]);
    assert!(site.run(&format!("why {bobs}")).ok().contains("set aside for queue lab"));
    site.run("set-aside remove lab").ok();
    assert_eq!(site.share("bob")["running"], 2);
    site.run("set-aside remove lab").refused("no command has set that aside");
}

#[test]
fn a_misspelt_key_or_half_a_file_leaves_the_policy_and_the_jobs_alone() {
    let policy = "[queue.lab]\nmax = { cpu = 1 }\n\n[queue.other]\nmembers = ['jane', 'bob']\n";
    let site = Site::up("--cpus 2", policy);
    site.submit("--queue lab --array 1-2", UNTIL_GO);
    let states = || {
        site.jobs("")
            .iter()
            .map(|it| json!([it["state"], it["attempts"], it["reason"]]))
            .collect::<Vec<_>>()
    };
    let before = states();
    for (text, line) in [
        (policy.replace("max", "mxa"), "new.toml:2"),
        (policy[..policy.len() - 9].to_owned(), "new.toml:5"),
    ] {
        site.write("new.toml", text);
        site.run("policy apply new.toml").refused(line);
        assert_eq!((site.run("policy show").ok().as_str(), states()), (policy, before.clone()));
    }
}

#[test]
fn a_queue_that_is_removed_and_put_back_across_a_restart_loses_nothing() {
    let policy = "history.half_life = '3000d'\nqueue.lab.weight = 3\n";
    let mut site = Site::new();
    site.start("up --cpus 2");
    site.await_server();
    site.apply(policy);
    let array = site.submit("--as bob --queue lab --array 1-4", UNTIL_GO);
    site.run("usage set lab/bob --usage 40%").ok();
    assert!(site.apply("history.half_life = '3000d'").contains("queue lab is gone"));
    site.run("submit --queue lab -- true").refused("there is no queue `lab`");
    restart(&mut site);
    site.apply(policy);

    let lab = site.share("lab");
    assert_eq!(json!([lab["weight"], lab["running"], lab["waiting"]]), json!([3, 2, 2]));
    assert!((lab["usage"].as_f64().unwrap() - 0.4).abs() < 1e-4, "{lab}");
    site.write("go", "");
    site.run(&format!("wait {array}")).ok();
    assert!(site.jobs("--all").iter().all(|job| job["attempts"] == 1));
}

#[test]
fn a_policy_is_resolved_for_a_stated_cluster() {
    let site = Site::new();
    let policy = "queue.a = { guarantee = '75%', members = ['*'], each_user.max = { cpu = '10% of cluster' } }
        queue.b = { guarantee = { cpu = 500 }, members = ['*'] }
        queue.'a/*'.max = '50% of parent'
        user.'*'.soft_max = '5%'";
    site.write("lab.toml", policy);
    let checked =
        site.run("policy check lab.toml --nodes 100 --cpus 10 --memory 1GiB --json").json();
    assert_eq!(checked["queues"][0]["guarantee"], json!({ "cpu": 600, "memory": 75_u64 << 30 }));
    assert_eq!(
        (&checked["queues"][1]["path"], &checked["queues"][1]["max"]["cpu"]),
        (&json!("a/*"), &json!(500))
    );
    assert_eq!(
        checked["other_limits"][0],
        json!({ "of": "queue a", "key": "each_user.max", "amounts": { "cpu": 100 } })
    );
    assert!(checked["warnings"][0].as_str().unwrap().starts_with("guarantees add up to 1250 CPUs"));
    site.write("site.toml", "nodes = [{ count = 2, cpu = 1000 }]");
    assert!(site.run("policy check lab.toml --cluster site.toml").ok().contains("1500 CPUs"));
}

#[test]
fn settings_that_undo_each_other_are_warned_of() {
    let site = Site::new();
    let policy = "unmeasured = ['cpu', 'memory']\nqos = { a.default = true, b.default = true }\n\
                  queue.'lab/hep'.default_time = '5h'\n[queue.lab]\nmembers = ['*']\n\
                  guarantee = '70% of cluster'\nmax = { cpu = 10 }\nmax_time = '1h'";
    site.write("policy.toml", policy);
    let warnings =
        site.run("policy check policy.toml --cpus 100 --memory 1TiB --json").json()["warnings"]
            .take();
    let expected = [
        "the guarantee of lab is cut to its maximum, 10 CPUs",
        "`unmeasured` leaves nothing to measure, so it has no effect",
        "the default_time of lab/hep is cut to the max_time of lab",
        "qos a is everyone's default, so b is nobody's",
    ];
    assert_eq!(warnings, serde_json::json!(expected));
}
