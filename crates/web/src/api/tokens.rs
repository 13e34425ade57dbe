//! Tokens.

use apportion_api::access::{NewToken, TokenRow};
use apportion_api::{Listing, Request, Response};
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::quantity::{self, Quantity};
use super::{Done, Routes};
use crate::asker::{Answer, Asker, Body, ask};
use crate::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(caller))
}

/// List your tokens; for an administrator, everyone's.
#[utoipa::path(get, path = "/v1/tokens", params(Paging), responses((status = 200, body = Page<TokenRow>)))]
async fn tokens(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<TokenRow>> {
    paging
        .cut(ask!(session, Request::List(Listing::Tokens), Response::Tokens(rows) => rows))
        .map(Json)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenOrder {
    /// What it is for.
    name: String,
    /// How long it lasts, at most as long as the token that makes it.
    lifetime: Option<Quantity>,
    /// It changes nothing, and sees only what everyone does.
    #[serde(default)]
    read_only: bool,
}

#[derive(Serialize, ToSchema)]
struct MadeToken {
    /// The secret, which is given only this once.
    token: String,
    #[serde(flatten)]
    row: TokenRow,
}

/// Make a token. It is revoked with the one that made it.
#[utoipa::path(post, path = "/v1/tokens", request_body = TokenOrder, responses((status = 201, body = MadeToken)))]
async fn create_token(
    mut session: Asker,
    Body(order): Body<TokenOrder>,
) -> Result<(StatusCode, Json<MadeToken>), Problem> {
    let (TokenOrder { name, lifetime, read_only }, token) = (order, apportion_trust::secret());
    let (digest, lifetime_ms) = (
        apportion_trust::digest(token.as_bytes()).into(),
        quantity::milliseconds("lifetime", lifetime)?,
    );
    let row = ask!(session, Request::CreateToken(NewToken { digest, name, lifetime_ms, read_only }), Response::Token(row) => row);
    Ok((StatusCode::CREATED, Json(MadeToken { token, row })))
}

/// Revoke a token, and those that were made with it.
#[utoipa::path(delete, path = "/v1/tokens/{id}", responses((status = 200, body = Done)))]
async fn revoke_token(mut session: Asker, Path(id): Path<String>) -> Answer<Done> {
    Ok(Json(ask!(session, Request::RevokeToken(id), Response::Done(done) => Done { done })))
}

#[derive(Serialize, ToSchema)]
struct Caller {
    user: String,
    uid: u32,
    admin: bool,
    read_only: bool,
    /// The id of the token.
    token: Option<String>,
}

/// Say whom your token acts as.
#[utoipa::path(get, path = "/v1/me", responses((status = 200, body = Caller)))]
async fn caller(session: Asker) -> Json<Caller> {
    Json(Caller {
        user: session.user().to_owned(),
        uid: session.credentials().uid,
        admin: session.is_admin().await,
        read_only: session.check_not_read_only().is_err(),
        token: session.token().map(str::to_owned),
    })
}
