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
use rustix::process::{Signal, kill_process};

use super::{folder_mode, state_folder};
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
            bail!("{}", text.rsplit_once("error: ").map_or(&*text, |it| it.1).trim_end());
        }
        std::thread::sleep(LOOK_AGAIN);
    }
    say(&format!(
        "serving in the background, with a log in {}; `apportion down` stops it",
        path.display()
    ));
    Ok(())
}

/// The daemons go first, so that nothing is launched in place of what is stopped.
pub(crate) fn down(dir: Option<PathBuf>) -> Result<()> {
    let state = state_folder(dir)?;
    let within = std::fs::read_dir(&state).into_iter().flatten().flatten().map(|it| it.path());
    let within = within.filter(|it| it.is_dir()).collect_vec();
    let locks = |name| within.iter().map(move |it| it.join(name));
    let daemons = locks(folder::AGENT_LOCK).chain([state.join(folder::SERVER_LOCK)]);
    let stopped =
        stop(daemons, Signal::TERM)? + stop(locks(folder::KEEPER_LOCK), keeper::EVACUATE)?;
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
        held.extend(holder(&lock)?.map(|pid| (lock, pid)));
    }
    for pid in held.iter().map(|it| it.1).unique() {
        // It may have gone by itself.
        let _ = kill_process(pid, signal);
    }
    let start = Instant::now();
    for (lock, pid) in &held {
        while holder(lock)? == Some(*pid) {
            ensure!(
                start.elapsed() < LONGEST_STOP,
                "process {} has not stopped; does a file system hang?",
                pid.as_raw_pid()
            );
            std::thread::sleep(LOOK_AGAIN);
        }
    }
    Ok(held.len())
}
