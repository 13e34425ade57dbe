//! `sinfo`.

use std::io::Write;

use anyhow::Result;
use apportion_api::roster::{NodeState, NodeStatus};
use apportion_engine::names;
use apportion_notation::policy::Orders;
use itertools::Itertools;

use super::cluster::{Cluster, amount};
use super::columns::{Columns, Field, field};
use super::fields::NULL;
use super::options::Options;
use super::values::{MEBIBYTE, show_now};
use super::{Command, connect, hosts, sizing};
use crate::table::stdout;

pub(super) const COMMAND: Command = Command {
    name: "sinfo",
    example: "--Node --long",
    options: &["all,a clusters,M= exact,e Format,O= format,o= list-reasons,R long,l Node,N nodes,n= noheader,h partition,p=
                states,t= summarize,s dead,d hide iterate,i= json local noconvert reservation,T responding,r sort,S= yaml"],
    runs_program: false,
    usage_status: 1,
    outage: ("slurm_load_partitions: ", 1),
    run: sinfo,
};

/// Nodes of one partition that are shown on one line.
struct Group<'a> {
    partition: &'a str,
    is_default: bool,
    nodes: &'a [&'a NodeStatus],
}

#[derive(Clone, Copy)]
enum Value {
    /// Nodes that differ in this are on different lines.
    Own(fn(&NodeStatus) -> String),
    Partition(fn(&Group) -> String),
    Sum(fn(&Group) -> String),
}

pub(super) fn used(node: &NodeStatus, resource: &str) -> u64 {
    node.used.get(resource).map_or(0, |it| it.0.ceil() as u64)
}

/// In full and in short.
pub(super) fn state(node: &NodeStatus) -> (&'static str, &'static str) {
    match node.state {
        NodeState::Up if node.jobs.is_empty() => ("idle", "idle"),
        NodeState::Up if used(node, names::CPU) < amount(node, names::CPU) => ("mixed", "mix"),
        NodeState::Up => ("allocated", "alloc"),
        NodeState::Unreachable => ("down*", "down*"),
        NodeState::Revoked => ("down", "down"),
        _ if node.jobs.is_empty() => ("drained", "drain"),
        _ => ("draining", "drng"),
    }
}

pub(super) fn gres(node: &NodeStatus) -> String {
    let model = node.gpu_model.as_ref().map(|it| format!(":{it}")).unwrap_or_default();
    let others = node
        .capacity
        .iter()
        .filter(|it| it.1.0 > 0.0 && ![names::CPU, names::MEMORY].contains(&&**it.0));
    let all = others
        .map(|(name, count)| {
            format!("{name}{}:{}", if name == names::GPU { &model } else { "" }, count.0)
        })
        .join(",");
    if all.is_empty() { NULL.to_owned() } else { all }
}

pub(super) fn features(node: &NodeStatus) -> String {
    if node.labels.is_empty() { NULL.to_owned() } else { node.labels.iter().join(",") }
}

/// Allocated, idle, other and total, given how much each node has and how much of that is in use.
fn tally(group: &Group, of: fn(&NodeStatus) -> (u64, u64)) -> [u64; 4] {
    group.nodes.iter().fold([0; 4], |[allocated, idle, other, total], node| {
        let (whole, used) = of(node);
        let (free, is_up) = (whole.saturating_sub(used), u64::from(node.state == NodeState::Up));
        [allocated + used, idle + free * is_up, other + free * (1 - is_up), total + whole]
    })
}

fn node_tally(group: &Group) -> [u64; 4] {
    tally(group, |it| (1, u64::from(!it.jobs.is_empty())))
}

const FIELDS: &[Field<Value>] = {
    use Value::{Own, Partition, Sum};
    &[
        field(
            'P',
            "partition",
            "PARTITION",
            Partition(|it| format!("{}{}", it.partition, if it.is_default { "*" } else { "" })),
        ),
        field('R', "partitionname", "PARTITION", Partition(|it| it.partition.to_owned())),
        field('a', "available", "AVAIL", Sum(|_| "up".to_owned())),
        field('l', "time", "TIMELIMIT", Sum(|_| "infinite".to_owned())),
        field('L', "defaulttime", "DEFAULTTIME", Sum(|_| "n/a".to_owned())),
        field('s', "size", "JOB_SIZE", Sum(|_| "1-infinite".to_owned())),
        field('r', "root", "ROOT", Sum(|_| "no".to_owned())),
        field('h', "oversubscribe", "OVERSUBSCRIBE", Sum(|_| "NO".to_owned())),
        field('g', "groups", "GROUPS", Sum(|_| "all".to_owned())),
        field('d', "disk", "TMP_DISK", Sum(|_| "0".to_owned())),
        field('w', "weight", "WEIGHT", Sum(|_| "1".to_owned())),
        field('D', "nodes", "NODES", Sum(|it| it.nodes.len().to_string())),
        field(
            'N',
            "nodelist",
            "NODELIST",
            Sum(|it| hosts::compress(&it.nodes.iter().map(|it| &it.name).collect_vec())),
        ),
        field('F', "nodeaiot", "NODES(A/I/O/T)", Sum(|it| node_tally(it).iter().join("/"))),
        field('A', "nodeai", "NODES(A/I)", Sum(|it| node_tally(it)[..2].iter().join("/"))),
        field(
            'C',
            "cpusstate",
            "CPUS(A/I/O/T)",
            Sum(|it| {
                tally(it, |it| (amount(it, names::CPU), used(it, names::CPU))).iter().join("/")
            }),
        ),
        field('n', "nodehost", "HOSTNAMES", Own(|it| it.name.clone())),
        field('t', "statecompact", "STATE", Own(|it| state(it).1.to_owned())),
        field('T', "statelong", "STATE", Own(|it| state(it).0.to_owned())),
        field('c', "cpus", "CPUS", Own(|it| amount(it, names::CPU).to_string())),
        field(
            'z',
            "socketcorethread",
            "S:C:T",
            Own(|it| format!("{}:1:1", amount(it, names::CPU))),
        ),
        field(
            'm',
            "memory",
            "MEMORY",
            Own(|it| (amount(it, names::MEMORY) / MEBIBYTE).to_string()),
        ),
        field('O', "cpusload", "CPU_LOAD", Own(|_| "N/A".to_owned())),
        field(
            'e',
            "freemem",
            "FREE_MEM",
            Own(|it| {
                (amount(it, names::MEMORY).saturating_sub(used(it, names::MEMORY)) / MEBIBYTE)
                    .to_string()
            }),
        ),
        field(
            ' ',
            "allocmem",
            "ALLOCMEM",
            Own(|it| (used(it, names::MEMORY) / MEBIBYTE).to_string()),
        ),
        field('G', "gres", "GRES", Own(gres)),
        field(' ', "gresused", "GRES_USED", Own(|it| format!("gpu:{}", used(it, names::GPU)))),
        field('f', "features", "AVAIL_FEATURES", Own(features)),
        field('b', "features_act", "ACTIVE_FEATURES", Own(features)),
        field('E', "reason", "REASON", Own(|it| it.reason.clone().unwrap_or("none".to_owned()))),
    ]
};

