//! The dashboard. A browser first gets the [`shell`], which has no data. Its script then asks for
//! each page with the token that it holds, and lays the answer over what is shown.

mod job;
mod jobs;
mod nodes;
mod overview;
mod parts;
mod policy;
mod report;
mod shares;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::Uri;
use axum::routing::{get, post};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::App;
use crate::problem::Problem;

const SCRIPT: &str = include_str!("dashboard.js");
const STYLE: &str = include_str!("dashboard.css");
const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 8 8'%3E\
    %3Cpath fill='%234269d0' d='M0 0h4v8H0z'/%3E%3Cpath fill='%23e89b17' d='M4 0h4v4H4z'/%3E\
    %3Cpath fill='%233ca951' d='M4 4h4v4H4z'/%3E%3C/svg%3E";
const SECTIONS: [(&str, &str); 6] = [
    ("/", "Overview"),
    ("/shares", "Shares"),
    ("/jobs", "Jobs"),
    ("/nodes", "Nodes"),
    ("/report", "Report"),
    ("/policy", "Policy"),
];
const CACHE_LIFE: Duration = Duration::from_secs(1);
const MOST_CACHED: usize = 100;

type Page = Result<Markup, Problem>;

pub(crate) fn router() -> Router<Arc<App>> {
    Router::new()
        .route("/", get(overview::page))
        .route("/shares", get(shares::page))
        .route("/jobs", get(jobs::page))
        .route("/jobs/{id}", get(job::page))
        .route("/jobs/{id}/why", get(job::why))
        .route("/nodes", get(nodes::map))
        .route("/nodes/{name}", get(nodes::node))
        .route("/report", get(report::page))
        .route("/policy", get(policy::page))
        .route("/policy/check", post(policy::check))
        .route("/policy/replay", post(policy::replay))
}

/// Only our own script runs, and nothing is loaded from anywhere.
pub(crate) fn security_policy() -> &'static str {
    static POLICY: LazyLock<String> = LazyLock::new(|| {
        let digest = BASE64_STANDARD.encode(apportion_trust::digest(SCRIPT.as_bytes()));
        format!(
            "default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; \
             connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
    });
    &POLICY
}

pub(crate) fn shell() -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { "Apportion" }
            link rel="icon" href=(ICON);
            style { (PreEscaped(apportion_plot::STYLE)) (PreEscaped(STYLE)) }
            body {
                a.skip href="#page" { "Skip to the page" }
                header {
                    a.brand href="/" { img src=(ICON) alt=""; "Apportion" }
                    nav aria-label="Sections" { @for (path, name) in SECTIONS { a href=(path) { (name) } } }
                    .account {
                        span #user {}
                        button #theme type="button" aria-label="Switch between light and dark" { "◐" }
                        button #sign-out type="button" { "Sign out" }
                    }
                }
                p #contact .banner role="status" {}
                p #notice .banner role="alert" {}
                div #page tabindex="-1" {}
                section #sign-in .card hidden {
                    h1 { "Sign in" }
                    p { "Run this on a machine of the cluster, and open the link that it prints:" }
                    pre { "apportion web" }
                    p.faint { "That is needed again after the server restarts. For a display that stays signed in, add " code { "--wall" } "." }
                }
                noscript { p.banner { "The dashboard needs JavaScript. `apportion top` shows the same in a terminal." } }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    }
}

/// `is_live` pages are asked for again every few seconds.
fn frame(title: &str, is_live: bool, body: &Markup) -> Markup {
    html! { main data-title=(title) data-live[is_live] { (body) } }
}

/// Pages that are the same for everyone, so that many screens cost what one does.
#[derive(Default)]
pub(crate) struct Cache(Mutex<BTreeMap<String, (Instant, Markup)>>);

impl Cache {
    async fn get(&self, uri: &Uri, make: impl Future<Output = Page>) -> Page {
        let (key, pages) = (uri.to_string(), || self.0.lock().expect("a panic ends the process"));
        let cached = pages().get(&key).filter(|it| it.0 > Instant::now()).map(|it| it.1.clone());
        if let Some(page) = cached {
            return Ok(page);
        }
        let page = make.await?;
        let mut pages = pages();
        pages.retain(|_, it| it.0 > Instant::now());
        if pages.len() < MOST_CACHED {
            pages.insert(key, (Instant::now() + CACHE_LIFE, page.clone()));
        }
        Ok(page)
    }
}
