//! `audit`.

use anyhow::Result;
use apportion_front::time;
use clap::Args;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json};

#[derive(Debug, Args)]
pub(crate) struct Audit {
    /// How many of the latest entries, up to 50000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=50_000))]
    last: u32,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn audit(mut connection: Connection, &Audit { last, format }: &Audit) -> Result<()> {
    let rows = connection.audit(last)?;
    if format.json {
        return Ok(print_json(&rows)?);
    }
    let mut table = Table::new(["WHEN", "WHO", "WHAT"]);
    rows.into_iter().for_each(|row| table.push([time::show(row.at), row.user, row.action]));
    Ok(table.print()?)
}
