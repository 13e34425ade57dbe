//! `wait`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use apportion_api::{JobFilter, Progress, State};
use indicatif::{ProgressBar, ProgressStyle};

use crate::connection::Connection;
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
    while progress.ended() < progress.total() {
        bar.set_position(progress.ended());
        bar.set_message(describe(progress));
        progress = connection.progress(&ids, Some(progress))?;
    }
    bar.finish_with_message(describe(progress));
    if progress.succeeded == progress.total() {
        return Ok(ExitCode::SUCCESS);
    }
    name_failures(&mut connection, &ids, progress.failed + progress.cancelled)?;
    Ok(ExitCode::FAILURE)
}

/// Such as `3 running, 2 succeeded`.
pub(crate) fn describe(
    Progress { pending, running, succeeded, failed, cancelled }: Progress,
) -> String {
    let counts = [
        (pending, State::Pending),
        (running, State::Running),
        (succeeded, State::Succeeded),
        (failed, State::Failed),
        (cancelled, State::Cancelled),
    ];
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    counts.map(|(count, state)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

fn name_failures(connection: &mut Connection, ids: &[u64], total: u64) -> Result<()> {
    let mut left = total.min(FAILURES_SHOWN);
    for &id in ids {
        if left == 0 {
            break;
        }
        connection.jobs(&JobFilter { ended: true, id: Some(id), user: None }, |_, rows| {
            for row in rows.iter().filter(|row| row.state != State::Succeeded).take(left as usize) {
                say(&format!(
                    "job {} {}: {}",
                    row.id,
                    row.state,
                    row.reason.as_deref().unwrap_or_default()
                ));
                left -= 1;
            }
            Ok(left > 0)
        })?;
    }
    if total > FAILURES_SHOWN {
        say(&format!("and {} more did not succeed", total - FAILURES_SHOWN));
    }
    Ok(())
}
