//! `srun`. Each task is a step of the job, whose input and output pass through this process.

mod placing;
mod tasks;

use self::placing::place;
use self::tasks::run;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use apportion_api::{JobRow, State};
use apportion_notation::policy::Orders;

use super::allocation::Allocation;
use super::environment::Environment;
use super::options::Options;
use super::plan;
use super::rejection::reword;
use super::slots::{self};
use super::{Command, Verbatim, cluster, connect, fields, sbatch, values};

pub(super) const COMMAND: Command = Command {
    name: "srun",
    example: "--ntasks 4 --label hostname",
    options: &[
        plan::OPTIONS,
        "cpu-bind= error,e= exact external-launcher immediate,I? input,i= jobid= kill-on-bad-exit,K? label,l mpi= open-mode=
         output,o= overlap preserve-env,E pty? unbuffered,u whole accel-bind= bcast? disable-status,X epilog= het-group=
         multi-prog prolog= propagate? quit-on-interrupt relative,r= resv-ports? slurmd-debug= task-epilog= task-prolog=
         test-only threads,T= wait,W= x11?",
    ],
    runs_program: true,
    usage_status: 255,
    outage: ("srun: error: Unable to allocate resources: ", 1),
    run: |options, orders| {
        let mut options = options.clone();
        options.put_variables_beneath("", VARIABLES);
        // Within a job they describe it, and ask for nothing.
        if inherited_job().is_none() {
            options.put_variables_beneath("SLURM_", plan::VARIABLES);
        }
        srun(&options, orders).map_err(|it| reword(it, "Unable to allocate resources", &options))
    },
};
const VARIABLES: &str =
    "SLURM_KILL_BAD_EXIT=kill-on-bad-exit SLURM_LABELIO=label? SLURM_MPI_TYPE=mpi
    SLURM_OVERCOMMIT=overcommit? SLURM_OVERLAP=overlap? SRUN_CPUS_PER_TASK=cpus-per-task";

/// The job that this process is in.
pub(super) fn inherited_job() -> Option<u64> {
    ["SLURM_JOB_ID", "SLURM_JOBID"].iter().find_map(|it| std::env::var(it).ok()?.parse().ok())
}

pub(super) fn name_of(program: &[OsString]) -> String {
    Path::new(&program[0]).file_name().unwrap_or(&program[0]).to_string_lossy().into_owned()
}

/// What `srun` is told of how to run its tasks, as against where.
struct Manner<'a> {
    /// Patterns, by [`Channel`].
    files: [Option<&'a str>; 2],
    input: Option<&'a str>,
    appends: Option<bool>,
    is_labelled: bool,
    has_terminal: bool,
    kills_on_failure: bool,
    overlaps: bool,
    /// The job's counts of tasks and nodes are passed on, and not the step's.
    preserves_counts: bool,
    directory: Option<&'a str>,
}

impl<'a> Manner<'a> {
    fn read(options: &'a Options) -> Result<Self> {
        options.take_for_granted("mpi", &["none"]);
        options.take_for_granted("cpu-bind", &["none", "no", "q", "quiet"]);
        options.take_for_granted("distribution", &["block"]);
        options.accept(&[
            "unbuffered",
            "exact",
            "quit-on-interrupt",
            "disable-status",
            "quiet",
            "no-kill",
        ]);
        ensure!(
            !options.has("test-only"),
            "--test-only is not supported by Apportion; give it to sbatch"
        );
        for name in ["output", "error"] {
            ensure!(
                options.peek(name).is_none_or(|it| it.parse::<u32>().is_err()),
                "--{name} of one task is not supported by Apportion; for a file of that name, start it with ./"
            );
        }
        let file = |name| {
            options
                .get(name)
                .filter(|it| !["all", "-"].contains(it))
                .map(|it| if it == "none" { "/dev/null" } else { it })
        };
        Ok(Self {
            files: [file("output"), file("error").or(file("output"))],
            input: options.get("input"),
            appends: options.read("open-mode", sbatch::is_append)?,
            is_labelled: options.has("label"),
            has_terminal: options.has("pty"),
            kills_on_failure: options.get("kill-on-bad-exit").is_some_and(|it| it != "0"),
            overlaps: options.has("overlap")
                | options.has("external-launcher")
                | options.has("overcommit"),
            preserves_counts: options.has("preserve-env"),
            directory: options.get("chdir"),
        })
    }
}

fn srun(options: &Options, orders: Orders) -> Result<u8> {
    ensure!(
        !options.operands.is_empty(),
        Verbatim(1, "srun: fatal: No command given to execute.".to_owned())
    );
    let manner = Manner::read(options)?;
    let inherited = inherited_job();
    let Some(id) = options.read("jobid", |it| it.parse().ok())?.or(inherited) else {
        let (allocation, mut connection) =
            Allocation::obtain(options, orders, &name_of(&options.operands))?;
        let (row, environment) = (&allocation.row, allocation.environment.clone());
        let tasks = place(options, &manner, row, &environment, None)?;
        let code = run(&mut connection, options, &manner, (row, environment), &tasks)?;
        return allocation.end(&mut connection, code).map(|()| code);
    };
    let mut connection = connect()?;
    let row = connection
        .job(id)
        .with_context(|| format!("Unable to confirm allocation for job {id}"))?
        .row;
    ensure!(
        row.state == State::Running && row.tasks.is_none(),
        "Unable to confirm allocation for job {id}: Job is not running"
    );
    let mut environment = Environment::exported(options)?;
    if inherited != Some(id) {
        environment.0.retain(|name, _| !name.as_encoded_bytes().starts_with(b"SLURM"));
    }
    excuse_repeats(options, &row)?;
    let tasks = place(options, &manner, &row, &environment, slots::path(id).as_deref());
    let tasks = tasks.map_err(|it| {
        if it.is::<super::Misuse>() {
            it
        } else {
            it.context(format!("Unable to create step for job {id}"))
        }
    })?;
    options.finish(plan::ESSENTIAL)?;
    run(&mut connection, options, &manner, (&row, environment), &tasks)
}

/// People repeat their job's options to its steps. A step has all that its job has, so no other value is honoured.
fn excuse_repeats(options: &Options, row: &JobRow) -> Result<()> {
    options.accept(&["job-name", "exclusive", "whole"]);
    let size = |name| options.peek(name).and_then(values::size);
    let per_cpu = row.notes.get("mem-per-cpu").and_then(|it| values::size(it));
    ensure!(
        size("mem")
            .max(size("mem-per-cpu"))
            .zip(row.memory)
            .is_none_or(|(asked, has)| asked <= has),
        "Unable to create step for job {}: Memory required by task is not available",
        row.id
    );
    let is = |name, value: Option<&str>| value.is_none_or(|it| options.peek(name) == Some(it));
    let partition =
        row.notes.get("partition").cloned().or(std::env::var("SLURM_JOB_PARTITION").ok());
    let repeats = [
        ("account", options.peek("account").is_some_and(|it| cluster::is_account(&row.queue, it))),
        ("partition", is("partition", partition.as_deref())),
        ("qos", is("qos", Some(fields::quality(row)))),
        ("cpus-per-gpu", is("cpus-per-gpu", std::env::var("SLURM_CPUS_PER_GPU").ok().as_deref())),
        ("mem", size("mem") == row.memory || size("mem") == Some(0)),
        ("mem-per-cpu", size("mem-per-cpu") == per_cpu),
    ];
    repeats.iter().filter(|it| it.1).for_each(|it| options.accept(&[it.0]));
    Ok(())
}
