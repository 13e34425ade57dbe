//! `salloc`, and the job that `srun` makes for itself outside one.
//!
//! The job is a shell at a terminal, which waits to be told its exit code. So it is never evicted,
//! and ends by itself some minutes after its client has been killed.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apportion_api::keeper::AttemptId;
use apportion_api::step::{StepAddress, StepCall, TERMINAL, WindowSize};
use apportion_api::{Action, JobRow, NewJob, State};
use apportion_notation::policy::Orders;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::NamedTempFile;

use super::cluster::{account_of, partition_of};
use super::environment::Environment;
use super::options::Options;
use super::plan::{self, Plan};
use super::rejection::reword;
use super::{Command, connect, slots};
use crate::attach::{self, Step};
use crate::commands::submit::command_from_here;
use crate::connection::Connection;
use crate::table::say;

pub(super) const COMMAND: Command = Command {
    name: "salloc",
    example: "--nodes 2 --time 30",
    options: &[
        plan::OPTIONS,
        "immediate,I? bell no-bell kill-command,K? no-shell wait-all-nodes= x11?",
    ],
    runs_program: true,
    usage_status: 255,
    outage: ("salloc: error: Job submit/allocate failed: ", 1),
    run: |options, orders| {
        let mut options = options.clone();
        options.put_variables_beneath("SALLOC_", plan::VARIABLES);
        salloc(&options, orders).map_err(|it| reword(it, "Job submit/allocate failed", &options))
    },
};
const HOLDER: [&str; 3] = ["/bin/sh", "-c", "read code; exit ${code:-1}"];
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// A job that runs. Dropping it without [`Self::end`] cancels it.
pub(super) struct Allocation {
    pub(super) row: JobRow,
    /// What commands within it are told.
    pub(super) environment: Environment,
    holder: Step,
    _slots: NamedTempFile,
}

impl Allocation {
    /// Waits for it. `name` is the job's, unless the options have one.
    pub(super) fn obtain(
        options: &Options,
        orders: Orders,
        name: &str,
    ) -> Result<(Self, Connection)> {
        let mut connection = connect()?;
        let mut plan = Plan::new(options, &mut connection, orders)?;
        plan.job.name.get_or_insert_with(|| name.to_owned());
        plan.job.notes.insert("batch".to_owned(), "0".to_owned());
        let patience = options
            .read("immediate", |it| if it.is_empty() { Some(1) } else { it.parse().ok() })?;
        let (mut environment, slots) = (Environment::exported(options)?, NamedTempFile::new()?);
        environment.describe(&plan, options)?;
        environment.0.insert(slots::VARIABLE.into(), slots.path().into());
        let is_quiet = options.has("quiet");
        options.finish(plan::ESSENTIAL)?;

        let command = apportion_api::Command {
            environment: Default::default(),
            directory: b"/".to_vec().into(),
            ..command_from_here(HOLDER.map(Into::into).into())?
        };
        let job = NewJob { command, once: true, terminal: Some(WindowSize::default()), ..plan.job };
        // From before the job exists, so that no interrupt can leave it behind.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let id = plan::submit(&mut connection, job, options.command)?;
        connection.outlast_restarts();
        let (watcher, folder) = (signals.handle(), connection.folder.clone());
        let cancel = move || {
            Connection::patient(&folder).and_then(|mut it| it.control(Action::Cancel, &[id]))
        };
        std::thread::spawn({
            let cancel = cancel.clone();
            move || signals.forever().next().map(|_| cancel())
        });
        let has_started = Arc::new(AtomicBool::new(false));
        if let Some(seconds) = patience {
            let has_started = Arc::clone(&has_started);
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_secs(seconds));
                (!has_started.load(Ordering::SeqCst)).then(cancel)
            });
        }
        let row = await_start(&mut connection, id, |news| {
            if !is_quiet {
                say(&format!("{}: job {id} {news}", options.command))
            }
        });
        has_started.store(true, Ordering::SeqCst);
        watcher.close();
        let row = row?;

        environment.set("SLURM_JOB_ID SLURM_JOBID", id);
        environment.set("SLURM_NODELIST SLURM_JOB_NODELIST", row.nodes.join(","));
        environment.set("SLURM_JOB_USER", &row.user);
        environment.set("SLURM_JOB_PARTITION", partition_of(&mut connection, &row)?);
        environment.set("SLURM_JOB_ACCOUNT", account_of(&row.queue));
        let address = StepAddress {
            attempt: AttemptId { job: id, number: row.attempts },
            node: row.nodes[0].clone(),
            key: TERMINAL,
        };
        let holder = Step { folder: connection.folder.clone(), address };
        let watched = holder.clone();
        std::thread::spawn(move || {
            watched.follow(&mut Connection::patient(&watched.folder)?, |_, _| Ok(()))
        });
        Ok((Self { row, environment, holder, _slots: slots }, connection))
    }

    pub(super) fn end(self, connection: &mut Connection, code: u8) -> Result<()> {
        // It fails only if the job has ended already.
        let _ = self.holder.call(StepCall::Write(0, format!("{code}\n").into_bytes().into()));
        connection.await_end(&[self.row.id]).map(drop)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = Connection::open(Some(&self.holder.folder))
            .and_then(|mut it| it.control(Action::Cancel, &[self.row.id]));
    }
}

