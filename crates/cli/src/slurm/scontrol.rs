//! `scontrol`.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use apportion_api::administration::Administration;
use apportion_api::roster::{NodeAction, NodeStatus};
use apportion_api::{Action, Arrays, JobDetail, Revision, State};
use apportion_engine::{MILLICPUS_PER_CPU, names};
use apportion_notation::name::printable;
use apportion_notation::policy::Orders;
use itertools::Itertools;

use super::cluster::{self, Cluster, Partitions, account_of, amount};
use super::fields::{self, Entry, NULL, time_or};
use super::options::Options;
use super::selection::{JobName, Selection};
use super::values::{self, MEBIBYTE, show_length, show_size, show_time};
use super::{CLUSTER, Command, VERSION, Verbatim, connect, hosts, sinfo, squeue};
use crate::connection::Connection;

pub(super) const COMMAND: Command = Command {
    name: "scontrol",
    example: "show job 42",
    options: &["all,a clusters,M= details,d oneliner,o quiet,Q hide json local yaml"],
    runs_program: false,
    usage_status: 1,
    outage: ("slurm_load_jobs error: ", 1),
    run: scontrol,
};
const MOST_TASKS: u64 = 10_000_000;

fn scontrol(options: &Options, orders: Orders) -> Result<u8> {
    let is_one_line = options.has("oneliner");
    options.accept(&["all", "details", "quiet", "hide", "local"]);
    options.finish("json yaml")?;
    let words = options.operands.iter().map(|it| it.to_string_lossy()).collect_vec();
    let words = words.iter().map(|it| &**it).collect_vec();
    let (verb, rest) = words
        .split_first()
        .context("name what to do, such as `show job`; there is no interactive mode")?;
    match &*verb.to_lowercase() {
        "show" => show(rest, is_one_line),
        "hold" | "uhold" => control(Action::Hold, rest),
        "release" => control(Action::Release, rest),
        "requeue" => {
            // A job that requeues itself is told to stop at once, and this with it.
            signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::default())?;
            control(Action::Requeue, rest)
        }
        "update" => update(rest, orders),
        "ping" => {
            let state = if connect().and_then(|mut it| it.rows(Vec::new())).is_ok() {
                "UP"
            } else {
                "DOWN"
            };
            writeln!(io::stdout(), "Slurmctld(primary) at {CLUSTER} is {state}")?;
            Ok(u8::from(state == "DOWN"))
        }
        "version" => Ok(writeln!(io::stdout(), "{VERSION}").map(|()| 0)?),
        _ => Err(Verbatim(1, format!("invalid keyword: {verb}")).into()),
    }
}

fn ids(connection: &mut Connection, words: &[&str]) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    let is_of_ids = |key: &str| ["job", "jobid"].contains(&&*key.to_lowercase());
    let lists = words
        .iter()
        .map(|&it| it.split_once('=').filter(|it| is_of_ids(it.0)).map_or(it, |it| it.1));
    for text in lists.flat_map(hosts::items) {
        let found = JobName::read(text)
            .map(|it| it.resolve(connection))
            .transpose()?
            .filter(|it| !it.is_empty());
        ids.extend(
            found.ok_or_else(|| Verbatim(1, format!("Invalid job id specified for job {text}")))?,
        );
    }
    ensure!(!ids.is_empty(), "name a job");
    Ok(ids)
}

fn control(action: Action, words: &[&str]) -> Result<u8> {
    let mut connection = connect()?;
    let ids = ids(&mut connection, words)?;
    let counts = connection.control(action, &ids)?;
    for (&id, _) in
        ids.iter().zip(counts).filter(|&(_, count)| count == 0 && action != Action::Release)
    {
        match connection.job(id)?.row.state {
            State::Pending => {}
            State::Running => {
                bail!(Verbatim(1, format!("Job is no longer pending execution for job {id}")))
            }
            _ => bail!(Verbatim(1, format!("Job has already finished for job {id}"))),
        }
    }
    Ok(0)
}

