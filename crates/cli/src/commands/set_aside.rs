//! `set-aside add`, `remove` and `list`.

use anyhow::Result;
use apportion_api::administration::{self as api, Administration};
use apportion_front::shares::show_numbers;
use clap::Subcommand;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json, say};
use crate::values::Sizes;

#[derive(Debug, Subcommand)]
pub(crate) enum SetAside {
    /// Keep a node for a queue; with amounts, only that much of it. For administrators
    #[command(after_help = "Example: apportion set-aside add physics node7 --cpus 8")]
    Add {
        /// The queue
        queue: String,
        /// The node's name
        node: String,
        #[command(flatten)]
        part: Sizes,
    },
    /// Give back what `add` set aside. For administrators
    #[command(after_help = "Example: apportion set-aside remove physics node7")]
    Remove {
        /// The queue
        queue: String,
        /// The node's name [default: all of the queue's]
        node: Option<String>,
    },
    /// List what is set aside, by the policy file and by commands
    #[command(after_help = "Example: apportion set-aside list")]
    List(Format),
}

pub(crate) fn set_aside(mut connection: Connection, command: SetAside) -> Result<()> {
    let act = match command {
        SetAside::Add { queue, node, part } => {
            Administration::SetAside(api::SetAside { queue, node, part: part.amounts() })
        }
        SetAside::Remove { queue, node } => Administration::GiveBack { queue, node },
        SetAside::List(Format { json: true }) => return Ok(print_json(&connection.set_aside()?)?),
        SetAside::List(_) => {
            let mut table = Table::new(["QUEUE", "NODES", "PART", "SET BY"]);
            for row in connection.set_aside()? {
                let nodes =
                    row.node.or(row.label.map(|label| format!("each with the label {label}")));
                let part =
                    if row.part.is_empty() { "all".to_owned() } else { show_numbers(&row.part) };
                let origin = if row.in_policy { "the policy file" } else { "a command" };
                table.push([row.queue, nodes.unwrap_or_default(), part, origin.to_owned()]);
            }
            return Ok(table.print()?);
        }
    };
    connection.administer(act).map(|done| say(&done))
}
