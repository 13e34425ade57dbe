//! `cancel`, `hold`, `release` and `requeue`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use apportion_api::{Action, Arrays, JobFilter, Progress, State};
use clap::Args;
use itertools::Either::{Left, Right};
use itertools::Itertools;

use crate::connection::Connection;
use crate::table::say;
use crate::values::own_name;

#[derive(Debug, Args)]
pub(crate) struct Cancel {
    /// Jobs, tasks, or whole arrays
    #[arg(required_unless_present = "all", value_name = "ID")]
    ids: Vec<u64>,
    /// All of your own that wait or run
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

pub(crate) fn cancel(mut connection: Connection, Cancel { ids, all }: Cancel) -> Result<()> {
    if !all {
        return control(connection, Action::Cancel, &ids);
    }
    let own = JobFilter {
        user: Some(own_name()),
        states: State::LIVE.into(),
        arrays: Arrays::Whole,
        newest_first: true,
        ..JobFilter::default()
    };
    connection.jobs(&own, |connection, rows| {
        connection
            .control(Action::Cancel, &Vec::from_iter(rows.iter().map(|it| it.id)))
            .map(|_| true)
    })
}

/// Silent when it works. A job that is already as asked is no error, so that scripts can repeat it.
pub(crate) fn control(mut connection: Connection, action: Action, ids: &[u64]) -> Result<()> {
    let ids = ids.iter().copied().unique().collect_vec();
    let counts = connection.control(action, &ids)?;
    let (changed, unchanged): (BTreeSet<_>, Vec<_>) = ids
        .into_iter()
        .zip(counts)
        .partition_map(|(id, count)| if count > 0 { Left(id) } else { Right(id) });
    let mut too_late = Vec::new();
    for id in unchanged {
        let detail = connection.job(id)?;
        // An array whose tasks were named too.
        if changed.range(id..=id + detail.row.tasks.map_or(0, Progress::total)).next().is_some() {
            continue;
        }
        let state = detail.row.state;
        match action {
            Action::Cancel => say(&format!("job {id} had already ended: {state}")),
            Action::Requeue => too_late
                .push(format!("cannot requeue job {id}: its state is {state}, and not running; one that has ended must be submitted again")),
            Action::Release => say(&format!("job {id} was not held")),
            Action::Hold if detail.row.waits() => say(&format!("job {id} was already held")),
            Action::Hold => too_late
                .push(format!("cannot hold job {id}: its state is {state}, and not pending")),
        }
    }
    if !too_late.is_empty() {
        bail!(too_late.join("\n"));
    }
    Ok(())
}
