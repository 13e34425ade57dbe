//! Events, a batch at a time or as a stream.

use std::time::Duration;

use apportion_api::event::Event;
use apportion_api::{Failure, Request, Response};
use apportion_server::Session;
use axum::Json;
use axum::extract::Query;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::asker::{Answer, Asker, ask};
use crate::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(events)).routes(routes!(event_stream))
}

#[derive(Serialize, ToSchema)]
struct Events {
    events: Vec<Event>,
    /// The `after` to ask with next.
    last: u64,
}

async fn next(session: &mut Session, after: Option<u64>) -> Result<Events, Failure> {
    Ok(
        ask!(session, Request::Events(after), Response::Events { events, last } => Events { events, last }),
    )
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Poll {
    /// The id of the last event that you have. Without it, only the latest id is given.
    after: Option<u64>,
    /// How many seconds to wait, if none has followed yet.
    wait_s: Option<u32>,
}

/// List some of the events that follow one.
#[utoipa::path(get, path = "/v1/events", params(Poll), responses((status = 200, body = Events)))]
async fn events(mut session: Asker, Query(Poll { after, wait_s }): Query<Poll>) -> Answer<Events> {
    let latest = next(&mut session, None).await?;
    let patience = match after {
        None => return Ok(Json(latest)),
        Some(after) if after == latest.last => Duration::from_secs(wait_s.unwrap_or(0).into()),
        Some(_) => Duration::MAX,
    };
    Ok(Json(tokio::time::timeout(patience, next(&mut session, after)).await.unwrap_or(Ok(latest))?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Resumption {
    /// The id of the last event that you have. By default the stream starts now.
    after: Option<u64>,
}

/// Follow events as server-sent events, each an `Event` in JSON. It resumes across restarts of the server.
#[utoipa::path(
    get, path = "/v1/events/stream", responses((status = 200, body = String, content_type = "text/event-stream")),
    params(Resumption, ("Last-Event-ID" = Option<u64>, Header, description = "Takes the place of `after`."))
)]
async fn event_stream(
    mut session: Asker,
    headers: HeaderMap,
    Query(Resumption { after }): Query<Resumption>,
) -> Result<impl IntoResponse, Problem> {
    let resumed =
        headers.get("last-event-id").map(|it| it.to_str().ok().and_then(|it| it.parse().ok()));
    let resumed = resumed
        .map(|it| it.ok_or_else(|| Problem::malformed("Last-Event-ID is not a number")))
        .transpose()?;
    let after = match resumed.or(after) {
        Some(after) => after,
        None => next(&mut session, None).await?.last,
    };
    let batches = stream::try_unfold((session, after), async |(mut session, after)| {
        let Events { events, last } = next(&mut session, Some(after)).await?;
        let frame = |it: Event| {
            Ok(sse::Event::default()
                .id(it.id.to_string())
                .json_data(it)
                .expect("it has only plain fields"))
        };
        Ok::<_, Failure>(Some((stream::iter(events.into_iter().map(frame)), (session, last))))
    });
    // So that a client which has had no event yet still knows where to resume.
    let start = Ok::<_, Failure>(sse::Event::default().id(after.to_string()));
    Ok(Sse::new(stream::iter([start]).chain(batches.try_flatten()))
        .keep_alive(KeepAlive::default()))
}
