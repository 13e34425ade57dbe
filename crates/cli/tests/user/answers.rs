//! `why`, dry runs, `update`, and whether a job is on borrowed share.

use serde_json::{Value, json};

use crate::site::{Site, UNTIL_GO};

fn kinds(why: &Value) -> Vec<&str> {
    why["blockers"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

/// Runs the commands that `why` suggests.
fn follow_advice(site: &Site, id: u64) {
    let advice = site.run(&format!("why {id}")).ok();
    let commands: Vec<_> =
        advice.lines().filter_map(|line| line.trim().strip_prefix("apportion ")).collect();
    assert!(!commands.is_empty(), "{advice}");
    commands.into_iter().for_each(|command| drop(site.run(command).ok()));
}

#[test]
fn why_names_every_blocker_and_its_advice_starts_the_job() {
    let policy = "queue.lab.max = { cpu = 8 }\nqueue.'lab/hep'.max = { cpu = '50% of parent' }\n\
                  user.bob.max = { cpu = 5 }\nresources.matlab = 1";
    let site = Site::up("--cpus 10", policy);
    let running = site.submit("--as bob --queue lab/hep --cpus 3 --resource matlab=1", UNTIL_GO);
    let id = site
        .submit(&format!("--as bob --queue lab/hep --cpus 4 --hold --after {running}"), UNTIL_GO);
    let why = site.why(id);
    assert_eq!(kinds(&why), ["held", "dependency", "max", "limit"]);
    assert_eq!(
        why["blockers"][2]["text"],
        "lab/hep holds 3 of its 4 CPUs, which is 50% of its parent's 8; the job needs 4"
    );
    assert_eq!(
        (&why["options"], &why["forecast"]),
        (&json!(["--no-after", "--cpus 1"]), &Value::Null)
    );
    follow_advice(&site, id);
    assert_eq!((&site.job(id)["state"], &site.job(id)["cpus"]), (&json!("running"), &json!(1)));
    assert_eq!(
        site.run(&format!("why {id}")).ok(),
        format!("Job {id} does not wait: its state is running.\n")
    );

    let licensed = site.why(site.submit("--resource matlab=1", "true"));
    assert_eq!(
        licensed["blockers"][0]["text"],
        "1 of the cluster's 1 matlab are in use, and the job needs 1"
    );
    assert_eq!(
        licensed["changes"],
        json!(["an administrator raises the cluster's count to 2 matlab"])
    );

    let array = site.submit("--array 1-3%1", UNTIL_GO);
    assert_eq!(
        (kinds(&site.why(array)), &site.why(array)["job"]),
        (vec!["throttle"], &json!(array + 2))
    );
    follow_advice(&site, array);
    assert_eq!(site.job(array)["tasks"]["running"], 2);
    site.run("why 999").refused("there is no job 999");
}

#[test]
fn healthy_busy_gpus_are_said_to_be_so_with_the_jobs_ahead_and_a_start() {
    let site = Site::up("--cpus 8 --gpus 2", "");
    site.submit("--gpus 1 --time 1h --array 1-5", UNTIL_GO);
    let id = site.submit("--gpus 1 --time 1h", "true");
    let why = site.why(id);
    let text = why["blockers"][0]["text"].as_str().unwrap();
    assert!(
        kinds(&why) == ["room"] && text.contains("is up") && text.contains("2 of 2 GPUs"),
        "{why}"
    );
    // Two run, two follow them, and it starts beside the fifth.
    let hours = why["forecast"]["in_s"].as_f64().unwrap() / 3600.0;
    assert!(why["jobs_ahead"] == 3 && (1.9..=2.01).contains(&hours), "{why}");
    assert!(why["changes"][0].as_str().unwrap().starts_with("1 GPU more must come free"), "{why}");
}

#[test]
fn a_job_that_would_run_into_maintenance_is_told_a_limit_that_fits() {
    let mut site = Site::up("--cpus 2", "");
    site.run("maintenance add --in 96h --for 4h --reason 'new switch'").ok();
    site.crash_and_restart("up");
    site.await_server();
    let submitted = crate::site::run(&mut site.shell("submit", "--time 240h", UNTIL_GO));
    assert!(submitted.stderr.contains("a time limit of 3d23h fits"), "{submitted:?}");
    let id = submitted.id();
    let hours = site.why(id)["forecast"]["in_s"].as_f64().unwrap() / 3600.0;
    assert!((99.9..=100.0).contains(&hours) && site.why(id)["options"] == json!(["--time 3d23h"]));
    follow_advice(&site, id);
    assert_eq!(site.job(id)["state"], "running");

    let long = site.submit("--time 240h", UNTIL_GO);
    assert_eq!(site.run("maintenance list --json").json()[0]["reason"], "new switch");
    site.run("maintenance remove 1").ok();
    assert_eq!(site.job(long)["state"], "running");
    site.run("maintenance remove 1").refused("there is no maintenance 1");
    site.run("maintenance add --at '2001-01-01 08:00' --for 1h").refused("would already be over");
}

#[test]
fn a_dry_run_changes_nothing_and_agrees_with_the_submission() {
    let site = Site::up("--cpus 16 --gpus 8", "user.'*' = { max_waiting = 2, max_time = '2h' }");
    for options in
        ["--gpus 9", "--time 3h", "--queue none", "--gpus 6", "--gpus 6", "--hold", "--gpus 6"]
    {
        let before = site.jobs("--all").len();
        let dry = crate::site::run(&mut site.shell(
            "submit",
            &format!("--dry-run --json {options}"),
            UNTIL_GO,
        ));
        assert_eq!(site.jobs("--all").len(), before);
        let real = crate::site::run(&mut site.shell("submit", options, UNTIL_GO));
        assert_eq!((dry.code, &dry.stderr), (real.code, &real.stderr), "{options}");
        if real.code == 0 {
            let (dry, id) = (dry.json(), real.id());
            let real = site.why(id);
            assert_eq!(
                (kinds(&dry), &dry["job"], &dry["time_limit_s"]),
                (kinds(&real), &json!(id), &json!(7200))
            );
            assert_eq!(kinds(&dry).is_empty(), real["state"] == "running");
        }
    }
    assert_eq!(site.jobs("--all").len(), 3);
    site.run("submit --dry-run --gpus 9 -- true").refused("has 16 CPUs, 8 GPUs");
}

#[test]
fn an_update_is_checked_kept_and_leaves_started_tasks_as_they_were() {
    let mut site = Site::up("--cpus 4", "queue.small.max_job = { cpu = 1 }");
    let array =
        site.submit("--cpus 3 --array 1-3", &format!("echo $APPORTION_CPUS >> cpus; {UNTIL_GO}"));
    site.await_line("cpus");
    for (options, cause) in [
        ("--cpus 5", "no node could ever hold"),
        ("--queue small --cpus 1", "while its tasks run"),
        ("--queue smal", "did you mean `small`?"),
        ("--time 0", "more than 0"),
        ("", "name what to change"),
    ] {
        site.run(&format!("update {array} {options}")).refused(cause);
    }
    site.run(&format!("update {} --cpus 1", array + 2)).refused(&format!("update array {array}"));
    site.run(&format!("update {array} --cpus 1 --name thin")).ok();
    let cpus = |site: &Site| {
        site.jobs("").iter().map(|it| json!([it["state"], it["cpus"]])).collect::<Vec<_>>()
    };
    let expected = [json!(["running", 3]), json!(["running", 1]), json!(["pending", 1])];
    assert_eq!(cpus(&site), expected);
    site.crash_and_restart("up");
    site.await_server();
    assert_eq!(
        (cpus(&site), &site.run("shares --json").json()[1]["held"]["cpu"]),
        (expected.to_vec(), &json!(4))
    );

    let moved = site.submit("--cpus 2", "true");
    site.run(&format!("update {moved} --queue small"))
        .refused("one job of queue small may have at most 1 CPU");
    site.run(&format!("update {moved} --queue small --cpus 1")).ok();
    site.write("go", "");
    site.run(&format!("wait {array} {moved}")).ok();
    assert_eq!(
        (site.read("cpus").as_str(), &site.job(moved)["queue"]),
        ("3\n1\n1\n", &json!("small"))
    );
    site.run(&format!("update {moved} --cpus 1")).refused("has ended");
}

#[test]
fn show_says_what_is_borrowed_and_a_preview_what_a_policy_would_evict() {
    let site = Site::up("--cpus 4", "reclaim.after = 'never'");
    let bobs = site.submit("--as bob --array 1-4", UNTIL_GO);
    let tenures =
        || [1, 2, 3, 4].map(|task| site.job(bobs + task)["tenure"].as_str().unwrap().to_owned());
    assert_eq!(tenures(), ["own"; 4]);
    site.submit("--as jane --array 1-4", UNTIL_GO);
    assert_eq!(tenures(), ["own", "own", "borrowed", "borrowed"]);
    assert!(
        site.run(&format!("show {}", bobs + 4)).ok().contains("borrowed: beyond its owner's due")
    );

    site.write("new.toml", "user.jane.weight = 3");
    let preview = site.run("policy apply --dry-run --json new.toml").json();
    let dues: Vec<_> = preview["dues"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["path"], it["before"]["cpu"], it["after"]["cpu"]]))
        .collect();
    assert_eq!(dues, [json!(["bob", 2, 1]), json!(["jane", 2, 3])]);
    let victims: Vec<_> = preview["evictions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["job"].as_u64().unwrap())
        .collect();
    assert_eq!(victims, [bobs + 4, bobs + 3, bobs + 2]);
    assert!(site.run("policy apply --dry-run new.toml").ok().contains("3 jobs would be evicted"));
    assert_eq!(
        (site.run("policy show").ok().as_str(), &site.share("bob")["running"]),
        ("reclaim.after = 'never'", &json!(4))
    );
}

#[test]
fn between_cycles_a_job_is_told_what_the_next_one_would_leave_in_its_way() {
    let site = Site::up("--cpus 8", "cycle.mode = 'manual'");
    let [first, second] = [(); 2].map(|()| site.submit("--cpus 8", UNTIL_GO));
    assert_eq!(kinds(&site.why(first)), ["next_cycle"]);
    assert_eq!(kinds(&site.why(second)), ["room", "next_cycle"]);
    assert_eq!(site.why(second)["jobs_ahead"], 1);
}

#[test]
fn a_time_limit_that_the_policy_gave_goes_with_its_cause() {
    let site = Site::up("--cpus 1", "qos.short.max_time = '10m'");
    let id = site.submit("--hold", "true");
    site.run(&format!("update {id} --qos short")).ok();
    assert_eq!(site.job(id)["time_limit_s"], 600);
    site.run(&format!("update {id} --qos=")).ok();
    assert_eq!(site.job(id)["time_limit_s"], Value::Null);
}

#[test]
fn a_policy_that_strands_waiting_jobs_says_so() {
    let site = Site::up("--cpus 4 --gpus 2", "[queue.lab]");
    site.run("cycle pause").ok();
    site.submit("--queue lab --gpus 1 --time 1h --array 1-2", "true");
    site.submit("--queue lab --gpus 2 --hold", "true");
    site.submit("--queue lab --time 1h", "true");
    let tighter = "[queue.lab]\nmax = '40% of cluster'";
    site.write("tighter.toml", tighter);
    for said in [site.run("policy apply --dry-run tighter.toml").stderr, site.apply(tighter)] {
        assert!(
            said.contains("3 waiting jobs can never start") && said.contains("0 GPUs"),
            "{said}"
        );
    }
    let at_submission = "[queue.lab]\nmax_time = '1m'\nmax_job = { gpu = 0 }";
    assert_eq!(site.apply(at_submission), "the policy is in force\n");
}
