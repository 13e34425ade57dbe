//! `submit` and `run`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use apportion_api::keeper::AttemptId;
use apportion_api::step::{StepAddress, TERMINAL};
use apportion_api::{Action, Array, ClientError, Command, NewJob, Progress, State, Warning};
use apportion_engine::MILLICPUS_PER_CPU;
use apportion_notation::policy::Orders;
use apportion_notation::quantity;
use clap::Args;
use rustix::fs::Mode;
use rustix::process::{Resource, getrlimit, umask};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{logs, slips, why};
use crate::attach::{self, Step};
use crate::connection::Connection;
use crate::slurm::Directives;
use crate::table::{print_json, say, warn};
use crate::{kubernetes, script, values};

#[derive(Debug, Args)]
pub(crate) struct Job {
    /// CPUs on each node; may be a fraction [default: 1]
    #[arg(long, value_name = "N", value_parser = quantity::millicpus, allow_negative_numbers = true)]
    cpus: Option<u64>,
    /// A memory limit on each node, such as 4GiB [default: no limit; booked in proportion to CPUs]
    #[arg(long, value_name = "SIZE", value_parser = quantity::bytes, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N", value_parser = quantity::count, allow_negative_numbers = true)]
    gpus: Option<u64>,
    /// Only GPUs of this model will do
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// Another resource on each node, or a licence that the cluster counts; may be repeated
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = values::resource)]
    resources: Vec<(String, u64)>,
    /// The labels that its nodes must have: a comma is "and", | is "or", and ! is "not"
    #[arg(long, value_name = "LABELS")]
    constraint: Option<String>,
    /// Nodes, all at once or none; the command runs on the first [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    nodes: Option<u32>,
    /// A time limit, such as 90m or 2d; with one, a job can backfill without risk of eviction [default: none]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds, allow_hyphen_values = true)]
    time: Option<u64>,
    /// The queue [default: the one that the policy chooses for you]
    #[arg(long)]
    queue: Option<String>,
    /// A stream of your jobs; your apps split your share equally [default: default]
    #[arg(long)]
    app: Option<String>,
    /// One of the policy's classes
    #[arg(long)]
    class: Option<String>,
    /// One of the policy's qualities of service
    #[arg(long)]
    qos: Option<String>,
    /// Run only in room that no other work wants, and at no cost to your usage
    #[arg(long)]
    nice: bool,
    /// A name for listings, which everyone sees
    #[arg(long)]
    name: Option<String>,
    /// Run once for each index, at most N at a time with %N; a task reads $APPORTION_ARRAY_INDEX
    #[arg(long, value_name = "1-100%N", value_parser = values::array)]
    array: Option<Array>,
    /// Start only once these jobs or arrays have succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<u64>,
    /// Higher goes first among the jobs of one of your apps; it gains nothing against others
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Never be evicted; there is a cap on such jobs, so it may wait longer
    #[arg(long)]
    protect: bool,
    /// With `run`: give the job a terminal, which also protects it [default command: your shell]
    #[arg(long, conflicts_with_all = ["array", "output", "nice"])]
    pty: bool,
    /// Have the site send you a notice when the job, or the whole array, has ended
    #[arg(long)]
    notify: bool,
    /// Be warned of an eviction or the time limit by this signal, so long before being killed
    #[arg(long, value_name = "SIGNAL@SECONDS", value_parser = values::warning)]
    signal: Option<Warning>,
    /// Where output goes; %j is the job's id, %A its array's, %a its index [default: apportion-%j.out]
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Charge the job to this user; it still runs as you. For administrators
    #[arg(long = "as", value_name = "USER")]
    charge_to: Option<String>,
    /// Submit nothing, and say whether the job would start, and if not why
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// A command after `--`, or else a script; then its arguments. A shell script is copied now, and #SBATCH lines are read
    #[arg(required_unless_present = "pty", trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct Submit {
    /// Do not start until released
    #[arg(long)]
    hold: bool,
    /// Run in this image, as a Job of Kubernetes that is made with your kubeconfig. Prints its name
    #[arg(long)]
    image: Option<String>,
    /// With --image: whose it is [default: that of your kubeconfig]
    #[arg(long, requires = "image")]
    namespace: Option<String>,
    #[command(flatten)]
    job: Job,
}

/// A command with this process's directory, environment and limits.
pub(crate) fn command_from_here(arguments: Vec<OsString>) -> Result<Command> {
    let mut environment = Vec::new();
    for (name, value) in std::env::vars_os() {
        environment.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
    }
    let mask = umask(Mode::RWXG | Mode::RWXO);
    umask(mask);
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    Ok(Command {
        arguments: arguments.into_iter().map(|argument| argument.into_vec().into()).collect(),
        script: None,
        directory: directory.into_os_string().into_vec().into(),
        environment: environment.into(),
        umask: mask.bits(),
        open_files: getrlimit(Resource::Nofile).current,
    })
}

