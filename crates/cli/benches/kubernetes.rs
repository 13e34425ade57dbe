//! Binding a backlog, beside kube-scheduler and beside a loop that only binds. With the programs of
//! Kubernetes on the PATH, run `cargo bench --features kubernetes-tests --bench kubernetes`.

#[path = "../tests/kubernetes/cluster.rs"]
mod cluster;
#[path = "../tests/site/mod.rs"]
mod site;

use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, merge, pod};
use crate::site::{Site, eventually};

const PODS: usize = 3000;
const NODES: usize = 100;
const ROUNDS: usize = 5;
const SIDES: [&str; 3] = ["Apportion", "kube-scheduler", "a bare loop"];
const BARE_THREADS: usize = 32;

/// The most that it has had.
fn mebibytes(pid: u32) -> u64 {
    site::memory_of(pid, "VmHWM:") >> 20
}

/// From the first pod's binding until none is left. Only the first and the last are asked after
/// meanwhile, since a search of all would slow the API server.
fn time_bindings(cluster: &Cluster, pods: usize) -> Duration {
    let is_bound = |number: usize| {
        let found =
            cluster.api.call(&format!("GET namespaces/bob/pods/{}", name(number)), json!(null));
        found["spec"]["nodeName"].is_string()
    };
    eventually("the first was bound", || is_bound(0));
    let start = Instant::now();
    eventually("the last was bound", || is_bound(pods - 1));
    let mut end = start.elapsed();
    while cluster.any_pod("spec.nodeName%3D") {
        end = start.elapsed();
    }
    end
}

fn name(number: usize) -> String {
    format!("pod-{number:04}")
}

/// In a cluster of its own. Gives the pods bound a second, and the scheduler's memory.
fn measure(side: &str, (pods, nodes): (usize, usize)) -> (u64, u64) {
    let (mut cluster, mut site) = (Cluster::start(), Site::new());
    (0..nodes).for_each(|number| cluster.add_node(&format!("node-{number}"), 64, json!({})));
    let scheduler = json!({"spec": {"schedulerName": if side == SIDES[0] { "apportion" } else { "default-scheduler" }}});
    cluster.in_parallel(pods, 8, |api, number| {
        api.call("POST namespaces/bob/pods", merge(pod(&name(number), "1"), scheduler.clone()));
    });
    let api = cluster.schedulers_api.clone();
    let bind = |_: &cluster::Api, number: usize| {
        let binding = json!({"metadata": {"name": name(number)}, "target": {"name": format!("node-{}", number % nodes)}});
        api.call(&format!("POST namespaces/bob/pods/{}/binding", name(number)), binding);
    };
    let (time, memory) = match side {
        "Apportion" => {
            cluster.serve(&mut site, "");
            let figures = (time_bindings(&cluster, pods), mebibytes(site.pid("server")));
            site.stop("server", Signal::SIGKILL);
            figures
        }
        "kube-scheduler" => {
            cluster.start_kube_scheduler();
            (time_bindings(&cluster, pods), mebibytes(cluster.pid(side)))
        }
        _ => std::thread::scope(|scope| {
            scope.spawn(|| cluster.in_parallel(pods, BARE_THREADS, bind));
            (time_bindings(&cluster, pods), 0)
        }),
    };
    ((pods as f64 / time.as_secs_f64()) as u64, memory)
}

fn main() {
    let (rate, memory) = measure(SIDES[0], (PODS / 10, NODES / 10));
    println!("Apportion, at a tenth of the size: {rate} pods a second, in {memory} MiB");
    let rounds = (0..ROUNDS).map(|_| SIDES.map(|side| measure(side, (PODS, NODES)))).collect_vec();
    for (position, side) in SIDES.iter().enumerate() {
        let (rates, memory): (Vec<_>, Vec<_>) =
            rounds.iter().map(|it| it[position]).sorted().unzip();
        let most = memory.into_iter().max().filter(|&it| it > 0).map(|it| format!(", in {it} MiB"));
        println!(
            "{side}: {} pods a second, of {rates:?}{}",
            rates[ROUNDS / 2],
            most.unwrap_or_default()
        );
    }
}
