//! `maintenance add`, `remove` and `list`.

use anyhow::Result;
use apportion_api::administration::Administration;
use apportion_front::time;
use clap::Subcommand;

use crate::connection::Connection;
use crate::table::{Table, print_json, say};
use crate::{Format, values};

#[derive(Debug, Subcommand)]
pub(crate) enum Maintenance {
    /// Start no job that would be running then; stop none. For administrators
    #[command(after_help = "Example: apportion maintenance add --in 4d --for 6h --node node7")]
    Add {
        /// When it begins, such as "2030-03-01 08:00"
        #[arg(long, value_name = "TIME", value_parser = time::read, required_unless_present = "delay")]
        at: Option<u64>,
        /// How long from now it begins
        #[arg(long = "in", value_name = "DURATION", value_parser = values::milliseconds, conflicts_with = "at", allow_hyphen_values = true)]
        delay: Option<u64>,
        /// How long it lasts
        #[arg(long = "for", value_name = "DURATION", value_parser = values::milliseconds, allow_hyphen_values = true)]
        length: u64,
        /// What it is for
        #[arg(long)]
        reason: Option<String>,
        /// Only on this node; may be repeated [default: on all]
        #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
        nodes: Vec<String>,
    },
    /// Call maintenance off, or end it early. For administrators
    #[command(after_help = "Example: apportion maintenance remove 1")]
    Remove {
        /// Its number in the list
        id: u64,
    },
    /// List maintenance that is planned or under way
    #[command(after_help = "Example: apportion maintenance list")]
    List(Format),
}

pub(crate) fn maintenance(mut connection: Connection, command: Maintenance) -> Result<()> {
    let act = match command {
        Maintenance::Add { at, delay, length, reason, nodes } => {
            let start_ms = at.unwrap_or((time::now() * 1000.0) as u64 + delay.unwrap_or(0));
            Administration::AddMaintenance { start_ms, length_ms: length, reason, nodes }
        }
        Maintenance::Remove { id } => Administration::RemoveMaintenance(id),
        Maintenance::List(Format { json: true }) => {
            return Ok(print_json(&connection.maintenance()?)?);
        }
        Maintenance::List(_) => {
            let mut table = Table::new([">ID", "BEGINS", "ENDS", "NODES", "REASON"]);
            for row in connection.maintenance()? {
                table.push([
                    row.id.to_string(),
                    time::show(row.start),
                    time::show(row.end),
                    if row.nodes.is_empty() { "all".to_owned() } else { row.nodes.join(",") },
                    row.reason.unwrap_or_default(),
                ]);
            }
            return Ok(table.print()?);
        }
    };
    connection.administer(act).map(|done| say(&done))
}
