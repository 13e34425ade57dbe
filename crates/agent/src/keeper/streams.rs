//! A job's standard streams.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use apportion_api::keeper::{Launch, Obstacle};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::kernel::Failure;
use super::scribe::Desk;
use super::spawn::obstacle_in;
use crate::files::path;

pub(super) fn has_log(launch: &Launch) -> bool {
    let is_kept = |name: &[u8]| name != b"/dev/null";
    launch.attachment.is_none()
        && launch.errors.iter().chain([&launch.output]).any(|it| is_kept(it))
}

/// In the job's first process, once that is its user's and is in its directory.
pub(super) fn redirect(launch: &Launch, spare: &Path, desk: Option<&Desk>) -> Result<(), Failure> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if launch.truncate { libc::O_TRUNC } else { 0 };
    let mut to_write = File::options();
    to_write.write(true).create(true).custom_flags(flags).mode(0o600);
    let stream = |log: File| match desk {
        Some(desk) if log.metadata()?.is_file() => desk.pipe_to(&log),
        _ => Ok(OwnedFd::from(log)),
    };
    let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
    let output = open(&to_write, &spare.join(path(&launch.output)), obstacle_in, |log| {
        let (identity, stream) = (identity(&log)?, stream(log)?);
        Ok(dup2_stdout(&stream).and_then(|()| dup2_stderr(&stream)).map(|()| identity)?)
    })?;
    // Other nodes are asked only about the log, so they could not tell whose fault these are.
    let own_fault = |_: &io::Error| Obstacle::Job;
    if let Some(name) = &launch.errors {
        open(&to_write, &spare.join(path(name)), own_fault, |log| {
            // Two pipes to one file would lose the order of what is written.
            if identity(&log)? == output { Ok(()) } else { Ok(dup2_stderr(stream(log)?)?) }
        })?;
    }
    launch.input.iter().try_for_each(|name| {
        open(File::options().read(true), &spare.join(path(name)), own_fault, |it| {
            Ok(dup2_stdin(it)?)
        })
    })
}

fn open<T>(
    options: &OpenOptions,
    file: &Path,
    obstacle: fn(&io::Error) -> Obstacle,
    join: impl FnOnce(File) -> io::Result<T>,
) -> Result<T, Failure> {
    let failure =
        |error| Failure::new(obstacle(&error), &format!("open {}", file.display()), error);
    options.open(file).and_then(join).map_err(failure)
}
