//! `update`.

use anyhow::{Result, ensure};
use apportion_api::Revision;
use apportion_notation::quantity;
use clap::Args;

use crate::connection::Connection;
use crate::table::say;
use crate::values;

#[derive(Debug, Args)]
pub(crate) struct Update {
    /// A job, or an array for its tasks that have yet to start
    id: u64,
    /// CPUs on each node
    #[arg(long, value_name = "N", value_parser = quantity::millicpus, allow_negative_numbers = true)]
    cpus: Option<u64>,
    /// The memory limit on each node, or "none"
    #[arg(long, value_name = "SIZE", value_parser = values::or_none(quantity::bytes), allow_hyphen_values = true)]
    memory: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N", value_parser = quantity::count, allow_negative_numbers = true)]
    gpus: Option<u64>,
    /// The only model of GPU that will do, or '' for any
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// Another resource on each node; a count of 0 removes it; may be repeated
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = values::resource)]
    resources: Vec<(String, u64)>,
    /// The labels that its nodes must have, or '' for none
    #[arg(long, value_name = "LABELS")]
    constraint: Option<String>,
    /// Nodes
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    nodes: Option<u32>,
    /// The time limit, or "none"
    #[arg(long, value_name = "DURATION", value_parser = values::or_none(values::milliseconds), allow_hyphen_values = true)]
    time: Option<u64>,
    /// The queue
    #[arg(long)]
    queue: Option<String>,
    /// The app
    #[arg(long)]
    app: Option<String>,
    /// The class, or '' for the default
    #[arg(long)]
    class: Option<String>,
    /// The quality of service, or '' for the default
    #[arg(long)]
    qos: Option<String>,
    /// The name, or '' for none
    #[arg(long)]
    name: Option<String>,
    /// Its priority among the jobs of its app
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// The most of an array's tasks that run at once, or "none"
    #[arg(long, value_name = "N", value_parser = values::or_none(quantity::count), allow_negative_numbers = true)]
    throttle: Option<u64>,
    /// Whether it is safe from eviction
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    protect: Option<bool>,
    /// Whether it runs only in room that no other work wants
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    nice: Option<bool>,
    /// Wait no longer for other jobs
    #[arg(long)]
    no_after: bool,
}

pub(crate) fn update(mut connection: Connection, it: Update) -> Result<()> {
    let revision = Revision {
        name: it.name,
        queue: it.queue,
        app: it.app,
        class: it.class,
        qos: it.qos,
        nice: it.nice,
        constraint: it.constraint,
        millicpus: it.cpus,
        memory: it.memory,
        gpus: it.gpus,
        gpu_model: it.gpu_model,
        resources: it.resources.into_iter().collect(),
        nodes: it.nodes,
        time_limit_ms: it.time,
        priority: it.priority,
        protect: it.protect,
        throttle: it.throttle.map(u32::try_from).transpose()?,
        notes: Default::default(),
        drop_dependencies: it.no_after,
    };
    ensure!(revision != Revision::default(), "name what to change, for example --time 2h");
    connection.update(it.id, revision).map(|done| say(&done))
}