impl Job {
    fn into_new(
        mut self,
        connection: &mut Connection,
        orders: Orders,
        hold: bool,
    ) -> Result<NewJob> {
        let after_dashes = self.command.is_empty()
            || std::env::args_os().nth_back(self.command.len()).is_some_and(|it| it == "--");
        self.command.extend(self.command.is_empty().then(attach::shell));
        let slip = match after_dashes {
            true => slips::of_program(&self.command[0]),
            false => slips::of_script(&self.command),
        };
        warn(slip.as_slice());
        let script = if after_dashes { None } else { script::capture(&mut self.command[0])? };
        let file = Path::new(&self.command[0]);
        let head = script.clone().or_else(|| file.is_file().then(|| script::head(file)));
        let directives = match Directives::read(&file.to_string_lossy(), &head.unwrap_or_default())
        {
            Ok(Some(_)) | Err(_) if after_dashes => {
                say("warning: after `--` a file is a command, and its #SBATCH lines are not read");
                None
            }
            read => read?,
        };
        let command = Command {
            script: script.map(Into::into),
            ..command_from_here(std::mem::take(&mut self.command))?
        };
        warn(slips::of_redirection(&command).as_slice());
        if let Some(directives) = directives {
            let stated = (command, self.nodes, self.queue.clone());
            return directives.into_job(connection, orders, stated, |job| self.lay_over(job, hold));
        }
        // Keys that rise keep the store's index of them cheap to add to.
        let key = uuid::Uuid::now_v7().into_bytes();
        let mut job =
            NewJob { key, millicpus: MILLICPUS_PER_CPU, nodes: 1, command, ..NewJob::default() };
        self.lay_over(&mut job, hold);
        Ok(job)
    }

    fn lay_over(self, job: &mut NewJob, hold: bool) {
        fn or<T>(stated: Option<T>, setting: &mut Option<T>) {
            *setting = stated.or(setting.take());
        }
        or(self.name, &mut job.name);
        or(self.queue, &mut job.queue);
        or(self.qos, &mut job.qos);
        or(self.constraint, &mut job.constraint);
        or(self.memory, &mut job.memory);
        or(self.gpu_model, &mut job.gpu_model);
        or(self.time, &mut job.time_limit_ms);
        or(self.signal, &mut job.warning);
        or(self.array, &mut job.array);
        or(self.output.map(|path| path.into_os_string().into_vec().into()), &mut job.output);
        job.millicpus = self.cpus.unwrap_or(job.millicpus);
        job.gpus = self.gpus.unwrap_or(job.gpus);
        job.nodes = self.nodes.unwrap_or(job.nodes);
        job.priority = self.priority.unwrap_or(job.priority);
        job.resources.extend(self.resources);
        (job.app, job.class, job.charge_to) = (self.app, self.class, self.charge_to);
        (job.nice, job.after, job.terminal) =
            (self.nice, self.after, self.pty.then(attach::window_size));
        job.protect |= self.protect;
        job.notify |= self.notify;
        job.hold |= hold;
    }
}

fn dry_run(mut connection: Connection, job: Job, orders: Orders, hold: bool) -> Result<()> {
    let (json, job) = (job.json, job.into_new(&mut connection, orders, hold)?);
    let answer = connection.dry_run(job)?;
    if json {
        Ok(print_json(&answer)?)
    } else {
        why::print(apportion_front::why::of_dry_run(&answer))
    }
}

pub(crate) fn submit(
    connect: impl FnOnce() -> Result<Connection>,
    Submit { hold, image, namespace, job }: Submit,
    orders: Orders,
) -> Result<()> {
    anyhow::ensure!(!job.pty, "a terminal needs someone at it; use `apportion run --pty`");
    if let Some(image) = image {
        return submit_to_kubernetes(job, hold, &image, namespace.as_deref());
    }
    let mut connection = connect()?;
    if job.dry_run {
        return dry_run(connection, job, orders, hold);
    }
    let job = job.into_new(&mut connection, orders, hold)?;
    warn(slips::of_output(&job).as_slice());
    let id = connection.submit(job)?;
    Ok(writeln!(std::io::stdout(), "{id}")?)
}

/// The command is the image's, so no file of this machine is read and no variable is passed on.
fn submit_to_kubernetes(
    mut job: Job,
    hold: bool,
    image: &str,
    namespace: Option<&str>,
) -> Result<()> {
    let arguments = job.command.drain(..).map(|it| it.into_vec().into()).collect();
    let (is_dry, command) = (job.dry_run, Command { arguments, ..Command::default() });
    let mut new = NewJob { millicpus: MILLICPUS_PER_CPU, nodes: 1, command, ..NewJob::default() };
    job.lay_over(&mut new, hold);
    let tag = &uuid::Uuid::new_v4().simple().to_string()[..8];
    let manifest = kubernetes::job_manifest(&new, image, tag)?;
    if is_dry {
        return Ok(print_json(&manifest)?);
    }
    Ok(writeln!(std::io::stdout(), "job/{}", kubernetes::create_job(manifest, namespace)?)?)
}