fn update(words: &[&str], orders: Orders) -> Result<u8> {
    let mut settings = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let (key, value) = word
            .split_once('=')
            .or_else(|| Some((word, words.next()?)))
            .with_context(|| format!("Invalid input: {word}"))?;
        settings.push((key.to_lowercase(), value));
    }
    let mut take =
        |keys: &[&str]| settings.extract_if(.., |it| keys.contains(&&*it.0)).last().map(|it| it.1);
    let mut connection = connect()?;
    if let Some(nodes) = take(&["nodename", "node"]) {
        let action = match &*take(&["state"]).unwrap_or_default().to_lowercase() {
            "drain" => NodeAction::Drain { evict: false },
            "down" => NodeAction::Drain { evict: true },
            "resume" | "idle" | "undrain" => NodeAction::Resume,
            _ => bail!("a node's State can be set to DRAIN, DOWN or RESUME"),
        };
        let (names, reason) = (
            hosts::expand(nodes).context("Invalid node name specified")?,
            take(&["reason"]).map(str::to_owned),
        );
        ensure!(settings.is_empty(), "Apportion cannot update a node's {}", settings[0].0);
        return connection.administer(Administration::Nodes { names, action, reason }).map(|_| 0);
    }
    let ids = ids(
        &mut connection,
        &[take(&["jobid", "job"]).context("No valid entity in update command")?],
    )?;
    let mut revision = Revision::default();
    for (key, value) in settings {
        let invalid = || anyhow!("Invalid {key} value: {value}");
        let mut note = |name: &str| revision.notes.insert(name.to_owned(), value.to_owned());
        match &*key {
            "name" | "jobname" => revision.name = Some(value.to_owned()),
            "timelimit" if value.starts_with(['+', '-']) && value != "-1" => {
                let change = values::time_limit(&value[1..]).ok_or_else(invalid)? as i64;
                let mut limits = connection
                    .rows(ids.clone())?
                    .into_iter()
                    .map(|it| it.time_limit_s.map(|it| (it.0 * 1000.0) as i64));
                let limit = limits
                    .all_equal_value()
                    .ok()
                    .flatten()
                    .context("there is no one time limit to add to")?;
                let limit = if value.starts_with('+') { limit + change } else { limit - change };
                revision.time_limit_ms =
                    Some(u64::try_from(limit).ok().filter(|&it| it > 0).ok_or_else(invalid)?);
            }
            "timelimit" => {
                revision.time_limit_ms = Some(values::time_limit(value).ok_or_else(invalid)?)
            }
            "account" => {
                revision.queue =
                    cluster::queue_of(value, &cluster::policy(&mut connection, orders)?)
            }
            "qos" => revision.qos = Some(value.to_owned()),
            "comment" => drop(note("comment")),
            "minmemorynode" => revision.memory = Some(values::size(value).ok_or_else(invalid)?),
            "mincpusnode" => {
                revision.millicpus = Some(
                    u64::from(value.parse::<u32>().map_err(|_| invalid())?) * MILLICPUS_PER_CPU,
                )
            }
            "nice" => {
                revision.priority =
                    Some(value.parse::<i32>().map_err(|_| invalid())?.saturating_neg())
            }
            "arraytaskthrottle" => revision.throttle = Some(value.parse().map_err(|_| invalid())?),
            "dependency" if ["", "0"].contains(&value) => revision.drop_dependencies = true,
            "partition" => {
                note("partition");
                let is_default = value == Partitions::read(&mut connection)?.default;
                let features = connection
                    .job(ids[0])?
                    .row
                    .notes
                    .remove("constraint")
                    .map(|it| it.replace(['(', ')'], ""));
                revision.constraint = Some(
                    (!is_default)
                        .then(|| value.replace(',', "|"))
                        .into_iter()
                        .chain(features)
                        .join(","),
                );
            }
            _ => bail!("Apportion cannot update a job's {key} to {value}"),
        }
    }
    ids.into_iter().try_for_each(|id| connection.update(id, revision.clone()).map(drop)).map(|()| 0)
}

