//! A job's standard streams.
//!
//! A job writes to its log directly. But `/dev/stderr` opens that file anew, and `>` would then empty
//! it, so a job that names such a path writes to a pipe instead, which `cat` copies to the log.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use apportion_api::Command;
use apportion_api::keeper::{Launch, Obstacle};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::kernel::Failure;
use super::spawn::obstacle_in;
use crate::files::path;

const OWN_OUTPUT: [&str; 6] =
    ["/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2", "/self/fd/1", "/self/fd/2"];
/// How many scripts among a command's arguments are looked through, and how far.
const MOST_SCRIPTS: usize = 4;
const LONGEST_SCRIPT: u64 = 1 << 20;

fn names_own_output(command: &Command) -> bool {
    let names = |text: &[u8]| {
        let text = String::from_utf8_lossy(text);
        OWN_OUTPUT.iter().any(|it| text.contains(it))
    };
    let read = |script: &Path| {
        let (mut text, _) = (Vec::new(), fs::metadata(script).ok().filter(fs::Metadata::is_file)?);
        File::open(script).ok()?.take(LONGEST_SCRIPT).read_to_end(&mut text).ok().map(|_| text)
    };
    let scripts = command.arguments.iter().filter(|it| it.ends_with(b".sh")).take(MOST_SCRIPTS);
    command.script.iter().chain(&command.arguments).any(|it| names(it))
        || scripts.filter_map(|it| read(path(it))).any(|it| names(&it))
}

/// The copier is deaf to the job's signals, and ends when the pipe does.
fn pipe_to(log: File) -> io::Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    let mut starter = std::process::Command::new("/bin/sh");
    let script =
        "trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU; exec 3<&0; command -p cat <&3 3<&- &";
    starter.args(["-c", script]).env_clear().process_group(0).stdin(reader).stdout(log);
    let has_started = starter.stderr(std::process::Stdio::null()).status()?.success();
    has_started.then(|| writer.into()).ok_or_else(|| io::ErrorKind::WouldBlock.into())
}

/// In the job's first process, once that is its user's and is in its directory.
pub(super) fn redirect(launch: &Launch, spare: &Path) -> Result<(), Failure> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if launch.truncate { libc::O_TRUNC } else { 0 };
    let mut to_write = File::options();
    to_write.write(true).create(true).custom_flags(flags).mode(0o600);
    let is_piped = names_own_output(&launch.command);
    let stream = |log: File| match is_piped && log.metadata()?.is_file() {
        true => pipe_to(log),
        false => Ok(log.into()),
    };
    let open = |options: &OpenOptions,
                name: &[u8],
                join: &dyn Fn(File) -> io::Result<()>,
                obstacle: fn(&io::Error) -> Obstacle| {
        let file = spare.join(path(name));
        options.open(&file).and_then(join).map_err(|error| {
            Failure::new(obstacle(&error), &format!("open {}", file.display()), error)
        })
    };
    let both = |log| {
        let stream = stream(log)?;
        Ok(dup2_stdout(&stream).and_then(|()| dup2_stderr(&stream))?)
    };
    open(&to_write, &launch.output, &both, obstacle_in)?;
    // Other nodes are asked only about the log, so they could not tell whose fault these are.
    if let Some(name) = &launch.errors {
        open(&to_write, name, &|log| Ok(dup2_stderr(stream(log)?)?), |_| Obstacle::Job)?;
    }
    launch.input.iter().try_for_each(|name| {
        open(File::options().read(true), name, &|it| Ok(dup2_stdin(it)?), |_| Obstacle::Job)
    })
}