fn await_start(connection: &mut Connection, id: u64, tell: impl Fn(&str)) -> Result<JobRow> {
    let (mut seen, mut has_waited) = (None, false);
    loop {
        let row = connection.job(id)?.row;
        match row.state {
            State::Running => {
                has_waited.then(|| tell("has been allocated resources"));
                return Ok(row);
            }
            State::Pending if row.wait.as_deref() == Some("next_cycle") => {
                std::thread::sleep(LOOK_AGAIN)
            }
            State::Pending => {
                (!std::mem::replace(&mut has_waited, true))
                    .then(|| tell("queued and waiting for resources"));
                seen = Some(connection.progress(&[id], seen)?);
            }
            _ => bail!("Job allocation {id} has been revoked: {}", row.reason.unwrap_or_default()),
        }
    }
}

fn salloc(options: &Options, orders: Orders) -> Result<u8> {
    let program =
        if options.operands.is_empty() { vec![attach::shell()] } else { options.operands.clone() };
    let name = if options.operands.is_empty() {
        "interactive".to_owned()
    } else {
        super::srun::name_of(&program)
    };
    let (directory, is_quiet) = (options.get("chdir").unwrap_or("."), options.has("quiet"));
    options.accept(&["wait-all-nodes", "no-bell"]);
    anyhow::ensure!(
        !options.has("no-shell"),
        "--no-shell is not supported by Apportion; use `sbatch --wrap 'sleep infinity'`"
    );
    let (allocation, mut connection) = Allocation::obtain(options, orders, &name)?;
    let tell = |news: &str| {
        (!is_quiet).then(|| say(&format!("salloc: {news} job allocation {}", allocation.row.id)))
    };
    tell("Granted");
    let mut command = std::process::Command::new(&program[0]);
    command.args(&program[1..]).current_dir(directory).env_clear().envs(&allocation.environment.0);
    let mut signals = Signals::new([SIGTERM, SIGHUP, SIGINT])?;
    let mut child =
        command.spawn().with_context(|| format!("Unable to exec command {:?}", program[0]))?;
    // The terminal sends its own interrupts to both of us.
    let pid = nix::unistd::Pid::from_raw(child.id() as i32);
    std::thread::spawn(move || {
        signals
            .forever()
            .filter(|&it| it != SIGINT)
            .try_for_each(|_| nix::sys::signal::kill(pid, nix::sys::signal::SIGHUP))
    });
    let status = child.wait()?;
    let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8;
    tell("Relinquishing");
    allocation.end(&mut connection, code).map(|()| code)
}