fn show(words: &[&str], is_one_line: bool) -> Result<u8> {
    let (entity, rest) = words.split_first().context("name what to show")?;
    let (entity, argument) = entity
        .split_once('=')
        .map_or((*entity, rest.first().copied()), |(entity, it)| (entity, Some(it)));
    let listed = || {
        let list = argument.map(str::to_owned).or_else(|| {
            std::env::var("SLURM_JOB_NODELIST").or_else(|_| std::env::var("SLURM_NODELIST")).ok()
        });
        hosts::expand(&list.context("host list is empty")?).context("Invalid hostlist")
    };
    let missing = |what: &str, name: &str| {
        writeln!(io::stdout(), "{what} {} not found", printable(name)).map(|()| 1)
    };
    let records = match entity.to_lowercase().trim_end_matches('s') {
        "hostname" => return lines(listed()?),
        "hostlist" => return lines([hosts::compress(&listed()?)]),
        "hostlistsorted" => {
            return lines([hosts::compress(
                &listed()?
                    .into_iter()
                    .sorted_by_key(|it| apportion_front::node::natural(it))
                    .collect_vec(),
            )]);
        }
        "config" | "conf" => return connect().and_then(|_| lines(configuration())),
        "job" | "jobid" => jobs(argument)?,
        "node" => {
            let cluster = Cluster::read(&mut connect()?)?;
            let names = if argument.is_some() { listed()? } else { Vec::new() };
            if let Some(unknown) =
                names.iter().find(|&name| cluster.nodes.iter().all(|it| it.name != *name))
            {
                return Ok(missing("Node", unknown)?);
            }
            cluster
                .nodes
                .iter()
                .filter(|it| names.is_empty() || names.contains(&it.name))
                .map(|it| node(it, &cluster))
                .collect()
        }
        "partition" | "part" => {
            let cluster = Cluster::read(&mut connect()?)?;
            let found = cluster
                .partitions
                .all()
                .filter(|&it| argument.is_none_or(|name| name == it))
                .map(|it| partition(it, &cluster))
                .collect_vec();
            if found.is_empty() {
                return Ok(missing("Partition", argument.unwrap_or_default())?);
            }
            found
        }
        "reservation" | "re" => {
            return connect().and_then(|_| lines(["No reservations in the system".to_owned()]));
        }
        _ => bail!(Verbatim(1, format!("invalid entity:{entity} for keyword:show"))),
    };
    let (between, after) = if is_one_line { (" ", "") } else { ("\n   ", "\n") };
    let mut out = crate::table::stdout();
    records.iter().try_for_each(|it| {
        writeln!(out, "{}{after}", it.iter().map(|it| printable(it)).join(between))
    })?;
    Ok(out.flush().map(|()| 0)?)
}

fn lines(all: impl IntoIterator<Item = String>) -> Result<u8> {
    let mut out = crate::table::stdout();
    all.into_iter().try_for_each(|it| writeln!(out, "{}", printable(&it)))?;
    Ok(out.flush().map(|()| 0)?)
}

fn configuration() -> [String; 5] {
    let settings = [
        ("ClusterName", CLUSTER.to_owned()),
        ("MaxArraySize", MOST_TASKS.to_string()),
        ("MinJobAge", format!("{} sec", squeue::MIN_JOB_AGE_S)),
        ("MpiDefault", "none".to_owned()),
        ("SLURM_VERSION", VERSION.trim_start_matches("slurm ").to_owned()),
    ];
    settings.map(|(key, value)| format!("{key:23} = {value}"))
}

fn jobs(name: Option<&str>) -> Result<Vec<Vec<String>>> {
    let mut selection = Selection::default();
    selection
        .jobs
        .extend(name.map(|it| JobName::read(it).ok_or_else(squeue::unknown_job)).transpose()?);
    selection.arrays = Arrays::Folded;
    selection.alive_since = name.is_none().then(squeue::lately);
    let mut connection = connect()?;
    let partition = Partitions::read(&mut connection)?.default;
    let rows = selection.rows(&mut connection, &partition)?;
    match (name, rows.is_empty()) {
        (Some(_), true) => Err(squeue::unknown_job().into()),
        (None, true) => Ok(vec![vec!["No jobs in the system".to_owned()]]),
        _ => fields::entries(&rows, &partition, true)
            .map(|it| Ok(job(it, &connection.job(it.row.id)?)))
            .collect(),
    }
}

