//! Each interface at two sizes, on ordinary work and on awkward work. The larger is ten times the
//! smaller, and should cost about ten times as much at most. Run it with `cargo bench --bench wide`,
//! and `-- chain files` for only those parts.

mod files;
mod mesos;
#[path = "../../../store/tests/postgres/mod.rs"]
mod postgres;
#[path = "../../tests/site/mod.rs"]
mod site;
#[path = "../stand_ins/mod.rs"]
mod stand_ins;
mod steps;
#[path = "../timing/mod.rs"]
mod timing;
mod workloads;

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use apportion_api::{Action, Client, Request};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::postgres::Postgres;
use crate::site::{Site, eventually, run};
use crate::timing::{is_wanted, job, median, our_slurm, submit_all, timed};
use crate::workloads::{WORKLOADS, Workload};

/// At the smaller size.
const NODES: u64 = 20;
/// The same, of the most jobs that are named one by one.
const IDS: u64 = 10_000;
/// What takes less is timed five times.
const BRIEF: Duration = Duration::from_secs(3);

type Times = Vec<(&'static str, Duration)>;

fn has_postgres() -> bool {
    std::path::Path::new("/usr/lib/postgresql").exists()
}

/// For what can be done again, and does as much each time.
fn steady(mut once: impl FnMut() -> Duration) -> Duration {
    let first = once();
    if first < BRIEF { median((1..5).map(|_| once()).chain([first])) } else { first }
}

/// `line` is one of ours, or of Slurm's. It must succeed, and its output is thrown away.
fn time_once(site: &Site, line: &str) -> Duration {
    let (name, rest) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = our_slurm(site, name);
    command.args(rest.split_whitespace());
    if !Path::new(command.get_program()).exists() {
        command = site.command(line);
    }
    command.stdout(Stdio::null());
    timed(|| run(&mut command).ok())
}

fn time(site: &Site, line: &str) -> Duration {
    steady(|| time_once(site, line))
}

const LINES: [&str; 38] = [
    "submit -- true",
    "submit --dry-run -- true",
    "jobs",
    "jobs --json",
    "jobs --json --user nobody",
    "show LAST",
    "why LAST",
    "update FIRST --priority 0",
    "logs FIRST",
    "top",
    "shares",
    "usage",
    "nodes",
    "report",
    "policy apply policy.toml",
    "audit",
    "token create",
    "node drain node0",
    "node resume node0",
    "set-aside list",
    "maintenance list",
    "sbatch --wrap true",
    "squeue",
    "squeue -j LAST",
    "sacct",
    "sinfo",
    "sshare -a",
    "sacctmgr show assoc",
    "scontrol show job LAST",
    "scontrol hold LAST",
    "scontrol release LAST",
    "scontrol update JobId=FIRST JobName=first",
    "scancel -u nobody",
    "GET /",
    "GET /shares",
    "GET /v1/jobs?limit=2000",
    "GET /v1/events",
    "GET /metrics",
];

/// On a cluster of stand-ins that is full until the end.
fn measure(workload: &Workload, size: u64) -> Times {
    let database = workload.is_on_postgres.then(Postgres::start);
    let store: String = database.iter().map(|it| format!("--store {}", it.database())).collect();
    let mut site = Site::server(&store);
    site.run("slurm install bin").ok();
    site.apply(&format!("reclaim.after = '1h'\n{}", (workload.policy)(size)));
    let nodes = size / workload.jobs * NODES;
    stand_ins::start_fleet(&site, nodes, &Arc::default());
    let cpus = workload.running_cpus;
    let running = nodes * (stand_ins::CPUS / cpus);
    let filler = site.run(&format!("submit --array 1-{running} --cpus {cpus} -- sleep"));
    let (filler, api) = (filler.id(), site.api(""));
    let first = filler + running + 1;
    let last = first + size - 1;

    let mut times = vec![("submitting them", timed(|| (workload.submit)(&site, first, size)))];
    for line in LINES {
        times.push(match line.strip_prefix("GET ") {
            Some(path) => (line, timed(|| api.text(path))),
            None => (
                line,
                time(
                    &site,
                    &line.replace("FIRST", &first.to_string()).replace("LAST", &last.to_string()),
                ),
            ),
        });
    }
    let backup = steady(|| {
        let _ = std::fs::remove_file(site.work.join("copy.db"));
        timed(|| site.run(&format!("backup copy.db {store}")).ok())
    });
    times.push(("backup", backup));
    let restore = || {
        let _ = std::fs::remove_dir_all(site.work.join("restored"));
        timed(|| site.run("restore copy.db --dir restored").ok())
    };
    times.push(("restore", steady(restore)));
    if has_postgres() {
        let empty = Postgres::start();
        let line = format!("migrate {} --dir restored", empty.database());
        times.push(("migrate", timed(|| site.run(&line).ok())));
    }
    let restart = steady(|| {
        let line = site.stop("server", Signal::SIGKILL);
        timed(|| {
            site.start(&line);
            eventually("it answered", || site.run("shares").code == 0);
        })
    });
    times.push(("restart", restart));
    // Or their handshakes would be timed with what follows.
    let is_up = |node: &Value| node["state"] == "up";
    eventually("all came back", || {
        site.run("nodes --json").json().as_array().is_some_and(|it| it.iter().all(is_up))
    });
    let mut client = Client::connect(&site.state).expect("the server is up");
    let mut control = |action, ids: &[u64]| {
        timed(|| client.call(&Request::Control(action, ids.to_vec())).expect("they are jobs"))
    };
    let ids = Vec::from_iter((first + 1..=last).take((size / workload.jobs * IDS) as usize));
    let rounds = [(); 3].map(|()| (control(Action::Hold, &ids), control(Action::Release, &ids)));
    times.push(("holding them by id", median(rounds.map(|it| it.0))));
    times.push(("releasing them", median(rounds.map(|it| it.1))));
    let (kept, cancelled) = ids.split_at(ids.len() / 10);
    times.push(("cancelling most", control(Action::Cancel, cancelled)));
    let running = timed(|| {
        control(Action::Cancel, &[filler]);
        run(site.command("wait").args(kept.iter().map(u64::to_string))).ok()
    });
    times.push(("running the rest", running));
    times.push(("simulate --history", time(&site, "simulate --history")));
    site.abandon();
    times
}

/// Separate jobs, by one command.
fn cancel_all(size: u64) -> Times {
    let site = Site::server("");
    site.run("slurm install bin").ok();
    let measure = |line| {
        submit_all(&site, size, 64, |_| job(&["true"], 2048));
        let taken = time_once(&site, line);
        assert!(site.jobs("").is_empty());
        (line, taken)
    };
    ["cancel --all", "scancel --me"].map(measure).into()
}

fn compare(name: &str, small: u64, measure: impl Fn(u64) -> Times) {
    let large = 10 * small;
    if is_wanted(name) {
        println!("{name:<28}{small:>10}{large:>10}");
        for ((what, small), (_, large)) in measure(small).into_iter().zip(measure(large)) {
            let ratio = large.div_duration_f64(small);
            println!("  {what:<26}{small:>10.1?}{large:>10.1?}{ratio:>7.1}");
        }
    }
}

/// With the default retention, which keeps a million jobs, and any that ended in the last five minutes.
fn level_off() {
    const SEPARATE: u64 = 100_000;
    const TASKS: u64 = 100_000;
    const PACE: Duration = Duration::from_mins(1);
    let site = Site::server("");
    stand_ins::start_fleet(&site, 100, &Arc::default());
    let usual = job(&["true"], 2048);
    for round in 1..=13 {
        let taken = timed(|| {
            submit_all(&site, SEPARATE, 64, |_| usual.clone());
            let array = site.run(&format!("submit --array 1-{TASKS} -- true")).id();
            site.run(&format!("wait {array}")).ok()
        });
        std::thread::sleep(PACE.saturating_sub(taken));
        let files = std::fs::read_dir(&site.state).expect("it is there").flatten();
        let disk = files.filter_map(|it| Some(it.metadata().ok()?.len())).sum::<u64>() >> 20;
        let memory = site.resident_bytes("server") >> 20;
        let jobs = round * (SEPARATE + TASKS);
        println!("after {jobs} jobs: {memory} MiB of memory, {disk} MiB of disk");
    }
    site.abandon();
}

fn main() {
    apportion_agent::machine::allow_many_files();
    if !has_postgres() {
        println!("skipping PostgreSQL, as a store and for `migrate`: it is not installed");
    }
    for workload in WORKLOADS.iter().filter(|it| has_postgres() || !it.is_on_postgres) {
        compare(workload.name, workload.jobs, |size| measure(workload, size));
    }
    compare("cancel", 10_000, cancel_all);
    compare("mesos", 1000, mesos::measure);
    compare("steps", 10_000, steps::measure);
    compare("files", 10_000, files::measure);
    if is_wanted("level") {
        level_off();
    }
}
