//! `exec`: steps on a running job's nodes, and a second shell inside it.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use apportion_api::State;
use apportion_api::keeper::AttemptId;
use apportion_api::step::{NewStep, StepAddress, StepCall};
use clap::Args;
use itertools::Itertools;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::submit::command_from_here;
use crate::attach::{self, Lines, Step, print_as_it_is};
use crate::connection::Connection;

#[derive(Debug, Args)]
pub(crate) struct Exec {
    /// A running job [default: the one that this runs in]
    #[arg(env = "APPORTION_JOB_ID", hide_env = true)]
    id: Option<u64>,
    /// One of its nodes; may be repeated [default: its first]
    #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<String>,
    /// Each of its nodes
    #[arg(long, conflicts_with = "nodes")]
    all: bool,
    /// Give the command a terminal
    #[arg(long, conflicts_with = "label")]
    pty: bool,
    /// Start each line of output with its node's name
    #[arg(long)]
    label: bool,
    /// The command, after `--` [default: your shell, with a terminal]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub(crate) fn exec(
    mut connection: Connection,
    Exec { id, nodes, all, pty, label, command }: Exec,
) -> Result<ExitCode> {
    let job = id.context("name the job to enter, as in `apportion exec 42`")?;
    let detail = connection.job(job)?;
    ensure!(detail.row.tasks.is_none(), "{job} is an array; name one of its tasks");
    if detail.row.state != State::Running {
        bail!("job {job} is not running, but {}", detail.row.state);
    }
    let nodes = match nodes.is_empty() {
        true => detail.row.nodes.into_iter().take(if all { usize::MAX } else { 1 }).collect_vec(),
        false => {
            let stranger = nodes.iter().find(|node| !detail.row.nodes.contains(node));
            if let Some(node) = stranger {
                bail!("job {job} does not run on {node}, but on {}", detail.row.nodes.join(", "));
            }
            nodes
        }
    };
    let terminal = (pty || command.is_empty()).then(attach::window_size);
    ensure!(
        terminal.is_none() || nodes.len() == 1,
        "a terminal is on one node; for several, give a command after `--`"
    );
    let command = if command.is_empty() { vec![attach::shell()] } else { command };
    let (new, attempt) = (
        NewStep { command: command_from_here(command)?, gpus: None, terminal },
        AttemptId { job, number: detail.row.attempts },
    );
    let step = |node| Step {
        folder: connection.folder.clone(),
        address: StepAddress { attempt, node, key: uuid::Uuid::new_v4().into_bytes() },
    };
    let steps = nodes.into_iter().map(step).collect_vec();
    pass_signals_on(steps.clone())?;
    connection.outlast_restarts();
    if terminal.is_some() {
        connection.start_step(&steps[0].address, &new)?;
        return Ok(ExitCode::from(steps[0].take_terminal(&mut connection)? as u8));
    }
    let by_line = label || steps.len() > 1;
    let codes: Vec<_> = std::thread::scope(|scope| {
        let new = &new;
        let each = steps.iter().enumerate().map(|(position, step)| {
            let prefix = if label { format!("{}: ", step.address.node) } else { String::new() };
            scope.spawn(move || run_step(step, new, position == 0, by_line.then_some(prefix)))
        });
        each.collect_vec()
            .into_iter()
            .map(|it| it.join().expect("a panic ends the process"))
            .collect()
    });
    let codes = codes.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(ExitCode::from(codes.into_iter().find(|&code| code != 0).unwrap_or(0) as u8))
}

/// With a `prefix`, output is printed in whole lines, so that nodes do not write into each other's.
fn run_step(step: &Step, new: &NewStep, gets_input: bool, prefix: Option<String>) -> Result<i32> {
    let mut connection = Connection::patient(&step.folder)?;
    connection.start_step(&step.address, new)?;
    let feed = gets_input.then(|| attach::feed(vec![step.clone()]));
    if feed.is_none() {
        connection.step(&step.address, StepCall::Write(0, Default::default()))?;
    }
    match prefix {
        Some(prefix) => Lines::new(prefix).follow(step, &mut connection, print_as_it_is),
        None => step.follow(&mut connection, print_as_it_is),
    }
}

/// The second signal leaves without waiting for the steps to end.
fn pass_signals_on(steps: Vec<Step>) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    std::thread::spawn(move || {
        for (count, signal) in signals.forever().enumerate() {
            if count > 0 {
                std::process::exit(128 + signal);
            }
            for step in steps.clone() {
                std::thread::spawn(move || step.call(StepCall::Signal(signal)));
            }
        }
    });
    Ok(())
}
