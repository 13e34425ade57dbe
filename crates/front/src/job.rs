//! A job in words.

use apportion_api::{AttemptView, Consumption, JobDetail, JobRow, Progress, Tenure};
use apportion_engine::{Amounts, MILLICPUS_PER_CPU, names};
use apportion_notation::quantity::{show_amounts, show_bytes, show_percent};
use itertools::Itertools;

use crate::time;

/// Its name, with its index if it is a task.
pub fn name(row: &JobRow) -> String {
    match row.index {
        Some(index) => format!("{}[{index}]", row.name),
        None => row.name.clone(),
    }
}

/// Such as `3 running, 2 succeeded`.
pub fn progress(progress: Progress) -> String {
    let counts = progress.by_state().filter(|&(_, count)| count > 0);
    counts.map(|(state, count)| format!("{count} {state}")).join(", ")
}

/// All but its attempts, each under a label, and `None` if it does not apply.
pub fn lines(detail: &JobDetail) -> Vec<(&'static str, Option<String>)> {
    let JobDetail { row, private, .. } = detail;
    let filled = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let tasks = row
        .tasks
        .map(|it| format!("{} (ids {} to {})", progress(it), row.id + 1, row.id + it.total()));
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
        ("time limit", detail.row.time_limit_s.map(|limit| time::length(limit.0))),
        ("priority", (row.priority != 0).then(|| row.priority.to_string())),
        ("protected", detail.protected.then(|| "never evicted".to_owned())),
        ("after", filled(&detail.after.iter().join(", "))),
        ("command", private.as_ref().map(|it| it.command.iter().map(quoted).join(" "))),
        ("directory", private.as_ref().map(|it| it.directory.clone())),
        ("output", private.as_ref().map(|it| it.output.clone())),
        ("errors", private.as_ref().and_then(|it| it.errors.clone())),
        ("comment", row.notes.get("comment").cloned()),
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

/// What an attempt used, against what it was booked. `live` is from its nodes, while it runs.
pub fn used(row: &JobRow, attempt: &AttemptView, live: Option<Consumption>) -> Vec<String> {
    let (nodes, live) = (attempt.nodes.len() as f64, live.filter(|_| attempt.ended.is_none()));
    let held = row.cpus.0 * nodes * (attempt.ended.unwrap_or_else(time::now) - attempt.started);
    let cpu = attempt.cpu_s.or(live.map(|it| it.cpu_s)).filter(|_| held > 0.0);
    let cpu = cpu.map(|it| {
        format!("CPU time {} ({} of that held)", time::length(it), show_percent(it / held))
    });
    let against = if row.memory.is_some() { "limit" } else { "booked" };
    let memory = |kind: &str, bytes: u64, nodes: f64| {
        let booked = show_bytes(attempt.booked_memory as f64 * nodes);
        format!("{kind} {} ({against} {booked})", show_bytes(bytes as f64))
    };
    let peak = attempt.peak_memory.map(|it| memory("peak memory", it, 1.0));
    cpu.into_iter()
        .chain(peak)
        .chain(live.map(|it| memory("memory now", it.memory, nodes)))
        .collect()
}
