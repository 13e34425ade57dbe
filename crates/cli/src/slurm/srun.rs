//! `srun`. Each task is a step of the job, whose input and output pass through this process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use apportion_api::keeper::AttemptId;
use apportion_api::step::{Channel, NewStep, StepAddress, StepCall};
use apportion_api::{JobRow, State};
use apportion_notation::policy::Orders;
use itertools::Itertools;
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::allocation::Allocation;
use super::environment::{Environment, own_name, show_counts};
use super::options::Options;
use super::plan::{self, Gpus, Layout, spread};
use super::slots::{self, Slots};
use super::{Command, Verbatim, cluster, connect, fields, sbatch, values};
use crate::attach::{self, Lines, Step, print_as_it_is};
use crate::commands::submit::command_from_here;
use crate::connection::Connection;
use crate::table::say;

pub(super) const COMMAND: Command = Command {
    name: "srun",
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
    run: |options, orders| srun(options, orders).map_err(|it| plan::reword(it, "Unable to allocate resources", options)),
};
/// Each has a connection, of which a user may have only so many.
const MOST_TASKS: u64 = 1000;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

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
    let inherited =
        ["SLURM_JOB_ID", "SLURM_JOBID"].iter().find_map(|it| std::env::var(it).ok()?.parse().ok());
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
    options.accept(&["job-name", "exclusive", "whole", "preserve-env"]);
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

struct Tasks {
    number: u64,
    cpus_per_task: Option<u64>,
    /// Each node, with its tasks' GPUs if they are to see only some.
    nodes: Vec<(String, Vec<Option<Vec<u32>>>)>,
    _slots: Slots,
}

/// Waits until the job has room for them.
fn place(
    options: &Options,
    manner: &Manner,
    row: &JobRow,
    environment: &Environment,
    slots: Option<&Path>,
) -> Result<Tasks> {
    let inherited = |name: &str| {
        environment
            .0
            .get(std::ffi::OsStr::new(name))?
            .to_str()?
            .parse::<u64>()
            .ok()
            .filter(|&it| it > 0)
    };
    let (layout, stated_nodes) = (Layout::read(options)?, plan::node_count(options)?);
    let [only, except] = ["nodelist", "exclude"].map(|it| plan::node_names(options, it));
    let (only, except, is_own) = (only?, except?, slots.is_none() && !options.has("jobid"));
    ensure!(
        is_own || only.iter().all(|it| row.nodes.contains(it)),
        "Requested node configuration is not available"
    );
    let ranks = row
        .nodes
        .iter()
        .positions(|it| (only.is_empty() || only.contains(it)) && !except.contains(it))
        .collect_vec();
    let spanned = stated_nodes.unwrap_or(ranks.len() as u64);
    let by_node = |each: Option<u64>| each.map(|it| it.saturating_mul(spanned));
    let tasks = (layout.tasks.or(by_node(layout.tasks_per_node)))
        .or(inherited("SLURM_NTASKS").filter(|_| spanned == row.nodes.len() as u64))
        .or(by_node(inherited("SLURM_NTASKS_PER_NODE")))
        .unwrap_or(spanned);
    // Beside a number of tasks, `--ntasks-per-node` is only the most that a node may have.
    let room = (row.cpus.0.ceil() as u64 / layout.cpus_per_task.unwrap_or(1)).max(1);
    let packed =
        layout.tasks_per_node.filter(|_| stated_nodes.is_none()).map_or(1, |it| it.min(room));
    let nodes = spanned.min(tasks.div_ceil(packed));
    layout.check_spread(tasks, nodes)?;
    ensure!(
        nodes > 0 && nodes <= ranks.len() as u64,
        "Requested node configuration is not available"
    );
    ensure!(
        tasks <= MOST_TASKS,
        "a step may have at most {MOST_TASKS} tasks; start more with mpirun or another launcher"
    );

    let (gpus, each) = (Gpus::read(options)?.0, [row.cpus.0.ceil() as u64, row.gpus]);
    let fits = |cpus: &u64| cpus.saturating_mul(tasks.div_ceil(nodes)) <= each[0];
    let cpus_per_task = layout.cpus_per_task.or(inherited("SLURM_CPUS_PER_TASK").filter(fits));
    let gpus_per_task =
        Some(gpus.per_task).filter(|&it| it > 0).or(inherited("SLURM_GPUS_PER_TASK")).unwrap_or(0);
    // A step within a step would wait for itself.
    let overlaps = manner.overlaps || inherited("SLURM_STEP_NUM_TASKS").is_some();
    ensure!(
        manner.overlaps || fits(&cpus_per_task.unwrap_or(1)),
        "More processors requested than permitted"
    );
    let need = |tasks: u64| {
        [
            if overlaps { 0 } else { tasks * cpus_per_task.unwrap_or(1) },
            gpus.on_each(nodes, tasks).max(gpus_per_task * tasks),
        ]
    };
    let needs = spread(tasks, nodes).map(need).collect_vec();
    ensure!(needs[0][1] <= row.gpus, "Invalid generic resource (gres) specification");

    let (shared, mut pause) = (Slots::open(slots)?, Duration::ZERO);
    let number = shared.next_step()?;
    let slots = if overlaps { Slots::open(None)? } else { shared };
    let places = loop {
        match slots.take(&ranks, each, &needs)? {
            Some(places) => break places,
            None if pause.is_zero() => say(&format!(
                "srun: Job {} step creation temporarily disabled, retrying (Requested nodes are busy)",
                row.id
            )),
            None => std::thread::sleep(pause),
        }
        pause = (pause + LONGEST_PAUSE / 20).min(LONGEST_PAUSE);
    };
    let node = |((rank, gpus), tasks): ((usize, Vec<u32>), u64)| {
        let own = |task: usize| {
            gpus.chunks(gpus_per_task.max(1) as usize)
                .nth(task)
                .filter(|_| gpus_per_task > 0)
                .unwrap_or(&gpus)
                .to_vec()
        };
        (
            row.nodes[rank].clone(),
            (0..tasks as usize).map(|it| Some(own(it)).filter(|it| !it.is_empty())).collect(),
        )
    };
    Ok(Tasks {
        number,
        cpus_per_task,
        nodes: places.into_iter().zip(spread(tasks, nodes)).map(node).collect(),
        _slots: slots,
    })
}

struct Task {
    step: Step,
    /// By [`Channel`]; with none, our own.
    files: [Option<Arc<File>>; 2],
}

/// Returns the highest exit code.
fn run(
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
    environment.set("SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS", counts().sum::<u64>());
    environment.set("SLURM_NNODES SLURM_STEP_NUM_NODES", tasks.nodes.len());
    environment.set("SLURM_TASKS_PER_NODE SLURM_STEP_TASKS_PER_NODE", show_counts(counts()));
    tasks.cpus_per_task.into_iter().for_each(|it| environment.set("SLURM_CPUS_PER_TASK", it));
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
