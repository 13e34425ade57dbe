//! The nodes as a map, and one node.

use apportion_api::roster::{NodeState, NodeStatus};
use apportion_api::{Listing, Request, Response};
use apportion_engine::names;
use apportion_front::{node, shares};
use apportion_notation::quantity::show_number;
use apportion_server::Session;
use axum::extract::{Path, Query};
use axum::http::Uri;
use itertools::Itertools;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::parts::{self, Palette, card, link, pill};
use super::{Page, frame};
use crate::State;
use crate::asker::{Asker, ask};
use crate::problem::Problem;

const PAGE: usize = 300;
const MOST_JOBS: usize = 100;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    search: String,
    from: usize,
}

pub(super) async fn map(
    app: State,
    mut session: Asker,
    uri: Uri,
    Query(choice): Query<Choice>,
) -> Page {
    app.pages.get(&uri, make_map(&mut session, choice)).await
}

fn matches(node: &NodeStatus, word: &str) -> bool {
    let state = node.state.to_string();
    let texts = [&node.name, &state]
        .into_iter()
        .chain(&node.labels)
        .chain(&node.gpu_model)
        .chain(node.occupants.keys());
    texts.map(|it| it.to_lowercase()).any(|it| it.contains(word))
}

async fn make_map(session: &mut Session, Choice { search, from }: Choice) -> Page {
    let palette = Palette::new(&ask!(session, Request::Overview, Response::Overview(it) => *it));
    let all = ask!(session, Request::List(Listing::Nodes), Response::Nodes(rows) => rows);
    let words = search.to_lowercase();
    let mut nodes = all
        .iter()
        .filter(|node| words.split_whitespace().all(|it| matches(node, it)))
        .collect_vec();
    nodes.sort_by_cached_key(|it| node::natural(&it.name));
    let to = |search: &str, from| link("/nodes", Choice { search: search.to_owned(), from });
    let states =
        NodeState::ALL.map(|state| (state, all.iter().filter(|it| it.state == state).count()));
    Ok(frame(
        "Nodes",
        true,
        &html! {
            .heading {
                h1 { "Nodes" }
                p { @for (state, count) in states { @if count > 0 { a.count href=(to(&state.to_string(), 0)) { (count) " " (pill(state)) } } } }
            }
            form.filters action="/nodes" role="search" data-keep {
                input #search type="search" name="search" value=(search) aria-label="Search" placeholder="Name, label, state or user  ( / )";
            }
            (palette.legend())
            @if all.is_empty() { p.empty { "There are no nodes yet. " code { "apportion node invite" } " prints the command that adds one." } }
            @else if nodes.is_empty() { p.empty { "No node matches." } }
            .map { @for node in nodes.iter().skip(from).take(PAGE) {
                a.card.node.(node.state) href={ "/nodes/" (node.name) } title=(node::remarks(node)) {
                    h2 { span { (node.name) } @if node.state != NodeState::Up { (pill(node.state)) } }
                    (gauges(node, &palette))
                    p.faint { @if node.occupants.is_empty() { "no jobs" } @else { (node.occupants.keys().join(", ")) } }
                }
            } }
            .pager {
                @if from > 0 { a.button href=(to(&search, from.saturating_sub(PAGE))) { "Previous" } }
                @if nodes.len().saturating_sub(from) > PAGE { a.button rel="next" href=(to(&search, from + PAGE)) { "Next" } }
            }
        },
    ))
}

fn gauges(node: &NodeStatus, palette: &Palette) -> Markup {
    let part =
        |resource: &str, amount: f64| amount / node.capacity.get(resource).map_or(1.0, |it| it.0);
    html! { .gauges { @for (resource, label) in [(names::CPU, "CPU"), (names::MEMORY, "mem"), (names::GPU, "GPU")] {
        @if let Some(text) = node::use_of(node, resource) {
            span { (label) }
            @if resource == names::CPU {
                (palette.bar(node.occupants.iter().map(|(user, cpus)| (&**user, part(resource, cpus.0)))))
            } @else {
                (parts::bar([("queue".to_owned(), "booked".to_owned(), part(resource, node.used[resource].0))]))
            }
            span.figure title=(text) { @if resource == names::MEMORY { (format!("{:.0}%", 100.0 * part(resource, node.used[resource].0))) } @else { (text) } }
        }
    } } }
}

pub(super) async fn node(app: State, session: Asker, uri: Uri, Path(name): Path<String>) -> Page {
    app.pages.get(&uri, make_node(&mut session.as_onlooker(), &name)).await
}

async fn make_node(session: &mut Session, name: &str) -> Page {
    let palette = Palette::new(&ask!(session, Request::Overview, Response::Overview(it) => *it));
    let all = ask!(session, Request::List(Listing::Nodes), Response::Nodes(rows) => rows);
    let node = all
        .iter()
        .find(|it| it.name == name)
        .ok_or_else(|| Problem::not_found(format!("there is no node {name}")))?;
    let jobs = ask!(session, Request::Rows(node.jobs.iter().copied().take(MOST_JOBS).collect()), Response::Jobs { rows, .. } => rows);
    let occupants = node
        .occupants
        .iter()
        .map(|(user, cpus)| format!("{user} ({} CPUs)", show_number(cpus.0, 3)));
    let lines = [
        ("remarks", node::remarks(node)),
        ("offers", shares::show_numbers(&node.capacity)),
        ("occupants", occupants.format(", ").to_string()),
        ("GPU model", node.gpu_model.clone().unwrap_or_default()),
        ("labels", node.labels.iter().join(", ")),
        ("version", node.agent.iter().map(|it| &it.release).join("")),
        ("cannot enforce", node.agent.iter().flat_map(|it| &it.weaknesses).join("; ")),
    ];
    Ok(frame(
        name,
        true,
        &html! {
            .heading { h1 { (name) " " (pill(node.state)) } }
            .columns {
                (card("Details", &html! { dl { @for (label, value) in lines { @if !value.is_empty() { dt { (label) } dd { (value) } } } } }))
                (card("Booked", &gauges(node, &palette)))
            }
            (card("Jobs", &html! {
                @if jobs.is_empty() { p.empty { "None runs here." } } @else { (parts::job_table(&jobs)) }
                @if node.jobs.len() > MOST_JOBS { p { "And " (node.jobs.len() - MOST_JOBS) " more." } }
            }))
        },
    ))
}
