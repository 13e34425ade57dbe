//! Submitting, watching and controlling jobs.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::site::{Ran, Site, UNTIL_GO, eventually, run, signal};

#[test]
fn a_job_runs_in_the_submitters_directory_and_environment() {
    let site = Site::up("--cpus 2", "");
    let script = r#"pwd; printf '%s\n' "$GREETING" | od -An -tx1; echo $APPORTION_JOB_ID $APPORTION_CPUS >&2"#;
    let mut command = site.shell("submit", "--cpus 1.5", script);
    let id = run(command.env("GREETING", OsStr::from_bytes(b"a=\xff"))).id();
    site.run(&format!("wait {id}")).ok();

    let expected = format!("{}\n 61 3d ff 0a\n{id} 1.5\n", site.work.display());
    assert_eq!(site.read(format!("apportion-{id}.out")), expected);
    assert_eq!(site.run(&format!("logs {id}")).ok(), expected);
    assert_eq!(
        fs::metadata(site.work.join(format!("apportion-{id}.out"))).unwrap().mode() & 0o777,
        0o600
    );
    assert!(site.jobs("").is_empty());
    let row = &site.jobs("--all")[0];
    let fields = ["id", "queue", "app", "state", "attempts", "exit_code", "cpus", "name"];
    assert_eq!(
        json!(fields.map(|field| &row[field])),
        json!([id, "", "default", "succeeded", 1, 0, 1.5, "sh"])
    );
}

#[test]
fn run_streams_the_output_and_returns_the_exit_code() {
    let site = Site::up("--cpus 2", "");
    site.write("apportion-1.out", "left by another server's job\n");
    let ran = run(&mut site.shell("run", "", "echo out; echo err >&2; exit 3"));
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (3, "out\nerr\n", ""));

    let killed = run(&mut site.shell("run", "", "kill -SEGV $$"));
    assert!(killed.code == 128 + 11 && killed.stderr.contains("killed by SIGSEGV"), "{killed:?}");
    assert_eq!(run(&mut site.shell("run", "", "head -c 3000000 /dev/zero")).ok().len(), 3_000_000);
    assert_eq!(
        run(&mut site.shell("run", "--array 1-3", "echo $APPORTION_ARRAY_INDEX")).ok(),
        "1\n2\n3\n"
    );
    run(&mut site.shell("run", "", "rm apportion-$APPORTION_JOB_ID.out; sleep 0.3")).ok();
}

#[test]
fn interrupting_run_cancels_its_job() {
    let site = Site::up("--cpus 2", "");
    let child = site.spawn("run -- sh -c 'echo > started; sleep 300'");
    site.await_line("started");
    signal(child.id(), Signal::SIGINT);
    assert_eq!(Ran::from(child.wait_with_output().unwrap()).code, 130);
    assert_eq!(site.job(1)["state"], "cancelled");
}

#[test]
fn logs_are_followed_from_before_the_start_to_the_end() {
    let site = Site::up("--cpus 2", "");
    // Writing to `/dev/stderr` in this way empties the log first.
    let id = site.submit("--hold", &format!("echo first; {UNTIL_GO}; echo last > /dev/stderr"));
    let mut follower = site.spawn(&format!("logs -f {id}"));
    site.run(&format!("release {id}")).ok();
    let (mut output, mut text) = (BufReader::new(follower.stdout.take().unwrap()), String::new());
    output.read_line(&mut text).unwrap();
    assert_eq!(text, "first\n");
    site.write("go", "");
    output.read_to_string(&mut text).unwrap();
    assert!(text == "first\nlast\n" && follower.wait().unwrap().success());
}

#[test]
fn what_a_job_leaves_behind_may_finish_its_output_but_not_stay() {
    let site = Site::up("--cpus 1", "");
    let script = "sleep 300 & exec > >(while [ -e /proc/$$ ]; do :; done; cat); echo last";
    assert_eq!(site.run(&format!("run -- bash -c '{script}'")).ok(), "last\n");
}

#[test]
fn a_log_cannot_be_one_of_the_keepers_streams() {
    let site = Site::up("--cpus 1", "");
    for stream in ["/dev/stderr", "/proc/self/fd/2"] {
        site.run(&format!("submit --output {stream} -- true")).refused("name a file");
    }
    std::os::unix::fs::symlink("/dev/stderr", site.work.join("link")).unwrap();
    site.await_state(site.submit("--output link", "readlink /proc/self/fd/2 > seen"), "succeeded");
    assert_eq!(site.read("seen"), "/dev/null\n");
}

