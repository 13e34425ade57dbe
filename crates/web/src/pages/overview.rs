//! The page for a wall.

use apportion_api::overview::{Overview, Span};
use apportion_api::{Arrays, JobFilter, JobRow, Request, Response, ShareRow, State};
use apportion_engine::names;
use apportion_front::{shares, time};
use apportion_notation::quantity::show_percent;
use apportion_plot::table;
use apportion_server::Session;
use axum::http::Uri;
use itertools::Itertools;
use maud::{Markup, html};

use super::parts::{self, Palette, Past, card, job_link};
use super::{Page, frame};
use crate::asker::{Asker, ask};
use crate::problem::Problem;

const MOST_MEMBERS: usize = 14;
const MOST_JOBS: usize = 5;
/// The oldest may be held, so more and more are looked at.
const JOBS_LOOKED_AT: [u32; 4] = [10, 200, 2000, 2000];

pub(super) async fn page(app: crate::State, mut session: Asker, uri: Uri) -> Page {
    app.pages.get(&uri, make(&mut session)).await
}

async fn make(session: &mut Session) -> Page {
    let overview = ask!(session, Request::Overview, Response::Overview(it) => *it);
    let history =
        ask!(session, Request::ShareHistory(Span::Hour), Response::ShareHistory(it) => it);
    // The page is shared, so it may show only what everyone sees.
    let waiting = longest_waiting(&mut session.as_onlooker(), overview.waiting).await?;
    let palette = Palette::new(&overview);
    let past = Past::new(&history).map(|it| it.users("", &palette));
    Ok(frame(
        "Overview",
        true,
        &html! {
            h1.unseen { "Overview" }
            @if let Some(cause) = &overview.standstill { p.banner { "Nothing starts: " (cause) "." } }
            @if overview.nodes.is_empty() {
                p.banner { "There are no nodes yet. " code { "apportion node invite" } " prints the command that adds one." }
            }
            .tiles { (resources(&overview, &palette)) (counts(&overview)) }
            .columns {
                .column {
                (card("Who holds what, against their due", &holders(&overview.shares, &palette)))
                (card("Waiting longest", &waits(&waiting, overview.waiting)))
            }
            .column {
                (card("Lately", &past.unwrap_or_else(parts::no_past)))
                (card("Recent evictions", &evictions(&overview)))
            }
            }
        },
    ))
}

/// Of the `count` jobs that wait for room or for a limit.
async fn longest_waiting(session: &mut Session, count: u64) -> Result<Vec<JobRow>, Problem> {
    let filter =
        JobFilter { states: vec![State::Pending], arrays: Arrays::Whole, ..JobFilter::default() };
    let (mut found, mut from) = (Vec::<JobRow>::new(), Some(0));
    for most in JOBS_LOOKED_AT {
        let jobs: u64 = found.iter().map(|it| it.tasks.map_or(1, |it| it.pending)).sum();
        if from.is_none() || jobs >= count || found.len() >= MOST_JOBS {
            break;
        }
        let request = Request::Jobs { filter: filter.clone(), from, most };
        let (rows, next) = ask!(session, request, Response::Jobs { rows, next } => (rows, next));
        found.extend(
            rows.into_iter()
                .filter(|it| !matches!(it.wait.as_deref(), Some("held" | "dependency" | "begin"))),
        );
        from = next;
    }
    found.truncate(MOST_JOBS);
    Ok(found)
}

fn resources(overview: &Overview, palette: &Palette) -> Markup {
    html! { @for (resource, held, whole) in shares::utilization(overview) {
        @let users = overview.shares.iter().filter(|it| it.kind == "user");
        section.card {
            h2 { @match resource { names::CPU => "CPUs", names::GPU => "GPUs", names::MEMORY => "Memory", other => (other) } }
            p.big { (show_percent(held / whole.max(f64::MIN_POSITIVE))) }
            (palette.bar(users.filter_map(|it| Some((shares::name(it), it.held.get(resource)?.0 / whole)))))
            p.faint {
                (shares::amount(resource, held)) " of " (shares::amount(resource, whole))
                @if resource == names::GPU && overview.unused_gpus > 0 { ", " (overview.unused_gpus) " unused" }
            }
        }
    } }
}

