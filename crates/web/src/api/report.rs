//! Usage reports.

use apportion_api::report::{ReportQuery, ReportRow};
use apportion_api::{Request, Response};
use apportion_front::report::{self, Report};
use apportion_server::Session;
use axum::Json;
use axum::extract::Query;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Routes, quantity};
use crate::asker::{Asker, ask};
use crate::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(usage_report))
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    Json,
    Csv,
    Html,
}

#[derive(Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub(crate) struct Choice {
    /// A row for each of these: any of month, day, queue and user, joined by commas.
    #[param(default = "month,queue,user")]
    pub(crate) by: Option<String>,
    /// From the start of this year, month or day, such as 2030-03.
    pub(crate) from: Option<String>,
    /// To the end of this one.
    pub(crate) to: Option<String>,
    /// Only this user's work.
    pub(crate) user: Option<String>,
    /// Only that in this queue, or beneath it.
    pub(crate) queue: Option<String>,
    /// By default JSON.
    #[param(inline)]
    pub(crate) format: Option<Format>,
}

impl Choice {
    /// A form sends the fields that were left empty too.
    fn query(&self) -> Result<ReportQuery, Problem> {
        let stated = |text: &Option<String>| text.clone().filter(|it| !it.is_empty());
        let query = ReportQuery {
            by: quantity::read(
                "by",
                self.by.as_deref().unwrap_or(report::USUAL_GROUPING),
                report::grouping,
            )?,
            from: stated(&self.from)
                .map(|it| quantity::read("from", &it, report::first_day))
                .transpose()?,
            to: stated(&self.to)
                .map(|it| quantity::read("to", &it, report::last_day))
                .transpose()?,
            user: stated(&self.user),
            queue: stated(&self.queue),
        };
        report::check(&query).map(|()| query).map_err(Problem::refused)
    }

    pub(crate) async fn report(&self, session: &mut Session) -> Result<Report, Problem> {
        let query = self.query()?;
        Ok(
            ask!(session, Request::Report(query.clone()), Response::Report(rows, total) => Report::new(&query, rows, *total)),
        )
    }
}

/// Report resource-hours, waits and efficiency.
#[utoipa::path(get, path = "/v1/report", params(Choice), responses((
    status = 200, content((Vec<ReportRow> = "application/json"), (String = "text/csv"), (String = "text/html"))
)))]
async fn usage_report(
    mut session: Asker,
    Query(choice): Query<Choice>,
) -> Result<axum::response::Response, Problem> {
    Ok(match choice.format.unwrap_or(Format::Json) {
        Format::Json => {
            Json(ask!(session, Request::Report(choice.query()?), Response::Report(rows, _) => rows))
                .into_response()
        }
        Format::Csv => (
            [(header::CONTENT_TYPE, "text/csv; charset=utf-8")],
            choice.report(&mut session).await?.csv(),
        )
            .into_response(),
        Format::Html => Html(choice.report(&mut session).await?.page()).into_response(),
    })
}
