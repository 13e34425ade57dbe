//! What the benchmarks have in common.

#![allow(dead_code, reason = "each benchmark uses its own part of this")]

use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use apportion_api::{Client, Command, NewJob, Request};

use crate::site::Site;

pub(crate) fn median<T: PartialOrd>(samples: impl IntoIterator<Item = T>) -> T {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(|a, b| a.partial_cmp(b).expect("no sample is NaN"));
    samples.swap_remove(samples.len() / 2)
}

pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Whether the part with this name is to run: the command line names it, or names none.
pub(crate) fn is_wanted(part: &str) -> bool {
    let named: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with("--")).collect();
    named.is_empty() || named.iter().any(|it| it == part)
}

/// Our command of this name among Slurm's, after `slurm install bin`.
pub(crate) fn our_slurm(site: &Site, name: &str) -> process::Command {
    let mut command = process::Command::new(site.work.join("bin").join(name));
    command.current_dir(&site.work).env("APPORTION_DIR", &site.state).stdin(Stdio::null());
    command
}

/// Of all its threads that still run.
pub(crate) fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).expect("it is alive").flatten();
    let stats = threads.filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
    Duration::from_nanos(stats.filter_map(|it| it.split(' ').next()?.parse::<u64>().ok()).sum())
}

/// A job of one CPU, with an environment of so many bytes.
pub(crate) fn job(arguments: &[&str], environment: usize) -> NewJob {
    let environment = [b"PADDING=", &vec![b'x'; environment][..], b"\0"].concat().into();
    let arguments = arguments.iter().map(|it| it.as_bytes().to_vec().into()).collect();
    let directory = b"/".to_vec().into();
    let command = Command { arguments, directory, environment, ..Command::default() };
    NewJob { millicpus: 1000, nodes: 1, command, ..NewJob::default() }
}

pub(crate) fn submit(client: &mut Client, job: NewJob) {
    let job = NewJob { key: uuid::Uuid::now_v7().into_bytes(), ..job };
    client.call(&Request::Submit(Box::new(job))).expect("the job is valid");
}

/// Each is a submission of its own, and each client waits for one answer before it asks again.
pub(crate) fn submit_all(
    site: &Site,
    count: u64,
    clients: u64,
    job: impl Fn(u64) -> NewJob + Sync,
) {
    let submit_part = |first: u64| {
        let mut client = Client::connect(&site.state).expect("the server is up");
        (first..count).step_by(clients as usize).for_each(|it| submit(&mut client, job(it)));
    };
    std::thread::scope(|scope| {
        (0..clients).for_each(|first| drop(scope.spawn(move || submit_part(first))));
    });
}
