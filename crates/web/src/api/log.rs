//! Jobs' logs.

use apportion_api::{Failure, Request, Response};
use axum::extract::{Path, Query};
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::asker::{Asker, ask};
use crate::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(log))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Part {
    /// The byte to start from.
    offset: Option<u64>,
    /// Start no further than this many bytes from the end.
    tail: Option<u64>,
    /// Keep sending until the job has ended.
    #[serde(default, deserialize_with = "super::flag")]
    follow: bool,
}

/// Read the log of a job or a task. If the transfer breaks, go on from `Log-Offset` plus the bytes read.
#[utoipa::path(get, path = "/v1/jobs/{id}/log", params(Part), responses((
    status = 200, body = String, content_type = "text/plain",
    headers(("Log-Offset" = u64, description = "Where in the log the body starts."))
)))]
async fn log(
    mut session: Asker,
    Path(id): Path<u64>,
    Query(part): Query<Part>,
) -> Result<impl IntoResponse, Problem> {
    let read = |offset| Request::Log { id, offset, follow: false };
    let mut first =
        ask!(session, read(part.offset.unwrap_or(0)), Response::Log { chunk, .. } => chunk);
    let start = first.length.saturating_sub(part.tail.unwrap_or(u64::MAX));
    if start > first.next.saturating_sub(first.bytes.len() as u64) {
        first = ask!(session, read(start), Response::Log { chunk, .. } => chunk);
    }
    let (start, follow) = (first.next.saturating_sub(first.bytes.len() as u64), part.follow);
    let rest = stream::try_unfold((session, first.next), move |(mut session, offset)| async move {
        let (chunk, ended) = ask!(session, Request::Log { id, offset, follow }, Response::Log { chunk, ended } => (chunk, ended));
        let is_over = chunk.bytes.is_empty() && (ended || !follow);
        Ok::<_, Failure>((!is_over).then(|| (chunk.bytes.into_vec(), (session, chunk.next))))
    });
    let body =
        axum::body::Body::from_stream(stream::iter([Ok(first.bytes.into_vec())]).chain(rest));
    Ok((
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8")],
        [("log-offset", start.to_string())],
        body,
    ))
}
