//! A plain table of jobs.

use std::ops::Range;

use super::cells::{self, CPUS, GPUS, MEMORY};
use super::sheet::{Names, Sheet};
use super::{Log, LoggedJob, Unreadable};

pub(super) const SUBMIT: Names = &["submit", "submitted", "submittime"];
const USER: Names = &["user", "username", "owner"];
const RUNTIME: Names = &["runtime", "elapsed", "duration"];

/// A spreadsheet's days from 2000 to 2100, and the same dates as YYYYMMDD.
const DATES: [Range<f64>; 2] = [36_526.0..73_051.0, 2e7..2.1e7];

pub(super) fn read(mut sheet: Sheet) -> Result<Log, Unreadable> {
    let columns = [
        USER,
        SUBMIT,
        CPUS,
        RUNTIME,
        &["start", "started", "starttime"],
        &["end", "ended", "endtime"],
        &["timelimit", "time", "walltime"],
        MEMORY,
        GPUS,
        &["nodes"],
        &["queue", "account"],
        &["group"],
        &["class", "partition"],
        &["qos"],
        &["app"],
    ]
    .map(|names| sheet.header.column(names));
    sheet.header.check_unique(&columns).map_err(|cause| sheet.place.fault(cause))?;
    let [user, submit, cpus, runtime, start, end, limit, memory, gpus, nodes, names @ ..] = columns;
    let needed = [(user, "user"), (submit, "submit"), (cpus, "cpus")];
    let needed = needed.into_iter().chain([(runtime.or(start.and(end)), "runtime")]);
    if let Some((_, name)) = needed.into_iter().find(|(column, _)| column.is_none()) {
        let cause = format!("no column is named `{name}`; --columns gives the columns other names");
        return Err(sheet.place.fault(cause));
    }
    let (mut log, ignored) = (Log::default(), sheet.header.others(&columns).join(", "));
    log.notes.extend((!ignored.is_empty()).then(|| format!("ignored these columns: {ignored}")));
    let mut all_are_dates = None;
    sheet.each(|row| {
        let number = row.text(submit).and_then(|text| text.parse().ok());
        *all_are_dates.get_or_insert(true) &=
            number.is_some_and(|it| DATES.iter().any(|dates| dates.contains(&it)));
        let started = row.read(start, cells::instant)?;
        let span = started.zip(row.read(end, cells::instant)?);
        let [queue, group, class, qos, app] = names.map(|column| row.text(column));
        log.add(&LoggedJob {
            line: row.line,
            submit: row.read(submit, cells::instant)?,
            start: started,
            runtime: row.read(runtime, cells::span)?.or(span.map(|it| it.1.saturating_sub(it.0))),
            time_limit: row.read(limit, cells::span)?,
            millicpus: row.read(cpus, cells::millicpus)?.unwrap_or(0),
            memory: row.read(memory, cells::bytes)?,
            gpus: row.read(gpus, cells::count)?.unwrap_or(0),
            nodes: row.read(nodes, cells::count)?.unwrap_or(0),
            user: row.text(user),
            queue,
            group,
            class,
            qos,
            app,
        })
    })?;
    if all_are_dates == Some(true) {
        return Err(sheet.place.fault("the numbers in `submit` could be dates or seconds: write dates as 2030-03-01 08:00:00, or seconds with an s"));
    }
    Ok(log)
}
