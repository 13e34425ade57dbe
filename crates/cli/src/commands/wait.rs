//! `wait`.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use apportion_api::{JobFilter, State};
use apportion_front::job;
use apportion_notation::explain::counted;
use indicatif::{ProgressBar, ProgressStyle};

use crate::connection::{Connection, is_unknown};
use crate::table::say;

const FAILURES_SHOWN: u64 = 10;

pub(crate) fn wait(mut connection: Connection, mut ids: Vec<u64>) -> Result<ExitCode> {
    ids.sort_unstable();
    ids.dedup();
    let mut progress = connection.progress(&ids, None)?;
    connection.outlast_restarts();
    // Drawn on standard error, and only if that is a terminal.
    let style = ProgressStyle::with_template("{elapsed_precise} {wide_bar} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(progress.total()).with_style(style);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    while !progress.is_over() {
        bar.set_position(progress.ended());
        bar.set_message(job::progress(progress));
        progress = connection.progress(&ids, Some(progress)).map_err(|error| {
            match is_unknown(&error) {
                true => anyhow!("{error} on record any longer, so how it ended is not known"),
                false => error,
            }
        })?;
    }
    bar.finish_with_message(job::progress(progress));
    if progress.succeeded == progress.total() {
        return Ok(ExitCode::SUCCESS);
    }
    name_failures(&mut connection, &ids, progress.failed + progress.cancelled)?;
    Ok(ExitCode::FAILURE)
}

fn name_failures(connection: &mut Connection, ids: &[u64], total: u64) -> Result<()> {
    let (mut left, mut arrays) = (total.min(FAILURES_SHOWN), BTreeSet::new());
    for &id in ids {
        if left == 0 {
            break;
        }
        connection.jobs_on_record(&JobFilter::of(id), |_, rows| {
            for row in rows.iter().filter(|row| row.state != State::Succeeded).take(left as usize) {
                let index = row.index.map(|it| format!(" (index {it})")).unwrap_or_default();
                say(&format!(
                    "job {} {}: {}{index}",
                    row.id,
                    row.state,
                    row.reason.as_deref().unwrap_or_default()
                ));
                arrays.extend(row.array.filter(|_| row.state == State::Failed));
                left -= 1;
            }
            Ok(left > 0)
        })?;
    }
    if left > 0 {
        say(&format!("no longer on record: {} that did not succeed", counted(left, "job")));
    }
    if total > FAILURES_SHOWN {
        say(&format!("and {} more did not succeed", total - FAILURES_SHOWN));
    }
    for id in arrays {
        say(&format!(
            "to run the failed tasks again, submit with --array $(apportion jobs {id} --state failed --indexes)"
        ));
    }
    Ok(())
}
