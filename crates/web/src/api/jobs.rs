//! Listing, watching and controlling jobs.

use std::time::Duration;

use apportion_api::why::Why;
use apportion_api::{
    Action, Arrays, Audience, Consumption, JobDetail, JobFilter, JobRow, Request, Response, State,
};
use apportion_server::Session;
use axum::Json;
use axum::extract::{Path, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use crate::asker::{Answer, Asker, Body, ask};
use crate::problem::Problem;

pub(super) fn routes() -> Routes {
    let looks = Routes::new().routes(routes!(jobs)).routes(routes!(job)).routes(routes!(why));
    looks
        .routes(routes!(consumption))
        .routes(routes!(wait))
        .routes(routes!(cancel))
        .routes(routes!(hold))
        .routes(routes!(release))
        .routes(routes!(signal))
        .routes(routes!(control))
}

/// Which states. `active` is pending or running, and `ended` is the other three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StateChoice {
    #[default]
    Active,
    Pending,
    Running,
    Ended,
    Succeeded,
    Failed,
    Cancelled,
    All,
}

impl StateChoice {
    pub(crate) fn states(self) -> Vec<State> {
        match self {
            Self::Active => State::LIVE.into(),
            Self::Pending => vec![State::Pending],
            Self::Running => vec![State::Running],
            Self::Ended => State::ALL.into_iter().filter(|it| it.has_ended()).collect(),
            Self::Succeeded => vec![State::Succeeded],
            Self::Failed => vec![State::Failed],
            Self::Cancelled => vec![State::Cancelled],
            Self::All => Vec::new(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Filter {
    /// By default `active`.
    #[param(inline)]
    state: Option<StateChoice>,
    /// Only this user's.
    user: Option<String>,
    /// Only those in this queue, or beneath it.
    queue: Option<String>,
    /// Only those with each of these words in their name, app, user or queue.
    search: Option<String>,
    /// Only this array's tasks.
    array: Option<u64>,
    /// An array is one item, with `tasks`, and is listed if any of its tasks would be.
    #[serde(default, deserialize_with = "super::flag")]
    whole_arrays: bool,
    /// From high ids to low.
    #[serde(default, deserialize_with = "super::flag")]
    newest_first: bool,
    /// The `next` of the page before.
    cursor: Option<u64>,
    /// The most items to give.
    #[param(minimum = 1, maximum = 2000, default = 100)]
    limit: Option<u32>,
}

/// List jobs and tasks, in order of id.
#[utoipa::path(get, path = "/v1/jobs", params(Filter), responses((status = 200, body = Page<JobRow>)))]
async fn jobs(mut session: Asker, Query(it): Query<Filter>) -> Answer<Page<JobRow>> {
    let filter = JobFilter {
        states: it.state.unwrap_or_default().states(),
        user: it.user,
        queue: it.queue,
        search: it.search,
        alive_since_ms: None,
        id: it.array,
        arrays: if it.whole_arrays { Arrays::Whole } else { Arrays::Tasks },
        newest_first: it.newest_first,
    };
    let (from, most) = (it.cursor, Paging { cursor: it.cursor, limit: it.limit }.limit()?);
    Ok(Json(
        ask!(session, Request::Jobs { filter, from, most }, Response::Jobs { rows, next } => Page { items: rows, next }),
    ))
}

/// Show all about a job, a task or an array.
#[utoipa::path(get, path = "/v1/jobs/{id}", responses((status = 200, body = JobDetail)))]
async fn job(mut session: Asker, Path(id): Path<u64>) -> Answer<JobDetail> {
    Ok(Json(ask!(session, Request::Show(id), Response::Job(detail) => *detail)))
}

/// Say all that keeps a job waiting, when it may start, and what would start it now.
#[utoipa::path(get, path = "/v1/jobs/{id}/why", responses((status = 200, body = Why)))]
async fn why(mut session: Asker, Path(id): Path<u64>) -> Answer<Why> {
    Ok(Json(ask!(session, Request::Why(id), Response::Why(why) => *why)))
}

/// Measure what a running job uses. It is null unless the job runs, and all its nodes answer.
#[utoipa::path(get, path = "/v1/jobs/{id}/consumption", responses((status = 200, body = Option<Consumption>)))]
async fn consumption(mut session: Asker, Path(id): Path<u64>) -> Answer<Option<Consumption>> {
    Ok(Json(ask!(session, Request::Consumption(id), Response::Consumption(it) => it)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Patience {
    /// Answer after this many seconds at the latest. By default there is no limit.
    timeout_s: Option<u32>,
}

/// Wait for a job or a whole array to end, and show it. At the timeout it is shown as it is.
#[utoipa::path(get, path = "/v1/jobs/{id}/wait", params(Patience), responses((status = 200, body = JobDetail)))]
async fn wait(
    mut session: Asker,
    Path(id): Path<u64>,
    Query(patience): Query<Patience>,
) -> Answer<JobDetail> {
    let limit = patience.timeout_s.map_or(Duration::MAX, |it| Duration::from_secs(it.into()));
    tokio::time::timeout(limit, await_end(&mut session, id)).await.unwrap_or(Ok(()))?;
    job(session, Path(id)).await
}

async fn await_end(session: &mut Session, id: u64) -> Result<(), Problem> {
    let mut seen = None;
    loop {
        let progress =
            ask!(session, Request::Progress { ids: vec![id], seen }, Response::Progress(it) => it);
        if progress.is_over() {
            return Ok(());
        }
        seen = Some(progress);
    }
}

#[derive(Serialize, ToSchema)]
struct Changed {
    /// How many jobs it applied to. One that was already as asked is no error.
    changed: u64,
}

async fn act(mut session: Asker, action: Action, ids: Vec<u64>) -> Answer<Changed> {
    Ok(Json(
        ask!(session, Request::Control(action, ids), Response::Changed(each) => Changed { changed: each.iter().sum() }),
    ))
}

/// End a job or an array, and the jobs that depend on it.
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", responses((status = 200, body = Changed)))]
async fn cancel(session: Asker, Path(id): Path<u64>) -> Answer<Changed> {
    act(session, Action::Cancel, vec![id]).await
}

/// Keep a waiting job from starting.
#[utoipa::path(post, path = "/v1/jobs/{id}/hold", responses((status = 200, body = Changed)))]
async fn hold(session: Asker, Path(id): Path<u64>) -> Answer<Changed> {
    act(session, Action::Hold, vec![id]).await
}

/// Let a held job start.
#[utoipa::path(post, path = "/v1/jobs/{id}/release", responses((status = 200, body = Changed)))]
async fn release(session: Asker, Path(id): Path<u64>) -> Answer<Changed> {
    act(session, Action::Release, vec![id]).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Control {
    action: Action,
    ids: Vec<u64>,
}

/// Cancel, hold, release or requeue many jobs. Unless it is allowed for all, it is done to none.
#[utoipa::path(post, path = "/v1/job-actions", request_body = Control, responses((status = 200, body = Changed)))]
async fn control(session: Asker, Body(Control { action, ids }): Body<Control>) -> Answer<Changed> {
    act(session, action, ids).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Signalling {
    /// Its number.
    signal: i32,
}

/// Signal every process of a job, or of an array's running tasks.
#[utoipa::path(post, path = "/v1/jobs/{id}/signal", request_body = Signalling, responses((status = 200, body = Changed)))]
async fn signal(
    mut session: Asker,
    Path(id): Path<u64>,
    Body(it): Body<Signalling>,
) -> Answer<Changed> {
    let request = Request::Signal(id, it.signal, Audience::All);
    Ok(Json(
        ask!(session, request, Response::Changed(counts) => Changed { changed: counts.iter().sum() }),
    ))
}
