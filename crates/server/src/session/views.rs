//! Answers that change nothing, joined from the store and the engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use apportion_api::administration::AuditRow;
use apportion_api::node::{Answer, LogChunk, Question};
use apportion_api::why::Blocker;
use apportion_api::{
    Consumption, Failure, JobDetail, JobRow, Listing, Progress, Response, State, Tenure,
};
use apportion_engine::{self as engine, JobId};
use apportion_notation::explain;
use apportion_store::Reader;
use futures_util::future::join_all;

use super::Session;
use crate::convert::{self, seconds};
use crate::handle::stopping;
use crate::listing::{self, LogSource, Viewer};
use crate::scheduler::Fault;

/// A waiting request looks again no more often than a tenth of the time that its connection has
/// been open, up to this. So a short job is answered at once, and a long array is watched cheaply.
const SLOWEST_LOOK: Duration = Duration::from_millis(50);
/// The same, for how long a log may grow unnoticed.
const SLOWEST_LOG_LOOK: Duration = Duration::from_millis(200);
const LONGEST_MEASURING: Duration = Duration::from_secs(1);
/// The most entries of the audit log that one answer has.
const MOST_ACTS: u32 = 50_000;

/// An array's last task stands for it.
fn job_standing_for(row: &JobRow) -> JobId {
    let whole = row.tasks.filter(|_| row.index.is_none());
    JobId(row.id + whole.map_or(0, Progress::total))
}

impl Session {
    pub(super) async fn why(&self, id: u64) -> Result<Response, Failure> {
        let viewer = self.viewer().await?;
        let read = move |store: &Reader| {
            Ok((listing::find(store, id)?, listing::detail(store, id, viewer)?.row.state))
        };
        let (submission, state) = self.query(read).await?;
        let is_of_pods = submission.job.pods.is_some();
        let why = self.rehearse(move |it| {
            let (rehearsal, jobs) = (it.rehearsal(), convert::job_range(submission.select(id)));
            // If the engine finds that it does not wait, it has started since the store was read.
            let state = if state == State::Pending { State::Running } else { state };
            Ok(move || rehearsal.why(&submission, jobs, (id, state)))
        });
        let mut why = why.await?;
        let job = JobId(why.job);
        // The engine knows only that it is held.
        if let Some((kind, text)) =
            self.shared.scheduler.read(move |it| it.unmet_conditions([job]).remove(&job)).await?
        {
            why.blockers.retain(|it| it.kind != "held");
            why.blockers.insert(0, Blocker { kind: kind.to_owned(), text });
            why.changes = vec!["wait for that no longer".to_owned()];
            why.options.push("--no-after".to_owned());
        }
        // They are those of `update`, which a pod does not take.
        why.options.retain(|_| !is_of_pods);
        Ok(Response::Why(Box::new(why)))
    }

    pub(super) async fn show(&self, id: u64) -> Result<JobDetail, Failure> {
        let viewer = self.viewer().await?;
        let mut detail = self.query(move |store| listing::detail(store, id, viewer)).await?;
        detail.row = self.explain_waits(vec![detail.row]).await?.remove(0);
        if detail.row.tasks.is_none() && detail.row.state == State::Running {
            detail.tenure =
                self.shared.scheduler.read(move |it| it.engine.tenure(JobId(id))).await?.map(
                    |it| match it {
                        engine::Tenure::Own => Tenure::Own,
                        engine::Tenure::Borrowed => Tenure::Borrowed,
                        engine::Tenure::Loan => Tenure::Loan,
                        engine::Tenure::Nice => Tenure::Nice,
                    },
                );
        }
        Ok(detail)
    }

    pub(super) async fn consumption(&self, id: u64) -> Result<Option<Consumption>, Failure> {
        self.query(move |store| listing::find(store, id)).await?;
        let asked = self.shared.scheduler.read(move |it| it.ask_consumption(JobId(id))).await?;
        let answers =
            tokio::time::timeout(LONGEST_MEASURING, join_all(asked)).await.unwrap_or_default();
        let each = answers.into_iter().map(|answer| match answer {
            Ok(Ok(Answer::Consumption(it))) => it.filter(|it| (0.0..1e15).contains(&it.cpu_s)),
            _ => None,
        });
        let add = |a: Consumption, b: Consumption| Consumption {
            cpu_s: a.cpu_s + b.cpu_s,
            memory: a.memory.saturating_add(b.memory),
        };
        Ok(each.reduce(|a, b| Some(add(a?, b?))).flatten())
    }

    pub(super) async fn list(&self, listing: Listing) -> Result<Response, Failure> {
        let scheduler = &self.shared.scheduler;
        match listing {
            Listing::Nodes => self.survey(|it| Response::Nodes(it.node_rows())).await,
            Listing::Partitions => scheduler.read(|it| it.partitions()).await,
            Listing::Usage => self.survey(|it| Response::Usage(it.usage_rows())).await,
            Listing::SetAside => scheduler.read(|it| Response::SetAside(it.set_aside_rows())).await,
            Listing::Maintenance => {
                scheduler.read(|it| Response::Maintenance(it.maintenance_rows())).await
            }
            Listing::Tokens => {
                let Viewer { uid, admin } = self.viewer().await?;
                Ok(Response::Tokens(self.shared.keyring.rows((!admin).then_some(uid))))
            }
            Listing::Audit { most, before } => {
                let acts = self
                    .query(move |store| {
                        Ok(store.acts(before.unwrap_or(u64::MAX), most.min(MOST_ACTS))?)
                    })
                    .await?
                    .into_iter();
                let rows = acts.map(|(id, act)| AuditRow {
                    id,
                    at: seconds(act.at),
                    user: act.user,
                    action: act.text,
                });
                Ok(Response::Audit(rows.collect()))
            }
        }
    }

