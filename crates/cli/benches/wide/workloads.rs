//! What a site has waiting.

use apportion_api::{Client, NewJob};
use itertools::Itertools;

use crate::site::Site;
use crate::stand_ins;
use crate::timing::{job, submit, submit_all};

const CLIENTS: u64 = 64;

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    /// How many jobs it has, at the smaller size.
    pub(crate) jobs: u64,
    pub(crate) is_on_postgres: bool,
    /// Of each job that runs meanwhile. A node has as many of them as fit.
    pub(crate) running_cpus: u64,
    pub(crate) policy: fn(size: u64) -> String,
    pub(crate) submit: fn(&Site, first_id: u64, size: u64),
}

/// Of one of so many users.
fn usual(number: u64, users: u64) -> NewJob {
    NewJob { charge_to: Some(format!("user{}", number % users)), ..job(&["true"], 2048) }
}

/// Twenty deep, with a hundred jobs in each leaf.
fn deep_queue(leaf: u64) -> String {
    format!("{}/leaf{leaf}", (1..20).map(|depth| format!("q{}", leaf % (1 + depth / 2))).join("/"))
}

const ORDINARY: Workload = Workload {
    name: "ordinary",
    jobs: 10_000,
    is_on_postgres: false,
    running_cpus: stand_ins::CPUS,
    policy: |_| String::new(),
    submit: |site, _, size| submit_all(site, size, CLIENTS, |it| usual(it, 70)),
};

pub(crate) const WORKLOADS: [Workload; 9] = [
    ORDINARY,
    Workload {
        name: "shapes",
        submit: |site, _, size| {
            let shaped = |it| NewJob { memory: Some((1 << 30) + it * 4096), ..usual(it, 70) };
            submit_all(site, size, CLIENTS, shaped);
        },
        ..ORDINARY
    },
    Workload {
        name: "users",
        submit: |site, _, size| submit_all(site, size, CLIENTS, |it| usual(it, size / 10)),
        ..ORDINARY
    },
    Workload {
        name: "deep",
        policy: |size| (0..size / 100).map(|it| format!("[queue.'{}']\n", deep_queue(it))).join(""),
        submit: |site, _, size| {
            let queued = |it| NewJob { queue: Some(deep_queue(it / 100)), ..usual(it / 100, 70) };
            submit_all(site, size, CLIENTS, queued);
        },
        ..ORDINARY
    },
    // Each node has two CPUs free, which is too few for any of these.
    Workload {
        name: "fragmented",
        running_cpus: 3,
        submit: |site, _, size| {
            let wide = |it| NewJob { millicpus: (3 + it % 13) * 1000, ..usual(it, 70) };
            submit_all(site, size, CLIENTS, wide);
        },
        ..ORDINARY
    },
    Workload {
        name: "chain",
        submit: |site, first, size| {
            let mut client = Client::connect(&site.state).expect("the server is up");
            for id in first..first + size {
                let after = Vec::from_iter((id > first).then(|| id - 1));
                submit(&mut client, NewJob { after, ..job(&["true"], 2048) });
            }
        },
        ..ORDINARY
    },
    Workload {
        name: "array",
        jobs: 100_000,
        submit: |site, _, size| drop(site.run(&format!("submit --array 1-{size} -- true")).ok()),
        ..ORDINARY
    },
    Workload {
        name: "environments",
        jobs: 1000,
        submit: |site, _, size| {
            submit_all(site, size, CLIENTS, |number| {
                let mut job = job(&["true"], 64 << 10);
                job.command.environment.extend(format!("NUMBER={number}\0").bytes());
                job
            });
        },
        ..ORDINARY
    },
    Workload { name: "postgres", jobs: 3000, is_on_postgres: true, ..ORDINARY },
];
