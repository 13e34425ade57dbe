//! Jobs, searched and paged, newest first.

use apportion_api::{Arrays, JobFilter, Request, Response};
use axum::extract::Query;
use maud::html;
use serde::{Deserialize, Serialize};

use super::parts::{job_table, link};
use super::{Page, frame};
use crate::api::StateChoice;
use crate::asker::{Asker, ask};

const PAGE: u32 = 50;
const STATES: [(StateChoice, &str, &str); 7] = [
    (StateChoice::All, "all", "Any state"),
    (StateChoice::Active, "active", "Waiting or running"),
    (StateChoice::Pending, "pending", "Waiting"),
    (StateChoice::Running, "running", "Running"),
    (StateChoice::Succeeded, "succeeded", "Succeeded"),
    (StateChoice::Failed, "failed", "Failed"),
    (StateChoice::Cancelled, "cancelled", "Cancelled"),
];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    search: String,
    user: String,
    queue: String,
    state: Option<StateChoice>,
    array: Option<u64>,
    from: Option<u64>,
    /// How many rows the page already has, from looks that were cut short.
    found: Option<u32>,
}

pub(super) async fn page(mut session: Asker, Query(choice): Query<Choice>) -> Page {
    let stated = |text: &str| Some(text.trim().to_owned()).filter(|it| !it.is_empty());
    let (state, found) =
        (choice.state.unwrap_or(StateChoice::All), choice.found.unwrap_or(0).min(PAGE - 1));
    let filter = JobFilter {
        states: state.states(),
        user: stated(&choice.user),
        queue: stated(&choice.queue),
        search: stated(&choice.search),
        alive_since_ms: None,
        id: choice.array,
        arrays: Arrays::Whole,
        newest_first: choice.array.is_none(),
    };
    let is_filtered = state != StateChoice::All
        || [&filter.user, &filter.queue, &filter.search].iter().any(|it| it.is_some());
    let request = Request::Jobs { filter, from: choice.from, most: PAGE - found };
    let (mut rows, next) = ask!(session, request, Response::Jobs { rows, next } => (rows, next));
    let found = found + rows.len() as u32;
    if let (Ok(id), None) = (choice.search.trim().parse(), choice.from)
        && let Ok(Response::Job(detail)) = session.answer(Request::Show(id)).await
    {
        rows.retain(|it| it.id != id);
        rows.insert(0, detail.row);
    }
    let to = |from, found| link("/jobs", Choice { from, found, ..choice.clone() });
    let title = choice.array.map_or("Jobs".to_owned(), |id| format!("Tasks of array {id}"));
    let (first, further) =
        if choice.array.is_some() { ("First", "Next") } else { ("Newest", "Older") };
    Ok(frame(
        &title,
        true,
        &html! {
            .heading { h1 { (title) } }
            form.filters action="/jobs" role="search" data-keep {
                @if let Some(id) = choice.array { input type="hidden" name="array" value=(id); } @else {
                    input #search type="search" name="search" value=(choice.search) aria-label="Search" placeholder="Name, app or id  ( / )";
                    input name="user" value=(choice.user) aria-label="User" placeholder="User" list="me" autocapitalize="none";
                    datalist #me { option value=(session.user()) {} }
                    input name="queue" value=(choice.queue) aria-label="Queue" placeholder="Queue" autocapitalize="none";
                }
                select name="state" aria-label="State" {
                    @for (it, value, label) in STATES { option value=(value) selected[it == state] { (label) } }
                }
            }
            section.card {
                (job_table(&rows))
                .pager {
                    @if found == 0 && rows.is_empty() && next.is_none() { p.empty {
                        @if is_filtered || choice.from.is_some() { "No job matches." }
                        @else { "There are no jobs yet. Try " code { "apportion run -- echo hello" } }
                    } }
                    @if let Some(next) = next {
                        @if found < PAGE { a data-further href=(to(Some(next), Some(found))) { "Look further" } }
                        @else { a.button rel="next" href=(to(Some(next), None)) { (further) } }
                    }
                }
            }
            @if choice.from.is_some() { p { a href=(to(None, None)) { (first) } } }
        },
    ))
}
