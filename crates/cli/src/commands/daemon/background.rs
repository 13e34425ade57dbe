//! `up --detach`, and `down`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apportion_agent::{keeper, machine};
use apportion_api::folder;
use itertools::Itertools;
use rustix::process::{Signal, getpid, kill_process};

use super::{folder_mode, state_folder};
use crate::connection::Connection;
use crate::table::say;

const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// Longer than a job's grace and the hook after it.
const LONGEST_STOP: Duration = Duration::from_mins(6);

/// Runs this command again without `--detach`, and returns once that serves.
pub(super) fn detach(state: &Path) -> Result<()> {
    let path = state.join("log");
    let log = folder::prepare(state, folder_mode(true))
        .and_then(|()| File::options().create(true).append(true).mode(0o600).open(&path))
        .with_context(|| format!("cannot keep state in {}", state.display()))?;
    let mut said = File::open(&path)?;
    said.seek(SeekFrom::End(0))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1).filter(|it| it != "--detach" && it != "-d"));
    // A terminal that closes hangs up only on the groups that its shell knows of.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    keeper::bequeath_no_descriptors();
    let mut server = command.spawn().context("cannot start the server")?;
    let id = server.id();
    let is_serving = || {
        let peer =
            folder::connect(state).and_then(|it| Ok(rustix::net::sockopt::socket_peercred(it)?));
        peer.is_ok_and(|it| it.pid.as_raw_pid() as u32 == id)
    };
    while !is_serving() {
        if server.try_wait()?.is_some() {
            let mut text = String::new();
            said.read_to_string(&mut text)?;
            let (before, error) = text.split_once("error: ").unwrap_or(("", &text));
            before.lines().for_each(say);
            bail!("{}", error.trim_end());
        }
        std::thread::sleep(LOOK_AGAIN);
    }
    // It has said all that it has to by the time that it answers.
    Connection::open(Some(state))?.partitions()?;
    let mut text = String::new();
    said.read_to_string(&mut text)?;
    text.lines().filter(|it| !it.starts_with("in another terminal")).for_each(say);
    say(&format!(
        "serving in the background, with a log in {}; `apportion down` stops it and its jobs, and `kill {id}` only it",
        path.display()
    ));
    Ok(())
}

/// The jobs go first, so that their server hears of it and can run them elsewhere.
pub(crate) fn down(dir: Option<PathBuf>) -> Result<()> {
    let state = state_folder(dir)?;
    let within = std::fs::read_dir(&state).into_iter().flatten().flatten().map(|it| it.path());
    let agents = within.filter(|it| it.join(folder::AGENT_LOCK).exists()).collect_vec();
    ensure!(
        std::env::var_os(keeper::KEEPER_VARIABLE).is_none_or(|own| !agents.contains(&own.into())),
        "a job that stopped its own node would be run again; use `apportion wait ID && apportion down`"
    );
    let locks = |name| agents.iter().map(move |it| it.join(name));
    // An agent that started now would take the jobs up again.
    let _absent: Vec<_> = locks(folder::AGENT_LOCK).map(|it| folder::lock(&it)).try_collect()?;
    let mut stopped = stop(locks(folder::KEEPER_LOCK), keeper::EVACUATE)?;
    stopped +=
        stop(locks(folder::AGENT_LOCK).chain([state.join(folder::SERVER_LOCK)]), Signal::TERM)?;
    say(&match stopped {
        0 => format!("nothing of yours was running in {}", state.display()),
        _ => "stopped; any jobs that ran on this machine wait again".to_owned(),
    });
    Ok(())
}

/// Signals whoever holds these locks, and waits for them to let go. Returns how many there were.
fn stop(locks: impl Iterator<Item = PathBuf>, signal: Signal) -> Result<usize> {
    let holder = |lock: &Path| {
        machine::holder_of(lock).with_context(|| format!("cannot look at {}", lock.display()))
    };
    let mut held = Vec::new();
    for lock in locks {
        held.extend(holder(&lock)?.filter(|&pid| pid != getpid()).map(|pid| (lock, pid)));
    }
    for pid in held.iter().map(|it| it.1).unique() {
        // It may have gone by itself.
        let _ = kill_process(pid, signal);
    }
    let (start, mut has_said) = (Instant::now(), false);
    for (lock, pid) in &held {
        while holder(lock)? == Some(*pid) {
            ensure!(
                start.elapsed() < LONGEST_STOP,
                "process {} has not stopped; does a file system hang?",
                pid.as_raw_pid()
            );
            if start.elapsed() > Duration::from_secs(1) && !std::mem::replace(&mut has_said, true) {
                say(&format!(
                    "waiting; jobs have {} s before they are killed",
                    keeper::EVACUATION_GRACE_MS / 1000
                ));
            }
            std::thread::sleep(LOOK_AGAIN);
        }
    }
    Ok(held.len())
}
