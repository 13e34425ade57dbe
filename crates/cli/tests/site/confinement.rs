//! What must hold however jobs are confined. Each suite runs these under the means that it has.

use std::fs;

use nix::sys::signal::Signal;

use crate::site::{Site, UNTIL_GO, eventually, is_alive, signal};

pub(crate) const POLICY: &str = "reclaim.grace = '1s'";

/// Forks twice, leaves its session, drops its environment, and ignores every polite signal.
fn escape(name: &str) -> String {
    let daemon = format!("trap \"\" TERM INT HUP; echo \\$\\$ > {name}; sleep 300");
    format!(
        "(setsid env -i /bin/sh -c \"{}\" &); until [ -s {name} ]; do sleep 0.05; done",
        daemon.replace("\"\"", "''")
    )
}

pub(crate) fn nothing_outlives_its_job(site: &Site) {
    let bystander = site.submit("", &format!("{}; {UNTIL_GO}", escape("bystander")));
    let exits = site.submit("", &escape("exits"));
    let cancelled = site.submit("", &format!("{}; trap '' TERM; sleep 300", escape("cancelled")));
    let pid = |name| site.await_line(name).parse::<i32>().unwrap();
    let pids = ["exits", "cancelled", "bystander"].map(pid);

    assert_eq!(site.ended(exits)["state"], "succeeded");
    assert_eq!(pids.map(is_alive), [false, true, true]);
    site.run(&format!("cancel {cancelled}")).ok();
    assert_eq!(site.ended(cancelled)["state"], "cancelled");
    assert_eq!(pids.map(is_alive), [false, false, true]);
    site.write("go", "");
    assert_eq!(site.ended(bystander)["state"], "succeeded");
    assert_eq!(pids.map(is_alive), [false; 3]);
    fs::remove_file(site.work.join("go")).unwrap();
}

pub(crate) fn limits_hold(site: &Site) {
    let slow = site.submit("--time 1s", "trap '' TERM; sleep 300");
    // `tail` keeps the whole of its one endless line.
    let hog = "head -c 400M /dev/zero | tail -n 1 | sleep 300; sleep 300";
    let greedy = site.submit("--memory 64MiB", hog);
    let modest = site.submit("--memory 256MiB", "head -c 30M /dev/zero | tail -n 1 | wc -c");

    assert_eq!(site.ended(slow)["state"], "failed");
    assert_eq!(site.reason(slow), "reached its time limit of 1s");
    assert_eq!(site.ended(greedy)["state"], "failed");
    let shown = site.run(&format!("show {greedy}")).ok();
    assert!(shown.contains("out of memory: peak") && shown.contains("a limit of 64MiB"), "{shown}");
    let modest = site.ended(modest);
    assert_eq!(modest["state"], "succeeded");
    assert!(modest["history"][0]["peak_memory"].as_u64().unwrap() > 30 << 20, "{modest}");
}

/// The site must offer less memory for each CPU than the job uses here.
pub(crate) fn nothing_is_killed_for_a_limit_that_nobody_set(site: &Site) {
    let id = site.submit("", "head -c 200M /dev/zero | tail -n 1 | { sleep 0.5; wc -c; }");
    let job = site.ended(id);
    assert_eq!(job["state"], "succeeded");
    assert!(job["history"][0]["booked_memory"].as_u64().unwrap() < 200 << 20);
}

pub(crate) fn jobs_are_accounted_for_when_the_keeper_dies(site: &Site) {
    let finishes = site.submit("", &format!("echo $PPID > keeper; echo ran >> runs; {UNTIL_GO}"));
    let cancelled = site.submit("", "echo $$ > cancelled-later; sleep 300");
    let keeper = site.await_line("keeper").parse().unwrap();
    let pid = site.await_line("cancelled-later").parse().unwrap();
    signal(keeper, Signal::SIGKILL);
    eventually("the keeper died", || !is_alive(keeper as i32));

    assert_eq!(site.ended(site.submit("", "true"))["state"], "succeeded");
    assert!(is_alive(pid) && site.job(finishes)["state"] == "running");
    site.run(&format!("cancel {cancelled}")).ok();
    assert!(site.ended(cancelled)["state"] == "cancelled" && !is_alive(pid));
    site.write("go", "");
    assert_eq!(site.ended(finishes)["state"], "failed");
    assert!(site.reason(finishes).contains("exit code was lost"));
    assert_eq!(site.read("runs"), "ran\n");
    fs::remove_file(site.work.join("go")).unwrap();
}

pub(crate) const OPTIONS: &str = "--cpus 8 --memory 1GiB";

pub(crate) fn check_all(site: &Site) {
    nothing_outlives_its_job(site);
    limits_hold(site);
    nothing_is_killed_for_a_limit_that_nobody_set(site);
    jobs_are_accounted_for_when_the_keeper_dies(site);
}
