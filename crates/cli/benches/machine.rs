//! `apportion up` with its defaults, through the command line, beside what the machine itself can
//! do. Run it with `cargo bench --bench machine`; `TMPDIR` chooses the disk.

#[path = "../tests/site/mod.rs"]
mod site;

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use apportion_api::{Client, Listing, NewJob, Request};
use nix::sys::signal::Signal;

use crate::site::{Site, run};

const TASKS: u32 = 5000;
const ROUNDS: usize = 5;
const WAITING: u64 = 200_000;
const CLIENTS: u64 = 16;

fn median<T: PartialOrd + Copy>(mut samples: Vec<T>) -> T {
    samples.sort_by(|a, b| a.partial_cmp(b).expect("no sample is NaN"));
    samples[samples.len() / 2]
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// From before the client is spawned, to the time that the job itself reads.
fn submit_to_start(site: &Site) {
    let sample = |_| {
        std::thread::sleep(Duration::from_millis(30));
        let before = SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970");
        let id = site.run("submit -- date +%s%N").id();
        std::thread::sleep(Duration::from_millis(20));
        let started = site.await_line(&format!("apportion-{id}.out"));
        Duration::from_nanos(started.parse().expect("date prints a number")) - before
    };
    let samples: Vec<_> = (0..100).map(sample).collect();
    let (worst, typical) = (*samples.iter().max().expect("there are samples"), median(samples));
    println!("submit to process start: median {typical:.1?}, longest of 100 {worst:.1?}");
    let round_trips = (0..100).map(|_| timed(|| drop(site.run("run -- true").ok())));
    println!("`run -- true`, whole: median {:.1?}", median(round_trips.collect()));
}

fn array_beside_xargs(site: &Site) {
    let rate = |elapsed: Duration| f64::from(TASKS) / elapsed.as_secs_f64();
    let round = |_| {
        let script = format!("seq {TASKS} | xargs -P2 -n1 /bin/true");
        let bare = rate(timed(|| drop(run(Command::new("sh").args(["-c", &script])).ok())));
        let ours = rate(timed(|| {
            let id = site.run(&format!("submit --array 1-{TASKS} -- /bin/true")).id();
            site.run(&format!("wait {id}")).ok();
        }));
        (ours / bare, ours, bare)
    };
    let (ratio, ours, bare) = median((0..ROUNDS).map(round).collect());
    println!(
        "array of /bin/true: {ours:.0} jobs/s, {:.0}% of xargs -P2 at {bare:.0}/s",
        ratio * 100.0
    );
}

/// Submits half of the waiting jobs, in twenty apps, and returns how long that took.
fn submit_half(site: &Site, half: u64) -> Duration {
    let submit = |client: u64| {
        let mut connection = Client::connect(&site.state).expect("the server is up");
        let arguments = vec![b"true".to_vec().into()];
        let (directory, environment) = (b"/".to_vec().into(), vec![b'x'; 4096].into());
        let command =
            apportion_api::Command { arguments, directory, environment, ..Default::default() };
        for number in half * WAITING / CLIENTS / 2..(half + 1) * WAITING / CLIENTS / 2 {
            let key = (u128::from(client) << 64 | u128::from(number)).to_be_bytes();
            let app = Some(format!("app{}", number % 20));
            let job = NewJob {
                key,
                app,
                millicpus: 1000,
                nodes: 1,
                command: command.clone(),
                ..NewJob::default()
            };
            connection.call(&Request::Submit(Box::new(job))).expect("the job is valid");
        }
    };
    timed(|| {
        std::thread::scope(|scope| {
            (0..CLIENTS).for_each(|client| drop(scope.spawn(move || submit(client))))
        })
    })
}

/// The whole command, and the slowest answer that another client gets meanwhile.
fn why(site: &Site, id: u64) {
    let mut connection = Client::connect(&site.state).expect("the server is up");
    let (mut slowest, mut times) = (Vec::new(), Vec::new());
    for _ in 0..21 {
        times.push(timed(|| drop(site.run(&format!("why {id}")).ok())));
        let (mut asker, mut longest) = (site.spawn(&format!("why {id}")), Duration::ZERO);
        while asker.try_wait().expect("it is our child").is_none() {
            longest =
                longest.max(timed(|| drop(connection.call(&Request::List(Listing::SetAside)))));
            std::thread::sleep(Duration::from_millis(1));
        }
        slowest.push(longest);
    }
    let (typical, pause) = (median(times), median(slowest));
    println!(
        "`why` with {} waiting: median {typical:.1?}, and scheduling paused {pause:.1?}",
        WAITING / 2
    );
}

fn waiting_jobs(site: &mut Site) {
    let first = site.submit("--cpus 2 --protect", site::UNTIL_GO);
    let before = site.resident_bytes("up");
    let elapsed = submit_half(site, 0);
    let each = (site.resident_bytes("up") - before) / (WAITING / 2);
    why(site, first + WAITING / 2);
    let elapsed = elapsed + submit_half(site, 1);
    let rate = WAITING as f64 / elapsed.as_secs_f64();
    println!(
        "{WAITING} separate submissions from 16 clients: {rate:.0}/s, and {each} bytes of memory each"
    );
    println!("listing them: {:.2?}", timed(|| drop(site.run("jobs").ok())));
    let restart = timed(|| {
        site.crash_and_restart("up");
        site::eventually("it answered", || site.run("shares").code == 0);
    });
    println!("restart with them after kill -9: {restart:.2?}");
    // They must not run, and are too many to be worth cancelling.
    site.stop("up", Signal::SIGKILL);
}

fn main() {
    let mut site = Site::up("--cpus 2", "");
    submit_to_start(&site);
    array_beside_xargs(&site);
    waiting_jobs(&mut site);
}
