//! The back end for Kubernetes: pods become the scheduler's jobs, and its orders become bindings
//! and evictions. Nothing here decides whose turn it is.
//!
//! The `controller` has no I/O. A `session` feeds it from watches and carries out its `calls`. After
//! any break it is thrown away, and the next is built from the API server and the scheduler's books.

mod budgets;
mod calls;
mod controller;
mod job;
mod labels;
mod layout;
mod lease;
mod mirror;
mod node;
mod pod;
mod requests;
mod rules;
mod session;
mod trimmed;
mod volumes;

use anyhow::{Context, Result};
use apportion_server::Entrance;
use kube::{Client, Config};

pub use self::job::{create_job, job_manifest};

/// The `schedulerName` of the pods that are ours.
const SCHEDULER: &str = "apportion";

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// From the kubeconfig, or else from the pod that this runs in.
async fn connect() -> Result<Client> {
    let mut config = Config::infer().await.context("cannot find a Kubernetes cluster")?;
    // A refused eviction has the status that it would try again on.
    config.default_retry = false;
    Client::try_from(config).context("cannot use the Kubernetes cluster")
}

/// Schedules the cluster from a thread of its own, whenever this server leads. `replica` names it
/// among its replicas, and is the same after a restart.
pub fn serve(entrance: Entrance, replica: String) -> Result<()> {
    let runtime = runtime()?;
    let client = runtime.block_on(connect())?;
    let work = move || runtime.block_on(session::keep_serving(client, entrance, replica));
    std::thread::Builder::new().name("kubernetes".to_owned()).spawn(work)?;
    Ok(())
}
