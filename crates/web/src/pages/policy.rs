//! The policy; and for administrators, what another would do.

use apportion_api::administration::{AuditRow, Preview};
use apportion_api::{Listing, Request, Response};
use apportion_front::policy::{Resolved, in_force};
use apportion_front::shares::show_numbers;
use apportion_front::time;
use apportion_plot::table;
use maud::{Markup, PreEscaped, html};

use super::parts::{card, job_link};
use super::{Page, frame};
use crate::State;
use crate::api::policy::{Draft, preview, resolve};
use crate::asker::{Asker, Body, ask};
use crate::errand::{Errand, Simulation};

const ACTS_SHOWN: u32 = 20;
const MOST_ROWS: usize = 200;
const PASTS: [(&str, &str); 3] =
    [("1d", "the last day"), ("7d", "the last week"), ("30d", "the last month")];

pub(super) async fn page(app: State, mut session: Asker) -> Page {
    let (text, revision) = ask!(session, Request::Policy, Response::Policy { text, revision, .. } => (in_force(text), revision));
    let acts = ask!(session, Request::List(Listing::Audit { most: ACTS_SHOWN, before: None }), Response::Audit(rows) => rows);
    let body = match session.is_admin().await {
        true => editor(&text, &revision),
        false => {
            let resolved = resolve(&app, &mut session, None).await?.0;
            html! { .columns {
                (card("In force", &html! { pre.scroll tabindex="0" { (text) } p.faint { "Administrators can try changes here." } }))
                @if let Ok(resolved) = resolved { (card("What it comes to", &limits(&resolved))) }
            } }
        }
    };
    Ok(frame(
        "Policy",
        false,
        &html! { .heading { h1 { "Policy" } } (body) (card("What administrators have done", &audit(&acts))) },
    ))
}

fn editor(text: &str, revision: &str) -> Markup {
    html! { div data-editor=(revision) data-keep=(revision) {
        section #overtaken .card hidden {
            p.banner { "The policy has been changed since your edit began. This is now in force:" }
            pre.scroll tabindex="0" { (text) }
            button #overrule { "My edit takes that into account" }
        }
        .columns {
            (card("What if", &html! {
                // A parser drops one line end at the start of a textarea.
                .editor { pre aria-hidden="true" {} textarea aria-label="The policy" spellcheck="false" autocapitalize="none" wrap="off" { "\n" (text) } }
                .actions {
                    button #replay { "Replay" }
                    select #past aria-label="How much history" { @for (value, label) in PASTS { option value=(value) selected[value == "7d"] { (label) } } }
                    button #discard { "Discard edits" }
                    button #apply .primary { "Apply" }
                }
                p.faint { "Nothing changes until you apply it." }
            }))
            (card("What it would do now", &html! { div #verdict aria-live="polite" {} }))
        }
        section #replayed .card.plots hidden {}
    } }
}

fn limits(resolved: &Resolved) -> Markup {
    html! {
        @for warning in &resolved.warnings { p.banner { (warning) } }
        @if resolved.queues.is_empty() { p { "It has no queues, so users share the cluster directly." } } @else {
            .wrapped { (table(&["queue", ">weight", "guarantee", "maximum", "members"], resolved.queue_cells().take(MOST_ROWS))) }
        }
    }
}

fn audit(acts: &[AuditRow]) -> Markup {
    let rows = acts.iter().rev().map(|it| {
        [html! { (time::show(it.at)) }, html! { (it.user) }, html! { span.remark { (it.action) } }]
    });
    html! { @if acts.is_empty() { p.empty { "Nothing yet." } } @else { (table(&["when", "who", "what"], rows)) } }
}

pub(super) async fn check(
    app: State,
    mut session: Asker,
    Body(Draft { text }): Body<Draft>,
) -> Page {
    let mut resolved = match resolve(&app, &mut session, Some(text)).await?.0 {
        Ok(resolved) => resolved,
        Err(fault) => {
            return Ok(
                html! { pre.fault.scroll data-line=[fault.line] data-message=(fault.message) { (fault.rendered) } },
            );
        }
    };
    let Preview { warnings, dues, evictions } =
        preview(&mut session, resolved.text.clone()).await?;
    let others: Vec<_> =
        warnings.into_iter().filter(|it| !resolved.warnings.contains(it)).collect();
    resolved.warnings.extend(others);
    let due_rows = dues
        .iter()
        .take(MOST_ROWS)
        .map(|it| [it.path.clone(), show_numbers(&it.before), show_numbers(&it.after)]);
    let eviction_rows = evictions.iter().take(MOST_ROWS).map(|it| {
        let remark = html! { @if it.anyway { "also under the policy in force" } };
        [
            job_link(it.job),
            html! { (it.user) },
            job_link(it.claimant),
            html! { (it.claimant_user) },
            remark,
        ]
    });
    Ok(html! {
        p.valid { "It is valid." }
        (limits(&resolved))
        @if dues.is_empty() { p { "Nobody's due would change." } } @else { .wrapped { (table(&["member", "due now", "due then"], due_rows)) } }
        @if evictions.is_empty() { p { "No job would be evicted." } } @else { (table(&[">evicted", "of", ">for job", "of", "remarks"], eviction_rows)) }
    })
}

pub(super) async fn replay(app: State, session: Asker, Body(simulation): Body<Simulation>) -> Page {
    // It is made by our own templates, in the errand's process.
    let report = PreEscaped(
        app.errands.run(&session, &Errand::Simulate { simulation, as_html: true }).await?,
    );
    Ok(html! { h2 { "Replay of the jobs that have ended" } (report) })
}
