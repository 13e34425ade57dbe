//! How many nodes a job needs, and how much of each.
//!
//! Slurm's jobs are tasks, and ours are alike on each node. So the tasks are spread evenly over the
//! fewest nodes that can hold them, and each node is booked for as many as the fullest has.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use apportion_api::NewJob;
use apportion_api::roster::NodeStatus;
use apportion_engine::{MILLICPUS_PER_CPU, names};
use apportion_notation::label;
use itertools::Itertools;

use super::cluster::{self, amount};
use super::options::Options;
use super::{Verbatim, hosts, values};
use crate::connection::Connection;

pub(super) const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

/// How a job's tasks are to lie. What was not asked for is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Layout {
    pub(super) tasks: Option<u64>,
    pub(super) tasks_per_node: Option<u64>,
    pub(super) cpus_per_task: Option<u64>,
}

/// How many of `tasks` each of `nodes` has.
pub(super) fn spread(tasks: u64, nodes: u64) -> impl Iterator<Item = u64> {
    (0..nodes).map(move |node| tasks / nodes + u64::from(node < tasks % nodes))
}

impl Layout {
    pub(super) fn read(options: &Options) -> Result<Self> {
        Ok(Self {
            tasks: options.count("ntasks")?,
            tasks_per_node: options.count("ntasks-per-node")?.or(options.count("tasks-per-node")?),
            cpus_per_task: options.count("cpus-per-task")?,
        })
    }

    pub(super) fn check_spread(self, tasks: u64, nodes: u64) -> Result<()> {
        let most = self.tasks_per_node.unwrap_or(u64::MAX);
        ensure!(
            tasks <= most.saturating_mul(nodes),
            "--ntasks-per-node={most} leaves no room for {tasks} tasks"
        );
        Ok(())
    }
}

/// Of a range, the least.
pub(super) fn node_count(options: &Options) -> Result<Option<u64>> {
    options.read("nodes", |it| {
        it.split('-').next()?.parse::<u32>().ok().filter(|&it| it > 0).map(u64::from)
    })
}

pub(super) fn node_names(options: &Options, name: &str) -> Result<Vec<String>> {
    Ok(options.read(name, hosts::expand)?.unwrap_or_default())
}

/// The GPUs that were asked for, in whichever way.
#[derive(Clone, Debug, Default)]
pub(super) struct Gpus {
    total: u64,
    per_node: u64,
    pub(super) per_task: u64,
    model: Option<String>,
}

impl Gpus {
    /// Also gives the other things that `--gres` names.
    pub(super) fn read(options: &Options) -> Result<(Self, BTreeMap<String, u64>)> {
        let (mut gpus, mut others) = (Self::default(), BTreeMap::new());
        for (name, count) in [
            ("gpus", &mut gpus.total),
            ("gpus-per-node", &mut gpus.per_node),
            ("gpus-per-task", &mut gpus.per_task),
        ] {
            let read = |text: &str| {
                values::counted(&format!("gpu:{text}"))
                    .map(|(_, model, count)| (model.map(str::to_owned), count))
            };
            if let Some((model, stated)) = options.read(name, read)? {
                (*count, gpus.model) = (stated, model.or(gpus.model));
            }
        }
        let items = |text: &str| {
            let each = text
                .split(',')
                .filter(|it| !it.eq_ignore_ascii_case("none"))
                .map(|it| values::counted(it.trim_start_matches("gres/")));
            each.map(|it| {
                it.map(|(name, kind, count)| (name.to_owned(), kind.map(str::to_owned), count))
            })
            .collect::<Option<Vec<_>>>()
        };
        for (name, kind, count) in options.read("gres", items)?.unwrap_or_default() {
            if name == names::GPU {
                ensure!(
                    gpus.per_node == 0,
                    "{}a job's GPUs are all of one kind, so name them once",
                    options.place_of("gres")
                );
                (gpus.per_node, gpus.model) = (count, kind.or(gpus.model));
            } else {
                others.insert([Some(name), kind].into_iter().flatten().join(":"), count);
            }
        }
        Ok((gpus, others))
    }

    /// On each of so many nodes, with so many tasks.
    pub(super) fn on_each(&self, nodes: u64, tasks: u64) -> u64 {
        self.per_node.max(self.total.div_ceil(nodes)).max(self.per_task * tasks)
    }
}

/// What one node must have.
#[derive(Clone, Copy)]
struct Part {
    cpus: u64,
    memory: Option<u64>,
    gpus: u64,
}

