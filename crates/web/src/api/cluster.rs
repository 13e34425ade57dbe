//! The cluster's listings, which everyone sees.

use apportion_api::administration::{AuditRow, MaintenanceRow, SetAsideRow, UsageRow};
use apportion_api::overview::{Overview, ShareHistory, Span};
use apportion_api::roster::{Diagnosis, NodeStatus};
use apportion_api::{Listing, Request, Response, ShareRow};
use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use crate::asker::{Answer, Asker, ask};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(overview))
        .routes(routes!(shares))
        .routes(routes!(share_history))
        .routes(routes!(usage))
        .routes(routes!(nodes))
        .routes(routes!(set_aside))
        .routes(routes!(maintenance))
        .routes(routes!(audit))
        .routes(routes!(doctor))
}

/// Show the cluster at a glance, as it was a moment ago.
#[utoipa::path(get, path = "/v1/overview", responses((status = 200, body = Overview)))]
async fn overview(mut session: Asker) -> Answer<Overview> {
    Ok(Json(ask!(session, Request::Overview, Response::Overview(it) => *it)))
}

/// List the share tree, each member before its children.
#[utoipa::path(get, path = "/v1/shares", params(Paging), responses((status = 200, body = Page<ShareRow>)))]
async fn shares(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<ShareRow>> {
    paging.cut(ask!(session, Request::Shares, Response::Shares(rows) => rows)).map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Past {
    /// By default an hour.
    #[param(inline)]
    span: Option<Span>,
}

/// Show each queue's and user's share over time.
#[utoipa::path(get, path = "/v1/shares/history", params(Past), responses((status = 200, body = ShareHistory)))]
async fn share_history(
    mut session: Asker,
    Query(Past { span }): Query<Past>,
) -> Answer<ShareHistory> {
    Ok(Json(
        ask!(session, Request::ShareHistory(span.unwrap_or_default()), Response::ShareHistory(it) => it),
    ))
}

/// List everyone's past usage and priorities.
#[utoipa::path(get, path = "/v1/usage", params(Paging), responses((status = 200, body = Page<UsageRow>)))]
async fn usage(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<UsageRow>> {
    paging
        .cut(ask!(session, Request::List(Listing::Usage), Response::Usage(rows) => rows))
        .map(Json)
}

/// List the nodes, and why any takes no jobs.
#[utoipa::path(get, path = "/v1/nodes", params(Paging), responses((status = 200, body = Page<NodeStatus>)))]
async fn nodes(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<NodeStatus>> {
    paging
        .cut(ask!(session, Request::List(Listing::Nodes), Response::Nodes(rows) => rows))
        .map(Json)
}

/// List what is kept for queues.
#[utoipa::path(get, path = "/v1/set-aside", params(Paging), responses((status = 200, body = Page<SetAsideRow>)))]
async fn set_aside(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<SetAsideRow>> {
    paging
        .cut(ask!(session, Request::List(Listing::SetAside), Response::SetAside(rows) => rows))
        .map(Json)
}

/// List maintenance that is planned or under way.
#[utoipa::path(get, path = "/v1/maintenance", params(Paging), responses((status = 200, body = Page<MaintenanceRow>)))]
async fn maintenance(
    mut session: Asker,
    Query(paging): Query<Paging>,
) -> Answer<Page<MaintenanceRow>> {
    paging
        .cut(
            ask!(session, Request::List(Listing::Maintenance), Response::Maintenance(rows) => rows),
        )
        .map(Json)
}

/// List what administrators have done, newest first.
#[utoipa::path(get, path = "/v1/audit", params(Paging), responses((status = 200, body = Page<AuditRow>)))]
async fn audit(mut session: Asker, Query(paging): Query<Paging>) -> Answer<Page<AuditRow>> {
    let (most, before) = (paging.limit()?, paging.cursor);
    let mut items = ask!(session, Request::List(Listing::Audit { most, before }), Response::Audit(rows) => rows);
    items.reverse();
    let next = items.last().filter(|_| items.len() == most as usize).map(|it| it.id);
    Ok(Json(Page { items, next }))
}

/// Check the cluster's clocks, cgroups, uids, certificates and store.
#[utoipa::path(post, path = "/v1/diagnoses", responses((status = 200, body = Vec<Diagnosis>)))]
async fn doctor(mut session: Asker) -> Answer<Vec<Diagnosis>> {
    Ok(Json(ask!(session, Request::Diagnose, Response::Diagnoses(found) => found)))
}
