//! Answers about the cluster as a whole, and over time.

use std::time::{Duration, Instant};

use apportion_api::overview::{Overview, ShareHistory, Span};
use apportion_api::report::ReportQuery;
use apportion_api::{Failure, Response};

use super::Session;
use crate::shared::LOOKS_ONE_IN;
use crate::{events, report, samples};

/// However many watch, the scheduler makes one overview in this long, or fewer if they are costly.
const OVERVIEW_LIFE: Duration = Duration::from_millis(500);

/// How long a revoked token may go on waiting, though it is told nothing more.
const STANDING_PERIOD: Duration = Duration::from_secs(5);

impl Session {
    pub(super) async fn overview(&self) -> Result<Overview, Failure> {
        let mut latest = self.shared.overview.lock().await;
        if let Some((overview, _)) = latest.as_ref().filter(|it| it.1 > Instant::now()) {
            return Ok(overview.clone());
        }
        let make = self.shared.scheduler.read(|it| {
            let began = Instant::now();
            (it.overview(), began.elapsed())
        });
        let ((mut overview, today), cost) = make.await?;
        let query = ReportQuery { from: Some(today), to: Some(today), ..ReportQuery::default() };
        let today = self.query(move |store| report::report(store, &query)).await?.1;
        (overview.mean_wait_s, overview.max_wait_s) = (today.mean_wait_s, today.max_wait_s);
        *latest = Some((overview.clone(), Instant::now() + OVERVIEW_LIFE.max(cost * LOOKS_ONE_IN)));
        Ok(overview)
    }

    pub(super) async fn share_history(&self, span: Span) -> Result<ShareHistory, Failure> {
        let now = self.shared.scheduler.read(|it| it.clock.now().millis()).await?;
        let (mut latest, end) =
            (self.shared.histories[span as usize].lock().await, samples::end_by(now));
        if latest.0 != end {
            *latest =
                (end, self.query(move |store| Ok(samples::history(store, span, now)?)).await?);
        }
        Ok(latest.1.clone())
    }

    pub(super) async fn report(&self, query: ReportQuery) -> Result<Response, Failure> {
        // If nothing can be written, what has ended can still be reported.
        let _ = self.shared.scheduler.write(|it| it.charge_running()).await;
        let (rows, total) = self.query(move |store| report::report(store, &query)).await?;
        Ok(Response::Report(rows, Box::new(total)))
    }

    pub(super) async fn events(&mut self, after: Option<u64>) -> Result<Response, Failure> {
        let Some(after) = after else {
            let last = self.query(|store| Ok(store.last_event()?)).await?;
            return Ok(Response::Events { events: Vec::new(), last });
        };
        loop {
            let events = self.query(move |store| Ok(events::after(store, after)?)).await?;
            if let Some(last) = events.last().map(|it| it.id) {
                return Ok(Response::Events { events, last });
            }
            self.pause(Some(STANDING_PERIOD)).await?;
            self.check_standing().await?;
        }
    }
}
