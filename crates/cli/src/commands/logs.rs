//! `logs`.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use apportion_api::node::LogChunk;
use apportion_api::{ClientError, JobDetail, JobFilter, JobRow};
use apportion_notation::name::is_printable;
use clap::Args;

use crate::connection::Connection;
use crate::table::say;
use crate::values::own_name;

#[derive(Debug, Args)]
pub(crate) struct Logs {
    /// A job or task, or an array for each of its tasks in turn
    id: u64,
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
}

pub(crate) fn logs(mut connection: Connection, &Logs { id, follow }: &Logs) -> Result<()> {
    let detail = connection.job(id)?;
    anyhow::ensure!(!detail.kubernetes, "job {id} runs on Kubernetes; use `kubectl logs`");
    anyhow::ensure!(
        detail.private.is_some(),
        "only {}, who submitted job {id}, or an administrator may read its log",
        detail.submitter
    );
    if follow {
        connection.outlast_restarts();
    }
    // One's own job may colour one's terminal. Someone else's may not drive an administrator's.
    let escape = io::stdout().is_terminal() && own_name() != detail.submitter;
    let mut printer = Printer::new(&detail, follow, escape);
    let mut unreadable = 0;
    connection.jobs(&JobFilter::of(id), |connection, rows| {
        let may_have_log = |row: &&JobRow| row.attempts > 0 || (follow && !row.state.has_ended());
        for row in rows.iter().filter(may_have_log) {
            match printer.print(connection, row.id) {
                Err(error)
                    if detail.row.tasks.is_some()
                        && matches!(error.downcast_ref(), Some(ClientError::Failure(_))) =>
                {
                    say(&format!("warning: {error}"));
                    unreadable += 1;
                }
                result => result?,
            }
        }
        Ok(true)
    })?;
    if !printer.has_printed {
        let row = connection.job(id)?.row;
        // As after a restore, when a job may have run since the backup.
        let is_there = |file: &&str| std::fs::metadata(file).is_ok_and(|it| it.len() > 0);
        let file = detail.private.as_ref().map(|it| &*it.output).filter(is_there);
        let output = match file.filter(|_| row.attempts == 0) {
            Some(file) => format!("no start on record, though {file} is there"),
            None => "no output".to_owned(),
        };
        if let Some(reason) = row.reason {
            say(&format!("job {id} has {output}; it is {}: {reason}", row.state));
        }
    }
    anyhow::ensure!(unreadable == 0, "{unreadable} of the logs could not be read");
    Ok(())
}

/// Prints the logs of a job, or of an array's tasks in turn.
pub(crate) struct Printer {
    follow: bool,
    escape: bool,
    /// The tasks all write to one file, so each is read from where the last left off.
    shared: bool,
    offset: u64,
    has_printed: bool,
}

impl Printer {
    pub(crate) fn new(detail: &JobDetail, follow: bool, escape: bool) -> Self {
        let output = detail.private.as_ref().map_or("", |private| &private.output);
        let mut fields =
            output.split('%').skip(1).map(|it| it.trim_start_matches(char::is_numeric));
        Self {
            follow,
            escape,
            shared: !fields.any(|it| it.starts_with(['j', 'a'])),
            offset: 0,
            has_printed: false,
        }
    }

    /// A shared log is only appended to, so this much of it was there before.
    pub(crate) fn skip_if_shared(&mut self, bytes: u64) {
        self.offset = bytes;
    }

    pub(crate) fn print(&mut self, connection: &mut Connection, id: u64) -> Result<()> {
        let mut out = io::stdout();
        self.offset = if self.shared { self.offset } else { 0 };
        loop {
            let (LogChunk { bytes, next, .. }, ended) =
                connection.log(id, self.offset, self.follow)?;
            (self.offset, self.has_printed) = (next, self.has_printed || !bytes.is_empty());
            if bytes.is_empty() && (ended || !self.follow) {
                return Ok(());
            }
            if self.escape {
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
}
