//! One server with 2,000 stand-in agents, which join and speak over TLS as real ones do, but run
//! nothing. Run it with `cargo bench --bench fleet`; `TMPDIR` chooses the disk.

#[path = "../tests/site/mod.rs"]
mod site;
mod stand_ins;
mod timing;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::site::cluster::agent;
use crate::site::{Site, eventually};
use crate::stand_ins::{CPUS, start_fleet};
use crate::timing::{cpu_time, job, submit_all};

const AGENTS: u64 = 2000;
const JOBS: u64 = AGENTS * CPUS;
const CLIENTS: u64 = 64;
const IDLE: Duration = Duration::from_secs(20);

fn idle_load(pid: u32) -> f64 {
    let before = cpu_time(pid);
    std::thread::sleep(IDLE);
    (cpu_time(pid) - before).div_duration_f64(IDLE) * 100.0
}

fn main() {
    apportion_agent::machine::allow_many_files();
    let (site, launches, start) = (Site::server(""), Arc::new(AtomicU64::new(0)), Instant::now());
    start_fleet(&site, AGENTS, &launches);
    println!("{AGENTS} agents enrolled and joined, one after another, in {:.1?}", start.elapsed());
    let rate = |what: &str, jobs: u64, begin: &dyn Fn()| {
        let (before, start, cpu) =
            (launches.load(Ordering::Relaxed), Instant::now(), cpu_time(site.pid("server")));
        begin();
        eventually("all were launched", || launches.load(Ordering::Relaxed) >= before + jobs);
        let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu_time(site.pid("server")) - cpu);
        println!(
            "{what}: {:.0} jobs a second ({:.0} µs of the server's CPU each)",
            jobs as f64 / seconds,
            cpu.as_secs_f64() / jobs as f64 * 1e6
        );
    };
    let resume = || drop(site.run("cycle resume").ok());

    rate("an array whose tasks end at once", 3 * JOBS, &|| {
        drop(site.run(&format!("submit --array 1-{} -- true", 3 * JOBS)).ok())
    });
    site.run("wait 1").ok();
    site.run("cycle pause").ok();
    submit_all(&site, JOBS, CLIENTS, |_| job(&["sleep"], 2048));
    rate("separate jobs that wait, filling the cluster", JOBS, &resume);
    let (load, memory) = (idle_load(site.pid("server")), site.resident_bytes("server") >> 20);
    println!("with {JOBS} running: the server has {memory} MiB, and uses {load:.1}% of a core");
    site.abandon();

    let mut site = Site::server("");
    site.join("real", "");
    let (load, memory) =
        (idle_load(site.pid(&agent("real"))), site.resident_bytes(&agent("real")) >> 10);
    println!("an idle agent has {memory} KiB, and uses {load:.3}% of a core");
}
