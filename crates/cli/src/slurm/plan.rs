//! A job from the options that `sbatch`, `salloc` and `srun` share.
//!
//! Slurm's jobs are tasks, and ours are alike on each node. So the tasks are spread evenly over the
//! fewest nodes that can hold them, and each node is booked for as many as the fullest has.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use apportion_api::roster::NodeStatus;
use apportion_api::{ClientError, Condition, Failure, NewJob};
use apportion_engine::{MILLICPUS_PER_CPU, names};
use apportion_notation::label;
use apportion_notation::policy::Orders;
use itertools::Itertools;

use super::cluster::{self, Cluster, amount};
use super::options::Options;
use super::{Verbatim, hosts, selection, values};
use crate::connection::Connection;
use crate::table::say;

pub(super) const OPTIONS: &str = "
    account,A= begin,b= chdir,D= clusters,M= comment= constraint,C= cpus-per-gpu= cpus-per-task,c= dependency,d=
    exclude,x= exclusive? export= gpus,G= gpus-per-node= gpus-per-task= gres= hold,H job-name,J= licenses,L=
    mail-type= mem= mem-per-cpu= mem-per-gpu= nice? nodelist,w= nodes,N= ntasks,n= ntasks-per-gpu= ntasks-per-node=
    partition,p= priority= qos,q= quiet,Q signal= time,t= wckey= no-kill,k? overcommit,O oversubscribe,s
    tasks-per-node= acctg-freq= bb= bbf= cluster-constraint= container= contiguous core-spec,S= cores-per-socket=
    cpu-freq= deadline= delay-boot= distribution,m= extra-node-info,B= gid= gpu-bind= gpu-freq= gpus-per-socket=
    gres-flags= hint= mail-user= mcs-label= mem-bind= mincpus= network= nodefile,F= ntasks-per-core=
    ntasks-per-socket= power= prefer= profile= reboot reservation= sockets-per-node= spread-job switches=
    thread-spec= threads-per-core= time-min= tmp= uid= use-min-nodes";
/// Without these, a job would run in another way or another place than was meant.
pub(super) const ESSENTIAL: &str = "bb bbf container export-file gid gpus-per-socket het-group mpi multi-prog nodefile reservation task-epilog task-prolog uid";
const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];
const BAD_DEPENDENCY: &str = "Job dependency problem";
const NO_SUCH_NODES: &str = "Requested node configuration is not available";
/// Words in a refusal of ours, the option that is then at fault, and what Slurm calls that.
const KINDS: [(&str, &str, &str); 6] = [
    ("cannot run after", "dependency", BAD_DEPENDENCY),
    ("a dependency", "dependency", BAD_DEPENDENCY),
    ("qos", "qos", "Invalid qos specification"),
    (
        " at most ",
        "",
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
    ),
    ("queue", "account", "Invalid account or account/partition combination specified"),
    ("name ", "job-name", "Invalid job name specified"),
];

/// A refusal as Slurm words it: the cause on a line of its own, and then the kind.
#[derive(Debug, thiserror::Error)]
#[error("{}", cause.as_deref().unwrap_or(kind))]
pub(super) struct Rejection {
    cause: Option<String>,
    kind: &'static str,
}

pub(super) fn rejection(kind: &'static str, cause: Option<String>) -> anyhow::Error {
    anyhow!(Rejection { cause, kind })
}

/// `failed` is how the command says that it got no job.
pub(super) fn reword(error: anyhow::Error, failed: &str, options: &Options) -> anyhow::Error {
    let Rejection { cause, kind } = match (error.downcast_ref::<Rejection>(), error.downcast_ref())
    {
        (Some(it), _) => Rejection { cause: it.cause.clone(), kind: it.kind },
        (_, Some(ClientError::Failure(Failure::Invalid(cause) | Failure::Forbidden(cause)))) => {
            let kind = KINDS.iter().find(|it| cause.contains(it.0));
            let (_, option, kind) = kind.unwrap_or(&("", "", NO_SUCH_NODES));
            Rejection { cause: Some(options.place_of(option) + cause), kind }
        }
        _ => return error,
    };
    anyhow!("{}{failed}: {kind}", cause.map(|it| it + "\n").unwrap_or_default())
}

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

/// A job that lacks only its command and its files.
pub(super) struct Plan {
    pub(super) job: NewJob,
    pub(super) layout: Layout,
    pub(super) partition: String,
}

