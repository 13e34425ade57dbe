//! The one shape of every error, and the headers of every response.

use apportion_api::Failure;
use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::pages;

const LONGEST_REJECTION: usize = 64 << 10;

/// Why a request was not carried out.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct Problem {
    #[serde(skip)]
    pub(crate) status: StatusCode,
    pub(crate) error: Cause,
}

#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct Cause {
    /// A word for programs: `malformed`, `unauthenticated`, `forbidden`, `foreign_host`, `cross_site`,
    /// `not_found`, `method_not_allowed`, `too_slow`, `conflict`, `too_large`, `refused`, `busy` or `unavailable`.
    code: &'static str,
    /// A sentence for people.
    pub(crate) message: String,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, error: Cause { code, message: message.into() } }
    }

    /// It is not of the form that the document gives.
    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed", message)
    }

    /// It is, but what it says cannot be done.
    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "refused", message)
    }

    pub(crate) fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "busy", message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        let message = failure.to_string();
        match failure {
            Failure::Invalid(_) => Self::refused(message),
            Failure::NoSuchJob(_) | Failure::Missing(_) => Self::not_found(message),
            Failure::Conflict(_) => Self::new(StatusCode::CONFLICT, "conflict", message),
            Failure::Unauthenticated(_) => {
                Self::new(StatusCode::UNAUTHORIZED, "unauthenticated", message)
            }
            Failure::Forbidden(_) => Self::new(StatusCode::FORBIDDEN, "forbidden", message),
            Failure::Busy(_) => Self::busy(message),
            Failure::Unavailable(_) | Failure::Unreachable(_) => Self::unavailable(message),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

pub(crate) async fn no_such_route(uri: Uri) -> Problem {
    Problem::not_found(format!(
        "there is nothing at {}; /v1/openapi.json lists the routes",
        uri.path()
    ))
}

/// The router's own refusals are plain text, or empty.
async fn reshape(response: Response) -> Response {
    let (mut parts, body) = response.into_parts();
    let text = axum::body::to_bytes(body, LONGEST_REJECTION).await.unwrap_or_default();
    let problem = match parts.status {
        status @ StatusCode::METHOD_NOT_ALLOWED => {
            Problem::new(status, "method_not_allowed", "this route takes other methods")
        }
        _ => Problem::malformed(String::from_utf8_lossy(&text)),
    };
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts.headers, problem).into_response()
}

pub(crate) async fn finish(mut response: Response) -> Response {
    let is_bare = response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_none_or(|it| it.as_bytes().starts_with(b"text/plain"));
    if response.status().is_client_error() && is_bare {
        response = reshape(response).await;
    }
    let of_status = match response.status() {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some((header::RETRY_AFTER, "1"))
        }
        _ => None,
    };
    let always = [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, pages::security_policy()),
        (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    ];
    let headers = always.into_iter().chain(of_status);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
