//! Draining, removing and setting aside nodes, and what a node does around its jobs.

use std::path::Path;

use nix::sys::signal::Signal;

use crate::site::cluster::agent;
use crate::site::{Site, UNTIL_GO, eventually, is_alive};

#[test]
fn a_drained_node_finishes_its_jobs_and_takes_no_more_until_resumed() {
    let mut site = Site::server("");
    site.join("one", "--cpus 2");
    let running = site.submit("", UNTIL_GO);
    site.await_state(running, "running");
    site.run("node drain one ghost").refused("no node is named `ghost`");
    site.run("node drain one --reason 'new disk'").ok();
    let waiting = site.submit("", "true");
    site.crash_and_restart("server");
    assert!(site.await_node("one", "draining").ends_with(": new disk"));
    site.run("node remove one").refused("still runs 1 job");

    site.write("go", "");
    site.await_node("one", "drained");
    assert!(site.job(running)["state"] == "succeeded" && site.job(waiting)["state"] == "pending");
    for line in [&format!("why {waiting}"), "submit --dry-run -- true"] {
        assert!(site.run(line).ok().contains("1 down (one is drained)"), "{line}");
    }
    site.run("node resume one").ok();
    site.await_state(waiting, "succeeded");
}

#[test]
fn a_job_that_a_drain_evicts_waits_again_whatever_its_exit_code() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    let job = site.submit("--protect", &format!("trap 'exit 0' TERM; echo > started; {UNTIL_GO}"));
    let dependant = site.submit(&format!("--after {job}"), "true");
    site.await_line("started");
    site.run("node drain one --evict").ok();
    site.await_state(job, "pending");
    assert!(site.outcomes(job)[0].ends_with("drained its node"));

    site.join("two", "--cpus 2");
    site.await_state(job, "running");
    assert_eq!(site.job(dependant)["attempts"], 0);
    site.write("go", "");
    site.await_state(dependant, "succeeded");
}

#[test]
fn the_jobs_of_a_silent_node_run_elsewhere_only_once_it_is_removed() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    let job = site.submit("", &format!("echo $$ > pid-$APPORTION_NODE; {UNTIL_GO}"));
    let first = site.await_line("pid-one").parse().unwrap();
    let line = site.stop(&agent("one"), Signal::SIGKILL);
    site.join("two", "--cpus 1");
    assert!(site.job(job)["attempts"] == 1 && site.reason(job) == "one is out of contact");

    site.run("node remove one --reason dead").ok();
    site.await_line("pid-two");
    assert!(site.outcomes(job)[0] == "one was removed" && site.node("one").is_null());
    site.start(&line);
    site.await_failure(&agent("one"));
    eventually("it stopped what it still ran", || !is_alive(first));

    site.join("one", "--cpus 1");
    site.write("go", "");
    assert_eq!(site.ended(job)["attempts"], 2);
}

