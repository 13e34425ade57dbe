//! Starts a job's first process.
//!
//! The keeper forks and goes on at once. All that might block or that touches the user's files
//! happens in the child, after it has become the user, and a failure comes back through a pipe.

#![allow(
    unsafe_code,
    reason = "forking, signal dispositions, keyrings and `environ` have no safe interface"
)]

use std::ffi::{OsStr, OsString, c_char};
use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use apportion_api::Credentials;
use apportion_api::keeper::{Gpu, Launch, Obstacle, Setup};
use apportion_trust::peer;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{ForkResult, Gid, fork, setgid, setgroups, setuid};
use rustix::fs::{MemfdFlags, Mode};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, geteuid, getpid, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::journal::Record;
use super::kernel::Failure;
use super::steps::ChildEnds;
use crate::cgroup::{self, Hierarchy};
use crate::files::{path, spare_folder, would_be_local};
use crate::hook;

/// Out of the way of the descriptors that scripts choose for themselves.
const LEAST_SCRIPT_DESCRIPTOR: i32 = 100;
/// As if it had half of the node's memory more.
const UNLIMITED_OOM_SCORE: &str = "500";

/// An attempt, on its node.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) setup: &'a Setup,
    /// The keeper's folder.
    pub(super) keeper: &'a OsStr,
    pub(super) record: &'a Record,
}

fn list(gpus: &[u32], name: impl Fn(u32) -> String) -> OsString {
    gpus.iter().map(|&gpu| name(gpu)).collect::<Vec<_>>().join(",").into()
}

impl Site<'_> {
    /// What both a job and its hooks are told.
    fn variables(&self) -> Vec<(&'static str, OsString)> {
        let Record { attempt, place, quarters, .. } = self.record;
        vec![
            ("APPORTION_JOB_ID", attempt.job.to_string().into()),
            ("APPORTION_ATTEMPT", attempt.number.to_string().into()),
            ("APPORTION_NODE", self.setup.node.clone().into()),
            ("APPORTION_NODE_RANK", place.rank.to_string().into()),
            ("APPORTION_GPUS", list(&place.gpus, |gpu| gpu.to_string())),
            ("APPORTION_SCRATCH", quarters.scratch.clone().into()),
        ]
    }

    pub(super) fn hook_variables(&self) -> Vec<(&'static str, OsString)> {
        let (user, uid) = (self.record.user.clone().into(), self.record.uid.to_string().into());
        [self.variables(), vec![("APPORTION_USER", user), ("APPORTION_UID", uid)]].concat()
    }

    /// On a node that has no GPUs, a job keeps whichever its submitter could see.
    fn job_variables(&self, launch: &Launch) -> Vec<(&'static str, OsString)> {
        let (mut variables, inherited) = (self.variables(), &launch.command.environment);
        variables.push(("APPORTION_DIR", self.setup.state.clone().into()));
        variables.push((super::KEEPER_VARIABLE, self.keeper.to_owned()));
        if !self.setup.gpus.is_empty() {
            let name = |number: u32| match self.setup.gpus.get(number as usize)? {
                Gpu { uuid: Some(uuid), .. } => Some(uuid.clone()),
                // CUDA numbers only the devices that it can open.
                Gpu { device: Some(_), .. } => Some(
                    self.record.place.gpus.iter().filter(|&&it| it < number).count().to_string(),
                ),
                Gpu { .. } => Some(number.to_string()),
            };
            variables.push((
                "CUDA_VISIBLE_DEVICES",
                list(&launch.place.gpus, |gpu| name(gpu).unwrap_or_default()),
            ));
        }
        let value =
            |name: &[u8]| inherited.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(name));
        // One that was another job's scratch folder is no choice of the user's.
        if value(b"TMPDIR=").is_none_or(|chosen| Some(chosen) == value(b"APPORTION_SCRATCH=")) {
            variables.push(("TMPDIR", self.record.quarters.scratch.clone().into()));
        }
        variables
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

/// A session keyring outlasts a change of user, so jobs would share the keys of whoever started us.
fn leave_keyring() -> io::Result<()> {
    let unnamed = std::ptr::null::<c_char>();
    // SAFETY: the call takes a null name, and touches no memory of ours.
    let keyring =
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, unnamed) };
    match Errno::result(keyring) {
        // Where keyrings are barred, as in a container, they are barred to the job too.
        Ok(_) | Err(Errno::ENOSYS | Errno::EPERM) => Ok(()),
        Err(error) => Err(error.into()),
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

/// Keeps all but the standard three from the programs that this process starts, on Linux 5.11 or later.
pub fn bequeath_no_descriptors() {
    // SAFETY: with this flag nothing is closed, so every owner keeps its descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Does `work` in a child that has no descriptors but the standard three and `kept`, which may
/// first change those three.
pub(super) fn in_child(
    kept: Option<(&OwnedFd, &dyn Fn())>,
    work: impl FnOnce(),
) -> io::Result<Pid> {
    // SAFETY: the keeper has one thread, so the child finds no lock held, and may allocate.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            Ok(Pid::from_raw(child.as_raw()).expect("a child has a pid"))
        }
        ForkResult::Child => {
            restore_signals(super::IGNORED_SIGNALS.into_iter().chain([
                libc::SIGPIPE,
                libc::SIGCHLD,
                super::EVACUATE.as_raw(),
            ]));
            if let Some((_, first)) = &kept {
                first();
            }
            close_descriptors(kept.map(|(descriptor, _)| descriptor.as_raw_fd() as u32));
            work();
            // SAFETY: leaves without running the keeper's destructors.
            unsafe { libc::_exit(127) }
        }
    }
}

