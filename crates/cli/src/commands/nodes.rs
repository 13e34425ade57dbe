//! `nodes`, and what administrators do to them.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use apportion_api::administration::Administration;
use apportion_api::roster::{NodeAction, NodeStatus, Trust};
use apportion_engine::names;
use apportion_front::node;
use apportion_front::or_dash;
use apportion_trust::Token;
use clap::{Args, Subcommand};
use itertools::Itertools;

use crate::connection::Connection;
use crate::table::{Table, print_json, say};
use crate::{Format, values};

#[derive(Debug, Subcommand)]
pub(crate) enum Node {
    /// Print the command that joins a new machine
    #[command(after_help = "Example: apportion node invite --count 10 --for 1d")]
    Invite(Invite),
    /// Start nothing more on nodes, and let their jobs finish
    #[command(after_help = "Example: apportion node drain node7 --reason 'new disk'")]
    Drain {
        #[command(flatten)]
        nodes: Chosen,
        /// Also warn their jobs, stop them, and have them run elsewhere
        #[arg(long, alias = "force")]
        evict: bool,
    },
    /// Let nodes that were drained or set aside take jobs again
    #[command(after_help = "Example: apportion node resume node7")]
    Resume(Chosen),
    /// Forget nodes for good. Jobs on one that is out of contact run elsewhere, so be sure it is off
    #[command(after_help = "Example: apportion node remove node7")]
    Remove(Chosen),
    /// Refuse nodes' certificates from now on. Their jobs stay on the books
    #[command(after_help = "Example: apportion node revoke node7 --reason stolen")]
    Revoke(Chosen),
    /// Change for whom nodes may vouch
    #[command(after_help = "Example: apportion node trust users login1")]
    Trust {
        /// jobs (users who have a job there), users (any but root), or admins (anyone, with their powers)
        #[arg(value_parser = trust)]
        level: Trust,
        #[command(flatten)]
        nodes: Chosen,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Chosen {
    /// Their names
    #[arg(required = true, value_name = "NODE", value_delimiter = ',')]
    names: Vec<String>,
    /// Why, for `nodes` and the audit log
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Debug, Args)]
pub(crate) struct Invite {
    /// For a machine that people log in to, and that runs no jobs
    #[arg(long)]
    login: bool,
    /// For whom it may vouch: jobs, users or admins [default: jobs, or with --login, users]
    #[arg(long, value_name = "LEVEL", value_parser = trust)]
    trust: Option<Trust>,
    /// How many machines may use the command
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// How long it can be used
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = values::at_least::<1>)]
    lifetime: Duration,
}

fn trust(text: &str) -> Result<Trust, String> {
    let level =
        [Trust::Jobs, Trust::Users, Trust::Admins].into_iter().find(|it| it.to_string() == text);
    level.ok_or_else(|| "the levels are jobs, users and admins".to_owned())
}

pub(crate) fn node(mut connection: Connection, command: Node) -> Result<()> {
    let (Chosen { names, reason }, action) = match command {
        Node::Invite(arguments) => return invite(connection, &arguments),
        Node::Drain { nodes, evict } => (nodes, NodeAction::Drain { evict }),
        Node::Resume(nodes) => (nodes, NodeAction::Resume),
        Node::Remove(nodes) => (nodes, NodeAction::Remove),
        Node::Revoke(nodes) => (nodes, NodeAction::Revoke),
        Node::Trust { level, nodes } => (nodes, NodeAction::Trust(level)),
    };
    connection.administer(Administration::Nodes { names, action, reason }).map(|done| say(&done))
}

fn invite(
    mut connection: Connection,
    &Invite { login, trust, count, lifetime }: &Invite,
) -> Result<()> {
    let (invitation, secret) = node::invitation(login, trust, count, lifetime);
    let (authority, servers) = connection.invite(invitation)?;
    if servers.iter().all(|it| it.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback())) {
        say(
            "warning: the server listens only on loopback, so this works only on its own machine; start it with --listen 0.0.0.0",
        );
    }
    let command = node::joining_command(&Token { authority, secret }, &servers, login);
    Ok(writeln!(std::io::stdout(), "{command}")?)
}

pub(crate) fn nodes(mut connection: Connection, Format { json }: Format) -> Result<()> {
    let rows = connection.nodes()?;
    if json {
        return Ok(print_json(&rows)?);
    }
    if rows.is_empty() {
        say("there are no nodes; `apportion node invite` adds one");
    }
    Ok(table(rows).print()?)
}

pub(super) fn table(rows: Vec<NodeStatus>) -> Table {
    let mut table = Table::new([
        "NODE", "STATE", ">JOBS", ">CPUS", ">MEMORY", ">GPUS", "MODEL", "LABELS", "REASON",
    ]);
    rows.into_iter().for_each(|row| table.push(cells(row)));
    table
}

fn cells(row: NodeStatus) -> [String; 9] {
    let use_of = |resource| or_dash(node::use_of(&row, resource));
    [
        row.name.clone(),
        row.state.to_string(),
        row.jobs.len().to_string(),
        use_of(names::CPU),
        use_of(names::MEMORY),
        use_of(names::GPU),
        or_dash(row.gpu_model.clone()),
        or_dash(Some(row.labels.iter().join(","))),
        node::remarks(&row),
    ]
}
