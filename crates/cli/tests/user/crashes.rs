//! `kill -9` loses nothing and repeats nothing.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apportion_api::{Client, Command, Failure, Hello, NewJob, Request, Response, folder, frame};
use nix::sys::signal::Signal;

use crate::site::{Ran, Site, UNTIL_GO, eventually, is_alive, signal};

/// Notes that it ran, and exits with a code that depends on its id.
const TASK: &str = "echo $APPORTION_JOB_ID >> runs; sleep 0.0$((APPORTION_JOB_ID % 4)); exit $((APPORTION_JOB_ID % 7))";

/// Runs a thousand jobs, some submitted singly as it goes, while `crash` strikes at random.
fn survive(mut site: Site, mut crash: impl FnMut(&mut Site, &mut fastrand::Rng)) {
    let long = site.submit(
        "",
        &format!("echo $APPORTION_JOB_ID >> runs; {UNTIL_GO}; exit $((APPORTION_JOB_ID % 7))"),
    );
    let array = site.submit("--array 1-850 --output /dev/null", TASK);
    let mut acknowledged: Vec<u64> = [long].into_iter().chain(array + 1..=array + 850).collect();
    let mut submit = site.shell("submit", "--output /dev/null", TASK);
    let (mut random, submitted, mut crashes) =
        (fastrand::Rng::with_seed(1), AtomicBool::new(false), 0);
    let is_answered = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..20_000 {
                let ran = Ran::from(submit.output().unwrap());
                is_answered.fetch_or(ran.code == 0, Ordering::SeqCst);
                acknowledged.extend((ran.code == 0).then(|| ran.id()));
                if acknowledged.len() == 1000 {
                    break;
                }
            }
            submitted.store(true, Ordering::SeqCst);
        });
        while crashes < 2000
            && !(submitted.load(Ordering::SeqCst) && site.read("runs").lines().count() >= 1000)
        {
            std::thread::sleep(Duration::from_millis(random.u64(..150)));
            crash(&mut site, &mut random);
            crashes += 1;
            // A slow server might never get to answer, and its client would then give up.
            if crashes % 10 == 0 {
                eventually("a submission was answered", || {
                    is_answered.swap(false, Ordering::SeqCst) || submitted.load(Ordering::SeqCst)
                });
            }
        }
    });
    site.await_server();
    assert!(crashes >= 10 && site.job(long)["state"] == "running");
    site.write("go", "");
    eventually("every job ended", || site.jobs("").is_empty());

    let mut runs = BTreeMap::<u64, u32>::new();
    site.read("runs").lines().for_each(|id| *runs.entry(id.parse().unwrap()).or_default() += 1);
    assert_eq!(runs, acknowledged.iter().map(|&id| (id, 1)).collect());
    let rows = site.jobs("--all");
    assert_eq!(rows.len(), 1000);
    for row in rows {
        let code = row["id"].as_u64().unwrap() % 7;
        let state = if code == 0 { "succeeded" } else { "failed" };
        assert!(row["exit_code"] == code && row["state"] == state && row["attempts"] == 1, "{row}");
    }
}

#[test]
fn a_thousand_jobs_survive_kills_of_up() {
    survive(Site::up("--cpus 6", ""), |site, _| site.crash_and_restart("up"));
}

#[test]
fn a_thousand_jobs_survive_kills_of_the_server_the_agent_or_both() {
    let mut site = Site::new();
    site.start("server");
    site.await_server();
    site.start("agent --cpus 6 --allow-root");
    survive(site, |site, random| {
        let victims: &[&str] =
            [&["server"][..], &["agent"], &["server", "agent"]][random.usize(..3)];
        let lines: Vec<_> = victims.iter().map(|name| site.stop(name, Signal::SIGKILL)).collect();
        std::thread::sleep(Duration::from_millis(random.u64(..30)));
        lines.iter().for_each(|line| site.start(line));
    });
}

#[test]
fn interrupting_up_leaves_jobs_running_and_says_so() {
    let mut site = Site::up("--cpus 3", "");
    let ends = site.submit("", &format!("echo > started; {UNTIL_GO}; echo > finished; exit 9"));
    let limited = site.submit("--time 2s", "trap 'echo > stopped; exit' TERM; sleep 300 & wait");
    let waiter = site.spawn(&format!("wait {ends}"));
    site.await_line("started");
    let mut follower = site.spawn(
        "run -- sh -c 'echo > following; until [ -e finished ]; do sleep 0.1; done; echo seen'",
    );
    site.await_line("following");
    let line = site.stop("up", Signal::SIGINT);
    assert!(site.log().contains("still running"), "{}", site.log());

    site.write("go", "");
    site.await_line("finished");
    site.await_line("stopped");
    assert!(follower.try_wait().unwrap().is_none());
    site.start(&line);
    assert_eq!(Ran::from(follower.wait_with_output().unwrap()).ok(), "seen\n");
    assert_eq!(Ran::from(waiter.wait_with_output().unwrap()).code, 1);
    assert_eq!(site.ended(ends)["exit_code"], 9);
    assert_eq!(site.ended(limited)["reason"], "reached its time limit of 2s");
}

