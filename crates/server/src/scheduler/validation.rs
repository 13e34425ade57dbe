//! Checks a job, as far as that does not depend on the cluster. A client may be any program, so
//! none of it is left to ours.

use apportion_api::{Array, Command, NewJob};
use apportion_notation::{label, name};
use apportion_store::records;
use serde_bytes::ByteBuf;

use crate::convert;

const MOST_TASKS: u64 = 10_000_000;
const MOST_DEPENDENCIES: usize = 10_000;
const LARGEST_COMMAND: usize = 8 << 20;
const LARGEST_NOTES: usize = 4096;
/// The kernel could not even start a program in less.
const LEAST_MEMORY: u64 = 1 << 20;
const MOST_RANGES: usize = 10_000;
const MOST_NODES_NAMED: usize = 20_000;
const LONGEST_PATH: usize = 4096;

/// Of what a job asks for.
pub(super) fn validate_record(job: &records::Job, queue: Option<&str>) -> Result<(), String> {
    name::check("user name", &job.user)?;
    name::check("app name", &job.app)?;
    queue.into_iter().try_for_each(name::check_queue)?;
    job.name.iter().try_for_each(|text| name::check("job name", &text.replace('/', "-")))?;
    job.gpu_model.iter().try_for_each(|model| name::check("GPU model", model))?;
    job.resources.keys().try_for_each(|resource| name::check_custom_resource(resource))?;
    label::constraint(&job.own_constraint)?;
    job.only_nodes
        .iter()
        .chain(&job.except_nodes)
        .try_for_each(|it| name::check("node name", it))?;
    let noted: usize = job.notes.iter().map(|(key, value)| key.len() + value.len()).sum();
    let times = job.own_time_limit_ms.into_iter().chain(job.warning.map(|(_, lead_ms)| lead_ms));
    first_of([
        (job.millicpus == 0, "a job needs more than 0 CPUs"),
        (job.memory.is_some_and(|it| it < LEAST_MEMORY), "a memory limit must be at least 1MiB"),
        (noted > LARGEST_NOTES, "a job's comment and other notes may be at most 4KiB together"),
        (
            job.only_nodes.len() + job.except_nodes.len() > MOST_NODES_NAMED,
            "a job may name at most 20000 nodes",
        ),
        (job.nodes == 0, "a job needs at least 1 node"),
        (
            job.gpu_model.is_some() && job.gpus == 0,
            "the job names a GPU model, but asks for no GPUs",
        ),
        (
            job.own_time_limit_ms == Some(0),
            "a time limit must be more than 0; leave it out for no limit",
        ),
        (times.max() > Some(convert::LONGEST_MS), "a time may be at most 100 years"),
    ])
}

pub(super) fn first_of<const N: usize>(faults: [(bool, &str); N]) -> Result<(), String> {
    faults.iter().find(|fault| fault.0).map_or(Ok(()), |fault| Err(fault.1.to_owned()))
}

/// The same, of what cannot be changed afterwards.
pub(super) fn validate(job: &NewJob) -> Result<(), String> {
    job.array.iter().try_for_each(validate_array)?;
    [&job.output, &job.errors, &job.input]
        .iter()
        .try_for_each(|it| validate_command(&job.command, it.as_ref()))?;
    // When a log is opened, these lead nowhere.
    let streams = ["/dev/std", "/dev/fd/", "/proc/self/fd/"];
    let is_stream = |path: &ByteBuf| streams.iter().any(|it| path.starts_with(it.as_bytes()));
    first_of([
        (
            job.output.as_ref().is_some_and(is_stream),
            "a job has no terminal to write to; name a file for its output",
        ),
        (job.warning.is_some_and(|it| !(1..32).contains(&it.signal)), "there is no such signal"),
        (job.after.len() > MOST_DEPENDENCIES, "a job may depend on at most 10000 others"),
        (job.terminal.is_some() && job.array.is_some(), "an array cannot have a terminal"),
    ])
}

pub(super) fn validate_command(command: &Command, output: Option<&ByteBuf>) -> Result<(), String> {
    let strings = || command.arguments.iter().chain([&command.directory]).chain(output);
    let size = strings()
        .chain([&command.environment])
        .chain(&command.script)
        .map(|it| it.len() + 1)
        .sum::<usize>();
    first_of([
        (command.arguments.first().is_none_or(|it| it.is_empty()), "the command is empty"),
        (strings().any(|it| it.contains(&0)), "the command or a path contains a zero byte"),
        (!command.directory.starts_with(b"/"), "the working directory is not an absolute path"),
        (
            output.into_iter().chain([&command.directory]).any(|it| it.len() > LONGEST_PATH),
            "a path may be at most 4096 bytes",
        ),
        (output.is_some_and(|it| it.is_empty()), "the output path is empty"),
        (
            size > LARGEST_COMMAND,
            "the command, script and environment may be at most 8MiB together",
        ),
    ])
}

fn validate_array(array: &Array) -> Result<(), String> {
    let tasks: u64 = array.indexes.iter().map(|run| u64::from(run.count)).sum();
    if tasks > MOST_TASKS {
        return Err(format!("an array may have at most {MOST_TASKS} tasks, not {tasks}"));
    }
    if array.indexes.len() > MOST_RANGES {
        return Err(format!("an array may have at most {MOST_RANGES} ranges"));
    }
    if tasks == 0
        || array.throttle == Some(0)
        || array.indexes.iter().any(|run| run.count == 0 || run.step == 0)
    {
        return Err("an array's size, steps and throttle must be at least 1".to_owned());
    }
    Ok(())
}