pub(super) fn size(
    job: &mut NewJob,
    options: &Options,
    connection: &mut Connection,
) -> Result<Layout> {
    let (mut layout, (mut gpus, resources)) = (Layout::read(options)?, Gpus::read(options)?);
    let (memory_kind, is_ambiguous) = options.latest(&MEMORY);
    if is_ambiguous {
        bail!(Verbatim(
            1,
            format!(
                "{}: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
                options.command
            )
        ));
    }
    let memory = memory_kind.map(|it| options.read(it, values::size)).transpose()?.flatten();
    let (cpus_per_gpu, stated_nodes) = (options.count("cpus-per-gpu")?, node_count(options)?);
    let named = job.only_nodes.len() as u64;
    ensure!(
        named == 0 || stated_nodes.is_none_or(|it| it <= named),
        "{}--nodelist must name at least as many nodes as --nodes",
        options.place_of("nodelist")
    );
    let least_nodes = stated_nodes.unwrap_or(named.max(1));
    if let Some(each) = options.count("ntasks-per-gpu")? {
        let asked = gpus.on_each(least_nodes, 0) * least_nodes;
        let tasks = *layout.tasks.get_or_insert(each.saturating_mul(asked.max(1)));
        gpus.total = gpus.total.max(tasks.div_ceil(each));
    }
    let least_cpus = options.count("mincpus")?.unwrap_or(0);
    let is_overcommitted = options.has("overcommit");
    let memory_for = |cpus, gpus| {
        let times = match memory_kind {
            Some("mem-per-cpu") => cpus,
            Some("mem-per-gpu") => gpus,
            _ => 1,
        };
        memory.filter(|_| times > 0).map(|it| it.saturating_mul(times))
    };
    let part = |nodes: u64| {
        let tasks =
            layout.tasks.map(|it| it.div_ceil(nodes)).or(layout.tasks_per_node).unwrap_or(1);
        let gpus = gpus.on_each(nodes, tasks);
        let of_tasks = layout.cpus_per_task.unwrap_or(1).saturating_mul(if is_overcommitted {
            1
        } else {
            tasks
        });
        let cpus = of_tasks.max(cpus_per_gpu.unwrap_or(0).saturating_mul(gpus)).max(least_cpus);
        Part { cpus, memory: memory_for(cpus, gpus), gpus }
    };
    let constraint = label::constraint(job.constraint.as_deref().unwrap_or_default())
        .map_err(|it| anyhow!(it))?;
    let is_allowed = |it: &&NodeStatus| {
        constraint.is_met_by(&it.labels)
            && !job.except_nodes.contains(&it.name)
            && (named == 0 || job.only_nodes.contains(&it.name))
            && gpus.model.as_ref().is_none_or(|model| it.gpu_model.as_ref() == Some(model))
    };
    // Listing the nodes of a large cluster takes far longer than all the rest.
    let depends_on_nodes = options.peek("exclusive").is_some()
        || part(least_nodes).memory == Some(0)
        || (stated_nodes.is_none() && layout.tasks.unwrap_or(gpus.total) > least_nodes);
    let all = if depends_on_nodes { cluster::nodes(connection)? } else { Vec::new() };
    let allowed = all.iter().filter(is_allowed).collect_vec();
    let hosts = |Part { cpus, memory, gpus }: Part| {
        let needs = [(names::CPU, cpus), (names::MEMORY, memory.unwrap_or(0)), (names::GPU, gpus)];
        allowed.iter().copied().filter(move |node| {
            needs.iter().all(|&(resource, need)| amount(node, resource) >= need)
        })
    };
    let nodes = match (stated_nodes, layout.tasks, layout.tasks_per_node) {
        (Some(nodes), tasks, _) => nodes.min(tasks.unwrap_or(nodes)),
        (None, Some(tasks), Some(each)) => tasks.div_ceil(each),
        (None, tasks, _) => {
            let most = tasks.unwrap_or(gpus.total).min(allowed.len() as u64);
            (least_nodes..=most)
                .find(|&it| hosts(part(it)).count() as u64 >= it)
                .unwrap_or(least_nodes)
        }
    };
    layout.check_spread(layout.tasks.unwrap_or(0), nodes)?;
    let mut part = part(nodes);
    options.take_for_granted("exclusive", &[""]);
    if options.peek("exclusive") == Some("") {
        // Whole nodes must be alike. The commonest kind is taken, and one with no idle GPUs if there is any.
        let kinds = hosts(part).counts_by(|it| (amount(it, names::CPU), amount(it, names::GPU)));
        let kind = kinds.into_iter().max_by_key(|&((cpus, gpus), count)| {
            (count as u64 >= nodes, gpus <= part.gpus, count, cpus, gpus)
        });
        if let Some(((cpus, gpus), _)) = kind {
            part = Part { cpus, gpus, memory: memory_for(cpus, gpus) };
        }
        let larger: BTreeSet<_> = allowed
            .iter()
            .filter(|it| amount(it, names::CPU) > part.cpus)
            .map(|it| it.name.clone())
            .collect();
        job.except_nodes.extend(larger);
    }
    if memory_kind == Some("mem-per-gpu") && part.gpus == 0 {
        options.warn("--mem-per-gpu is ignored, since the job has no GPUs");
    }
    if let Some(stated) = stated_nodes.filter(|&it| it > nodes) {
        options.warn(&format!(
            "can't run {nodes} processes on {stated} nodes, setting nnodes to {nodes}"
        ));
    }
    if part.memory == Some(0) {
        part.memory = hosts(part).map(|it| amount(it, names::MEMORY)).min();
    }
    layout.tasks = layout.tasks.or(layout.tasks_per_node.map(|it| it * nodes));
    job.nodes = nodes.try_into().context("that is too many nodes")?;
    (job.millicpus, job.memory, job.gpus) =
        (part.cpus.saturating_mul(MILLICPUS_PER_CPU), part.memory, part.gpus);
    (job.gpu_model, job.resources) = (gpus.model.filter(|_| part.gpus > 0), resources);
    let licences = |text: &str| {
        text.split(',')
            .map(|it| values::counted(it).map(|it| (it.0.to_owned(), it.2.div_ceil(nodes))))
            .collect::<Option<Vec<_>>>()
    };
    job.resources.extend(options.read("licenses", licences)?.unwrap_or_default());
    Ok(layout)
}
