//! `logs`.

use std::io::{self, IsTerminal, Write};
use std::ops::RangeInclusive;

use anyhow::Result;
use apportion_api::JobDetail;
use apportion_notation::name::is_printable;
use clap::Args;
use nix::unistd::{User, geteuid};

use crate::connection::Connection;

#[derive(Debug, Args)]
pub(crate) struct Logs {
    /// A job or task, or an array for each of its tasks in turn
    id: u64,
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
}

/// The job itself, or an array's tasks.
pub(crate) fn tasks(detail: &JobDetail) -> RangeInclusive<u64> {
    let id = detail.row.id;
    detail.tasks.map_or(id..=id, |tasks| id + 1..=id + tasks.total())
}

pub(crate) fn logs(mut connection: Connection, &Logs { id, follow }: &Logs) -> Result<()> {
    let detail = connection.job(id)?;
    if follow {
        connection.outlast_restarts();
    }
    // One's own job may colour one's terminal. Someone else's may not drive an administrator's.
    let own =
        || User::from_uid(geteuid()).ok().flatten().is_some_and(|it| it.name == detail.submitter);
    let escape = io::stdout().is_terminal() && !own();
    tasks(&detail).try_for_each(|task| stream(&mut connection, task, follow, escape))
}

pub(crate) fn stream(
    connection: &mut Connection,
    id: u64,
    follow: bool,
    escape: bool,
) -> Result<()> {
    let mut out = io::stdout();
    let mut offset = 0;
    loop {
        let (bytes, ended) = connection.log(id, offset, follow)?;
        if bytes.is_empty() && (ended || !follow) {
            return Ok(());
        }
        offset += bytes.len() as u64;
        if escape {
            let unsafe_to_print = |it: char| !is_printable(it) && !it.is_ascii_whitespace();
            out.write_all(
                String::from_utf8_lossy(&bytes).replace(unsafe_to_print, "\u{fffd}").as_bytes(),
            )?;
        } else {
            out.write_all(&bytes)?;
        }
        out.flush()?;
    }
}
