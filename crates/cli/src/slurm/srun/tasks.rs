//! Runs a step's tasks, and passes their input, output and signals on.

use super::Manner;
use super::placing::Tasks;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use apportion_api::JobRow;
use apportion_api::keeper::AttemptId;
use apportion_api::step::{Channel, NewStep, StepAddress, StepCall};
use itertools::Itertools;
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::attach::{self, Lines, Step, print_as_it_is};
use crate::commands::submit::command_from_here;
use crate::connection::Connection;
use crate::slurm::environment::{Environment, show_counts};
use crate::slurm::options::Options;
use crate::slurm::{sbatch, values};
use crate::table::say;
use crate::values::own_name;

struct Task {
    step: Step,
    /// By [`Channel`]; with none, our own.
    files: [Option<Arc<File>>; 2],
}

/// Returns the highest exit code.
pub(super) fn run(
    connection: &mut Connection,
    options: &Options,
    manner: &Manner,
    (row, mut environment): (&JobRow, Environment),
    tasks: &Tasks,
) -> Result<u8> {
    let counts = || tasks.nodes.iter().map(|it| it.1.len() as u64);
    environment.set("SLURM_JOB_ID SLURM_JOBID", row.id);
    environment.set("SLURM_NODELIST SLURM_JOB_NODELIST", row.nodes.join(","));
    environment.set("SLURM_STEP_ID SLURM_STEPID", tasks.number);
    environment.set("SLURM_STEP_NODELIST", tasks.nodes.iter().map(|it| &it.0).join(","));
    for (of_job, of_step, value) in [
        ("SLURM_NTASKS SLURM_NPROCS", "SLURM_STEP_NUM_TASKS", counts().sum::<u64>().to_string()),
        ("SLURM_NNODES", "SLURM_STEP_NUM_NODES", tasks.nodes.len().to_string()),
        ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE", show_counts(counts())),
    ] {
        if !manner.preserves_counts {
            environment.set(of_job, &value);
        }
        environment.set(of_step, value);
    }
    if let Some(it) = tasks.cpus_per_task {
        environment.set("SLURM_CPUS_PER_TASK", it);
    }
    let job_appends = std::env::var("SLURM_OPEN_MODE").ok().and_then(|it| sbatch::is_append(&it));
    let appends = manner.appends.or(job_appends).unwrap_or(false) || row.attempts > 1;
    let mut command = command_from_here(options.operands.clone())?;
    if let Some(directory) = manner.directory {
        command.directory = std::path::absolute(directory)?.into_os_string().into_vec().into();
    }
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2])?;
    connection.outlast_restarts();

    let (mut started, mut files) = (Vec::<Task>::new(), BTreeMap::new());
    for (node_id, (node, each)) in tasks.nodes.iter().enumerate() {
        for (local_id, gpus) in each.iter().enumerate() {
            let rank = started.len();
            let field = |letter| field_of(letter, row, tasks.number, (node, node_id, rank));
            let [output, errors] = manner.files.map(|it| {
                it.map(|it| open(&mut files, values::fill(it, true, field), appends)).transpose()
            });
            for (name, value) in
                [("SLURM_PROCID", rank), ("SLURM_LOCALID", local_id), ("SLURM_NODEID", node_id)]
            {
                environment.set(name, value);
            }
            environment.set("SLURMD_NODENAME", node);
            command.environment = environment.bytes().into();
            let terminal = (manner.has_terminal && rank == 0).then(attach::window_size);
            let address = StepAddress {
                attempt: AttemptId { job: row.id, number: row.attempts },
                node: node.clone(),
                key: uuid::Uuid::new_v4().into_bytes(),
            };
            let task = Task {
                step: Step { folder: connection.folder.clone(), address },
                files: [output?, errors?],
            };
            let begun = connection.start_step(
                &task.step.address,
                &NewStep { command: command.clone(), gpus: gpus.clone(), terminal },
            );
            begun.inspect_err(|_| {
                started.iter().for_each(|it| drop(it.step.call(StepCall::Close)))
            })?;
            started.push(task);
        }
    }
    attend(connection, manner, &started, signals)
}

fn field_of(
    letter: char,
    row: &JobRow,
    step: u64,
    (node, node_id, rank): (&str, usize, usize),
) -> Option<String> {
    Some(match letter {
        'j' => row.id.to_string(),
        'J' => format!("{}.{step}", row.id),
        'A' => row.array.unwrap_or(row.id).to_string(),
        'a' => row.index.unwrap_or(0).to_string(),
        's' => step.to_string(),
        't' => rank.to_string(),
        'n' => node_id.to_string(),
        'N' => node.to_owned(),
        'u' => own_name(),
        'x' => row.name.clone(),
        _ => return None,
    })
}