impl Plan {
    pub(super) fn new(
        options: &Options,
        connection: &mut Connection,
        orders: Orders,
    ) -> Result<Self> {
        let cluster = Cluster::read(connection)?;
        let mut job = NewJob {
            key: uuid::Uuid::now_v7().into_bytes(),
            name: options
                .get("job-name")
                .filter(|it| !it.trim().is_empty())
                .map(|it| it.trim().to_owned()),
            constraint: constraint(options, &cluster)?,
            only_nodes: node_names(options, "nodelist")?.into_iter().collect(),
            except_nodes: node_names(options, "exclude")?.into_iter().collect(),
            time_limit_ms: options.read("time", values::time_limit)?.filter(|&it| it > 0),
            warning: options.read("signal", values::warning)?,
            hold: options.has("hold"),
            ..NewJob::default()
        };
        if let Some(unknown) =
            job.only_nodes.iter().find(|&name| cluster.nodes.iter().all(|it| it.name != *name))
        {
            let cause = format!("{}there is no node {unknown}", options.place_of("nodelist"));
            return Err(rejection("Invalid node name specified", Some(cause)));
        }
        let niceness = options
            .read("nice", |it| if it.is_empty() { Some(100) } else { it.parse::<i32>().ok() })?;
        job.priority = options
            .read("priority", |it| it.parse().ok())?
            .unwrap_or(0_i32)
            .saturating_sub(niceness.unwrap_or(0));
        if options.has("account") || options.has("qos") {
            let policy = cluster::policy(connection, orders)?;
            job.queue = options.get("account").and_then(|it| cluster::queue_of(it, &policy));
            let is_real =
                |qos: &&str| *qos != "normal" || policy.tags.keys().any(|it| it.1 == *qos);
            job.qos = options.get("qos").filter(is_real).map(str::to_owned);
        }
        let mail = options
            .list("mail-type")
            .into_iter()
            .map(str::to_uppercase)
            .filter(|it| it != "NONE")
            .collect_vec();
        job.notify = mail.iter().any(|it| ["END", "FAIL", "ALL"].contains(&&**it));
        if mail.iter().any(|it| !["END", "ALL"].contains(&&**it)) {
            say(&format!(
                "{}: warning: Apportion sends notices only when a job ends, however it does",
                options.command
            ));
        }
        depend(&mut job, options, connection)?;
        let layout = size(&mut job, options, &cluster)?;
        for name in [
            "partition",
            "comment",
            "constraint",
            "dependency",
            "gres",
            "mem-per-cpu",
            "wckey",
            "cpus-per-task",
        ] {
            job.notes.extend(
                options
                    .get(name)
                    .filter(|it| !it.is_empty())
                    .map(|it| (name.to_owned(), it.to_owned())),
            );
        }
        job.notes.extend(layout.tasks.map(|it| ("ntasks".to_owned(), it.to_string())));
        // Of a range of nodes, the least is always taken.
        options.accept(&["use-min-nodes"]);
        let partition = options.get("partition").unwrap_or(&cluster.default_partition).to_owned();
        Ok(Self { job, layout, partition })
    }
}

/// A site may send no notices, and that is no reason to refuse a job.
pub(super) fn submit(connection: &mut Connection, job: NewJob, command: &str) -> Result<u64> {
    let quiet = job.notify.then(|| NewJob { notify: false, ..job.clone() });
    match (connection.submit(job), quiet) {
        (Err(error), Some(quiet)) if error.to_string().contains("--notice-hook") => {
            say(&format!(
                "{command}: warning: --mail-type is ignored, since this site sends no notices"
            ));
            connection.submit(quiet)
        }
        (result, _) => result,
    }
}

fn constraint(options: &Options, cluster: &Cluster) -> Result<Option<String>> {
    let partitions = options
        .get("partition")
        .into_iter()
        .flat_map(|it| it.split(','))
        .filter(|it| !it.is_empty())
        .collect_vec();
    if let Some(unknown) = partitions.iter().find(|&it| !cluster.partitions().contains(it)) {
        let cause =
            format!("{}invalid partition specified: {unknown}", options.place_of("partition"));
        return Err(rejection("Invalid partition name specified", Some(cause)));
    }
    let partitions =
        (!partitions.contains(&&*cluster.default_partition)).then(|| partitions.join("|"));
    // Slurm reads `a&b|c` from the left and we would not, so that needs its parentheses.
    let features = options.read("constraint", |text| {
        let clauses = text
            .split(['&', ','])
            .map(|it| (it.strip_prefix('(').and_then(|it| it.strip_suffix(')')), it))
            .collect_vec();
        let is_clear = clauses.len() == 1
            || clauses.iter().all(|(inner, whole)| inner.is_some() || !whole.contains('|'));
        let plain = clauses.iter().map(|(inner, whole)| inner.unwrap_or(whole)).join(",");
        Some(plain).filter(|it| is_clear && label::constraint(it).is_ok())
    })?;
    Ok(partitions
        .into_iter()
        .chain(features)
        .filter(|it| !it.is_empty())
        .reduce(|a, b| format!("{a},{b}")))
}