    pub(super) async fn log(
        &mut self,
        id: u64,
        offset: u64,
        follow: bool,
    ) -> Result<Response, Failure> {
        let viewer = self.viewer().await?;
        loop {
            // The state is read first, so that "ended" means that nothing was written afterwards.
            let (state, source) =
                self.query(move |store| listing::log_source(store, id, viewer)).await?;
            let asked = source.clone();
            let ask = self.shared.scheduler.read(move |it| {
                let LogSource { node, file, .. } = source.filter(|_| it.log_is_ready(JobId(id)))?;
                Some((it.ask(&node, Question::Log(file, offset)), node))
            });
            let chunk = match ask.await? {
                None => Some(LogChunk { next: offset, ..LogChunk::default() }),
                Some((answer, node)) => match answer.await {
                    Ok(Ok(Answer::Log(chunk))) => Some(chunk),
                    // It may have moved to another node, or to another folder, since the store was read.
                    Ok(_)
                        if follow
                            && self
                                .query(move |store| listing::log_source(store, id, viewer))
                                .await?
                                .1
                                != asked =>
                    {
                        continue;
                    }
                    Ok(other) => return Err(Failure::Invalid(other.err().unwrap_or_default())),
                    Err(_) if follow => None,
                    Err(_) => {
                        return Err(Failure::Unavailable(format!(
                            "the log is {} on {node}, which is out of contact or has been removed",
                            String::from_utf8_lossy(
                                asked.as_ref().map_or(&[][..], |it| &it.file.path)
                            )
                        )));
                    }
                },
            };
            let is_news = |chunk: &LogChunk| {
                state.has_ended() || chunk.next != offset || !chunk.bytes.is_empty()
            };
            if let Some(chunk) = chunk.filter(|chunk| !follow || is_news(chunk)) {
                return Ok(Response::Log { chunk, ended: state.has_ended() });
            }
            let growing = (state != State::Pending).then(|| {
                (self.opened.elapsed() / 10).clamp(Duration::from_millis(10), SLOWEST_LOG_LOOK)
            });
            self.pause(growing).await?;
        }
    }

    /// Waits for a commit, or at most `longest`. Fails if the server has stepped down.
    pub(super) async fn pause(&mut self, longest: Option<Duration>) -> Result<(), Failure> {
        let least = (self.opened.elapsed() / 10).min(SLOWEST_LOOK);
        let start = tokio::time::Instant::now();
        let changed =
            tokio::time::timeout(longest.unwrap_or(Duration::MAX), self.changes.changed());
        changed.await.unwrap_or(Ok(())).map_err(|_| stopping())?;
        if least.as_millis() > 0 {
            tokio::time::sleep_until(start + least).await;
        }
        self.changes.mark_unchanged();
        Ok(())
    }

    pub(super) async fn viewer(&self) -> Result<Viewer, Failure> {
        if self.is_onlooker {
            return Ok(Viewer::ANYONE);
        }
        let (caller, uid) = (Arc::clone(&self.caller), self.caller.credentials.uid);
        let admin =
            self.shared.scheduler.read(move |it| caller.is_admin(it.engine.policy())).await?;
        Ok(Viewer { uid, admin })
    }

    pub(super) async fn explain_waits(
        &self,
        mut rows: Vec<JobRow>,
    ) -> Result<Vec<JobRow>, Failure> {
        if rows.iter().all(|it| it.state.has_ended()) {
            return Ok(rows);
        }
        let explain = self.shared.scheduler.read(|it| {
            let (outage, mut known) = (it.outage(), BTreeMap::new());
            let unmet = it.unmet_conditions(rows.iter().map(job_standing_for));
            for row in rows.iter_mut().filter(|it| !it.state.has_ended()) {
                let job = job_standing_for(row);
                let words = |wait| (explain::kind_of_wait(&wait), explain::wait(&wait));
                let find = || it.engine.wait(job).map(words);
                let wait = match it.engine.plight(job) {
                    Some(plight) => known.entry(plight).or_insert_with(find).clone(),
                    None => find(),
                };
                // With no answer, a job has moved on since the store was read.
                let turn = || (row.state == State::Pending).then(|| words(engine::Wait::Turn));
                match wait.or_else(turn).filter(|_| row.waits()) {
                    Some(wait) => {
                        let (kind, reason) = unmet.get(&job).cloned().unwrap_or(wait);
                        let reason = outage.clone().unwrap_or(reason);
                        let before = row.reason.take().map(|it| format!("; last time, {it}"));
                        row.reason = Some(reason + &before.unwrap_or_default());
                        row.wait = Some(kind.to_owned());
                    }
                    None => it.annotate(row),
                }
            }
            rows
        });
        explain.await
    }

    pub(super) async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        self.shared.query(query).await
    }
}
