//! What several pages show.

use std::collections::BTreeMap;

use apportion_api::overview::{MemberHistory, Overview, ShareHistory};
use apportion_api::{JobRow, Progress, ShareRow, State};
use apportion_front::{job, shares, time};
use apportion_notation::quantity::{show_number, show_percent};
use apportion_plot::{COLOURS, Extent, Plot, Series, Unit, class, table};
use itertools::Itertools;
use maud::{Markup, html};
use serde::Serialize;

const GREY: usize = COLOURS - 1;
/// A young server's plots start when it did, but cover at least this many periods.
const LEAST_PERIODS: usize = 10;

/// A path with a query.
pub(super) fn link(path: &str, query: impl Serialize) -> String {
    format!("{path}?{}", serde_urlencoded::to_string(query).expect("its fields are plain"))
}

pub(super) fn card(title: &str, body: &Markup) -> Markup {
    html! { section.card { h2 { (title) } (body) } }
}

pub(super) fn pill(state: impl ToString) -> Markup {
    let state = state.to_string();
    html! { span.pill.(state) { (state) } }
}

pub(super) fn job_link(id: u64) -> Markup {
    html! {
        @if id < apportion_api::FIRST_UNIT {
            a href={ "/jobs/" (id) } { (id) }
        } @else {
            (apportion_api::claimant_name(id))
        }
    }
}

pub(super) fn ago(seconds: f64) -> Markup {
    html! { time title=(time::show(seconds)) { (since(seconds, None)) " ago" } }
}

/// In whole seconds while it goes on, so that it does not flicker.
pub(super) fn since(start: f64, end: Option<f64>) -> String {
    time::length(end.map_or_else(|| (time::now() - start).floor(), |end| end - start))
}

fn width(part: f64) -> String {
    format!("{}%", show_number(part.clamp(0.0, 1.0) * 100.0, 2))
}

/// Parts of a whole side by side, each with its class and its name.
pub(super) fn bar(parts: impl IntoIterator<Item = (String, String, f64)>) -> Markup {
    html! { span.bar { @for (class, name, part) in parts.into_iter().filter(|it| it.2 > 0.0) {
        span class=(class) style={ "width:" (width(part)) } title={ (name) ": " (show_percent(part)) } {}
    } } }
}

pub(super) fn progress(tasks: Progress) -> Markup {
    let part = |(state, count): (State, u64)| {
        (state.to_string(), state.to_string(), count as f64 / tasks.total() as f64)
    };
    bar(tasks.by_state().collect_vec().into_iter().rev().map(part))
}

/// The same user has the same colour on every page. Only the heaviest have one.
pub(super) struct Palette(BTreeMap<String, usize>);

impl Palette {
    pub(super) fn new(overview: &Overview) -> Self {
        let users = overview.shares.iter().filter(|it| it.kind == "user");
        let weights =
            users.map(|it| (shares::name(it), it.held_share + it.usage)).into_grouping_map().sum();
        let heaviest =
            weights.into_iter().k_largest_by(GREY, |a, b| a.1.total_cmp(&b.1).then(b.0.cmp(a.0)));
        Self(heaviest.map(|it| it.0.to_owned()).sorted().zip(0..).collect())
    }

    pub(super) fn of(&self, user: &str) -> usize {
        self.0.get(user).copied().unwrap_or(GREY)
    }

    /// Users' parts of a whole.
    pub(super) fn bar<'a>(&self, parts: impl Iterator<Item = (&'a str, f64)>) -> Markup {
        let name = |user| if self.of(user) == GREY { "others" } else { user };
        let sums =
            parts.map(|(user, part)| ((self.of(user), name(user)), part)).into_grouping_map().sum();
        bar(sums
            .into_iter()
            .sorted_by_key(|it| it.0)
            .map(|((colour, name), part)| (class(colour), name.to_owned(), part)))
    }

    pub(super) fn legend(&self) -> Markup {
        html! { ul.legend {
            @for (user, &colour) in &self.0 { li.(class(colour)) { (user) } }
            @if self.0.len() == GREY { li.(class(GREY)) { "others" } }
        } }
    }

    /// What a member holds, with what it has borrowed hatched, and a mark at its due.
    pub(super) fn share_bar(&self, row: &ShareRow) -> Markup {
        let colour = match &*row.kind {
            "queue" => "queue".to_owned(),
            "user" => class(self.of(shares::name(row))),
            _ => class(self.of(row.path.rsplit('/').nth(1).unwrap_or_default())),
        };
        let (held, due) = (row.held_share, row.due_share);
        let parts = [("own", held.min(due)), ("borrowed", held - due), ("owed", due - held)];
        html! { span.share.(colour) role="img" aria-label={ "holds " (show_percent(held)) ", is due " (show_percent(due)) } {
            (bar(parts.map(|(kind, part)| (kind.to_owned(), kind.to_owned(), part))))
            @if due > 0.0 { span.due style={ "left:" (width(due)) } {} }
        } }
    }
}

pub(super) fn share_legend() -> Markup {
    html! { ul.legend.queue { li.own { "within its due" } li.borrowed { "borrowed" } li.owed { "due, but not held" } } }
}

