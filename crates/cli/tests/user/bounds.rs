//! Input past each limit of docs/bounds.md is refused in words, by processes with little memory and
//! CPU time. The limits on the API's connections and rates are tested with it.

use std::process::Command;

use apportion_api::keeper::AttemptId;
use apportion_api::step::{NewStep, StepAddress};
use apportion_api::{Client, NewJob, Request};
use apportion_store::records::{Amendments, Override, UserSetting};
use apportion_store::{Location, Store};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::site::{Ran, Site, UNTIL_GO, run};

/// Ends a process that works long or takes much, as one would that read all before it refused.
fn capped(site: &Site, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit -d 1500000; ulimit -t 60; PATH=$PWD:$PATH; {script}")]);
    shell.current_dir(&site.work).env("APPORTION_DIR", &site.state);
    shell
}

fn site() -> Site {
    let site = Site::new();
    std::os::unix::fs::symlink(&site.binary, site.work.join("apportion")).unwrap();
    site
}

fn many(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

/// A capacity scheduler with one queue, and this.
fn yarn(key: &str, value: &str) -> String {
    let property = |(key, value)| {
        format!(
            "<property><name>yarn.scheduler.capacity.{key}</name><value>{value}</value></property>"
        )
    };
    let all = [("root.queues", "a"), ("root.a.capacity", "100"), (key, value)].map(property);
    format!("<configuration>{}</configuration>", all.concat())
}

#[test]
fn of_files() {
    let site = site();
    let (check, import, simulate) = ("policy check --cpus 1", "import", "simulate");
    let mut faults = Vec::new();
    let nested = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    for (verb, text, cause) in [
        (check, " ".repeat(17 << 20), "16MiB"),
        (check, format!("a = {}", nested("[", "]")), "recurs"),
        (check, format!("[queue.{}]", "q".repeat(129)), "128"),
        (check, format!("[queue.'{}q']", "q/".repeat(32)), "32"),
        (check, many(10_001, |it| format!("[queue.q{it}]\n")), "10000"),
        (check, format!("[resources]\n{}", many(33, |it| format!("r{it} = 1\n"))), "32"),
        (check, "reclaim.after = '40000d'".to_owned(), "100 years"),
        (simulate, "[[nodes]]\ncount = 100001\ncpu = 1".to_owned(), "100000"),
        (
            simulate,
            "[[nodes]]\ncpu = 1\n[[jobs]]\nuser = 'bob'\nruntime = '1s'\ncount = 20000001"
                .to_owned(),
            "20000000",
        ),
        (simulate, format!("user,submit,runtime,cpus\n{}", "x".repeat(2 << 20)), "1MiB"),
        (import, " ".repeat(17 << 20), "16MiB"),
        (import, format!("<allocations>{}</allocations>", nested("<queue>", "</queue>")), "64"),
        (import, "<!DOCTYPE a [<!ENTITY b 'c'>]><allocations/>".to_owned(), "entit"),
        (import, format!("{{\"infos\": {}}}", nested("[", "]")), "deep"),
        (
            import,
            format!(
                "PRIORITY_HALFLIFE = $(A40)\nA0 = 1\n{}",
                many(40, |it| format!("A{} = $(A{it})$(A{it})\n", it + 1))
            ),
            "MiB",
        ),
        (
            import,
            format!("<allocations {}/>", many(65, |it| format!("a{it}='' "))),
            "64 attributes",
        ),
        (import, format!("<allocations>{}</allocations>", "<a/>".repeat(1_000_001)), "1000000"),
        (
            import,
            format!(
                "<allocations><queuePlacementPolicy>{}</queuePlacementPolicy></allocations>",
                "<rule name='user'/>".repeat(1001)
            ),
            "1000",
        ),
        (import, yarn("queue-mappings", &many(5001, |it| format!("u:u{it}:a,"))), "5000 mappings"),
        (
            import,
            yarn("root.accessible-node-labels", &many(61, |it| format!("l{it},"))),
            "60 labels",
        ),
        (import, many(1001, |it| format!("PartitionName=p{it} Nodes=ALL\n")), "1000"),
        (import, format!("Cluster - 'lab':QOS='{}q'", many(256, |it| format!("q{it},"))), "256"),
        (import, "FSDEPTH 7\n".repeat(500_001), "500000"),
        (import, "PRIORITY_HALFLIFE = $(A)\nA = $(B)\nB = $(A)".to_owned(), "form a loop"),
    ] {
        site.write("input", text);
        let Ran { code, stderr, .. } = run(&mut capped(&site, &format!("apportion {verb} input")));
        let is_refused = code == 1 && stderr.contains(cause) && stderr.len() < 5000;
        faults.extend((!is_refused).then(|| format!("{verb}, {cause}: {code} {stderr:.200}")));
    }
    assert!(faults.is_empty(), "{faults:?}");
    run(&mut capped(&site, "truncate -s 9G input; apportion simulate input")).refused("8GiB");
    for verb in [check, import, simulate] {
        assert_eq!(run(&mut capped(&site, &format!("apportion {verb} /dev/zero"))).code, 1);
    }
}

#[test]
fn of_jobs() {
    let site = capped_site();
    site.run("slurm install .").ok();
    site.write("large.sh", "#".repeat(9 << 20));
    site.write("ranges", many(10_001, |it| format!(",{}", it * 2)));
    let first = site.submit("--hold --array 1-2", "true");
    for (line, cause) in [
        ("apportion submit large.sh", "8MiB"),
        ("apportion submit --array 0-10000000 -- true", "10000000 tasks"),
        ("apportion submit --array $(cut -c2- ranges) -- true", "10000 ranges"),
        ("apportion submit --after $(cut -c2- ranges) -- true", "10000 others"),
        ("apportion submit --output $(printf %05000d 0) -- true", "4096 bytes"),
        ("apportion submit --name $(printf %0129d 0) -- true", "128"),
        ("apportion submit --constraint $(seq -f l%g -s, 65) -- true", "64"),
        ("sbatch --comment $(printf %05000d 0) --wrap true", "4KiB"),
        ("sbatch --exclude 'n[0-99999]x[0-99999]' --wrap true", "Invalid --exclude"),
        (
            &format!("sbatch -a 1-2 -d aftercorr{} --wrap true", format!(":{first}").repeat(17)),
            "at most 16",
        ),
        ("srun -Q --overcommit -n 1001 true", "1000"),
        ("apportion agent --name other --cpus 1000001", "1000000"),
    ] {
        run(&mut capped(&site, line)).refused(cause);
    }
    let except_nodes = (0..=20_000).map(|it| format!("n{it}")).collect();
    let command = apportion_api::Command {
        arguments: vec![b"true".to_vec().into()],
        directory: b"/".to_vec().into(),
        ..Default::default()
    };
    let job = NewJob { millicpus: 1000, nodes: 1, except_nodes, command, ..NewJob::default() };
    let answer = Client::connect(&site.state).unwrap().call(&Request::Submit(Box::new(job)));
    assert!(answer.unwrap_err().to_string().contains("20000 nodes"));
    let started = site.submit("--array 1-2", UNTIL_GO);
    site.await_state(started + 1, "running");
    let line = format!(
        "for n in $(seq 101); do apportion update {started} --priority $n >/dev/null || exit; done"
    );
    run(&mut capped(&site, &line)).refused("at most 100 times");
    site.run(&format!("cancel {started}")).ok();
    // Each folder would have had a copy of the name.
    let line = "PATH=$PATH$(printf %0100000d 0 | tr 0 :) apportion run -- $(printf %0100000d 0)";
    assert_eq!(run(&mut capped(&site, line)).code, 127);
    assert_eq!(site.run("run -- echo well").ok(), "well\n");
}

fn capped_site() -> Site {
    let mut site = site();
    site.start_as("up", capped(&site, "exec apportion up --cpus 1"));
    site.await_server();
    site
}

#[test]
fn of_settings_by_command() {
    let mut site = capped_site();
    site.stop("up", Signal::SIGTERM);
    let mut store = Store::open(&Location::File(site.state.join("state.db"))).unwrap();
    let setting = UserSetting::Factor;
    let factor = |it| Override { user: format!("user{it}"), setting, value: 2.0, until: None };
    let overrides = (0..100_000).map(factor).collect();
    store.set_amendments(&Amendments { overrides, ..Amendments::default() }).unwrap();
    store.commit().unwrap();
    drop(store);
    site.start_as("up", capped(&site, "exec apportion up"));
    site.await_server();
    site.run("usage set bob --factor 3").refused("100000 settings");
    // There is a way back.
    site.run("usage reset user7 --settings").ok();
    site.run("usage set bob --factor 3").ok();
}

#[test]
fn of_frameworks() {
    let site = capped_site();
    let api = site.api("");
    let about = json!({"name": "many", "user": "", "failover_timeout": 600});
    let call = json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": about}});
    let subscribe =
        || api.send("POST /api/v1/scheduler", &[("Content-Type", "application/json")], &call);
    let _streams = Vec::from_iter((0..100).map(|_| subscribe()));
    let refusal = subscribe().body_mut().read_to_string().unwrap();
    assert!(refusal.contains("you already have 100 frameworks"), "{refusal}");
}

#[test]
fn of_steps() {
    let site = capped_site();
    let job = site.submit("", &format!("echo > started; {UNTIL_GO}"));
    site.await_line("started");
    let node = site.job(job)["nodes"][0].as_str().unwrap().to_owned();
    let (arguments, directory) = (vec![b"/bin/true".to_vec().into()], b"/".to_vec().into());
    let command = apportion_api::Command { arguments, directory, ..Default::default() };
    let mut client = Client::connect(&site.state).unwrap();
    // Each counts until its client has heard how it ended.
    let mut start = |number: u128| {
        let (attempt, key) = (AttemptId { job, number: 1 }, (number + 1).to_le_bytes());
        let step = NewStep { command: command.clone(), gpus: None, terminal: None };
        client.call(&Request::StartStep(
            StepAddress { attempt, node: node.clone(), key },
            step.into(),
        ))
    };
    (0..1024).for_each(|it| drop(start(it).unwrap()));
    assert!(start(1024).unwrap_err().to_string().contains("1024 steps"));
}
