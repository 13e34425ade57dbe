//! Jobs of several nodes, steps within them, and terminals.

use std::fs::File;

use nix::sys::signal::Signal;

use crate::site::cluster::agent;
use crate::site::terminal::Terminal;
use crate::site::{Ran, Site, UNTIL_GO, eventually, is_alive, signal};

fn two_nodes() -> Site {
    let mut site = Site::server("");
    ["one", "two"].into_iter().for_each(|node| site.join(node, "--cpus 2"));
    site
}

#[test]
fn a_job_knows_its_peers_and_runs_steps_on_them() {
    let site = two_nodes();
    let exec = format!("{} exec", site.binary.display());
    let script = format!(
        "echo $APPORTION_NODES; {exec} --all --label -- sh -c 'echo $APPORTION_NODE_RANK $(cat)' | sort; \
         seq 200000 | {exec} --node two -- sort -rn | tail -1; {exec} --all -- sh -c 'exit $((APPORTION_NODE_RANK * 7))'"
    );
    let ran = crate::site::run(&mut site.shell("run", "--nodes 2", &script));
    assert_eq!((ran.code, ran.stdout.as_str()), (7, "one,two\none: 0\ntwo: 1\n1\n"));
    site.run("exec 1 -- true").refused("job 1 is not running");
}

#[test]
fn the_command_starts_only_when_every_node_is_ready_and_nothing_outlives_it() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    let hook = site.write_program("before", &format!("echo > preparing; {UNTIL_GO}"));
    site.join("two", &format!("--cpus 1 --before-job {hook}"));
    let exec = format!("{} exec --node two --", site.binary.display());
    let script =
        format!("echo > began; {exec} sh -c 'setsid sleep 300 > /dev/null 2>&1 & echo $! > pid'");
    let job = site.submit("--nodes 2", &script);
    site.await_line("preparing");
    site.crash_and_restart("server");
    ["one", "two"].into_iter().for_each(|node| drop(site.await_node(node, "up")));
    assert_eq!(site.read("began"), "");
    site.write("go", "");
    assert_eq!(site.ended(job)["state"], "succeeded");
    assert!(!is_alive(site.await_line("pid").parse().unwrap()));
}

#[test]
fn a_step_loses_no_byte_when_the_server_and_its_agent_are_killed() {
    let mut site = two_nodes();
    let job = site.submit("--nodes 2", UNTIL_GO);
    site.await_state(job, "running");
    let script = "for i in $(seq 300); do seq $((i * 1000 - 999)) $((i * 1000)); echo $i > progress; sleep 0.01; done; exit 5";
    let mut command = site.shell("exec", &format!("{job} --node two"), script);
    let step = command.stdout(File::create(site.work.join("output")).unwrap()).spawn().unwrap();
    for victim in ["server", &agent("two"), "server"] {
        let seen = site.read("output").len();
        eventually("the step got further", || {
            site.read("output").len() > seen || site.read("progress") == "300\n"
        });
        site.crash_and_restart(victim);
    }
    assert_eq!(Ran::from(step.wait_with_output().unwrap()).code, 5);
    assert!(site.read("output").lines().map(|line| line.parse::<u32>().unwrap()).eq(1..=300_000));
}

#[test]
fn interrupting_exec_ends_its_step_and_not_the_job() {
    let site = two_nodes();
    let job = site.submit("", UNTIL_GO);
    site.await_state(job, "running");
    site.run(&format!("exec {job} --node two -- true")).refused("does not run on two");
    assert_eq!(site.run(&format!("exec {job} -- no-such-program")).code, 127);
    let step = site.spawn(&format!("exec {job} -- sh -c 'echo > started; exec sleep 300'"));
    site.await_line("started");
    signal(step.id(), Signal::SIGINT);
    assert_eq!(Ran::from(step.wait_with_output().unwrap()).code, 130);
    assert_eq!(site.job(job)["state"], "running");
}

#[test]
fn a_shell_on_a_node_outlasts_its_server_and_a_second_can_enter() {
    let mut site = two_nodes();
    let mut first = Terminal::open(&site, "run --pty");
    first.expect(
        "stty size; tty; echo job=$APPORTION_JOB_ID; echo mine > $APPORTION_SCRATCH/note\n",
        "job=1",
    );
    first.expect("", "31 99\r\n/dev/pts/");
    assert_eq!(site.job(1)["protected"], true);
    first.expect("echo sle''eping; sleep 300\n", "sleeping");
    site.crash_and_restart("server");
    first.expect("\x03", "^C");
    first.expect("echo $((6 * 7))\n", "42");

    let mut second = Terminal::open(&site, "exec 1");
    second.expect("cat $APPORTION_SCRATCH/note\n", "mine");
    assert_eq!(second.leave("exit 3\n"), Some(3));
    assert_eq!(first.leave("exit 9\n"), Some(9));
    site.run("submit --pty").refused("use `apportion run --pty`");
    assert_eq!(site.run("run --pty -- echo quick").ok(), "quick\r\n");
}
