//! Starts a job's first process.
//!
//! The keeper forks and goes on at once. All that might block or that touches the user's files
//! happens in the child, after it has become the user, and a failure comes back through a pipe.

#![allow(unsafe_code, reason = "forking and signal dispositions have no safe interface")]

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use apportion_api::Credentials;
use apportion_api::node::Launch;
use nix::unistd::{ForkResult, Gid, fork, setgid, setgroups, setuid};
use rustix::fs::{MemfdFlags, Mode};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, getpid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::cgroup::Hierarchy;

/// Keeps a failure within one atomic write to a pipe, and within a slot of the journal.
const LONGEST_MESSAGE: usize = 1500;

/// Why a job could not be started.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) message: String,
    /// The node is short of something, and the job is not at fault.
    pub(super) passing: bool,
}

impl Failure {
    pub(super) fn new(action: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let shortages = [libc::ENOSPC, libc::EMFILE, libc::ENFILE];
        let passing = error.raw_os_error().is_some_and(|code| shortages.contains(&code));
        let action = &action[..action.floor_char_boundary(LONGEST_MESSAGE)];
        Self { message: format!("cannot {action}: {error}"), passing }
    }
}

/// The end of the pipe on which a child says why it failed. It closes when the program starts.
#[derive(Debug)]
pub(super) struct Report(OwnedFd);

impl Report {
    /// `None` while the child is still on its way.
    pub(super) fn poll(&self) -> Option<Result<(), Failure>> {
        let mut buffer = [0; 4096];
        let length = rustix::io::read(&self.0, &mut buffer).ok()?;
        Some(rmp_serde::from_slice(&buffer[..length]).map_or(Ok(()), Err))
    }
}

/// Undoes what whoever started the keeper had ignored, which jobs would otherwise inherit.
pub(super) fn restore_signals(signals: impl IntoIterator<Item = i32>) {
    for signal in signals {
        // SAFETY: the default disposition runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Closes every descriptor above the standard three, but `kept`.
pub(super) fn close_descriptors(kept: Option<u32>) {
    let ranges =
        [(3, kept.map_or(u32::MAX, |kept| kept - 1)), (kept.map_or(3, |kept| kept + 1), u32::MAX)];
    for (first, last) in ranges {
        // SAFETY: the callers are a new keeper, which has opened nothing yet, and a child that
        // never returns to the code that owns the descriptors.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
}

pub(super) fn spawn(launch: &Launch, cgroup: Option<&Hierarchy>) -> io::Result<(Pid, Report)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // SAFETY: the keeper has one thread, so the child finds no lock held, and may allocate.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            Ok((Pid::from_raw(child.as_raw()).expect("a child has a pid"), Report(reader)))
        }
        ForkResult::Child => {
            close_descriptors(Some(writer.as_raw_fd() as u32));
            let Err(failure) = become_job(launch, cgroup);
            let _ = rustix::io::write(&writer, &rmp_serde::to_vec(&failure).unwrap_or_default());
            // SAFETY: leaves without running the keeper's destructors.
            unsafe { libc::_exit(127) }
        }
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn become_job(
    launch: &Launch,
    cgroup: Option<&Hierarchy>,
) -> Result<std::convert::Infallible, Failure> {
    let job = &launch.command;
    restore_signals(super::IGNORED_SIGNALS);
    let confined = match cgroup {
        Some(cgroup) => cgroup.join(),
        // Orphans then stay beneath the job while it lives, and go to the keeper when it ends.
        None => rustix::process::set_child_subreaper(Some(getpid())).map_err(Into::into),
    };
    confined.map_err(|error| Failure::new("confine the job", error))?;
    rustix::process::setsid().map_err(|error| Failure::new("start a session", error))?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = job.open_files.into_iter().chain(maximum).min();
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    become_user(&launch.credentials)
        .map_err(|error| Failure::new(&format!("become uid {}", launch.credentials.uid), error))?;

    let directory = path(&job.directory);
    std::env::set_current_dir(directory)
        .map_err(|error| Failure::new(&format!("enter {}", directory.display()), error))?;
    redirect_output(launch).map_err(|error| {
        Failure::new(&format!("open {}", path(&launch.output).display()), error)
    })?;
    rustix::process::umask(Mode::from_bits_truncate(job.umask));

    let program = path(&job.arguments[0]);
    let error = command(launch).map_or_else(|error| error, |mut command| command.exec());
    let interpreter = job
        .script
        .as_ref()
        .and_then(|it| it.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next());
    let by = interpreter.map(|it| format!(" with {}", path(it.trim_ascii()).display()));
    let failure =
        Failure::new(&format!("run {}{}", program.display(), by.unwrap_or_default()), error);
    let _ = writeln!(io::stderr(), "apportion: {}", failure.message);
    Err(failure)
}

fn become_user(credentials: &Credentials) -> nix::Result<()> {
    if rustix::process::geteuid().is_root() {
        setgroups(&credentials.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
        setgid(credentials.gid.into())?;
    }
    setuid(credentials.uid.into())
}

fn redirect_output(launch: &Launch) -> io::Result<()> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if launch.truncate { libc::O_TRUNC } else { 0 };
    let mut options = File::options();
    let log = options
        .write(true)
        .create(true)
        .custom_flags(flags)
        .mode(0o600)
        .open(path(&launch.output))?;
    rustix::stdio::dup2_stdout(&log)?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}

fn command(launch: &Launch) -> io::Result<Command> {
    let job = &launch.command;
    let mut command = match &job.script {
        None => Command::new(path(&job.arguments[0])),
        // Kept in memory, so that it needs no folder that the user can reach, and no cleaning up.
        Some(script) => {
            let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::empty())?);
            file.write_all(script)?;
            let readable = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            rustix::io::fcntl_setfd(&readable, rustix::io::FdFlags::empty())?;
            let name = format!("/proc/self/fd/{}", readable.into_raw_fd());
            if script.starts_with(b"#!") {
                Command::new(name)
            } else {
                let mut shell = Command::new("/bin/sh");
                shell.arg(name);
                shell
            }
        }
    };
    command.args(job.arguments[1..].iter().map(|argument| path(argument))).env_clear();
    for entry in job.environment.split(|&byte| byte == 0) {
        if let Some(equals) = entry.iter().position(|&byte| byte == b'=') {
            command.env(path(&entry[..equals]), path(&entry[equals + 1..]));
        }
    }
    command.envs(launch.variables.iter().map(|(name, value)| (name, value)));
    Ok(command)
}
