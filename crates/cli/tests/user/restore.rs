//! A backup of a running server, restored on another.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::site::cluster::agent;
use crate::site::{Site, UNTIL_GO, eventually, run};

#[test]
fn a_restore_adopts_running_jobs_repeats_none_and_reuses_no_id() {
    let mut site = Site::server("");
    ["one", "two"].into_iter().for_each(|node| site.join(node, "--cpus 2"));
    let script = format!(
        "echo $APPORTION_JOB_ID >> runs; echo > started-$APPORTION_JOB_ID; {UNTIL_GO}; exit 6"
    );
    let lasting = site.submit("", &script);
    let brief =
        site.submit("", "echo $APPORTION_JOB_ID >> runs; until [ -e finish ]; do sleep 0.1; done");
    let follower = site.submit(&format!("--after {brief}"), &script);
    site.await_state(brief, "running");
    site.run("backup copy.db").ok();
    site.run("backup copy.db").refused("never overwritten");

    site.write("finish", "");
    let unknown = site.submit("", &script);
    [lasting, follower, unknown]
        .into_iter()
        .for_each(|job| drop(site.await_line(&format!("started-{job}"))));
    site.run("restore copy.db").refused("a server is already running");
    site.stop("server", Signal::SIGKILL);
    let former = std::mem::replace(&mut site.state, site.root.path().join("elsewhere"));
    site.run("restore copy.db").ok();
    site.start("server");
    site.await_server();

    let new = site.submit("", "true");
    assert!(
        new > unknown && site.reason(new).contains("awaited: one, two"),
        "{}",
        site.reason(new)
    );
    let address = site.invite("").split(' ').nth(1).unwrap().to_owned();
    for node in ["one", "two"] {
        site.stop(&agent(node), Signal::SIGTERM);
        site.start(&site.agent_line(node, &format!("--server {address} --allow-root --cpus 2")));
    }
    site.await_log("every node has reported");
    site.await_state(follower, "running");
    assert!(site.reason(brief).starts_with("held; last time, it ended after the backup"));
    site.await_log("in contact with the server");

    site.write("go", "");
    for job in [lasting, follower] {
        assert!(site.ended(job)["exit_code"] == 6 && site.job(job)["attempts"] == 1);
    }
    site.await_state(new, "succeeded");
    ["one", "two"].into_iter().for_each(|node| drop(site.await_node(node, "up")));
    let mut runs: Vec<u64> = site.read("runs").lines().map(|id| id.parse().unwrap()).collect();
    runs.sort_unstable();
    assert_eq!(runs, [lasting, brief, follower, unknown]);

    // The first server is back, knows nothing of all this, and is not obeyed.
    site.stop("server", Signal::SIGTERM);
    site.start(&format!("server --listen {address} --dir {}", former.display()));
    site.await_log("it has served a later server than this one");
}

#[test]
fn a_restore_starts_no_job_that_may_have_run_and_gives_no_node_its_powers_back() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    ["node trust admins one", "node drain one"]
        .into_iter()
        .for_each(|line| drop(site.run(line).ok()));
    let job = site.submit("--output log", "echo again");
    site.write("log", "from a run since the backup\n");
    site.run("backup copy.db").ok();
    site.stop("server", Signal::SIGTERM);
    std::fs::remove_file(site.state.join("state.db")).unwrap();
    site.run("restore copy.db").ok();
    site.start("server");
    site.await_log(
        "cycles are paused, because jobs that waited in the backup (1) may have run since",
    );
    site.run("node resume one").ok();
    site.await_node("one", "up");
    assert!(site.job(job)["attempts"] == 0 && site.node("one")["trust"] == "users");
    assert!(site.run(&format!("logs {job}")).stderr.contains("work/log is there; it is pending"));
    site.run("cycle resume").ok();
    site.await_state(job, "succeeded");
    assert_eq!(site.read("log"), "from a run since the backup\nagain\n");
}

#[test]
fn a_head_machine_gets_its_jobs_back_only_in_its_own_folder() {
    let mut site = Site::up("--cpus 1", "");
    let job = site.submit("--hold", &format!("echo run >> runs; {UNTIL_GO}"));
    site.run("backup copy.db").ok();
    site.run(&format!("release {job}")).ok();
    site.await_line("runs");
    site.stop("up", Signal::SIGKILL);
    site.run("restore copy.db").refused("state.db* out of that folder");
    site.run("restore runs").refused("is no backup");

    let own = std::mem::replace(&mut site.state, site.root.path().join("elsewhere"));
    site.run("restore copy.db").ok();
    site.start("up --cpus 1");
    site.await_server();
    eventually("the job said what to do", || site.reason(job).contains("use the former folder"));
    assert!(site.run("nodes").ok().contains("use the former folder"));
    site.stop("up", Signal::SIGKILL);

    site.state = own;
    run(Command::new("sh").args(["-c", "mv state.db* .."]).current_dir(&site.state)).ok();
    site.run("restore copy.db").ok();
    site.start("up");
    site.await_server();
    site.await_state(job, "running");
    site.write("go", "");
    site.await_state(job, "succeeded");
    assert_eq!(site.read("runs"), "run\n");
}

#[test]
fn a_login_machine_comes_back_without_its_journal_while_a_restore_awaits_other_nodes() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    site.start(&site.agent_line("login", &site.invite("--login")));
    site.await_node("login", "login");
    site.run("backup copy.db").ok();
    for daemon in [agent("login"), agent("one"), "server".to_owned()] {
        site.stop(&daemon, Signal::SIGTERM);
    }
    std::fs::remove_file(site.state.join("state.db")).unwrap();
    site.run("restore copy.db").ok();
    site.start("server");
    // A copy, since the former keeper may have yet to end.
    let copy = site.folder_of("copy");
    run(Command::new("cp").arg("-aT").arg(site.folder_of("login")).arg(&copy)).ok();
    std::fs::remove_file(copy.join("agent-login/journal")).unwrap();
    site.start(&format!("{} --dir {}", agent("login"), copy.display()));
    site.await_node("login", "login");
}