fn counts(Overview { running, waiting, mean_wait_s, max_wait_s, nodes, .. }: &Overview) -> Markup {
    let working: u64 = ["up", "login"].iter().filter_map(|it| nodes.get(*it)).sum();
    let ailing = nodes.iter().filter(|(state, _)| !["up", "login"].contains(&state.as_str()));
    let ailing = ailing.map(|(state, count)| format!("{count} {state}")).join(", ");
    html! {
        a.card href="/jobs" { h2 { "Jobs running" } p.big { (running) } p.faint { (waiting) " waiting" } }
        a.card href="/report" {
            h2 { "Mean wait today" }
            p.big { (mean_wait_s.map_or("–".to_owned(), time::length)) }
            p.faint { @match *max_wait_s {
                Some(longest) => { "longest " (time::length(longest)) }
                None => "nothing has started",
            } }
        }
        a.card href="/nodes" {
            h2 { "Nodes up" }
            p.big { (working) small { " of " (nodes.values().sum::<u64>()) } }
            @if ailing.is_empty() { p.faint { "none is ailing" } } @else { p.ailing { (ailing) } }
        }
    }
}

/// The largest queues and users, in the order of the tree.
fn holders(rows: &[ShareRow], palette: &Palette) -> Markup {
    let size = |row: &ShareRow| row.held_share.max(row.due_share);
    let active = rows
        .iter()
        .enumerate()
        .filter(|(_, it)| it.kind != "app" && (size(it) > 0.0 || it.waiting > 0))
        .collect_vec();
    let largest = active
        .iter()
        .k_largest_by(MOST_MEMBERS, |a, b| size(a.1).total_cmp(&size(b.1)).then(b.0.cmp(&a.0)));
    let cells = |&(_, row): &(usize, &ShareRow)| {
        let figures =
            [show_percent(row.held_share), show_percent(row.due_share), row.waiting.to_string()];
        [parts::member(row), palette.share_bar(row)]
            .into_iter()
            .chain(figures.map(|it| html! { (it) }))
    };
    html! {
        @if active.is_empty() {
            p.empty { "Nobody has a job. Try " code { "apportion submit -- sleep 60" } }
        } @else {
            .tree { (table(&["member", "share", ">held", ">due", ">waiting"], largest.sorted_by_key(|it| it.0).map(cells))) }
            (parts::share_legend())
            @if active.len() > MOST_MEMBERS { p { a href="/shares" { (active.len() - MOST_MEMBERS) " smaller ones" } } }
        }
    }
}

fn waits(rows: &[JobRow], count: u64) -> Markup {
    let cells = |row: &JobRow| {
        let reason = row.reason.clone().or(row.tasks.map(apportion_front::job::progress));
        [
            job_link(row.id),
            html! { (row.user) },
            html! { (parts::since(row.submitted, None)) },
            html! { span.remark { (reason.unwrap_or_default()) } },
        ]
    };
    html! {
        @if count == 0 { p.empty { "No job is waiting for room." } }
        @else if rows.is_empty() { p.empty { a href="/jobs?state=pending" { "See the jobs that wait" } } }
        @else { (table(&[">job", "user", ">for", "why"], rows.iter().map(cells))) }
    }
}

fn evictions(overview: &Overview) -> Markup {
    let rows = overview.evictions.iter().take(MOST_JOBS).map(|it| {
        [
            job_link(it.job),
            html! { (it.user) },
            parts::ago(it.at),
            html! { (time::length(it.ran_s)) },
            job_link(it.claimant),
        ]
    });
    html! {
        @if overview.evictions.is_empty() {
            p.empty { "No job has had to give back borrowed share. One that does runs again later." }
        } @else {
            (table(&[">job", "user", ">when", ">had run", ">made way for"], rows))
        }
    }
}
