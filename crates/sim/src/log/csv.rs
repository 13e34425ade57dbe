//! A plain table of jobs.

use super::cells::{self, CPUS, GPUS, MEMORY};
use super::sheet::{Names, Sheet};
use super::{Log, LoggedJob, Unreadable};

pub(super) const SUBMIT: Names = &["submit", "submitted", "submittime"];
const USER: Names = &["user", "username", "owner"];
const RUNTIME: Names = &["runtime", "elapsed", "duration"];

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
    let mut log = Log::default();
    sheet.each(|row| {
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
    Ok(log)
}
