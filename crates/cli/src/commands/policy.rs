//! `policy check`, `apply` and `show`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use apportion_api::administration::Preview;
use apportion_engine::Amounts;
use apportion_engine::NodeSpec;
use apportion_front::policy::{Resolved, in_force, unknown_names};
use apportion_front::shares::show_numbers;
use apportion_notation::document::Document;
use apportion_notation::explain::counted;
use apportion_notation::name::printable;
use apportion_notation::policy::{self, Orders};
use clap::Subcommand;

use super::cluster::Stated;
use super::daemon::offer::Offer;
use crate::connection::Connection;
use crate::table::{Table, print_json, say, warn};
use crate::{Format, files};

#[derive(Debug, Subcommand)]
pub(crate) enum Policy {
    /// Check a file, and show its limits in amounts: for the cluster, or with no server this machine
    #[command(after_help = "Example: apportion policy check lab.toml")]
    Check {
        /// A policy file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        cluster: Stated,
    },
    /// Put a file in force, whole or not at all. For administrators
    #[command(after_help = "Example: apportion policy apply lab.toml --dry-run")]
    Apply {
        /// A policy file, or - for standard input
        file: PathBuf,
        /// Only say whose due would change, and what would be evicted
        #[arg(long)]
        dry_run: bool,
        /// With --dry-run, print JSON
        #[arg(long, requires = "dry_run")]
        json: bool,
    },
    /// Print the policy in force
    #[command(after_help = "Example: apportion policy show > lab.toml")]
    Show(Format),
}

pub(crate) fn policy(
    connect: impl Fn() -> Result<Connection>,
    command: Policy,
    orders: Orders,
) -> Result<()> {
    match command {
        Policy::Check { file, format, cluster } => {
            let document = files::document(&file)?;
            let (nodes, whose) = match cluster.nodes(orders)? {
                Some(nodes) => (nodes, "the stated cluster"),
                None => match connect().and_then(|mut connection| connection.policy()) {
                    Ok((_, nodes)) => (nodes, "the cluster"),
                    Err(_) => {
                        let host = super::daemon::host_name()?;
                        (
                            vec![NodeSpec { name: host, ..Offer::default().survey()?.node }],
                            "this machine",
                        )
                    }
                },
            };
            let name = document.name.clone();
            let resolved = resolve(document, &nodes, orders)?;
            if format.json {
                Ok(print_json(&resolved)?)
            } else {
                print_limits(&resolved, &name, whose)
            }
        }
        Policy::Apply { file, dry_run: true, json } => {
            let preview = connect()?.preview_policy(files::document(&file)?)?;
            if json { Ok(print_json(&preview)?) } else { print_preview(&preview) }
        }
        Policy::Apply { file, .. } => {
            let document = files::document(&file)?;
            anyhow::ensure!(
                !document.text.trim().is_empty(),
                "{} is empty, so nothing was changed; for the defaults, apply a file with only a comment",
                document.name
            );
            warn(&connect()?.apply_policy(document.clone())?);
            warn(
                &policy::read(&document, &Amounts::new(), orders)
                    .iter()
                    .flat_map(unknown_names)
                    .collect::<Vec<_>>(),
            );
            say("the policy is in force");
            Ok(())
        }
        Policy::Show(format) => {
            let (text, nodes) = connect()?.policy()?;
            let text = in_force(text);
            if format.json {
                let document = Document { name: "the policy".to_owned(), text };
                return Ok(print_json(&resolve(document, &nodes, orders)?)?);
            }
            Ok(std::io::stdout().write_all(text.as_bytes())?)
        }
    }
}

fn resolve(document: Document, nodes: &[NodeSpec], orders: Orders) -> Result<Resolved> {
    Resolved::new(document, nodes, orders).map_err(|fault| anyhow!(fault.rendered))
}

fn print_limits(resolved: &Resolved, name: &str, whose: &str) -> Result<()> {
    warn(&resolved.warnings);
    let capacity = show_numbers(&resolved.capacity);
    let mut text = printable(&format!("{name} is valid. On {whose}, with {capacity}:")) + "\n";
    let mut table = Table::new(["QUEUE", ">WEIGHT", "GUARANTEE", "MAXIMUM", "MEMBERS"]);
    resolved.queue_cells().for_each(|cells| table.push(cells));
    text.extend((!resolved.queues.is_empty()).then(|| format!("\n{}", table.render())));
    let mut table = Table::new(["OF", "LIMIT", "COMES TO"]);
    for it in &resolved.other_limits {
        table.push([it.of.clone(), it.key.clone(), resolved.show(&it.amounts)]);
    }
    let protected = resolved.show(&resolved.max_protected);
    table.push(["the cluster".to_owned(), "reclaim.max_protected".to_owned(), protected]);
    Ok(write!(std::io::stdout(), "{text}\n{}", table.render())?)
}

fn print_preview(Preview { warnings, dues, evictions }: &Preview) -> Result<()> {
    warn(warnings);
    let (members, jobs) =
        (counted(dues.len() as u64, "member"), counted(evictions.len() as u64, "job"));
    let mut text = format!(
        "Nothing was applied. The due of {members} would change, and {jobs} would be evicted.\n"
    );
    let mut table = Table::new(["MEMBER", "DUE NOW", "DUE THEN"]);
    dues.iter().for_each(|it| {
        table.push([it.path.clone(), show_numbers(&it.before), show_numbers(&it.after)])
    });
    text.extend((!dues.is_empty()).then(|| format!("\n{}", table.render())));
    let mut table = Table::new([">EVICTED", "OF", ">FOR JOB", "OF", ""]);
    for it in evictions {
        let remark = if it.anyway { "also under the policy in force" } else { "" };
        table.push([
            it.job.to_string(),
            it.user.clone(),
            apportion_api::claimant_name(it.claimant),
            it.claimant_user.clone(),
            remark.to_owned(),
        ]);
    }
    text.extend((!evictions.is_empty()).then(|| format!("\n{}", table.render())));
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