fn depend(job: &mut NewJob, options: &Options, connection: &mut Connection) -> Result<()> {
    let text = options.get("dependency").unwrap_or_default();
    let bad = || {
        rejection(
            BAD_DEPENDENCY,
            Some(options.place_of("dependency"))
                .filter(|it| !it.is_empty())
                .map(|it| it + "Invalid --dependency specification"),
        )
    };
    if text.contains('?') && text.contains(',') {
        return Err(bad());
    }
    let mut conditions = Vec::new();
    for item in text.split([',', '?']).filter(|it| !it.is_empty() && *it != "0") {
        let (kind, jobs) = item.split_once(':').unwrap_or(("afterany", item));
        if item.eq_ignore_ascii_case("singleton") {
            conditions.push(Condition::NamesakesEnded);
            continue;
        }
        for name in jobs.split(':') {
            let (name, minutes) = name.split_once('+').unwrap_or((name, "0"));
            let (name, minutes) =
                selection::JobName::read(name).zip(minutes.parse::<u32>().ok()).ok_or_else(bad)?;
            let ids = name.resolve(connection)?;
            ensure!(
                !ids.is_empty(),
                rejection(
                    BAD_DEPENDENCY,
                    Some(format!("{}there is no job {name}", options.place_of("dependency")))
                )
            );
            for id in ids {
                conditions.push(match &*kind.to_lowercase() {
                    "after" => Condition::Started(id, u64::from(minutes) * 60_000),
                    "afterany" | "afterburstbuffer" => Condition::Ended(id),
                    "afterok" => Condition::Succeeded(id),
                    "afternotok" => Condition::Failed(id),
                    "aftercorr" => Condition::Counterpart(id),
                    _ => return Err(bad()),
                });
            }
        }
    }
    job.conditions = if text.contains('?') {
        vec![conditions]
    } else {
        conditions.into_iter().map(|it| vec![it]).collect()
    };
    job.conditions.extend(
        options.read("begin", |it| values::moment(it, true))?.map(|it| vec![Condition::Time(it)]),
    );
    Ok(())
}

/// What one node must have.
#[derive(Clone, Copy)]
struct Part {
    cpus: u64,
    memory: Option<u64>,
    gpus: u64,
}

fn size(job: &mut NewJob, options: &Options, cluster: &Cluster) -> Result<Layout> {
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
    let is_overcommitted = options.has("overcommit");
    let part = |nodes: u64| {
        let tasks =
            layout.tasks.map(|it| it.div_ceil(nodes)).or(layout.tasks_per_node).unwrap_or(1);
        let gpus = gpus.on_each(nodes, tasks);
        let of_tasks = layout.cpus_per_task.unwrap_or(1).saturating_mul(if is_overcommitted {
            1
        } else {
            tasks
        });
        let cpus = of_tasks.max(cpus_per_gpu.unwrap_or(0).saturating_mul(gpus));
        let times =
            [1, cpus, gpus][MEMORY.iter().position(|&it| Some(it) == memory_kind).unwrap_or(0)];
        Part { cpus, memory: memory.map(|it| it.saturating_mul(times)), gpus }
    };
    let constraint = label::constraint(job.constraint.as_deref().unwrap_or_default())
        .map_err(|it| anyhow!(it))?;
    let is_allowed = |it: &&NodeStatus| {
        constraint.is_met_by(&it.labels)
            && !job.except_nodes.contains(&it.name)
            && (named == 0 || job.only_nodes.contains(&it.name))
            && gpus.model.as_ref().is_none_or(|model| it.gpu_model.as_ref() == Some(model))
    };
    let allowed = cluster.nodes.iter().filter(is_allowed).collect_vec();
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
        let kinds = hosts(part)
            .map(|it| (amount(it, names::GPU) <= part.gpus, amount(it, names::CPU)))
            .counts();
        let kind = kinds
            .into_iter()
            .max_by_key(|&((is_tidy, cpus), count)| (count as u64 >= nodes, is_tidy, count, cpus));
        part.cpus = kind.map_or(part.cpus, |it| it.0.1);
        let larger: BTreeSet<_> = allowed
            .iter()
            .filter(|it| amount(it, names::CPU) > part.cpus)
            .map(|it| it.name.clone())
            .collect();
        job.except_nodes.extend(larger);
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
