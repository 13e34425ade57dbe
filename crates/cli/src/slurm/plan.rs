//! A job from the options that `sbatch`, `salloc` and `srun` share.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use apportion_api::{Condition, NewJob};
use apportion_notation::policy::Orders;
use apportion_notation::{explain, label};
use itertools::Itertools;

use super::cluster::{self, Partitions};
use super::options::Options;
use super::rejection::{BAD_ACCOUNT, BAD_DEPENDENCY, rejection};
use super::sizing::{Layout, MEMORY, node_names, size};
use super::{selection, values};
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
/// Each command that takes them has a prefix of its own for these.
pub(super) const VARIABLES: &str = "ACCOUNT=account CLUSTERS=clusters CONSTRAINT=constraint CONTAINER=container
    CPUS_PER_GPU=cpus-per-gpu EXCLUSIVE=exclusive? GPUS=gpus GPUS_PER_NODE=gpus-per-node GPUS_PER_TASK=gpus-per-task
    GRES=gres MEM_PER_CPU=mem-per-cpu MEM_PER_GPU=mem-per-gpu MEM_PER_NODE=mem OVERCOMMIT=overcommit?
    PARTITION=partition QOS=qos RESERVATION=reservation SIGNAL=signal TIMELIMIT=time WCKEY=wckey";
/// Without these, a job would run in another way or another place than was meant.
pub(super) const ESSENTIAL: &str = "bb bbf container export-file gid gpus-per-socket het-group mpi multi-prog nodefile reservation task-epilog task-prolog uid";

/// A job that lacks only its command and its files.
pub(super) struct Plan {
    pub(super) job: NewJob,
    pub(super) layout: Layout,
}

impl Plan {
    pub(super) fn new(
        options: &Options,
        connection: &mut Connection,
        orders: Orders,
    ) -> Result<Self> {
        let mut job = NewJob {
            key: uuid::Uuid::now_v7().into_bytes(),
            name: options
                .get("job-name")
                .filter(|it| !it.trim().is_empty())
                .map(|it| it.trim().to_owned()),
            constraint: constraint(options, connection)?,
            only_nodes: node_names(options, "nodelist")?.into_iter().collect(),
            except_nodes: node_names(options, "exclude")?.into_iter().collect(),
            time_limit_ms: options.read("time", values::time_limit)?.filter(|&it| it > 0),
            warning: options.read("signal", values::warning)?,
            hold: options.has("hold"),
            ..NewJob::default()
        };
        check_names(&job, options, connection)?;
        let niceness = options
            .read("nice", |it| if it.is_empty() { Some(100) } else { it.parse::<i32>().ok() })?;
        job.priority = options
            .read("priority", |it| it.parse().ok())?
            .unwrap_or(0_i32)
            .saturating_sub(niceness.unwrap_or(0));
        if options.has("account") || options.has("qos") {
            let policy = cluster::policy(connection, orders)?;
            job.queue = options.get("account").and_then(|it| cluster::queue_of(it, &policy));
            if let Some(queue) = job.queue.as_ref().filter(|it| !policy.knows_queue(it)) {
                let cause = options.place_of("account") + &explain::unknown_queue(queue, &policy);
                return Err(rejection(BAD_ACCOUNT, Some(cause)));
            }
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
            options.warn("Apportion sends notices only when a job ends, however it does");
        }
        depend(&mut job, options, connection)?;
        let layout = size(&mut job, options, connection)?;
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
        if options.latest(&MEMORY).0 != Some("mem-per-cpu") {
            job.notes.remove("mem-per-cpu");
        }
        job.notes.extend(layout.tasks.map(|it| ("ntasks".to_owned(), it.to_string())));
        // Of a range of nodes, the least is always taken.
        options.accept(&["use-min-nodes"]);
        Ok(Self { job, layout })
    }
}

fn check_names(job: &NewJob, options: &Options, connection: &mut Connection) -> Result<()> {
    if job.only_nodes.is_empty() && job.except_nodes.is_empty() {
        return Ok(());
    }
    let known: BTreeSet<_> = connection.nodes()?.into_iter().map(|node| node.name).collect();
    for (option, named) in [("nodelist", &job.only_nodes), ("exclude", &job.except_nodes)] {
        if let Some(unknown) = named.difference(&known).next() {
            let cause = format!("{}there is no node {unknown}", options.place_of(option));
            return Err(rejection("Invalid node name specified", Some(cause)));
        }
    }
    Ok(())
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

/// The labels of which a node needs one, unless any node will do.
fn partitions(options: &Options, connection: &mut Connection) -> Result<Option<String>> {
    let named = options.get("partition").into_iter().flat_map(|it| it.split(','));
    let named = named.filter(|it| !it.is_empty()).collect_vec();
    if named.is_empty() {
        return Ok(None);
    }
    let known = Partitions::read(connection)?;
    if let Some(unknown) = named.iter().find(|&it| !known.all().contains(it)) {
        let cause =
            format!("{}invalid partition specified: {unknown}", options.place_of("partition"));
        return Err(rejection("Invalid partition name specified", Some(cause)));
    }
    Ok((!named.contains(&&*known.default)).then(|| named.join("|")))
}

fn constraint(options: &Options, connection: &mut Connection) -> Result<Option<String>> {
    let partitions = partitions(options, connection)?;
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
