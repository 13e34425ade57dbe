//! Starts a job's first process.
//!
//! The keeper forks and goes on at once. All that might block or that touches the user's files
//! happens in the child, after it has become the user, and a failure comes back through a pipe.

#![allow(unsafe_code, reason = "forking, signal dispositions and `environ` have no safe interface")]

use std::convert::Infallible;
use std::ffi::{OsStr, c_char};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use apportion_api::Credentials;
use apportion_api::node::Launch;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{ForkResult, Gid, fork, setgid, setgroups, setuid};
use rustix::fs::{MemfdFlags, Mode};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, getpid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::cgroup::{self, Hierarchy};

/// Keeps a failure within one atomic write to a pipe, and within a slot of the journal.
const LONGEST_MESSAGE: usize = 1500;
/// Out of the way of the descriptors that scripts choose for themselves.
const LEAST_SCRIPT_DESCRIPTOR: i32 = 100;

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
    let prepared = Prepared::new(launch, cgroup);
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // SAFETY: the keeper has one thread, so the child finds no lock held, and may allocate.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            Ok((Pid::from_raw(child.as_raw()).expect("a child has a pid"), Report(reader)))
        }
        ForkResult::Child => {
            close_descriptors(Some(writer.as_raw_fd() as u32));
            let Err(failure) = prepared.become_job();
            let _ = rustix::io::write(&writer, &rmp_serde::to_vec(&failure).unwrap_or_default());
            // SAFETY: leaves without running the keeper's destructors.
            unsafe { libc::_exit(127) }
        }
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A list of C strings, as `execve` takes it.
struct StringList {
    pointers: Vec<*const c_char>,
    _bytes: Vec<u8>,
}

impl StringList {
    fn of<'a>(strings: impl Iterator<Item = &'a [u8]>) -> Self {
        Self::new(strings.flat_map(|string| [string, b"\0"]).collect::<Vec<_>>().concat())
    }

    /// Each string in `bytes` ends in a zero.
    fn new(bytes: Vec<u8>) -> Self {
        let strings = bytes.split_inclusive(|&byte| byte == 0).filter(|it| it.ends_with(&[0]));
        let pointers = strings.map(|it| it.as_ptr().cast()).chain([std::ptr::null()]).collect();
        Self { pointers, _bytes: bytes }
    }
}

/// All that the child needs, made before the fork: after it, each page that is written is a fault,
/// and those would be a tenth of a short job's cost.
struct Prepared<'a> {
    launch: &'a Launch,
    entrances: Option<Vec<PathBuf>>,
    groups: Vec<Gid>,
    arguments: StringList,
    environment: StringList,
}

impl<'a> Prepared<'a> {
    fn new(launch: &'a Launch, cgroup: Option<&Hierarchy>) -> Self {
        let job = &launch.command;
        let is_replaced = |entry: &[u8]| {
            let mut values =
                launch.variables.iter().filter_map(|it| entry.strip_prefix(it.0.as_bytes()));
            values.any(|value| value.starts_with(b"="))
        };
        let ours = launch.variables.iter().flat_map(|(name, value)| [name, "=", value, "\0"]);
        let theirs =
            job.environment.split_inclusive(|&byte| byte == 0).filter(|it| !is_replaced(it));
        Self {
            launch,
            entrances: cgroup.map(Hierarchy::entrances),
            groups: launch.credentials.groups.iter().map(|&gid| Gid::from_raw(gid)).collect(),
            arguments: StringList::of(job.arguments.iter().map(|it| &it[..])),
            environment: StringList::new(
                ours.map(str::as_bytes).chain(theirs).collect::<Vec<_>>().concat(),
            ),
        }
    }

    fn become_job(&self) -> Result<Infallible, Failure> {
        let (launch, job) = (self.launch, &self.launch.command);
        restore_signals(super::IGNORED_SIGNALS.into_iter().chain([libc::SIGPIPE]));
        let confined = match &self.entrances {
            Some(entrances) => entrances.iter().try_for_each(|file| cgroup::enter(file)),
            // Orphans then stay beneath the job while it lives, and go to the keeper when it ends.
            None => rustix::process::set_child_subreaper(Some(getpid())).map_err(Into::into),
        };
        confined.map_err(|error| Failure::new("confine the job", error))?;
        rustix::process::setsid().map_err(|error| Failure::new("start a session", error))?;
        self.become_user().map_err(|error| {
            Failure::new(&format!("become uid {}", launch.credentials.uid), error)
        })?;

        let directory = path(&job.directory);
        std::env::set_current_dir(directory)
            .map_err(|error| Failure::new(&format!("enter {}", directory.display()), error))?;
        redirect_output(launch).map_err(|error| {
            Failure::new(&format!("open {}", path(&launch.output).display()), error)
        })?;
        rustix::process::umask(Mode::from_bits_truncate(job.umask));

        let Err(error) = self.execute();
        let interpreter = job
            .script
            .as_ref()
            .and_then(|it| it.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next());
        let by = interpreter.map(|it| format!(" with {}", path(it.trim_ascii()).display()));
        let exists = job.arguments[0].contains(&b'/') && path(&job.arguments[0]).is_file();
        let unnamed = exists && error.kind() == io::ErrorKind::NotFound;
        let by = by.or(unnamed.then(|| " with the interpreter that it names".to_owned()));
        let action = format!("run {}{}", path(&job.arguments[0]).display(), by.unwrap_or_default());
        let failure = Failure::new(&action, error);
        let _ = writeln!(io::stderr(), "apportion: {}", failure.message);
        Err(failure)
    }

    fn become_user(&self) -> nix::Result<()> {
        let Credentials { uid, gid, .. } = self.launch.credentials;
        if rustix::process::geteuid().is_root() {
            setgroups(&self.groups)?;
            setgid(gid.into())?;
        }
        setuid(uid.into())
    }

    fn execute(&self) -> io::Result<Infallible> {
        let job = &self.launch.command;
        let for_script = job.script.as_ref().map(|script| {
            let (path, shell) =
                (keep_in_memory(script)?, (!script.starts_with(b"#!")).then_some("/bin/sh"));
            let start = shell.into_iter().chain([path.as_str()]).map(str::as_bytes);
            io::Result::Ok(StringList::of(start.chain(job.arguments[1..].iter().map(|it| &it[..]))))
        });
        let for_script = for_script.transpose()?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = job.open_files.into_iter().chain(maximum).min();
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
        let arguments = &for_script.as_ref().unwrap_or(&self.arguments).pointers;
        // SAFETY: both lists end in a null and outlive the call, which takes `PATH` from `environ`.
        unsafe {
            libc::environ = self.environment.pointers.as_ptr() as _;
            libc::execvp(arguments[0], arguments.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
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

/// A path for a script that needs no folder which the user can reach, and no cleaning up. It has
/// our pid in it, so that it means the same to the script's children.
fn keep_in_memory(script: &[u8]) -> io::Result<String> {
    let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::CLOEXEC)?);
    file.write_all(script)?;
    // A file that is open for writing cannot be run, and the interpreter must inherit this one.
    let readable = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let descriptor = fcntl(&readable, FcntlArg::F_DUPFD(LEAST_SCRIPT_DESCRIPTOR))?;
    Ok(format!("/proc/{}/fd/{descriptor}", getpid().as_raw_pid()))
}
