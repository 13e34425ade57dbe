//! `jobs`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use apportion_api::{JobFilter, JobRow};
use apportion_notation::quantity::{show_duration, show_number};
use clap::Args;

use crate::connection::Connection;
use crate::table::{self, Table};
use crate::{Format, time};

#[derive(Debug, Args)]
pub(crate) struct Jobs {
    /// Only this array's tasks, or this job
    id: Option<u64>,
    /// Those that have ended too
    #[arg(short, long)]
    all: bool,
    /// Only this user's
    #[arg(short, long)]
    user: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn jobs(mut connection: Connection, Jobs { id, all, user, format }: Jobs) -> Result<()> {
    let filter = JobFilter { ended: all, user, id };
    if format.json {
        return print_json(&mut connection, &filter);
    }
    let headings =
        [">ID", "NAME", "USER", "QUEUE", "APP", "STATE", ">CPUS", ">GPUS", ">TIME", "REASON"];
    let mut table = Table::new(headings);
    connection.jobs(&filter, |_, rows| {
        if !rows.is_empty() {
            rows.into_iter().for_each(|row| table.push(cells(row)));
            table.print()?;
        }
        Ok(true)
    })?;
    Ok(table.print()?)
}

/// A row a line, written as pages come, so that a million take no memory.
fn print_json(connection: &mut Connection, filter: &JobFilter) -> Result<()> {
    let mut out = table::stdout();
    let mut empty = true;
    connection.jobs(filter, |_, rows| {
        for row in rows {
            out.write_all(if std::mem::take(&mut empty) { b"[\n" } else { b",\n" })?;
            serde_json::to_writer(&mut out, &row).map_err(std::io::Error::from)?;
        }
        Ok(true)
    })?;
    out.write_all(if empty { b"[]\n" } else { b"\n]\n" })?;
    Ok(out.flush()?)
}

/// From `start` to `end`, or to now.
pub(crate) fn elapsed(start: f64, end: Option<f64>) -> String {
    show_duration(
        Duration::try_from_secs_f64(end.unwrap_or_else(time::now) - start).unwrap_or_default(),
    )
}

fn cells(row: JobRow) -> [String; 10] {
    let or_dash = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    let name = match row.index {
        Some(index) => format!("{}[{index}]", row.name),
        None => row.name,
    };
    [
        row.id.to_string(),
        or_dash(name),
        row.user,
        or_dash(row.queue),
        row.app,
        row.state.to_string(),
        show_number(row.cpus.0, 3),
        row.gpus.to_string(),
        or_dash(row.started.map(|start| elapsed(start, row.ended)).unwrap_or_default()),
        row.reason.unwrap_or_default(),
    ]
}