#[test]
fn a_node_takes_no_jobs_while_its_health_check_fails() {
    let mut site = Site::new();
    let notices =
        site.write_program("notices", r#"echo "$APPORTION_EVENT $APPORTION_MESSAGE" >> news"#);
    site.start(&format!("server --notice-hook {notices}"));
    site.await_server();
    let check =
        site.write_program("check", "[ ! -e broken ] || { echo /home is not mounted; exit 1; }");
    site.join("one", &format!("--cpus 1 --health-check {check} --check-every 100ms"));
    site.write("broken", "");
    assert!(site.await_node("one", "unhealthy").ends_with("/home is not mounted"));
    assert!(site.await_line("news").starts_with("node one takes no jobs"));
    let doctor = site.run("doctor");
    assert!(doctor.code == 1 && doctor.stdout.contains("/home is not mounted"), "{doctor:?}");
    let job = site.submit("", "true");
    assert_eq!(site.job(job)["state"], "pending");
    std::fs::remove_file(site.work.join("broken")).unwrap();
    site.await_state(job, "succeeded");
}

#[test]
fn one_node_in_ten_that_cannot_launch_is_set_aside_and_comes_back_unaided() {
    let mut site = Site::server("");
    let hook = site.write_program("before", "[ -e mended ] || { echo no disk; exit 1; }");
    site.join("bad", &format!("--cpus 1 --label bad --before-job {hook}"));
    (1..10).for_each(|number| site.join(&format!("good{number}"), "--cpus 1"));
    let array =
        site.submit("--array 1-1000 --output /dev/null", "echo $APPORTION_ARRAY_INDEX >> runs");
    site.run(&format!("wait {array}")).ok();
    assert_eq!(site.read("runs").lines().count(), 1000);
    site.await_log("bad is set aside for 10s");
    let attempts: u64 =
        site.jobs("--all").iter().map(|row| row["attempts"].as_u64().unwrap()).sum();
    assert!((1003..1012).contains(&attempts), "{attempts}");

    site.write("mended", "");
    assert_eq!(site.run("run --constraint bad -- echo back").ok(), "back\n");
}

#[test]
fn a_bad_script_sidelines_no_node() {
    let mut site = Site::server("");
    ["one", "two", "three"].into_iter().for_each(|node| site.join(node, "--cpus 2"));
    site.write("windows.sh", "#!/bin/nowhere\ntrue\n");
    for command in [
        "-- no-such-program",
        "windows.sh",
        "-- ./windows.sh",
        "--output missing/log -- true",
        "--output . -- true",
        "-- false",
    ] {
        let array = site.run(&format!("submit --array 1-20 {command}")).id();
        assert_eq!(site.run(&format!("wait {array}")).code, 1);
    }
    assert!(site.jobs("--all").iter().all(|row| row["state"] == "failed" && row["attempts"] == 1));
    assert!(!site.log().contains("set aside"), "{}", site.log());
}

#[test]
fn hooks_run_around_a_job_whose_scratch_folder_goes_with_it() {
    let mut site = Site::new();
    let before = site.write_program(
        "before",
        "echo before $APPORTION_JOB_ID $SECRET >> hooks; echo staged > $APPORTION_SCRATCH/in",
    );
    let after = site.write_program(
        "after",
        "echo after $APPORTION_RESULT $APPORTION_EXIT_CODE $(cat $APPORTION_SCRATCH/out) >> hooks",
    );
    let notices =
        site.write_program("notices", r#"echo "$APPORTION_RESULT: $APPORTION_MESSAGE" >> news"#);
    site.start_up(
        &format!("--cpus 1 --before-job {before} --after-job {after} --notice-hook {notices}"),
        "",
    );
    let script =
        "cd $APPORTION_SCRATCH; pwd; echo $TMPDIR; cp in out; mkdir -p a/b; chmod 0 a; exit 4";
    let ran = crate::site::run(
        site.shell("run", "--notify --name fit", script).env("SECRET", "x").env_remove("TMPDIR"),
    );
    let (scratch, temporary) = ran.stdout.trim().split_once('\n').unwrap();
    assert!(ran.code == 4 && scratch == temporary && !Path::new(scratch).exists(), "{ran:?}");
    assert_eq!(site.read("hooks"), "before 1\nafter failed 4 staged\n");
    assert_eq!(site.await_line("news"), "failed: job 1 (fit) failed: exited with code 4");

    let array = site.submit("--notify --array 1-3", "true");
    let news =
        format!("succeeded: array {array} (sh) has ended: 3 succeeded, 0 failed, 0 cancelled\n");
    eventually("the array's notice was sent", || site.read("news").ends_with(&news));
    assert_eq!(site.read("news").lines().count(), 2);
    Site::up("--cpus 1", "").run("submit --notify -- true").refused("no --notice-hook");
}

#[test]
fn short_jobs_fill_a_node_up_to_its_maintenance() {
    let mut site = Site::server("");
    site.join("one", "--cpus 4 --label one");
    site.run("maintenance add --in 2h --for 1h --node ghost").refused("no node is named `ghost`");
    site.run("maintenance add --in 2h --for 1h --node one").ok();
    let long = site.submit("--time 3h", "echo $APPORTION_NODE > long");
    site.run("run --time 1h -- true").ok();
    assert!(site.reason(long).contains("maintenance"), "{}", site.reason(long));
    site.join("two", "--cpus 1");
    assert_eq!(site.await_line("long"), "two");
}

#[test]
fn a_user_whom_every_node_fails_is_held_and_told_why_and_sidelines_no_node() {
    let mut site = Site::server("");
    let hook = site.write_program("before", "[ -e mended ] || { echo over quota; exit 1; }");
    ["one", "two"]
        .into_iter()
        .for_each(|node| site.join(node, &format!("--cpus 1 --before-job {hook}")));
    let job = site.submit("", "true");
    eventually("it was held", || {
        site.reason(job).starts_with("held; last time, two could not launch it")
    });
    assert!(site.reason(job).ends_with("over quota"));
    assert!(["one", "two"].iter().all(|node| site.node(node)["state"] == "up"));
    site.write("mended", "");
    site.run(&format!("release {job}")).ok();
    site.await_state(job, "succeeded");
}

#[test]
fn the_time_that_a_hook_takes_is_not_the_jobs() {
    let mut site = Site::new();
    let hook = site.write_program("before", "sleep 3");
    site.start_up(&format!("--cpus 1 --before-job {hook}"), "");
    assert_eq!(site.run("run --time 2s -- echo ran").ok(), "ran\n");
}
