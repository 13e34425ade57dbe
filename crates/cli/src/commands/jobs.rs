//! `jobs`.

use std::io::Write;

use anyhow::Result;
use apportion_api::{JobFilter, JobRow, State};
use apportion_front::or_dash;
use apportion_front::{job, time};
use apportion_notation::quantity::show_number;
use clap::Args;

use crate::Format;
use crate::connection::Connection;
use crate::table::{self, Table, say};
use crate::values;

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
    /// Print only the indexes of an array's tasks, as --array takes them
    #[arg(long, requires = "id", conflicts_with = "json")]
    indexes: bool,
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
    let Jobs { id, all, user, queue, states, search, indexes, format } = arguments;
    let hides_ended = states.is_empty() && !all;
    let states = if hides_ended { State::LIVE.into() } else { states };
    let filter = JobFilter { states, user, queue, search, id, ..JobFilter::default() };
    if format.json {
        return print_json(&mut connection, &filter);
    }
    if indexes {
        return print_indexes(&mut connection, &filter);
    }
    let mut table = Table::new(HEADINGS);
    connection.jobs(&filter, |_, rows| {
        if !rows.is_empty() {
            rows.into_iter().for_each(|row| table.push(cells(row)));
            table.print()?;
        }
        Ok(true)
    })?;
    table.print()?;
    if let Some(id) = id.filter(|_| hides_ended)
        && let [row] = &connection.rows(vec![id])?[..]
        && row.state.has_ended()
    {
        let outcome = row.tasks.map_or(row.state.to_string(), job::progress);
        say(&format!("job {id} has ended: {outcome}; --all lists it"));
    }
    Ok(())
}

fn print_indexes(connection: &mut Connection, filter: &JobFilter) -> Result<()> {
    let mut indexes = Vec::new();
    connection.jobs(filter, |_, rows| {
        indexes.extend(rows.iter().filter_map(|it| it.index));
        Ok(true)
    })?;
    anyhow::ensure!(
        !indexes.is_empty(),
        "no task is in those states, so there are no indexes to print"
    );
    Ok(writeln!(
        std::io::stdout(),
        "{}",
        values::show_indexes(indexes.into_iter().map(|it| (it, it)))
    )?)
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