/// Each once. The script's own log is never emptied.
fn open(files: &mut BTreeMap<String, Arc<File>>, name: String, appends: bool) -> Result<Arc<File>> {
    if let Some(file) = files.get(&name) {
        return Ok(Arc::clone(file));
    }
    let file =
        std::os::unix::fs::OpenOptionsExt::mode(File::options().append(true).create(true), 0o600)
            .open(&name);
    let file = file.map_err(|error| anyhow!("Could not open {name}: {error}"))?;
    let identity = |it: std::fs::Metadata| (it.dev(), it.ino());
    let mut ours = ["/dev/stdout", "/dev/stderr"]
        .into_iter()
        .filter_map(|it| std::fs::metadata(it).ok())
        .map(identity);
    if !appends && file.metadata()?.is_file() && !ours.contains(&identity(file.metadata()?)) {
        file.set_len(0)?;
    }
    Ok(Arc::clone(files.entry(name).or_insert(Arc::new(file))))
}

fn attend(
    connection: &mut Connection,
    manner: &Manner,
    tasks: &[Task],
    mut signals: Signals,
) -> Result<u8> {
    let steps = tasks.iter().map(|it| it.step.clone()).collect_vec();
    let (fed, source) = match manner.input.unwrap_or("all") {
        _ if manner.has_terminal => (0..1, None),
        "all" => (0..tasks.len(), None),
        "none" => (0..0, None),
        other => match other.parse::<usize>() {
            Ok(rank) if rank < tasks.len() => (rank..rank + 1, None),
            Ok(_) => bail!("Invalid --input specification"),
            Err(_) => (
                0..tasks.len(),
                Some(File::open(other).with_context(|| format!("Could not open {other}"))?),
            ),
        },
    };
    source.iter().try_for_each(rustix::stdio::dup2_stdin)?;
    for (_, step) in steps.iter().enumerate().filter(|it| !fed.contains(&it.0)) {
        connection.step(&step.address, StepCall::Write(0, Default::default()))?;
    }
    let _feed =
        (!manner.has_terminal && !fed.is_empty()).then(|| attach::feed(steps[fed].to_vec()));
    let signal_all = move |signal| {
        let mut connection = Connection::patient(&steps[0].folder)?;
        steps.iter().for_each(|it| drop(connection.step(&it.address, StepCall::Signal(signal))));
        anyhow::Ok(())
    };
    let (pass_on, mut interrupts) = (signal_all.clone(), 0);
    std::thread::spawn(move || {
        signals.forever().try_for_each(|signal| {
            interrupts += u32::from(signal == SIGINT);
            pass_on(if interrupts > 1 { SIGKILL } else { signal })
        })
    });
    let follow = |rank: usize, Task { step, files }: &Task| {
        let mut connection = Connection::patient(&step.folder)?;
        let print = |channel: Channel, bytes: &[u8]| match &files[channel as usize] {
            Some(file) => (&**file).write_all(bytes),
            None => print_as_it_is(channel, bytes),
        };
        let width = (tasks.len() - 1).to_string().len();
        let code = match (manner.is_labelled, manner.has_terminal && rank == 0) {
            (_, true) => step.take_terminal(&mut connection),
            (false, _) if tasks.len() == 1 => step.follow(&mut connection, print),
            (is_labelled, _) => {
                Lines::new(if is_labelled { format!("{rank:width$}: ") } else { String::new() })
                    .follow(step, &mut connection, print)
            }
        }?;
        if code != 0 {
            say(&format!("srun: error: {}: task {rank}: {}", step.address.node, describe(code)));
            manner.kills_on_failure.then(|| signal_all(SIGKILL));
        }
        Ok(code as u8)
    };
    std::thread::scope(|scope| {
        let threads = tasks
            .iter()
            .enumerate()
            .map(|(rank, task)| scope.spawn(move || follow(rank, task)))
            .collect_vec();
        threads
            .into_iter()
            .map(|it| it.join().expect("a panic ends the process"))
            .fold_ok(0, u8::max)
    })
}

fn describe(code: i32) -> String {
    match Signal::try_from(code - 128) {
        Ok(Signal::SIGKILL) => "Killed".to_owned(),
        Ok(Signal::SIGTERM) => "Terminated".to_owned(),
        Ok(Signal::SIGSEGV) => "Segmentation fault".to_owned(),
        Ok(signal) => format!("Ended by {signal}"),
        Err(_) => format!("Exited with exit code {code}"),
    }
}
