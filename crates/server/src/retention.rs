//! Bounds the store. Totals are kept apart from jobs, so nothing here changes a report.

use std::sync::Arc;
use std::time::{Duration, Instant};

use apportion_api::Failure;

use crate::keyring::time_of_day_ms;
use crate::shared::Shared;

const KEPT_EVENTS: u64 = 500_000;
const KEPT_ACTS: u64 = 1_000_000;
/// However many have ended, whoever waits for a job has this long to see how it did.
const LEAST_KEPT: Duration = Duration::from_mins(5);
/// Finding the latest means sorting all, so it waits until there are this much too many.
const SLACK_ONE_IN: u64 = 100;
const BUSY_PERIOD: Duration = Duration::from_secs(60);
const IDLE_PERIOD: Duration = Duration::from_hours(1);
const PORTION: u32 = 500;
/// The scheduler gets this many times as long for itself as a portion took.
const REST: u32 = 4;

/// Which jobs that have ended stay on record.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// For so long.
    pub age: Duration,
    /// So many of the latest.
    pub jobs: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Duration::from_secs(400 * 24 * 60 * 60), jobs: 1_000_000 }
    }
}

pub(crate) async fn keep_to(retention: Retention, shared: Arc<Shared>) -> ! {
    let mut changes = shared.scheduler.changes.clone();
    loop {
        tokio::time::sleep(BUSY_PERIOD.min(retention.age)).await;
        // The scheduler has said what is wrong with the store, and the next round tries again.
        let _ = prune(retention, &shared).await;
        let _ = tokio::time::timeout(IDLE_PERIOD.min(retention.age), changes.changed()).await;
    }
}

async fn prune(retention: Retention, shared: &Arc<Shared>) -> Result<(), Failure> {
    let before = |age: Duration| time_of_day_ms().saturating_sub(age.as_millis() as u64);
    let slack = retention.jobs / SLACK_ONE_IN;
    let by_count = shared.query(move |store| {
        let is_over = store.count_ended()? > retention.jobs.saturating_add(slack);
        Ok(if is_over { store.end_of_latest(retention.jobs)? } else { 0 })
    });
    let (latest, mut from) =
        (before(retention.age).max(by_count.await?.min(before(LEAST_KEPT))), Some(0));
    loop {
        let mut doomed = Vec::new();
        if let Some(first) = from {
            doomed =
                shared.query(move |store| Ok(store.ended_before(latest, first, PORTION)?)).await?;
            from = doomed.last().map(|it| it.end() + 1);
        }
        let has_clutter =
            shared.query(|store| Ok(store.has_clutter(KEPT_EVENTS, KEPT_ACTS)?)).await?;
        if from.is_none() && !has_clutter {
            return Ok(());
        }
        let start = Instant::now();
        shared.scheduler.write(move |it| it.forget(&doomed, KEPT_EVENTS, KEPT_ACTS)).await?;
        tokio::time::sleep(start.elapsed() * REST).await;
    }
}