#[test]
fn a_script_is_copied_when_it_is_submitted() {
    let site = Site::up("--cpus 2", "");
    site.write("job.sh", "#!/bin/sh -e\necho \"original $1 $2\"\n");
    let id = site.run("submit --hold job.sh one --cpus").id();
    site.write("job.sh", "#!/bin/sh\necho edited\n");
    site.run(&format!("release {id}")).ok();
    assert_eq!(site.run(&format!("logs -f {id}")).ok(), "original one --cpus\n");

    site.write("windows.sh", "\u{feff}#!/bin/sh\r\necho saved on Windows\r\n");
    assert_eq!(site.run("run windows.sh").ok(), "saved on Windows\n");
    site.write("bare.sh", "echo no first line\n");
    assert_eq!(site.run("run bare.sh").ok(), "no first line\n");
    assert_eq!(site.run("run echo a program").ok(), "a program\n");
    site.write(
        "again.sh",
        "#!/bin/sh\n[ $# = 1 ] && exec echo found itself\nsh -c 'exec sh \"$0\" once' \"$0\"\n",
    );
    assert_eq!(site.run("run again.sh").ok(), "found itself\n");
    site.write("in-place", "#!/bin/echo\n");
    fs::set_permissions(site.work.join("in-place"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(site.run("run in-place").ok(), "./in-place\n");
    site.write("train.py", "print(1)\n");
    site.run("submit train.py").refused("does not start with a #! line");
    site.run("submit missing.sh").refused("cannot read missing.sh");
}

#[test]
fn a_launch_error_names_its_path() {
    let site = Site::up("--cpus 2", "");
    site.write("bad.sh", "#!/no/such/shell\n");
    site.write("bad.py", "#!/no/such/python\n");
    fs::set_permissions(site.work.join("bad.py"), fs::Permissions::from_mode(0o755)).unwrap();
    let output = site.work.join("no/such/folder/log");
    for (line, cause) in [
        ("-- /no/such/program", "cannot run /no/such/program: No such file".to_owned()),
        ("bad.py", "cannot run ./bad.py with the interpreter that it names".to_owned()),
        ("bad.sh", "cannot run bad.sh with /no/such/shell".to_owned()),
        ("--output no/such/folder/log -- true", format!("cannot open {}", output.display())),
    ] {
        let id = site.run(&format!("submit {line}")).id();
        site.run(&format!("wait {id}")).refused(&cause);
        assert!(site.run(&format!("show {id}")).ok().contains(&cause));
    }
    assert_eq!(site.run("run -- /no/such/program").code, 127);
}

#[test]
fn a_log_that_blocks_stalls_only_its_own_job() {
    let site = Site::up("--cpus 2", "");
    nix::unistd::mkfifo(&site.work.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let blocked = site.submit("--output pipe", "true");
    assert_eq!(site.run("run -- echo others go on").ok(), "others go on\n");
    site.run(&format!("cancel {blocked}")).ok();
    assert_eq!(site.ended(blocked)["state"], "cancelled");
}

#[test]
fn an_array_keeps_to_its_throttle() {
    let site = Site::up("--cpus 8", "");
    let script = format!("echo $APPORTION_ARRAY_ID $APPORTION_ARRAY_INDEX; {UNTIL_GO}");
    let array = site.submit("--array 10-18:2%2 --output %A-%a.log", &script);
    let rows = site.jobs("");
    let column = |name| json!(rows.iter().map(|row| &row[name]).collect::<Vec<_>>());
    assert_eq!(column("id"), json!([2, 3, 4, 5, 6]));
    assert_eq!(column("index"), json!([10, 12, 14, 16, 18]));
    assert_eq!(column("state"), json!(["running", "running", "pending", "pending", "pending"]));
    assert_eq!(rows[4]["reason"], "its array runs at most 2 at a time");

    site.run("cancel 5").ok();
    site.write("go", "");
    site.run(&format!("wait {array}")).refused("job 5 cancelled");
    site.run("wait 2 3 4 6").ok();
    assert_eq!(site.read("1-18.log"), "1 18\n");
    assert_eq!(site.run(&format!("logs {array}")).ok(), "1 10\n1 12\n1 14\n1 18\n");
    assert_eq!(site.job(array)["tasks"]["succeeded"], 4);
    fs::remove_file(site.work.join("1-10.log")).unwrap();
    let rest = site.run(&format!("logs {array}"));
    assert!(
        rest.code == 1 && rest.stdout == "1 12\n1 14\n1 18\n" && rest.stderr.contains("1-10.log")
    );
}

#[test]
fn tasks_that_share_a_log_all_keep_their_lines() {
    let site = Site::up("--cpus 2", "");
    site.run(&format!("wait {}", site.submit("--array 1-20 --output all.log", "echo line"))).ok();
    assert_eq!(site.read("all.log"), "line\n".repeat(20));
    assert_eq!(site.run("logs 1").ok(), "line\n".repeat(20));
    assert_eq!(site.run("run --array 1-3 --output all.log -- echo new").ok(), "new\n".repeat(3));
}

#[test]
fn a_listing_runs_across_pages() {
    let site = Site::up("--cpus 1", "");
    let first = site.submit("--hold --array 1-4500", "true");
    let second = site.submit("--hold", "true");
    site.run("cancel 2001 2002").ok();
    let ids = |options: &str| {
        site.jobs(options).iter().map(|row| row["id"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(ids("--all"), (first + 1..=second).collect::<Vec<_>>());
    assert_eq!(
        ids(""),
        (first + 1..=second).filter(|id| ![2001, 2002].contains(id)).collect::<Vec<_>>()
    );
    assert_eq!(site.run("jobs").ok().lines().count(), 1 + 4499);
    assert_eq!(ids(&second.to_string()), [second]);
    assert!(ids("--user nobody-at-all").is_empty());
}

#[test]
fn a_job_waits_for_those_it_depends_on() {
    let site = Site::up("--cpus 8", "");
    let array = site.submit("--array 1-3", &format!("{UNTIL_GO}; echo task >> order"));
    let failing = site.submit("", &format!("{UNTIL_GO}; exit 1"));
    let next = site.submit(&format!("--after {array}"), "echo next >> order");
    let doomed = site.submit(&format!("--after {array},{failing}"), "echo doomed >> order");
    let in_turn = site.submit(&format!("--after {doomed}"), "echo doomed >> order");
    assert_eq!(site.reason(doomed), "waiting for 2 jobs that it depends on");

    site.write("go", "");
    site.run(&format!("wait {next}")).ok();
    assert_eq!(site.ended(in_turn)["state"], "cancelled");
    assert_eq!(
        site.reason(doomed),
        format!("job {failing}, which it depended on, did not succeed")
    );
    assert_eq!(site.read("order"), "task\ntask\ntask\nnext\n");
    site.run(&format!("run --after {next} --after {} -- true", array + 1)).ok();
    site.run(&format!("submit --after {failing} -- true")).refused("it did not succeed");
}

#[test]
fn cancelling_a_whole_chain_finds_no_link_of_it_ended() {
    let site = Site::up("--cpus 1", "");
    let first = site.submit("--hold", "true");
    let second = site.submit(&format!("--after {first}"), "true");
    let unnamed = site.submit(&format!("--after {second}"), "true");
    let ran = site.run(&format!("cancel {first} {second}"));
    assert_eq!(ran.stderr, "");
    assert_eq!(site.reason(second), site.reason(first));
    assert!(site.reason(unnamed).starts_with(&format!("job {second}, which it depended on")));

    let array = site.submit("--hold --array 1-1", "true");
    assert_eq!(site.run(&format!("cancel {array} {0} {0}", array + 1)).stderr, "");
    assert!(site.run(&format!("cancel {array}")).stderr.contains("had already ended"));
}

#[test]
fn held_jobs_are_passed_over_and_priority_orders_the_rest() {
    let site = Site::up("--cpus 1", "");
    let running = site.submit("", UNTIL_GO);
    let [held, plain, _urgent] =
        [("held", 9), ("plain", 0), ("urgent", 5)].map(|(name, priority)| {
            site.submit(&format!("--priority {priority}"), &format!("echo {name} >> order"))
        });
    site.run(&format!("hold {held}")).ok();
    site.run(&format!("hold {running}")).refused("its state is running");
    assert_eq!(site.reason(held), "held");
    assert!(site.reason(plain).starts_with("waiting for room for 1 CPU"));

    site.write("go", "");
    site.run(&format!("wait {plain}")).ok();
    site.run(&format!("release {held}")).ok();
    site.run(&format!("wait {held}")).ok();
    assert_eq!(site.read("order"), "urgent\nplain\nheld\n");
    assert!(site.run(&format!("cancel {held}")).stderr.contains("had already ended: succeeded"));
}

#[test]
fn a_job_is_warned_before_its_time_limit() {
    let site = Site::up("--cpus 1", "");
    let script =
        "trap 'echo warned' USR1; trap 'echo ended; exit 0' TERM; while :; do sleep 0.1; done 2>&-";
    let ran = run(&mut site.shell("run", "--time 6s --signal USR1@3", script));
    assert!(ran.code == 1 && ran.stderr.contains("reached its time limit of 6s"), "{ran:?}");
    assert_eq!(ran.stdout, "warned\nended\n");
}

#[test]
fn jobs_get_gpus_of_their_own_and_custom_resources() {
    let site = Site::up("--cpus 8 --gpus 3 --gpu-model a100 --resource fpga=1", "");
    let script = |name: &str| format!("echo \"[$CUDA_VISIBLE_DEVICES]\" > {name}; {UNTIL_GO}");
    site.submit("--gpus 2", &script("two"));
    site.submit("--gpus 1 --gpu-model a100", &script("one"));
    site.submit("--resource fpga=1", &script("none"));
    assert_eq!(["two", "one", "none"].map(|name| site.await_line(name)), ["[0,1]", "[2]", "[]"]);
    assert!(site.reason(site.submit("--resource fpga=1", "true")).contains("1 fpga"));
    site.run("submit --gpus 1 --gpu-model t4 -- true")
        .refused("no node has a GPU of the model `t4`");
}

#[test]
fn a_job_on_two_nodes_starts_when_both_are_up() {
    let mut site = Site::up("--cpus 1", "");
    site.run("submit --nodes 2 -- true").refused("only 1 could ever hold");
    site.start("agent --name second --cpus 1 --allow-root");
    eventually("the second node joined", || {
        site.run("policy show --json").json()["capacity"]["cpu"] == 2
    });
    let line = site.stop("agent", Signal::SIGTERM);
    eventually("it left", || site.run("policy show --json").json()["capacity"]["cpu"] == 1);
    let id = site.submit("--nodes 2", "echo $APPORTION_NODES");
    assert_eq!(site.reason(id), "too few nodes with 1 CPU are up");
    assert!(site.run(&format!("why {id}")).ok().contains("(second is unreachable)"));
    site.start(&line);
    assert!(site.run(&format!("logs -f {id}")).ok().trim().split(',').any(|name| name == "second"));
    assert_eq!(site.job(id)["nodes"].as_array().unwrap().len(), 2);
}

#[test]
fn wait_draws_a_bar_only_on_a_terminal() {
    let site = Site::up("--cpus 2", "");
    let id = site.submit("--array 1-4", "true");
    let terminal = nix::pty::openpty(None, None).unwrap();
    let status =
        site.command(&format!("wait {id}")).env("TERM", "xterm").stderr(terminal.slave).status();
    let mut drawn = Vec::new();
    // Reading a terminal whose other end has closed is an error, after all that was written.
    let _ = fs::File::from(terminal.master).read_to_end(&mut drawn);
    assert!(
        status.unwrap().success() && String::from_utf8_lossy(&drawn).contains("4/4 4 succeeded")
    );
    assert_eq!(site.run(&format!("wait {id}")).stderr, "");
}

#[test]
fn text_from_users_cannot_drive_a_terminal() {
    let site = Site::up("--cpus 1", "");
    run(site.command("submit --name").args(["a\x1b[2J", "--", "true"])).refused("may not contain");
    let id = run(site.command("submit --").args(["x\x1b[2J\ny", "\x1b]0;title\x07"])).id();
    let said = [format!("wait {id}"), format!("show {id}"), "jobs --all".to_owned()]
        .map(|line| site.run(&line));
    for Ran { stdout, stderr, .. } in said {
        let text = stdout + &stderr;
        assert!(text.contains("x\\u{1b}[2J") && !text.contains(['\x1b', '\x07']), "{text}");
    }
}

#[test]
fn the_stored_environment_is_erased_when_the_job_ends() {
    let site = Site::up("--cpus 1", "");
    let is_stored = || {
        let files = ["state.db", "state.db-wal", "agent/journal"]
            .map(|name| fs::read(site.state.join(name)).unwrap());
        files.iter().any(|bytes| bytes.windows(12).any(|it| it == b"very-private"))
    };
    let id = run(site.shell("submit", "--hold", "true").env("TOKEN", "very-private")).id();
    assert!(is_stored());
    site.run(&format!("release {id}")).ok();
    eventually("it was erased", || !is_stored());
}

#[test]
fn a_state_folder_may_have_a_long_path() {
    let mut site = Site::new();
    site.state = site.root.path().join("long".repeat(40));
    site.start_up("--cpus 1", "");
    site.run("web --socket").refused("too long for a socket");
    assert_eq!(site.run("run -- echo found").ok(), "found\n");
}