fn job(entry: Entry, detail: &JobDetail) -> Vec<String> {
    let row = entry.row;
    let of_array = row
        .array
        .zip(entry.indexes())
        .map(|(array, index)| format!(" ArrayJobId={array} ArrayTaskId={index}"));
    let uid =
        apportion_trust::peer::uid_of(&row.user).map(|it| format!("({it})")).unwrap_or_default();
    let restarts = row.attempts.saturating_sub(u32::from(row.state != State::Pending));
    let nodes = if row.nodes.is_empty() { NULL.to_owned() } else { entry.nodes() };
    let memory =
        if row.notes.contains_key("mem-per-cpu") { "MinMemoryCPU" } else { "MinMemoryNode" };
    let tasks = entry.note("ntasks", &row.node_count.to_string());
    let mut lines = vec![
        format!("JobId={}{} JobName={}", row.id, of_array.unwrap_or_default(), row.name),
        format!("UserId={}{uid} GroupId={}", row.user, row.group.as_deref().unwrap_or(NULL)),
        format!(
            "Nice={} Account={} QOS={}",
            row.priority.saturating_neg(),
            account_of(&row.queue),
            fields::quality(row)
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            fields::state(row).0,
            entry.reason(),
            entry.dependency()
        ),
        format!(
            "Requeue={} Restarts={restarts} BatchFlag={} ExitCode={}",
            u8::from(!detail.protected),
            entry.note("batch", "1"),
            entry.exit_code()
        ),
        format!("RunTime={} TimeLimit={}", show_length(entry.elapsed(), true), entry.limit(true)),
        format!("SubmitTime={}", show_time(row.submitted)),
        format!(
            "StartTime={} EndTime={}",
            time_or(row.started, "Unknown"),
            time_or(entry.end(), "Unknown")
        ),
        format!("Partition={}", entry.partition()),
        format!("NodeList={nodes}"),
        format!("BatchHost={}", row.nodes.first().map_or(NULL, |it| it)),
        format!(
            "NumNodes={} NumCPUs={} NumTasks={tasks} CPUs/Task={}",
            row.node_count,
            entry.cpus(),
            entry.note("cpus-per-task", "1")
        ),
        format!("TRES={}", entry.resources()),
        format!("MinCPUsNode={} {memory}={}", row.cpus.0.ceil(), entry.memory()),
        format!("Features={}", entry.note("constraint", NULL)),
    ];
    lines.extend(row.notes.get("comment").map(|it| format!("Comment={it}")));
    if let Some(private) = &detail.private {
        let files = [
            ("WorkDir", &private.directory),
            ("StdErr", private.errors.as_ref().unwrap_or(&private.output)),
            ("StdOut", &private.output),
        ];
        lines.push(format!("Command={}", private.command.join(" ")));
        lines.extend(files.map(|(key, path)| format!("{key}={path}")));
    }
    lines
}

fn resources(nodes: &[&NodeStatus], of: fn(&NodeStatus, &str) -> u64) -> String {
    let sum = |resource| nodes.iter().map(|it| of(it, resource)).sum::<u64>();
    let gpus = (sum(names::GPU) > 0).then(|| format!(",gres/gpu={}", sum(names::GPU)));
    format!(
        "cpu={},mem={}{}",
        sum(names::CPU),
        show_size(sum(names::MEMORY)),
        gpus.unwrap_or_default()
    )
}

fn node(node: &NodeStatus, cluster: &Cluster) -> Vec<String> {
    let (cpus, name) = (amount(node, names::CPU), &node.name);
    let [memory, booked] = [amount, sinfo::used].map(|of| of(node, names::MEMORY) / MEBIBYTE);
    let lines = [
        format!("NodeName={name}"),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus}", sinfo::used(node, names::CPU)),
        format!("AvailableFeatures={}", sinfo::features(node)),
        format!("Gres={}", sinfo::gres(node)),
        format!("NodeAddr={name} NodeHostName={name}"),
        format!("RealMemory={memory} AllocMem={booked}"),
        format!("State={}", sinfo::state(node).0.to_uppercase()),
        format!(
            "Partitions={}",
            cluster.partitions.all().filter(|it| cluster.is_in(node, it)).join(",")
        ),
        format!("CfgTRES={}", resources(&[node], amount)),
        format!(
            "AllocTRES={}",
            if node.jobs.is_empty() { String::new() } else { resources(&[node], sinfo::used) }
        ),
    ];
    lines.into_iter().chain(node.reason.iter().map(|it| format!("Reason={it}"))).collect()
}

fn partition(name: &str, cluster: &Cluster) -> Vec<String> {
    let nodes = cluster.nodes.iter().filter(|it| cluster.is_in(it, name)).collect_vec();
    let cpus: u64 = nodes.iter().map(|it| amount(it, names::CPU)).sum();
    vec![
        format!("PartitionName={name}"),
        format!("Default={}", if name == cluster.partitions.default { "YES" } else { "NO" }),
        "MaxNodes=UNLIMITED MaxTime=UNLIMITED".to_owned(),
        format!("Nodes={}", hosts::compress(&nodes.iter().map(|it| &it.name).collect_vec())),
        format!("State=UP TotalCPUs={cpus} TotalNodes={}", nodes.len()),
        format!("TRES={},node={}", resources(&nodes, amount), nodes.len()),
    ]
}