/// Starts an attempt's first process, or a step if it has one. `ends` are a client's streams.
pub(super) fn spawn(
    launch: &Launch,
    site: Site,
    ends: Option<&ChildEnds>,
) -> io::Result<(Pid, Report)> {
    let prepared = Prepared::new(launch, site);
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let attach = || ends.iter().for_each(|ends| ends.make_standard());
    let pid = in_child(Some((&writer, &attach)), || {
        let Err(failure) = prepared.become_job();
        if ends.is_some() {
            let _ = writeln!(io::stderr(), "apportion: {}", failure.message);
        }
        // Nobody reads a step's, and the signal for that would hide its exit code.
        if site.record.pid.is_none() {
            let _ = rustix::io::write(&writer, &rmp_serde::to_vec(&failure).unwrap_or_default());
        }
    })?;
    Ok((pid, Report(reader)))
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
    site: Site<'a>,
    entrances: Option<Vec<PathBuf>>,
    groups: Vec<Gid>,
    arguments: StringList,
    environment: StringList,
}

impl<'a> Prepared<'a> {
    fn new(launch: &'a Launch, site: Site<'a>) -> Self {
        let (job, local) = (&launch.command, site.job_variables(launch));
        let ours = || {
            let sent =
                launch.variables.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
            sent.chain(local.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())))
        };
        let is_replaced = |entry: &[u8]| {
            ours().filter_map(|it| entry.strip_prefix(it.0)).any(|value| value.starts_with(b"="))
        };
        let theirs =
            job.environment.split_inclusive(|&byte| byte == 0).filter(|it| !is_replaced(it));
        let entries = ours().flat_map(|(name, value)| [name, b"=", value, b"\0"]).chain(theirs);
        Self {
            launch,
            site,
            entrances: site.record.quarters.cgroup.as_ref().map(Hierarchy::entrances),
            groups: launch.credentials.groups.iter().map(|&gid| Gid::from_raw(gid)).collect(),
            arguments: StringList::of(job.arguments.iter().map(|it| &it[..])),
            environment: StringList::new(entries.collect::<Vec<_>>().concat()),
        }
    }

    /// All that is done with the agent's own rights.
    fn settle_in(&self) -> Result<(), Failure> {
        let (launch, Site { setup, record, .. }) = (self.launch, self.site);
        let fault = |action: &str, error: io::Error| Failure::new(Obstacle::Node, action, error);
        let confined = match &self.entrances {
            Some(entrances) => entrances.iter().try_for_each(|file| cgroup::enter(file)),
            // Orphans then stay beneath the job while it lives, and go to the keeper when it ends.
            None => rustix::process::set_child_subreaper(Some(getpid())).map_err(Into::into),
        };
        confined.map_err(|error| fault("confine the job", error))?;
        rustix::process::setsid().map_err(|error| fault("start a session", error.into()))?;
        if geteuid().is_root() {
            leave_keyring().map_err(|error| fault("make a keyring", error))?;
        }
        if !launch.memory_is_limit {
            // When the node runs short, such a job is killed before any that is within its limit.
            let _ = std::fs::write("/proc/self/oom_score_adj", UNLIMITED_OOM_SCORE);
        }
        if launch.attachment.is_some_and(|it| it.terminal.is_some()) {
            self.take_terminal().map_err(|error| fault("set up a terminal", error))?;
        }
        if launch.may_relocate {
            let spare = spare_folder(&setup.spare, record.uid);
            let made = self.make_own(&spare).or_else(|error| spare.is_dir().ok_or(error));
            made.map_err(|error| fault(&format!("make {}", spare.display()), error))?;
        }
        if record.pid.is_some() {
            return Ok(());
        }
        let contradiction =
            launch.check_account.then(|| peer::contradiction(&launch.user, record.uid));
        if let Some(contradiction) = contradiction.flatten() {
            let action = format!("run as {} (uid {})", launch.user, record.uid);
            let error =
                format!("on {}, {contradiction}; accounts must agree on all machines", setup.node);
            return Err(Failure::new(Obstacle::Job, &action, io::Error::other(error)));
        }
        let scratch = &record.quarters.scratch;
        self.make_own(scratch)
            .map_err(|error| fault(&format!("make {}", scratch.display()), error))?;
        setup.before_job.iter().try_for_each(|program| {
            hook::run(program, &self.site.hook_variables(), hook::LONGEST_RUN)
                .map_err(|message| fault("prepare for the job", io::Error::other(message)))
        })
    }

    fn make_own(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(folder)?;
        let Credentials { uid, gid, .. } = self.launch.credentials;
        match geteuid().is_root() {
            true => std::os::unix::fs::lchown(folder, Some(uid), Some(gid)),
            false => Ok(()),
        }
    }

    fn take_terminal(&self) -> io::Result<()> {
        rustix::process::ioctl_tiocsctty(io::stdin())?;
        std::os::unix::fs::fchown(io::stdin(), Some(self.launch.credentials.uid), None)
    }

    /// Returns what the user should be told.
    fn enter_directory(&self, spare: &Path) -> Result<Option<String>, Failure> {
        let directory = path(&self.launch.command.directory);
        let failure = |directory: &Path, error: io::Error| {
            let obstacle = match error.kind() {
                _ if directory == spare => Obstacle::Node,
                ErrorKind::NotFound if would_be_local(directory) => Obstacle::Directory,
                _ => obstacle_in(&error),
            };
            Failure::new(obstacle, &format!("enter {}", directory.display()), error)
        };
        match std::env::set_current_dir(directory).map_err(|error| failure(directory, error)) {
            Err(Failure { obstacle: Obstacle::Directory, .. }) if self.launch.may_relocate => {
                std::env::set_current_dir(spare).map_err(|error| failure(spare, error))?;
                let (node, wanted, spare) =
                    (&self.site.setup.node, directory.display(), spare.display());
                Ok(Some(format!("{node} has no {wanted}, so this runs in its {spare}")))
            }
            result => result.map(|()| None),
        }
    }

    fn become_job(&self) -> Result<!, Failure> {
        let (launch, job) = (self.launch, &self.launch.command);
        self.settle_in()?;
        self.become_user().map_err(|error| {
            Failure::new(Obstacle::Node, &format!("become uid {}", launch.credentials.uid), error)
        })?;
        let spare = spare_folder(&self.site.setup.spare, launch.credentials.uid);
        let remark = self.enter_directory(&spare)?;
        if launch.attachment.is_none() {
            redirect(launch, &spare)?;
        }
        if let Some(remark) = &remark {
            drop(writeln!(io::stderr(), "apportion: {remark}"));
        }
        rustix::process::umask(Mode::from_bits_truncate(job.umask));

        let Err(error) = self.execute();
        let interpreter = job
            .script
            .as_ref()
            .and_then(|it| it.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next());
        let by = interpreter.map(|it| format!(" with {}", path(it.trim_ascii()).display()));
        let exists = job.programs().iter().any(|program| path(program).is_file());
        let unnamed = exists && error.kind() == ErrorKind::NotFound;
        let by = by.or(unnamed.then(|| " with the interpreter that it names".to_owned()));
        let action = format!("run {}{}", path(&job.arguments[0]).display(), by.unwrap_or_default());
        let failure =
            Failure::new(if exists { Obstacle::Job } else { obstacle_in(&error) }, &action, error);
        if launch.attachment.is_none() {
            let _ = writeln!(io::stderr(), "apportion: {}", failure.message);
        }
        Err(failure)
    }

    fn become_user(&self) -> nix::Result<()> {
        let Credentials { uid, gid, .. } = self.launch.credentials;
        if geteuid().is_root() {
            setgroups(&self.groups)?;
            setgid(gid.into())?;
        }
        setuid(uid.into())
    }

    fn execute(&self) -> io::Result<!> {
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

/// These are what a missing or broken mount gives.
fn obstacle_in(error: &io::Error) -> Obstacle {
    let of_mounts =
        [libc::ENOENT, libc::EACCES, libc::ESTALE, libc::EIO, libc::EROFS, libc::ENOTCONN];
    if error.raw_os_error().is_some_and(|code| of_mounts.contains(&code)) {
        Obstacle::Files
    } else {
        Obstacle::Job
    }
}

fn redirect(launch: &Launch, spare: &Path) -> Result<(), Failure> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if launch.truncate { libc::O_TRUNC } else { 0 };
    let mut to_write = File::options();
    to_write.write(true).create(true).custom_flags(flags).mode(0o600);
    let open = |options: &OpenOptions,
                name: &[u8],
                join: fn(&File) -> rustix::io::Result<()>,
                obstacle: fn(&io::Error) -> Obstacle| {
        let file = spare.join(path(name));
        let joined = options.open(&file).and_then(|it| Ok(join(&it)?));
        joined.map_err(|error| {
            Failure::new(obstacle(&error), &format!("open {}", file.display()), error)
        })
    };
    // A link to `/dev/stderr` would otherwise lead to the keeper's log. Its output is `/dev/null`.
    let _ = dup2_stderr(rustix::stdio::stdout());
    open(
        &to_write,
        &launch.output,
        |it| dup2_stdout(it).and_then(|()| dup2_stderr(it)),
        obstacle_in,
    )?;
    // Other nodes are asked only about the log, so they could not tell whose fault these are.
    launch
        .errors
        .iter()
        .try_for_each(|name| open(&to_write, name, |it| dup2_stderr(it), |_| Obstacle::Job))?;
    launch.input.iter().try_for_each(|name| {
        open(File::options().read(true), name, |it| dup2_stdin(it), |_| Obstacle::Job)
    })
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
