//! One job or array.

use apportion_api::{Consumption, JobDetail, Request, Response, State};
use apportion_front::{job, time, why};
use apportion_plot::table;
use axum::extract::Path;
use itertools::Itertools;
use maud::{Markup, html};

use super::parts::{self, card, link, pill};
use super::{Page, frame};
use crate::asker::{Asker, ask};

/// The heading has these.
const IN_HEADING: [&str; 4] = ["job", "array", "name", "state"];
const MOST_NODES: usize = 8;

pub(super) async fn page(mut session: Asker, Path(id): Path<u64>) -> Page {
    let detail = ask!(session, Request::Show(id), Response::Job(it) => *it);
    let (row, may_control) = (&detail.row, session.may_control(id).await);
    let live = match row.state {
        State::Running => ask!(session, Request::Consumption(id), Response::Consumption(it) => it),
        _ => None,
    };
    let waits = row.waits();
    let title = format!("{} {id}", if row.tasks.is_some() { "Array" } else { "Job" });
    let action = |verb: &str| format!("/v1/jobs/{id}/{verb}");
    // It is costly, so it is asked for apart: seldom, and when the kind of wait changes.
    let kind_of_wait = row.wait.as_deref().unwrap_or_default();
    let (is_held, is_array) = (kind_of_wait == "held", row.tasks.is_some());
    Ok(frame(
        &title,
        !row.state.has_ended(),
        &html! {
            .heading {
                h1 { (title) " " span.faint { (job::name(row)) } " " (pill(row.state)) }
                .actions { @if may_control && !row.state.has_ended() {
                    @if waits && (is_array || !is_held) { button data-post=(action("hold")) { "Hold" } }
                @if waits && (is_array || is_held) { button data-post=(action("release")) { "Release" } }
                    button.danger data-post=(action("cancel")) data-confirm={ "Cancel " (title.to_lowercase()) "?" } { "Cancel" }
                } }
            }
            .columns {
                (card("Details", &details(&detail)))
                @if waits {
                    (card("Why it waits", &html! { div data-keep=(kind_of_wait) data-part={ "/jobs/" (id) "/why" } { p.faint { "Working it out…" } } }))
                }
            }
            @if let Some(tasks) = row.tasks {
                (card("Tasks", &html! { (parts::progress(tasks)) p { a href=(link("/jobs", [("array", id)])) { (job::progress(tasks)) } } }))
            } @else {
                (card("Attempts", &attempts(&detail, live)))
                (card("Log", &log(&detail)))
            }
        },
    ))
}

fn details(detail: &JobDetail) -> Markup {
    let lines = job::lines(detail).into_iter().filter(|it| !IN_HEADING.contains(&it.0));
    html! { dl { @for (label, value) in lines { @if let Some(value) = value {
        dt { (label) }
        dd { @match (label, detail.row.array) {
            ("task", Some(array)) => a href={ "/jobs/" (array) } { (value) },
            ("command" | "directory" | "output", _) => code { (value) },
            _ => (value),
        } }
    } } } }
}

fn attempts(detail: &JobDetail, live: Option<Consumption>) -> Markup {
    let rows = detail.history.iter().zip(1..).map(|(attempt, number)| {
        [
            html! { (number) },
            html! { (time::show(attempt.started)) },
            html! { (parts::since(attempt.started, attempt.ended)) },
            html! { @for node in attempt.nodes.iter().take(MOST_NODES) { a href={ "/nodes/" (node) } { (node) } " " }
                @if attempt.nodes.len() > MOST_NODES { "and " (attempt.nodes.len() - MOST_NODES) " more" } },
            html! { span.remark { (job::used(&detail.row, attempt, live).iter().join(", ")) } },
            html! { span.remark { (attempt.outcome.as_deref().unwrap_or("running")) } },
        ]
    });
    html! {
        @if detail.history.is_empty() { p.empty { "It has not started." } }
        @else { (table(&[">attempt", "started", ">ran", "on", "used", "outcome"], rows)) }
    }
}

fn log(JobDetail { row, private, submitter, kubernetes, .. }: &JobDetail) -> Markup {
    let address = format!("/v1/jobs/{}/log", row.id);
    html! {
        @if *kubernetes { p.empty { "It is a pod, so " code { "kubectl logs" } " has it." } }
        @else if private.is_none() { p.empty { "Only " (submitter) " and administrators may read it." } }
        @else if row.attempts == 0 { p.empty { "There is none until the job starts." } }
        @else {
            pre.log tabindex="0" aria-label="The end of the log" data-keep=(row.attempts) data-log=(address) {}
            p { button data-download=(address) data-name={ "apportion-" (row.id) ".out" } { "Download all of it" } }
        }
    }
}

pub(super) async fn why(mut session: Asker, Path(id): Path<u64>) -> Page {
    let answer = why::of_job(id, &ask!(session, Request::Why(id), Response::Why(it) => *it));
    Ok(html! {
        p { (answer.headline) }
        dl { @for (label, lines) in answer.sections.iter().filter(|it| !it.1.is_empty()) {
            dt { (label) }
            dd { @for line in lines { div { @if line.starts_with(' ') { code { (line.trim()) } } @else { (line) } } } }
        } }
    })
}
