//! `show`.

use std::time::Duration;

use anyhow::Result;
use apportion_api::{AttemptView, JobDetail, Tenure};
use apportion_engine::{Amounts, MILLICPUS_PER_CPU, names};
use apportion_notation::quantity::{show_amounts, show_bytes, show_duration};
use clap::Args;
use itertools::Itertools;

use super::jobs::elapsed;
use super::wait::describe;
use crate::connection::Connection;
use crate::table::{Table, print_json};
use crate::{Format, time};

#[derive(Debug, Args)]
pub(crate) struct Show {
    /// A job, a task, or an array
    pub(crate) id: u64,
    #[command(flatten)]
    pub(crate) format: Format,
}

pub(crate) fn show(mut connection: Connection, arguments: &Show) -> Result<()> {
    let detail = connection.job(arguments.id)?;
    if arguments.format.json {
        return Ok(print_json(&detail)?);
    }
    let mut table = Table::new(["", ""]);
    for (label, value) in lines(&detail) {
        value.into_iter().for_each(|value| table.push([label.to_owned(), value]));
    }
    for (attempt, number) in detail.history.iter().zip(1..) {
        table.push([format!("attempt {number}"), describe_attempt(attempt, detail.row.memory)]);
    }
    Ok(table.print()?)
}

fn lines(detail: &JobDetail) -> Vec<(&'static str, Option<String>)> {
    let JobDetail { row, private, .. } = detail;
    let filled = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let tasks = detail
        .tasks
        .map(|it| format!("{} (ids {} to {})", describe(it), row.id + 1, row.id + it.total()));
    let quoted = |word: &String| shlex::try_quote(word).map_or_else(|_| word.clone(), Into::into);
    vec![
        (if tasks.is_some() { "array" } else { "job" }, Some(row.id.to_string())),
        ("name", filled(&row.name)),
        (
            "task",
            row.array
                .zip(row.index)
                .map(|(array, index)| format!("index {index} of array {array}")),
        ),
        ("state", Some(row.state.to_string())),
        ("reason", row.reason.clone()),
        ("share", detail.tenure.map(|it| describe_tenure(it, detail.protected))),
        ("tasks", tasks),
        ("user", Some(row.user.clone())),
        ("runs as", (detail.submitter != row.user).then(|| detail.submitter.clone())),
        ("queue", filled(&row.queue)),
        ("app", Some(row.app.clone())),
        ("class", detail.row.class.clone()),
        ("qos", detail.row.qos.clone()),
        ("nice", detail.nice.then(|| "runs only in room that no other work wants".to_owned())),
        ("asks for", Some(describe_request(detail))),
        ("constraint", detail.constraint.clone()),
        (
            "time limit",
            detail.row.time_limit_s.map(|limit| show_duration(Duration::from_secs_f64(limit.0))),
        ),
        ("priority", (detail.priority != 0).then(|| detail.priority.to_string())),
        ("protected", detail.protected.then(|| "never evicted".to_owned())),
        ("after", filled(&detail.after.iter().join(", "))),
        ("command", private.as_ref().map(|it| it.command.iter().map(quoted).join(" "))),
        ("directory", private.as_ref().map(|it| it.directory.clone())),
        ("output", private.as_ref().map(|it| it.output.clone())),
        ("submitted", Some(time::show(row.submitted))),
    ]
}

fn describe_tenure(tenure: Tenure, protected: bool) -> String {
    match tenure {
        Tenure::Own => "within its owner's due",
        Tenure::Borrowed if protected => "borrowed: beyond its owner's due, but protected",
        Tenure::Borrowed => "borrowed: beyond its owner's due, so reclaim may evict it",
        Tenure::Loan => {
            "borrowed: in room that is reserved for a waiting job, which may call it in"
        }
        Tenure::Nice => "borrowed: nice, so it makes way for any other job",
    }
    .to_owned()
}

fn describe_request(detail: &JobDetail) -> String {
    let row = &detail.row;
    let gpus = detail.gpu_model.as_deref().map_or(names::GPU.to_owned(), names::of_gpu_model);
    let mut amounts: Amounts = detail.resources.clone();
    amounts.insert(names::CPU.to_owned(), (row.cpus.0 * MILLICPUS_PER_CPU as f64).round() as u64);
    amounts.insert(names::MEMORY.to_owned(), row.memory.unwrap_or(0));
    amounts.insert(gpus, row.gpus);
    match detail.row.node_count {
        1 => show_amounts(&amounts),
        nodes => format!("{} on each of {nodes} nodes", show_amounts(&amounts)),
    }
}

fn describe_attempt(attempt: &AttemptView, limit: Option<u64>) -> String {
    let (start, nodes) = (time::show(attempt.started), attempt.nodes.join(", "));
    let mut text =
        format!("from {start}, for {} on {nodes}", elapsed(attempt.started, attempt.ended));
    text.extend(attempt.outcome.iter().map(|outcome| format!("; {outcome}")));
    if let Some(peak) = attempt.peak_memory {
        let against = if limit.is_some() { "limit" } else { "booked" };
        let (peak, booked) = (show_bytes(peak as f64), show_bytes(attempt.booked_memory as f64));
        text += &format!("; peak memory {peak} ({against} {booked})");
    }
    text
}
