//! The share tree, and its members' past.

use apportion_api::overview::{ShareHistory, Span};
use apportion_api::{Request, Response, ShareRow};
use apportion_front::shares;
use apportion_notation::quantity::{show_number, show_percent};
use apportion_plot::table;
use apportion_server::Session;
use axum::extract::Query;
use axum::http::Uri;
use itertools::Itertools;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::parts::{self, Palette, Past, card, key_of, link};
use super::{Page, frame};
use crate::State;
use crate::asker::{Asker, ask};

const MOST_ROWS: usize = 400;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    /// As [`key_of`] gives it; empty for the root.
    member: String,
    span: Span,
}

pub(super) async fn page(
    app: State,
    mut session: Asker,
    uri: Uri,
    Query(choice): Query<Choice>,
) -> Page {
    app.pages.get(&uri, make(&mut session, choice)).await
}

async fn make(session: &mut Session, Choice { member, span }: Choice) -> Page {
    let overview = ask!(session, Request::Overview, Response::Overview(it) => *it);
    let history = ask!(session, Request::ShareHistory(span), Response::ShareHistory(it) => it);
    let (palette, path) = (Palette::new(&overview), member.trim_end_matches('/'));
    let depth = path.matches('/').count();
    let all = shares::distinct(&overview.shares);
    let rows = match member.is_empty() {
        true => all.collect_vec(),
        false => {
            let mut from = all.skip_while(|it| key_of(it) != member);
            from.next()
                .into_iter()
                .chain(from.take_while(|it| it.path.matches('/').count() > depth))
                .collect()
        }
    };
    let to = |member: &str, span| link("/shares", Choice { member: member.to_owned(), span });
    let steps = member.split_inclusive('/').scan(0, |end, step| {
        *end += step.len();
        Some((step, &member[..*end]))
    });
    Ok(frame(
        "Shares",
        true,
        &html! {
            .heading {
                h1 { a href=(to("", span)) { "Shares" } @for (step, member) in steps { " " a href=(to(member, span)) { (step) } } }
                nav.choices aria-label="How far back" { @for it in Span::ALL {
                    a href=(to(&member, it)) aria-current=[(it == span).then_some("true")] { (format!("{it:?}")) }
                } }
            }
            (card("Now", &tree(&rows, &palette)))
            (card("Over time", &html! { .columns { (plots(&history, &member, &palette)) } }))
            @if !member.is_empty() { p { a href=(jobs_of(&member)) { "Its jobs" } } }
        },
    ))
}

fn jobs_of(member: &str) -> String {
    let (queue, user) = member.rsplit_once('/').unwrap_or(("", member));
    link("/jobs", [("queue", queue), ("user", user)])
}

fn plots(history: &ShareHistory, member: &str, palette: &Palette) -> Markup {
    let Some(past) = Past::new(history) else { return parts::no_past() };
    let own = history.members.iter().find(|it| it.path == member);
    let child = |path: &str| {
        path.strip_prefix(member)
            .is_some_and(|it| it.split_inclusive('/').count() == 1 && it.ends_with('/'))
    };
    let queues =
        history.members.iter().filter(|it| child(&it.path)).map(|it| &it.path).collect_vec();
    let resources = history.resources.iter().filter(|it| !it.0.contains(':')).enumerate();
    let resources =
        resources.map(|(colour, (name, held))| past.series(name, colour, held)).collect_vec();
    html! {
        @if let Some(it) = own {
            (past.lines("Held, against its due", &[past.series("held", 0, &it.held), past.series("due", 1, &it.due)]))
        } @else if !member.is_empty() { p.empty { "It has held nothing in this time." } }
        @if member.is_empty() || member.ends_with('/') {
            (past.stacks("queue", |it| Some((queues.iter().position(|&queue| *queue == it.path)?, &it.path[member.len()..]))))
            (past.users(member, palette))
        }
        @if member.is_empty() { (past.lines("Utilization of each resource", &resources)) }
    }
}

fn tree(rows: &[&ShareRow], palette: &Palette) -> Markup {
    let cells = |row: &&ShareRow| {
        let limit = |share: Option<f64>| share.map(show_percent).unwrap_or_default();
        let figures = [
            show_percent(row.held_share),
            show_percent(row.due_share),
            show_percent(row.usage),
            row.running.to_string(),
            row.waiting.to_string(),
            show_number(row.weight.0, 3),
            limit(Some(row.guarantee_share).filter(|&it| it > 0.0)),
            limit(row.max_share),
            shares::amounts(&row.held, &row.due),
        ];
        [parts::member(row), palette.share_bar(row)]
            .into_iter()
            .chain(figures.map(|it| html! { (it) }))
    };
    let headings = [
        "member",
        "share",
        ">held",
        ">due",
        ">past use",
        ">running",
        ">waiting",
        ">weight",
        ">guarantee",
        ">max",
        "held/due",
    ];
    let is_active = |row: &&&ShareRow| {
        rows.len() <= MOST_ROWS || (row.kind != "app" && row.running as u64 + row.waiting > 0)
    };
    let shown = rows.iter().filter(is_active).take(MOST_ROWS).collect_vec();
    html! {
        @if rows.is_empty() { p.empty { "Nobody here has a job, or any recent use." } } @else {
            .tree { (table(&headings, shown.iter().copied().map(cells))) }
            (parts::share_legend())
            @if shown.len() < rows.len() { p { (rows.len() - shown.len()) " more are not shown. Choose a queue or a user to see all of it." } }
            p.faint { "A due is what a member would hold if the cluster were divided perfectly fairly among those who want it now." }
        }
    }
}