/// A queue's ends with a slash, as in [`MemberHistory`].
pub(super) fn key_of(row: &ShareRow) -> String {
    format!("{}{}", row.path, if row.kind == "queue" { "/" } else { "" })
}

/// Its name, indented by its depth, as a link to its past.
pub(super) fn member(row: &ShareRow) -> Markup {
    let indent = format!("margin-left:{}em", row.path.matches('/').count().min(8));
    html! {
        @if row.kind == "app" { span.faint style=(indent) { (shares::name(row)) } } @else {
            a.member.is-queue[row.kind == "queue"] style=(indent) href=(link("/shares", [("member", key_of(row))])) {
                (shares::name(row)) @if row.kind == "queue" { "/" }
            }
        }
    }
}

/// The part of the history since anything was first held.
pub(super) struct Past<'a> {
    history: &'a ShareHistory,
    skipped: usize,
    extent: Extent,
}

impl<'a> Past<'a> {
    pub(super) fn new(history: &'a ShareHistory) -> Option<Self> {
        let periods = history.members.first()?.held.len();
        let firsts =
            history.members.iter().filter_map(|it| it.held.iter().position(|&held| held > 0.0));
        let skipped = firsts.min()?.min(periods - LEAST_PERIODS);
        Some(Self {
            history,
            skipped,
            extent: Extent::Past((periods - skipped) as f64 * history.period_s),
        })
    }

    pub(super) fn series(&self, name: &str, colour: usize, values: &[f32]) -> Series {
        Series {
            name: name.to_owned(),
            colour,
            values: values[self.skipped..].iter().map(|&it| it.into()).collect(),
        }
    }

    pub(super) fn lines(&self, title: &str, series: &[Series]) -> Markup {
        Plot { title, unit: Unit::Fraction, series }.lines(self.extent)
    }

    /// Of CPUs, and of GPUs if any were held. Dominant shares would not add up. `band` gives the colour
    /// and the name under which a member is drawn, if it is.
    pub(super) fn stacks(
        &self,
        by: &str,
        band: impl Fn(&'a MemberHistory) -> Option<(usize, &'a str)>,
    ) -> Markup {
        html! {
            (self.stack(&format!("CPUs held, by {by}"), |it| &it.cpu, &band))
            (self.stack(&format!("GPUs held, by {by}"), |it| &it.gpu, &band))
        }
    }

    fn stack(
        &self,
        title: &str,
        values: fn(&MemberHistory) -> &[f32],
        band: impl Fn(&'a MemberHistory) -> Option<(usize, &'a str)>,
    ) -> Markup {
        let holders =
            self.history.members.iter().filter(|it| values(it).iter().any(|&it| it > 0.0));
        let mut bands = BTreeMap::<usize, Series>::new();
        for (member, (colour, name)) in holders.filter_map(|it| Some((it, band(it)?))) {
            let own =
                self.series(if colour >= GREY { "others" } else { name }, colour, values(member));
            let add = |sum: &mut Series| {
                sum.values.iter_mut().zip(&own.values).for_each(|(sum, it)| *sum += it)
            };
            bands.entry(colour.min(GREY)).and_modify(add).or_insert_with(|| own.clone());
        }
        let series = &bands.into_values().collect_vec();
        html! { @if !series.is_empty() { (Plot { title, unit: Unit::Fraction, series }.stack(self.extent)) } }
    }

    /// Of the users whose paths start so.
    pub(super) fn users(&self, within: &str, palette: &Palette) -> Markup {
        self.stacks("user", |member| {
            let user =
                member.path.strip_prefix(within)?.rsplit('/').next().filter(|it| !it.is_empty())?;
            Some((palette.of(user), user))
        })
    }
}

pub(super) fn no_past() -> Markup {
    html! { p.empty { "Shares are sampled every ten seconds while jobs run. None has been in this time." } }
}

pub(super) fn job_table(rows: &[JobRow]) -> Markup {
    let cells = |row: &JobRow| {
        let size = row.node_count;
        [
            job_link(row.id),
            html! { span.name { (job::name(row)) } },
            html! { a href=(link("/jobs", [("user", &row.user)])) { (row.user) } },
            html! { (row.queue) },
            html! { (pill(row.state)) },
            html! { (show_number(row.cpus.0 * f64::from(size), 3)) },
            html! { @if row.gpus > 0 { (row.gpus * u64::from(size)) } },
            ago(row.submitted),
            html! { @if let Some(start) = row.started { (since(start, row.ended)) } },
            html! { span.remark {
                @if let Some(tasks) = row.tasks { span.tasks { (progress(tasks)) (job::progress(tasks)) } @if row.reason.is_some() { "; " } }
                @if let Some(reason) = &row.reason { (reason) }
            } },
        ]
    };
    let headings = [
        ">id",
        "name",
        "user",
        "queue",
        "state",
        ">CPUs",
        ">GPUs",
        ">submitted",
        ">ran",
        "remarks",
    ];
    html! { .jobs { (table(&headings, rows.iter().map(cells))) } }
}