fn sinfo(options: &Options, _: Orders) -> Result<u8> {
    let [by_node, is_long, is_summary, only_reasons] =
        ["Node", "long", "summarize", "list-reasons"].map(|it| options.has(it));
    let mut connection = connect()?;
    let cluster = Cluster::read(&mut connection)?;
    let partition = cluster.partitions.all().map(|it| it.len() + 1).fold(9, usize::max);
    let name = cluster.nodes.iter().map(|it| it.name.len()).fold(8, usize::max);
    let usual = match (by_node, is_long) {
        _ if only_reasons => "%40E %N".to_owned(),
        _ if is_summary => format!("%{partition}P %.5a %.10l %.16F %N"),
        (true, true) => {
            format!("%{name}N  %.6D %.{partition}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E")
        }
        (true, false) => format!("%{name}N  %.6D %.{partition}P %6t"),
        (false, true) => format!("%{partition}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{partition}P %.5a %.10l %.6D %.6t %N"),
    };
    let columns =
        Columns::of_listing(options, &std::env::var("SINFO_FORMAT").unwrap_or(usual), FIELDS)?;
    let (partitions, states, names) =
        (options.list("partition"), options.list("states"), sizing::node_names(options, "nodes")?);
    let (only_dead, only_live) = (options.has("dead"), options.has("responding"));
    options.accept(&["all", "exact", "hide", "local", "noconvert"]);
    options.finish("iterate json reservation yaml")?;
    let is_chosen = |node: &&NodeStatus| {
        let ((full, short), is_dead) = (state(node), node.state == NodeState::Unreachable);
        let is_in =
            |it: &&str| [full, short].iter().any(|state| state.starts_with(&it.to_lowercase()));
        (states.is_empty() || states.iter().any(is_in))
            && (names.is_empty() || names.contains(&node.name))
            && if is_dead { !only_live } else { !only_dead }
            && (!only_reasons || node.state != NodeState::Up)
    };
    let mut chosen = cluster
        .partitions
        .all()
        .filter(|it| partitions.is_empty() || partitions.contains(it))
        .collect_vec();
    let shows_partition =
        columns.all.iter().any(|it| matches!(it.field.value, Value::Partition(_)));
    let is_in = |node: &NodeStatus, partition: &str| cluster.is_in(node, partition);
    let everywhere = chosen.clone();
    chosen.truncate(if shows_partition { usize::MAX } else { 1 });

    let mut lines = Vec::new();
    for partition in chosen {
        let belongs = |node: &&NodeStatus| {
            if shows_partition {
                is_in(node, partition)
            } else {
                everywhere.iter().any(|it| is_in(node, it))
            }
        };
        let key = |node: &&NodeStatus| {
            let own = columns.all.iter().filter_map(|it| {
                if let Value::Own(of) = it.field.value { Some(of(node)) } else { None }
            });
            own.chain(by_node.then(|| node.name.clone())).collect_vec()
        };
        let groups = cluster
            .nodes
            .iter()
            .filter(belongs)
            .filter(is_chosen)
            .into_group_map_by(key)
            .into_values();
        lines.extend(
            groups
                .sorted_by_cached_key(|it| apportion_front::node::natural(&it[0].name))
                .map(|it| (partition, it)),
        );
    }
    if by_node {
        lines.sort_by_cached_key(|it| apportion_front::node::natural(&it.1[0].name));
    }
    let mut out = stdout();
    if is_long && !options.has("noheader") {
        writeln!(out, "{}", show_now())?;
    }
    columns.write_headings(&mut out)?;
    for (partition, nodes) in &lines {
        let group =
            Group { partition, is_default: *partition == cluster.partitions.default, nodes };
        columns.write(
            &mut out,
            columns.all.iter().map(|it| match it.field.value {
                Value::Own(of) => of(nodes[0]),
                Value::Partition(of) | Value::Sum(of) => of(&group),
            }),
        )?;
    }
    Ok(out.flush().map(|()| 0)?)
}
