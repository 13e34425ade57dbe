//! `show`.

use anyhow::Result;
use apportion_api::State;
use apportion_front::{job, time};
use clap::Args;
use itertools::Itertools;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json};

#[derive(Debug, Args)]
pub(crate) struct Show {
    /// A job, a task, or an array
    pub(crate) id: u64,
    #[command(flatten)]
    pub(crate) format: Format,
}

pub(crate) fn show(mut connection: Connection, &Show { id, format }: &Show) -> Result<()> {
    let detail = connection.job(id)?;
    if format.json {
        return Ok(print_json(&detail)?);
    }
    let live = if detail.row.state == State::Running { connection.consumption(id)? } else { None };
    let mut table = Table::new(["", ""]);
    for (label, value) in job::lines(&detail) {
        if let Some(value) = value {
            table.push([label.to_owned(), value]);
        }
    }
    for (attempt, number) in detail.history.iter().zip(1..) {
        let (start, length) =
            (time::show(attempt.started), time::elapsed(attempt.started, attempt.ended));
        let when = format!("from {start}, for {length} on {}", attempt.nodes.join(", "));
        let mut parts = [when].into_iter().chain(attempt.outcome.clone()).chain(job::used(
            &detail.row,
            attempt,
            live,
        ));
        table.push([format!("attempt {number}"), parts.join("; ")]);
    }
    Ok(table.print()?)
}
