//! The policy, and trying one before it is applied.

use std::sync::Arc;

use apportion_api::administration::Preview;
use apportion_api::{Request, Response};
use apportion_front::policy::{PolicyFault, Resolved, in_force};
use apportion_front::rows::node_spec;
use apportion_notation::document::Document;
use apportion_server::Session;
use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::asker::{Answer, Asker, Body, ask};
use crate::errand::{Errand, Import, Imported, Simulation};
use crate::problem::Problem;
use crate::{App, State};

/// What errors and the audit log call a text that came in a request.
const NAME: &str = "an HTTP request";

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(policy, apply_policy))
        .routes(routes!(check_policy))
        .routes(routes!(preview_policy))
        .routes(routes!(simulate))
        .routes(routes!(import))
}

/// The text of a policy file.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Draft {
    pub(crate) text: String,
}

/// Of this text, or else of the policy in force. Also gives the revision of that one.
pub(crate) async fn resolve(
    app: &App,
    session: &mut Session,
    text: Option<String>,
) -> Result<(Result<Resolved, PolicyFault>, String), Problem> {
    let (stored, revision, nodes) = ask!(session, Request::Policy, Response::Policy { text, revision, nodes } => (text, revision, nodes));
    let document = Document::new("the policy", text.unwrap_or_else(|| in_force(stored)).as_bytes());
    let (turn, orders) = (Arc::clone(&app.checking).lock_owned().await, app.orders);
    let work = move || {
        (Resolved::new(document, &nodes.into_iter().map(node_spec).collect_vec(), orders), turn).0
    };
    Ok((
        tokio::task::spawn_blocking(work)
            .await
            .map_err(|it| Problem::unavailable(it.to_string()))?,
        revision,
    ))
}

pub(crate) async fn preview(session: &mut Session, text: String) -> Result<Preview, Problem> {
    let request =
        Request::ApplyPolicy { dry_run: true, name: NAME.to_owned(), text, replaces: None };
    Ok(ask!(session, request, Response::Preview(it) => it))
}

#[derive(Serialize, ToSchema)]
struct PolicyInForce {
    /// Differs whenever the text does.
    revision: String,
    #[serde(flatten)]
    resolved: Resolved,
}

/// Show the policy in force, with its limits in amounts.
#[utoipa::path(get, path = "/v1/policy", responses((status = 200, body = PolicyInForce)))]
async fn policy(app: State, mut session: Asker) -> Answer<PolicyInForce> {
    let (resolved, revision) = resolve(&app, &mut session, None).await?;
    Ok(Json(PolicyInForce {
        revision,
        resolved: resolved.map_err(|it| Problem::refused(it.rendered))?,
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPolicy {
    /// The text of a policy file.
    text: String,
    /// Refuse with 409 unless the policy in force has this revision.
    replaces: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Applied {
    warnings: Vec<String>,
}

/// Put a policy in force, whole or not at all. For administrators.
#[utoipa::path(put, path = "/v1/policy", request_body = NewPolicy, responses((status = 200, body = Applied)))]
async fn apply_policy(
    mut session: Asker,
    Body(NewPolicy { text, replaces }): Body<NewPolicy>,
) -> Answer<Applied> {
    let Document { name, text } = Document::new(NAME, text.as_bytes());
    let request = Request::ApplyPolicy { dry_run: false, name, text, replaces };
    Ok(Json(ask!(session, request, Response::Applied(warnings) => Applied { warnings })))
}

/// One of the two is null.
#[derive(Serialize, ToSchema)]
struct Checked {
    limits: Option<Resolved>,
    fault: Option<PolicyFault>,
}

/// Check a policy, and give its limits on this cluster or its first fault.
#[utoipa::path(post, path = "/v1/policy/check", request_body = Draft, responses((status = 200, body = Checked)))]
async fn check_policy(app: State, mut session: Asker, Body(draft): Body<Draft>) -> Answer<Checked> {
    Ok(Json(match resolve(&app, &mut session, Some(draft.text)).await?.0 {
        Ok(limits) => Checked { limits: Some(limits), fault: None },
        Err(fault) => Checked { limits: None, fault: Some(fault) },
    }))
}

/// Say whose due a policy would change, and what it would evict. For administrators.
#[utoipa::path(post, path = "/v1/policy/preview", request_body = Draft, responses((status = 200, body = Preview)))]
async fn preview_policy(mut session: Asker, Body(draft): Body<Draft>) -> Answer<Preview> {
    preview(&mut session, Document::new(NAME, draft.text.as_bytes()).text).await.map(Json)
}

/// Replay the server's jobs, a log or a scenario. The answer is that of `apportion simulate --json`.
#[utoipa::path(post, path = "/v1/simulations", request_body = Simulation, responses((status = 200, body = Object)))]
async fn simulate(
    app: State,
    session: Asker,
    Body(simulation): Body<Simulation>,
) -> Result<impl IntoResponse, Problem> {
    as_json(app.errands.run(&session, &Errand::Simulate { simulation, as_html: false }).await)
}

/// Turn another scheduler's configuration into a policy.
#[utoipa::path(post, path = "/v1/imports", request_body = Import, responses((status = 200, body = Imported)))]
async fn import(
    app: State,
    session: Asker,
    Body(import): Body<Import>,
) -> Result<impl IntoResponse, Problem> {
    as_json(app.errands.run(&session, &Errand::Import(import)).await)
}

fn as_json(printed: Result<String, Problem>) -> Result<impl IntoResponse, Problem> {
    printed.map(|it| ([(header::CONTENT_TYPE, "application/json")], it))
}
