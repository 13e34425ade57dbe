//! The usage report.

use apportion_front::report::USUAL_GROUPING;
use axum::extract::Query;
use itertools::Itertools;
use maud::html;

use super::parts::link;
use super::{Page, frame};
use crate::api::report::{Choice, Format};
use crate::asker::Asker;

const MOST_ROWS: usize = 300;
const GROUPINGS: [&str; 7] =
    ["user", "queue", "month", "day", "month,user", "month,queue", USUAL_GROUPING];

pub(super) async fn page(mut session: Asker, Query(mut choice): Query<Choice>) -> Page {
    let by = choice.by.get_or_insert_with(|| GROUPINGS[0].to_owned()).clone();
    let report = choice.report(&mut session).await;
    let as_csv = link("/v1/report", Choice { format: Some(Format::Csv), ..choice.clone() });
    Ok(frame(
        "Report",
        false,
        &html! {
            .heading { h1 { "Report" } .actions { button data-download=(as_csv) data-name="usage.csv" { "Download CSV" } } }
            form.filters action="/report" data-keep {
                select name="by" aria-label="Rows" {
                    @for it in GROUPINGS.into_iter().chain([&*by]).unique() { option value=(it) selected[it == by] { "By " (it.replace(',', ", ")) } }
                }
                input name="from" value=[&choice.from] aria-label="From" placeholder="From, as 2030-03";
                input name="to" value=[&choice.to] aria-label="To" placeholder="To";
                input name="user" value=[&choice.user] aria-label="User" placeholder="User" autocapitalize="none";
                input name="queue" value=[&choice.queue] aria-label="Queue" placeholder="Queue" autocapitalize="none";
            }
            section.card.plots { @match report {
                Ok(report) => (report.html(MOST_ROWS)),
                Err(problem) => p.empty { (problem.error.message) },
            } }
        },
    ))
}
