//! The output of Slurm's `sacct -P`.

use std::time::Duration;

use apportion_engine::MILLICPUS_PER_CPU;
use apportion_notation::quantity;

use super::sheet::{Header, Names, Row, Sheet};
use super::{Log, LoggedJob, Unreadable, cells};

const ID: Names = &["jobid", "jobidraw"];
const REQUESTED: Names = &["reqcpus"];
const ALLOCATED: Names = &["alloccpus", "ncpus"];
const TRACKED: [Names; 2] = [&["reqtres"], &["alloctres"]];
/// What it writes for a time that there is none of.
const NO_TIME: [&str; 5] = ["Unknown", "None", "UNLIMITED", "Partition_Limit", "INVALID"];

pub(super) fn recognises(header: &Header) -> bool {
    let has = |names: Names| header.column(names).is_some();
    [REQUESTED, ALLOCATED, TRACKED[0], TRACKED[1]].into_iter().any(has)
        && !has(&["runtime", "gpus", "memory", "queue"])
}

pub(super) fn read(mut sheet: Sheet) -> Result<Log, Unreadable> {
    let column = |names: Names| sheet.header.column(names);
    let columns = [
        ID,
        &["user", "uid"],
        &["submit"],
        &["start"],
        &["end"],
        &["elapsedraw", "elapsed"],
        &["timelimit", "timelimitraw"],
        &["nnodes", "allocnodes", "reqnodes"],
        &["reqmem"],
        &["account"],
        &["group"],
        &["partition"],
        &["qos"],
    ]
    .map(column);
    let [id, user, submit, start, end, elapsed, limit, nodes, memory, names @ ..] = columns;
    let (cpus, tracked) = ([REQUESTED, ALLOCATED].map(column), TRACKED.map(column));
    let needed = [(user, "User"), (submit, "Submit"), (elapsed.or(start.and(end)), "Elapsed")];
    if let Some((_, name)) = needed.into_iter().find(|(column, _)| column.is_none()) {
        return Err(sheet.place.fault(format!("it has no `{name}`: add that to sacct's --format")));
    }
    let (mut log, columns) = (Log::default(), [&columns[..], &cpus, &tracked].concat());
    sheet.each(|row| {
        if !row.has_all(&columns) {
            log.skip("a bar or a line break in a name makes its row ambiguous", row.line);
            return Ok(());
        } else if row.text(id).is_some_and(|id| id.contains('.')) {
            // A step runs inside its job.
            return Ok(());
        }
        let instant = |column| row.read(timed(row, column), cells::instant);
        let (started, ended) = (instant(start)?, instant(end)?);
        if (start.is_some() && started.is_none()) || (end.is_some() && ended.is_none()) {
            let cause = if started.is_none() { "it never started" } else { "it has not ended" };
            log.skip(cause, row.line);
            return Ok(());
        }
        let gpus = tracked.iter().filter_map(|&it| row.text(it)).map(gpus);
        let gpus = gpus.collect::<Result<Vec<_>, _>>()?.into_iter().find(|&gpus| gpus > 0);
        let tracked = |resource: &str| {
            let entries =
                tracked.iter().filter_map(|&it| row.text(it)).flat_map(|it| it.split(','));
            entries.into_iter().find_map(|it| it.strip_prefix(resource)?.strip_prefix('='))
        };
        let [requested, allocated] = cpus.map(|column| row.read(column, |text, _| count(text)));
        let sizes = [requested?, allocated?, tracked("cpu").map(count).transpose()?];
        let cpus = sizes.into_iter().flatten().find(|&cpus| cpus > 0).unwrap_or(0);
        let nodes = row.read(nodes, |text, _| count(text))?.unwrap_or(0);
        let memory = match tracked("mem") {
            Some(size) => Some(total_memory(size, cpus, nodes)?),
            None => row.read(memory, |size, _| total_memory(size, cpus, nodes))?,
        };
        let run = started.zip(ended).map(|(started, ended)| ended.saturating_sub(started));
        let [queue, group, class, qos] = names.map(|column| row.text(column));
        log.add(&LoggedJob {
            line: row.line,
            submit: instant(submit)?,
            start: started,
            runtime: row.read(timed(row, elapsed), span)?.or(run),
            time_limit: row.read(timed(row, limit), span)?,
            millicpus: cpus * MILLICPUS_PER_CPU,
            memory: memory.filter(|&bytes| bytes > 0),
            gpus: gpus.unwrap_or(0),
            nodes,
            user: row.text(user),
            queue,
            group,
            class,
            qos,
            app: None,
        })
    })?;
    Ok(log)
}

/// A site may track GPUs, their models, or both.
fn gpus(tracked: &str) -> Result<u64, String> {
    let (mut all, mut models) = (0, 0);
    for (name, amount) in tracked.split(',').filter_map(|entry| entry.split_once('=')) {
        match name.strip_prefix("gres/gpu") {
            Some("") => all = count(amount)?,
            Some(model) if model.starts_with(':') => models += count(amount)?,
            _ => {}
        }
    }
    Ok(all.max(models))
}

fn timed(row: &Row, column: Option<usize>) -> Option<usize> {
    column.filter(|_| row.text(column).is_some_and(|text| !NO_TIME.contains(&text)))
}

fn span(text: &str, column: &str) -> Result<Duration, String> {
    match text.matches(':').count() {
        0 if column == "timelimitraw" => cells::seconds(quantity::number(text)? * 60.0),
        1 if !text.contains('-') => cells::span(&format!("0:{text}"), column),
        _ => cells::span(text, column),
    }
}

/// Without `--noconvert`, large counts are abbreviated.
fn count(text: &str) -> Result<u64, String> {
    match text.strip_suffix('K') {
        Some(thousands) => {
            quantity::count(&(quantity::number(thousands)? * 1024.0).round().to_string())
        }
        None => quantity::count(text),
    }
}

/// Older versions end a size with `c` for each CPU, or `n` for each node. A bare number is in MiB.
fn total_memory(text: &str, cpus: u64, nodes: u64) -> Result<u64, String> {
    let size = text.trim_end_matches(['c', 'n', '?']);
    let times = match &text[size.len()..] {
        "c" => cpus,
        "n" => nodes.max(1),
        _ => 1,
    };
    let unit = if size.ends_with(char::is_numeric) { "M" } else { "" };
    Ok(quantity::bytes(&format!("{size}{unit}"))?.saturating_mul(times))
}
