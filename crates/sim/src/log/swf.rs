//! The Standard Workload Format: a line of 18 numbers for each job, with -1 for what is unknown.

use std::io::BufRead;

use apportion_engine::MILLICPUS_PER_CPU;
use apportion_notation::quantity;

use super::{Log, LoggedJob, Source, Unreadable, cells};

const FIELDS: usize = 18;

pub(super) fn recognises(source: &Source) -> bool {
    let is_job = |line: &str| {
        line.split_whitespace().take_while(|it| it.parse::<f64>().is_ok()).count() >= FIELDS
    };
    source.opening.lines().any(is_job)
}

pub(super) fn read(mut source: Source) -> Result<Log, Unreadable> {
    let (mut log, mut text, mut line) = (Log::default(), String::new(), 0);
    let (mut processors, mut nodes) = (None, None);
    while source.text.read_line(&mut text).map_err(|it| source.place.fault(it))? > 0 {
        line += 1;
        if let Some(comment) = text.trim_start().strip_prefix([';', '#']) {
            let (key, value) = comment.split_once(':').unwrap_or_default();
            let size = quantity::count(value).ok().filter(|&size| size > 0);
            match key.trim().to_lowercase().as_str() {
                "maxprocs" => processors = size,
                "maxnodes" => nodes = size,
                _ => {}
            }
        } else if !text.trim().is_empty() {
            job(&text, line, &mut log).map_err(|cause| source.place.fault_at(line, cause))?;
        }
        text.clear();
    }
    log.stated_millicpus = processors.or(nodes).map(|cpus| cpus * MILLICPUS_PER_CPU);
    Ok(log)
}

fn job(text: &str, line: u64, log: &mut Log) -> Result<(), String> {
    let (mut fields, mut words) = ([None; FIELDS], text.split_whitespace());
    for (position, field) in fields.iter_mut().enumerate() {
        let word =
            words.next().ok_or_else(|| format!("it has {position} of the {FIELDS} fields"))?;
        *field = Some(quantity::signed(word)?).filter(|&number| number >= 0.0);
    }
    let [_, submit, wait, run, allocated, _, _, requested, limit, memory, status, user, group, ..] =
        fields;
    if status.is_some_and(|status| (2.0..=4.0).contains(&status)) {
        // A piece of a checkpointed job, which also has a line for the whole.
        return Ok(());
    }
    let span = |seconds: Option<f64>| seconds.map(cells::seconds).transpose();
    let cpus = requested.filter(|&cpus| cpus > 0.0).or(allocated).unwrap_or(0.0);
    let name = |kind: &str, number: Option<f64>| number.map(|it| format!("{kind}{}", it as u64));
    log.add(&LoggedJob {
        line,
        submit: span(submit)?,
        start: span(submit.zip(wait).map(|(submit, wait)| submit + wait))?,
        runtime: span(run)?,
        time_limit: span(limit)?,
        millicpus: (cpus * MILLICPUS_PER_CPU as f64) as u64,
        memory: memory.filter(|&each| each > 0.0).map(|each| (each * 1024.0 * cpus) as u64),
        user: name("user", user).as_deref(),
        group: name("group", group).as_deref(),
        class: name("queue", fields[14]).as_deref(),
        ..LoggedJob::default()
    })
}