#[test]
fn the_queue_the_policy_and_usage_come_back_whole() {
    let mut site = Site::up("--cpus 2", "");
    site.write("lab.toml", "[queue.lab]\nmembers = ['jane']\n");
    site.run("policy apply lab.toml").ok();
    site.run("run --as bob --cpus 2 -- sleep 0.2").ok();
    let array = site.submit("--as jane --array 1-6%1", UNTIL_GO);
    let dependant = site.submit(&format!("--after {}", array + 2), "true");
    site.run(&format!("hold {} {}", array + 3, array + 4)).ok();
    site.run(&format!("cancel {}", array + 4)).ok();
    let before = site.jobs("--all");

    for with in [Signal::SIGTERM, Signal::SIGKILL] {
        site.stop("up", with);
        site.start("up --cpus 2");
        site.await_server();
        assert_eq!(site.jobs("--all"), before);
        assert_eq!(site.share("lab/jane")["running"], 1);
        assert!(site.share("bob")["usage"].as_f64().unwrap() > 0.0);
    }
    site.write("go", "");
    site.run(&format!("wait {dependant} {}", array + 6)).ok();
    assert_eq!(site.reason(array + 3), "held");
    assert_eq!(site.submit("", "true"), dependant + 1);
}

#[test]
fn an_eviction_under_way_is_not_repeated_after_a_crash() {
    let mut site = Site::up("--cpus 4", "reclaim = { after = '0s', grace = '5m' }");
    let stubborn = format!("trap '' TERM; echo > ready-$APPORTION_ARRAY_INDEX; {UNTIL_GO}");
    site.submit("--as bob --array 1-4", &stubborn);
    (1..=4).for_each(|index| drop(site.await_line(&format!("ready-{index}"))));
    let claimant = site.submit("--as jane", "true");
    let stopping =
        |site: &Site| site.jobs("--user bob").iter().filter(|row| !row["reason"].is_null()).count();
    eventually("a victim was warned", || stopping(&site) == 1);

    site.crash_and_restart("up");
    site.await_server();
    assert_eq!(
        (stopping(&site), site.reason(claimant).as_str()),
        (1, "room is being freed for it")
    );
    site.write("go", "");
    site.run(&format!("wait 1 {claimant}")).ok();
    assert_eq!(site.jobs("--all").iter().filter(|row| row["attempts"] == 2).count(), 1);
}

#[test]
fn a_job_runs_again_after_its_machine_restarts() {
    let mut site = Site::up("--cpus 1", "");
    let id = site.submit("", "echo attempt $APPORTION_ATTEMPT; [ -e pids ] && exit; echo $PPID $$ > pids; exec sleep 300");
    let pids = site.await_line("pids");
    let line = site.stop("up", Signal::SIGKILL);
    for pid in pids.split(' ').map(|pid| pid.parse().unwrap()) {
        signal(pid, Signal::SIGKILL);
        eventually("it died", || !is_alive(pid as i32));
    }
    // All that tells the keeper of a restart is that the boot in its journal is not this one.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let mut journal = fs::read(site.state.join("agent/journal")).unwrap();
    let position = journal.windows(36).rposition(|it| it == boot.trim().as_bytes()).unwrap();
    journal[position] = b'x';
    fs::write(site.state.join("agent/journal"), journal).unwrap();

    site.start(&line);
    site.await_server();
    assert_eq!(site.ended(id)["history"][0]["outcome"], "its node restarted");
    assert_eq!(site.run(&format!("logs {id}")).ok(), "attempt 1\nattempt 2\n");
}

#[test]
fn a_submission_that_is_sent_twice_makes_one_job() {
    let site = Site::up("--cpus 1", "");
    let command = Command {
        arguments: vec![b"true".to_vec().into()],
        directory: b"/".to_vec().into(),
        ..Command::default()
    };
    let job = NewJob {
        key: [7; 16],
        millicpus: 1000,
        nodes: 1,
        hold: true,
        command,
        ..NewJob::default()
    };
    for _ in 0..2 {
        let answer =
            Client::connect(&site.state).unwrap().call(&Request::Submit(Box::new(job.clone())));
        assert!(matches!(answer, Ok(Response::Submitted { id: 1, .. })), "{answer:?}");
    }
    assert_eq!(site.jobs("--all").len(), 1);
}

#[test]
fn a_submission_whose_answer_is_lost_is_sent_again_and_prints_one_id() {
    let site = Site::up("--cpus 1", "");
    let listener = std::os::unix::net::UnixListener::bind(site.work.join("socket")).unwrap();
    let client = site.spawn("submit --dir . --hold -- true");
    for is_answered in [false, true] {
        let (mut near, mut far) =
            (listener.accept().unwrap().0, folder::connect(&site.state).unwrap());
        frame::write(&mut far, &frame::read::<Hello>(&mut near).unwrap()).unwrap();
        frame::write(&mut far, &frame::read::<Request>(&mut near).unwrap()).unwrap();
        let answer: Result<Response, Failure> = frame::read(&mut far).unwrap();
        if is_answered {
            frame::write(&mut near, &answer).unwrap();
        }
    }
    assert_eq!(Ran::from(client.wait_with_output().unwrap()).id(), 1);
    assert_eq!(site.jobs("--all").len(), 1);
}

#[test]
fn a_damaged_store_is_reported_with_the_way_back() {
    let mut site = Site::up("--cpus 1", "");
    let held = site.submit("--hold", "true");
    site.run("backup copy.db").ok();
    let (line, file) = (site.stop("up", Signal::SIGTERM), site.state.join("state.db"));
    let mut bytes = fs::read(&file).unwrap();
    bytes[8192..16384].fill(0);
    fs::write(&file, &bytes).unwrap();
    site.run(&line).refused("`apportion restore`");
    assert_eq!(fs::read(&file).unwrap(), bytes);

    fs::rename(&file, site.work.join("damaged.db")).unwrap();
    site.run("restore copy.db").ok();
    site.start(&line);
    site.await_server();
    site.await_log("every node has reported");
    site.run(&format!("release {held}")).ok();
    site.run(&format!("wait {held}")).ok();
}
