//! Mesos's v1 scheduler API, in JSON, for command tasks.

mod calls;
mod events;

use std::time::Duration;

use apportion_api::Failure;
use apportion_server::Session;
use apportion_server::framework::{Notices, Stranger, StreamId};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;

use self::calls::{Envelope, FrameworkInfo, Kind};
use self::events::{Dialect, HEARTBEAT, record};
use crate::asker::{Asker, Body};
use crate::guard::text;
use crate::problem::Problem;

pub(crate) const PATH: &str = "/api/v1/scheduler";
const STREAM_ID: &str = "mesos-stream-id";
const JSON: &str = "application/json";
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(15);

/// Checks come in Mesos's order, and fail with its statuses.
pub(crate) async fn scheduler(
    session: Asker,
    headers: HeaderMap,
    request: Request,
) -> Result<Response, Problem> {
    let media_type = text(&headers, "content-type")
        .ok_or_else(|| Problem::malformed("Expecting 'Content-Type' to be present"))?;
    if media_type.split(';').next().map(str::trim) != Some(JSON) {
        return Err(Problem::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "malformed",
            "Expecting 'Content-Type' of application/json",
        ));
    }
    let Body::<Envelope>(envelope) = Body::from_request(request, &()).await?;
    if envelope.kind == Kind::Subscribe {
        let info = envelope.into_subscription()?;
        if text(&headers, "accept").is_some_and(|it| {
            ![JSON, "application/*", "*/*"].iter().any(|usable| it.contains(usable))
        }) {
            return Err(Problem::new(
                StatusCode::NOT_ACCEPTABLE,
                "malformed",
                "Expecting 'Accept' to allow application/json",
            ));
        } else if headers.contains_key(STREAM_ID) {
            return Err(Problem::malformed(
                "Subscribe calls should not include the 'Mesos-Stream-Id' header",
            ));
        }
        return subscribe(session.0, info).await;
    }
    let (framework, call) = envelope.into_call(&session)?;
    let from =
        StreamId { framework, stream: text(&headers, STREAM_ID).unwrap_or_default().to_owned() };
    let unsupported = call.as_ref().err().cloned();
    match (
        session
            .call_as_framework(from, call.unwrap_or(apportion_server::framework::Call::Nothing))
            .await?,
        unsupported,
    ) {
        (Ok(()), None) => Ok(StatusCode::ACCEPTED.into_response()),
        (Ok(()), Some(cause)) => Err(Problem::malformed(cause)),
        (Err(it @ Stranger::Disconnected), _) => Err(Failure::Forbidden(it.to_string()).into()),
        (Err(it), _) => Err(Problem::malformed(it.to_string())),
    }
}

/// The server is told when this is dropped, which it is when the client hangs up.
struct Subscriber {
    session: Session,
    id: StreamId,
    notices: Notices,
    dialect: Dialect,
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let (session, id) = (self.session.clone(), self.id.clone());
        tokio::spawn(async move { session.unsubscribe(id).await });
    }
}

impl Subscriber {
    /// Some clients see an event only when the next begins, so each batch ends with a heartbeat.
    async fn next(mut self) -> Option<(String, Self)> {
        let mut notices = Vec::new();
        let received =
            tokio::time::timeout(HEARTBEAT_PERIOD, self.notices.recv_many(&mut notices, 1000))
                .await;
        self.session.check_standing().await.ok().filter(|()| received != Ok(0))?;
        let events = notices.into_iter().map(|it| record(&self.dialect.event(it)));
        Some((events.chain([HEARTBEAT.to_owned()]).collect(), self))
    }
}

async fn subscribe(
    session: Session,
    info: (FrameworkInfo, Vec<String>),
) -> Result<Response, Problem> {
    // In a task, so that a client which hangs up meanwhile is still unsubscribed.
    let subscribed = tokio::spawn(async move {
        let (subscription, dialect) = calls::read_subscription(info).map_err(Failure::Invalid)?;
        let (id, notices) = session.subscribe(subscription).await?;
        Ok(Subscriber {
            dialect: Dialect { framework: id.framework.clone(), ..dialect },
            session,
            id,
            notices,
        })
    });
    let (stream_id, first, subscriber) = match subscribed
        .await
        .map_err(|it| Problem::unavailable(it.to_string()))?
    {
        Ok(it) => {
            let subscribed = json!({"framework_id": {"value": it.id.framework}, "heartbeat_interval_seconds": HEARTBEAT_PERIOD.as_secs_f64()});
            (
                it.id.stream.clone(),
                json!({"type": "SUBSCRIBED", "subscribed": subscribed}),
                Some(it),
            )
        }
        Err(Failure::Invalid(cause) | Failure::Forbidden(cause) | Failure::Missing(cause)) => {
            ("none".to_owned(), events::error(&cause), None)
        }
        Err(failure) => return Err(failure.into()),
    };
    let rest = stream::iter(subscriber).flat_map(|it| stream::unfold(it, Subscriber::next));
    let body = stream::iter([record(&first) + HEARTBEAT]).chain(rest).map(Ok::<_, !>);
    Ok((
        [(header::CONTENT_TYPE, JSON)],
        [(STREAM_ID, stream_id)],
        axum::body::Body::from_stream(body),
    )
        .into_response())
}
