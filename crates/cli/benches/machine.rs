//! `apportion up` with its defaults: idle, and with a million jobs waiting. Run it with
//! `cargo bench --bench machine`; `TMPDIR` chooses the disk.

#[path = "../tests/site/mod.rs"]
mod site;
mod timing;

use std::time::Duration;

use apportion_api::{Client, Listing, NewJob, Request};
use nix::sys::signal::Signal;

use crate::site::{Site, eventually};
use crate::timing::{cpu_time, job, median, submit_all, timed};

const WAITING: u64 = 1_000_000;
const CLIENTS: u64 = 256;
const IDLE: Duration = Duration::from_secs(20);

/// Pages that several processes share are divided among them.
fn mebibytes(pid: u32, line: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("it is alive");
    let size = text.lines().find_map(|it| it.strip_prefix(line)?.strip_suffix("kB"));
    size.and_then(|it| it.trim().parse::<f64>().ok()).expect("it is listed") / 1024.0
}

fn idle(site: &Site) {
    let keeper = site.run("run -- sh -c 'echo $PPID'").ok().trim().parse().expect("it is a pid");
    std::thread::sleep(IDLE);
    let both = [site.pid("up"), keeper];
    let before = both.map(cpu_time);
    std::thread::sleep(IDLE);
    let spent = both.into_iter().zip(before).map(|(it, before)| cpu_time(it) - before);
    let load = spent.sum::<Duration>().div_duration_f64(IDLE) * 100.0;
    let [own, all] =
        ["Pss_Anon:", "Pss:"].map(|it| mebibytes(both[0], it) + mebibytes(both[1], it));
    println!(
        "idle, with its keeper: {own:.1} MiB, {all:.1} with the program, and {load:.3}% of a core"
    );
}

/// The whole command, and the slowest answer that another client gets meanwhile.
fn why(site: &Site, id: u64) {
    let mut connection = Client::connect(&site.state).expect("the server is up");
    let sample = |_| {
        let (mut asker, mut longest) = (site.spawn(&format!("why {id}")), Duration::ZERO);
        let whole = timed(|| {
            while asker.try_wait().expect("it is our child").is_none() {
                longest = longest.max(timed(|| connection.call(&Request::List(Listing::SetAside))));
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        (whole, longest)
    };
    let (typical, pause) = median((0..5).map(sample));
    println!("`why` on the last: {typical:.1?}, and scheduling paused {pause:.1?}");
}

fn waiting_jobs(site: &mut Site) {
    let first = site.submit("--cpus 2 --protect", site::UNTIL_GO);
    let (usual, before) = (job(&["true"], 4096), cpu_time(site.pid("up")));
    let in_app = |it: u64| NewJob { app: Some(format!("app{}", it % 20)), ..usual.clone() };
    let rate = WAITING as f64 / timed(|| submit_all(site, WAITING, CLIENTS, in_app)).as_secs_f64();
    let each = (cpu_time(site.pid("up")) - before) / WAITING as u32;
    println!("{WAITING} submissions from {CLIENTS} clients: {rate:.0}/s, {each:.0?} of CPU each");
    println!("the server then has {} MiB", site.resident_bytes("up") >> 20);
    why(site, first + WAITING);
    println!("listing them: {:.2?}", timed(|| site.run("jobs").ok()));
    site.stop("up", Signal::SIGKILL);
    let restart = timed(|| {
        site.start("up --cpus 2");
        eventually("it answered", || site.run("shares").code == 0);
    });
    println!("restart after kill -9: {restart:.2?}, in {} MiB", site.resident_bytes("up") >> 20);
    // They must not run, and are too many to be worth cancelling.
    site.stop("up", Signal::SIGKILL);
}

fn main() {
    let mut site = Site::up("--cpus 2", "");
    if timing::is_wanted("idle") {
        idle(&site);
    }
    if timing::is_wanted("waiting") {
        waiting_jobs(&mut site);
    }
}
