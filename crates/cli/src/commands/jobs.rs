//! `jobs`.

use std::io::Write;

use anyhow::Result;
use apportion_api::{JobFilter, JobRow, State};
use apportion_front::{job, time};
use apportion_notation::quantity::show_number;
use clap::Args;

use crate::Format;
use crate::connection::Connection;
use crate::table::{self, Table};

pub(super) const HEADINGS: [&str; 10] =
    [">ID", "NAME", "USER", "QUEUE", "APP", "STATE", ">CPUS", ">GPUS", ">TIME", "REASON"];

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
    /// Only those in this queue, or beneath it
    #[arg(short, long)]
    queue: Option<String>,
    /// Only those in these states
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = state, conflicts_with = "all")]
    states: Vec<State>,
    /// Only those with each of these words in their name, app, user or queue
    #[arg(long, value_name = "WORDS")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
}

fn state(text: &str) -> Result<State, String> {
    let found = State::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    found.ok_or_else(|| {
        "the states are pending, running, succeeded, failed and cancelled".to_owned()
    })
}

pub(crate) fn jobs(mut connection: Connection, arguments: Jobs) -> Result<()> {
    let Jobs { id, all, user, queue, states, search, format } = arguments;
    let states = if states.is_empty() && !all { State::LIVE.into() } else { states };
    let filter = JobFilter { states, user, queue, search, id, ..JobFilter::default() };
    if format.json {
        return print_json(&mut connection, &filter);
    }
    let mut table = Table::new(HEADINGS);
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

pub(super) fn cells(row: JobRow) -> [String; 10] {
    let or_dash = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    [
        row.id.to_string(),
        or_dash(job::name(&row)),
        row.user,
        or_dash(row.queue),
        row.app,
        row.tasks.map_or(row.state.to_string(), job::progress),
        show_number(row.cpus.0, 3),
        row.gpus.to_string(),
        or_dash(row.started.map(|start| time::elapsed(start, row.ended)).unwrap_or_default()),
        row.reason.unwrap_or_default(),
    ]
}
