//! Where a step's tasks go among its job's nodes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use apportion_api::JobRow;
use itertools::Itertools;

use super::Manner;
use crate::slurm::environment::Environment;
use crate::slurm::options::Options;
use crate::slurm::sizing::{self, Gpus, Layout, spread};
use crate::slurm::slots::Slots;
use crate::table::say;

/// Each has a connection, of which a user may have only so many.
const MOST_TASKS: u64 = 1000;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Tasks {
    pub(super) number: u64,
    pub(super) cpus_per_task: Option<u64>,
    /// Each node, with its tasks' GPUs if they are to see only some.
    pub(super) nodes: Vec<(String, Vec<Option<Vec<u32>>>)>,
    pub(super) _slots: Slots,
}

/// Waits until the job has room for them.
pub(super) fn place(
    options: &Options,
    manner: &Manner,
    row: &JobRow,
    environment: &Environment,
    slots: Option<&Path>,
) -> Result<Tasks> {
    let inherited = |name: &str| {
        environment
            .0
            .get(std::ffi::OsStr::new(name))?
            .to_str()?
            .parse::<u64>()
            .ok()
            .filter(|&it| it > 0)
    };
    let (layout, stated_nodes) = (Layout::read(options)?, sizing::node_count(options)?);
    let [only, except] = ["nodelist", "exclude"].map(|it| sizing::node_names(options, it));
    let (only, except, is_own) = (only?, except?, slots.is_none() && !options.has("jobid"));
    ensure!(
        is_own || only.iter().all(|it| row.nodes.contains(it)),
        "Requested node configuration is not available"
    );
    let first = if is_own { None } else { options.read("relative", |it| it.parse().ok())? };
    let is_allowed = |it| (only.is_empty() || only.contains(it)) && !except.contains(it);
    let mut ranks =
        row.nodes.iter().positions(is_allowed).filter(|&it| Some(it) >= first).collect_vec();
    if first.is_some() {
        ranks.truncate(stated_nodes.map_or(usize::MAX, |it| it as usize));
    }
    let spanned = stated_nodes.unwrap_or(ranks.len() as u64);
    let by_node = |each: Option<u64>| each.map(|it| it.saturating_mul(spanned));
    let tasks = (layout.tasks.or(by_node(layout.tasks_per_node)))
        .or(inherited("SLURM_NTASKS").filter(|_| spanned == row.nodes.len() as u64))
        .or(by_node(inherited("SLURM_NTASKS_PER_NODE")))
        .unwrap_or(spanned);
    // Beside a number of tasks, `--ntasks-per-node` is only the most that a node may have.
    let room = (row.cpus.0.ceil() as u64 / layout.cpus_per_task.unwrap_or(1)).max(1);
    let packed =
        layout.tasks_per_node.filter(|_| stated_nodes.is_none()).map_or(1, |it| it.min(room));
    let nodes = spanned.min(tasks.div_ceil(packed));
    layout.check_spread(tasks, nodes)?;
    ensure!(
        nodes > 0 && nodes <= ranks.len() as u64,
        "Requested node configuration is not available"
    );
    ensure!(
        tasks <= MOST_TASKS,
        "a step may have at most {MOST_TASKS} tasks; start more with mpirun or another launcher"
    );

    let (gpus, each) = (Gpus::read(options)?.0, [row.cpus.0.ceil() as u64, row.gpus]);
    let fits = |cpus: &u64| cpus.saturating_mul(tasks.div_ceil(nodes)) <= each[0];
    let cpus_per_task = layout.cpus_per_task.or(inherited("SLURM_CPUS_PER_TASK").filter(fits));
    let gpus_per_task =
        Some(gpus.per_task).filter(|&it| it > 0).or(inherited("SLURM_GPUS_PER_TASK")).unwrap_or(0);
    // A step within a step would wait for itself.
    let overlaps = manner.overlaps || inherited("SLURM_STEP_NUM_TASKS").is_some();
    ensure!(
        manner.overlaps || fits(&cpus_per_task.unwrap_or(1)),
        "More processors requested than permitted"
    );
    let need = |tasks: u64| {
        [
            if overlaps { 0 } else { tasks * cpus_per_task.unwrap_or(1) },
            gpus.on_each(nodes, tasks).max(gpus_per_task * tasks),
        ]
    };
    let needs = spread(tasks, nodes).map(need).collect_vec();
    ensure!(needs[0][1] <= row.gpus, "Invalid generic resource (gres) specification");

    let (shared, mut pause) = (Slots::open(slots)?, Duration::ZERO);
    let number = shared.next_step()?;
    let slots = if overlaps { Slots::open(None)? } else { shared };
    let places = loop {
        match slots.take(&ranks, each, &needs)? {
            Some(places) => break places,
            None if pause.is_zero() => say(&format!(
                "srun: Job {} step creation temporarily disabled, retrying (Requested nodes are busy)",
                row.id
            )),
            None => std::thread::sleep(pause),
        }
        pause = (pause + LONGEST_PAUSE / 20).min(LONGEST_PAUSE);
    };
    let node = |((rank, gpus), tasks): ((usize, Vec<u32>), u64)| {
        let own = |task: usize| {
            gpus.chunks(gpus_per_task.max(1) as usize)
                .nth(task)
                .filter(|_| gpus_per_task > 0)
                .unwrap_or(&gpus)
                .to_vec()
        };
        (
            row.nodes[rank].clone(),
            (0..tasks as usize).map(|it| Some(own(it)).filter(|it| !it.is_empty())).collect(),
        )
    };
    Ok(Tasks {
        number,
        cpus_per_task,
        nodes: places.into_iter().zip(spread(tasks, nodes)).map(node).collect(),
        _slots: slots,
    })
}
