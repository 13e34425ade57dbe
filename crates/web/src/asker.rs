//! What a handler takes from a request: the caller's session, and a body.

use std::time::Duration;

use apportion_server::Session;
use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::de::DeserializeOwned;
use serde_json::{Number, Value};
use tokio::sync::Semaphore;

use crate::problem::Problem;

/// A policy of the largest size, with room for its escapes.
const LARGEST_BODY: usize = 20 << 20;
const SMALL_BODY: u64 = 1 << 20;
/// Larger ones, and those of unknown length, take turns in memory.
static LARGE_BODIES: Semaphore = Semaphore::const_new(8);
const LONGEST_UPLOAD: Duration = Duration::from_secs(30);

/// Whom the guard let in.
pub(crate) type Asker = Extension<Session>;

pub(crate) type Answer<T> = Result<Json<T>, Problem>;

/// Makes a request, and takes apart the kind of response that it has.
macro_rules! ask {
    ($session:expr, $request:expr, $response:pat => $result:expr) => {
        match $session.answer($request).await? {
            $response => $result,
            _ => unreachable!("each request has one kind of response"),
        }
    };
}
pub(crate) use ask;

/// A JSON object, whatever type it is sent as, since `curl -d` sends another.
pub(crate) struct Body<T>(pub(crate) T);

/// The same, with a key that is the same only when the request and its `Idempotency-Key` both are.
pub(crate) struct Keyed<T>(pub(crate) [u8; 16], pub(crate) T);

pub(crate) fn fresh_key() -> [u8; 16] {
    uuid::Uuid::now_v7().into_bytes()
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Keyed<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let uid = request.extensions().get::<Session>().map(|it| it.credentials().uid);
        let stated = request.headers().get("idempotency-key").filter(|it| !it.is_empty());
        let stated = stated.map(|key| format!("{uid:?} {key:?} {}", request.uri()));
        let body = object(request).await?;
        let digest = stated.map(|it| apportion_trust::digest(format!("{it} {body}").as_bytes()));
        Ok(Self(
            digest.and_then(|it| it.first_chunk().copied()).unwrap_or_else(fresh_key),
            read(body)?,
        ))
    }
}

pub(crate) fn read<T: DeserializeOwned>(value: Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(value).map_err(|it| Problem::malformed(it.to_string()))
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        read(object(request).await?).map(Self)
    }
}

async fn object(request: Request) -> Result<Value, Problem> {
    let too_large = || {
        let message = format!("a body may be at most {}MiB", LARGEST_BODY >> 20);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    };
    if request.body().size_hint().lower() > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let is_large = request.body().size_hint().upper().is_none_or(|it| it > SMALL_BODY);
    let _turn = match is_large {
        true => Some(LARGE_BODIES.acquire().await),
        false => None,
    };
    let upload = tokio::time::timeout(
        LONGEST_UPLOAD,
        axum::body::to_bytes(request.into_body(), LARGEST_BODY),
    );
    let too_slow = |_| {
        Problem::new(StatusCode::REQUEST_TIMEOUT, "too_slow", "the body took too long to arrive")
    };
    let bytes = upload.await.map_err(too_slow)?.map_err(|_| too_large())?;
    let mut value = serde_json::from_slice(&bytes)
        .map_err(|it| Problem::malformed(format!("the body is not JSON: {it}")))?;
    let Value::Object(_) = value else {
        return Err(Problem::malformed("the body must be a JSON object"));
    };
    make_whole(&mut value);
    Ok(value)
}

/// To JSON Schema, `2.0` is an integer.
fn make_whole(value: &mut Value) {
    match value {
        Value::Number(number) if number.is_f64() => {
            let whole = number
                .as_f64()
                .filter(|it| it.fract() == 0.0)
                .and_then(|it| Number::from_i128(it as i128));
            if let Some(whole) = whole {
                *number = whole;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(fields) => fields.values_mut().for_each(make_whole),
        _ => {}
    }
}