pub(crate) fn run(mut connection: Connection, job: Job, orders: Orders) -> Result<ExitCode> {
    if job.dry_run {
        return dry_run(connection, job, orders, false).map(|()| ExitCode::SUCCESS);
    }
    let appended_to = job.output.as_ref().filter(|_| job.array.is_some());
    let earlier_output =
        appended_to.and_then(|path| path.metadata().ok()).map_or(0, |file| file.len());
    let (has_terminal, job) = (job.pty, job.into_new(&mut connection, orders, false)?);
    // From before the job exists, so that no interrupt can leave it behind.
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let id = connection.submit(job)?;
    connection.outlast_restarts();
    let interrupted = cancel_on_signal(signals, connection.folder.clone(), id);
    let code = follow(&mut connection, id, earlier_output, has_terminal)
        .inspect_err(|_| drop(connection.control(Action::Cancel, &[id])))?;
    Ok(ExitCode::from(match interrupted.load(Ordering::SeqCst) {
        0 => code,
        signal => 128 + signal as u8,
    }))
}

/// The first signal cancels the job, and the second leaves without waiting for it to end.
fn cancel_on_signal(mut signals: Signals, folder: PathBuf, id: u64) -> Arc<AtomicI32> {
    let interrupted = Arc::new(AtomicI32::new(0));
    let seen = Arc::clone(&interrupted);
    std::thread::spawn(move || {
        for signal in signals.forever() {
            if seen.swap(signal, Ordering::SeqCst) == 0 {
                match Connection::open(Some(&folder))
                    .and_then(|mut it| it.control(Action::Cancel, &[id]))
                {
                    Ok(_) => continue,
                    Err(error) => say(&format!("error: job {id} was not cancelled: {error:#}")),
                }
            }
            std::process::exit(128 + signal);
        }
    });
    interrupted
}

/// Is the terminal of each of a job's attempts, until it has ended.
fn attend(connection: &mut Connection, id: u64) -> Result<()> {
    let (mut attended, mut seen) = (0, None);
    loop {
        let detail = connection.job(id)?;
        match detail.history.last().filter(|_| detail.row.attempts > attended) {
            Some(attempt) => {
                attended = detail.row.attempts;
                let (attempt, node) =
                    (AttemptId { job: id, number: attended }, attempt.nodes[0].clone());
                let step = Step {
                    folder: connection.folder.clone(),
                    address: StepAddress { attempt, node, key: TERMINAL },
                };
                match step.take_terminal(connection) {
                    // The attempt is over, and the job's own record says how.
                    Err(error) if matches!(error.downcast_ref(), Some(ClientError::Failure(_))) => {
                    }
                    result => drop(result?),
                }
            }
            None if detail.row.state.has_ended() => return Ok(()),
            // A job can go from one attempt to the next with no change in its progress.
            None if detail.row.state == State::Running => {
                std::thread::sleep(Duration::from_millis(50))
            }
            None => {
                seen =
                    Some(connection.progress(&[id], seen.filter(|it: &Progress| it.pending > 0))?)
            }
        }
    }
}

/// Streams each task's output in turn, and returns the first exit code that is not 0.
fn follow(
    connection: &mut Connection,
    id: u64,
    earlier_output: u64,
    has_terminal: bool,
) -> Result<u8> {
    let detail = connection.job(id)?;
    if let (State::Pending, Some(reason)) = (detail.row.state, &detail.row.reason) {
        say(&format!("job {id} is queued: {reason}"));
    }
    let mut code = 0;
    let mut printer = logs::Printer::new(&detail, true, false);
    printer.skip_if_shared(earlier_output);
    for task in detail.row.tasks.map_or(id..=id, |tasks| id + 1..=id + tasks.total()) {
        // A job may well delete its own log, and is not to be cancelled for it.
        match if has_terminal { attend(connection, id) } else { printer.print(connection, task) } {
            Err(error) if error.is::<ClientError>() => say(&format!("warning: {error}")),
            result => result?,
        }
        if connection.await_end(&[task])?.succeeded == 0 {
            let row = connection.job(task)?.row;
            let exit_code = row.exit_code.filter(|&code| code != 0).unwrap_or(1);
            let reason = row.reason.unwrap_or_default();
            if reason != format!("exited with code {exit_code}") {
                say(&format!("job {task} {}: {reason}", row.state));
            }
            code = if code == 0 { exit_code as u8 } else { code };
        }
    }
    Ok(code)
}
