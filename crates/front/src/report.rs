//! A usage report as cells, CSV and HTML.

use std::borrow::Cow;
use std::collections::BTreeMap;

use apportion_api::report::{Grouping, ReportQuery, ReportRow};
use apportion_engine::names;
use apportion_notation::quantity::{show_number, show_percent};
use apportion_plot::{Plot, Series, Unit};
use itertools::Itertools;
use jiff::civil::Date;
use maud::{Markup, html};

use crate::or_dash;
use crate::time;

/// What a report is by, unless it is told otherwise.
pub const USUAL_GROUPING: &str = "month,queue,user";
const MOST_PLOTTED: usize = 15;

/// Such as `month,user`.
pub fn grouping(text: &str) -> Result<Vec<Grouping>, String> {
    let find = |word: &str| {
        let found = Grouping::ALL.into_iter().find(|it| it.to_string() == word.to_lowercase());
        found.ok_or_else(|| {
            format!("a report can be by month, day, queue and user, but not by {word:?}")
        })
    };
    text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(find).collect()
}

/// The first day of `2030`, `2030-03` or `2030-03-01`.
pub fn first_day(text: &str) -> Result<u32, String> {
    day(text, [1, 1])
}

/// The last, or a number just past it.
pub fn last_day(text: &str) -> Result<u32, String> {
    day(text, [12, 31])
}

fn day(text: &str, missing: [u32; 2]) -> Result<u32, String> {
    let parts: Vec<u32> = text.split('-').map(str::parse).try_collect().unwrap_or_default();
    let [year, month, day] = match parts[..] {
        [year] => [year, missing[0], missing[1]],
        [year, month] => [year, month, missing[1]],
        _ => parts.clone().try_into().unwrap_or_default(),
    };
    let stated = format!("{year:04}-{month:02}-{:02}", if parts.len() == 3 { day } else { 1 });
    match year >= 1970 && stated.parse::<Date>().is_ok() {
        true => Ok(year * 10_000 + month * 100 + day),
        false => Err(format!("{text:?} is not a year, month or day: write, for example, 2030-03")),
    }
}

/// Refuses a query whose days are the wrong way round.
pub fn check(query: &ReportQuery) -> Result<(), String> {
    let is_backwards = query.from.zip(query.to).is_some_and(|(from, to)| from > to);
    (!is_backwards).ok_or_else(|| "the report ends before it begins".to_owned())
}

/// A cell that no spreadsheet takes for a formula.
pub fn inert(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}").into()
    } else {
        text.into()
    }
}

/// A report's rows, and what they come to.
#[derive(Clone, Debug)]
pub struct Report {
    by: Vec<Grouping>,
    resources: Vec<String>,
    rows: Vec<ReportRow>,
    total: ReportRow,
}

fn group(row: &ReportRow, grouping: Grouping) -> &str {
    let cell = match grouping {
        Grouping::Month => &row.month,
        Grouping::Day => &row.day,
        Grouping::Queue => &row.queue,
        Grouping::User => &row.user,
    };
    cell.as_deref().unwrap_or_default()
}

fn hours(row: &ReportRow, resource: &str) -> f64 {
    row.hours.get(resource).copied().unwrap_or(0.0)
}

fn show_hours(hours: f64) -> String {
    show_number(hours, if hours < 10.0 { 3 } else { 1 })
}

impl Report {
    /// Of the answer to this query.
    pub fn new(query: &ReportQuery, rows: Vec<ReportRow>, total: ReportRow) -> Self {
        let built_in = [names::CPU, names::GPU, names::MEMORY].map(str::to_owned);
        let resources = built_in.into_iter().chain(total.hours.keys().cloned()).unique().collect();
        let by = Grouping::ALL.into_iter().filter(|it| query.by.contains(it)).collect();
        Self { by, resources, rows, total }
    }

    /// Whether nothing ran.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// For people. One that starts with `>` is of figures.
    pub fn headings(&self) -> Vec<String> {
        let hours = self.resources.iter().map(|it| match &**it {
            names::CPU | names::GPU => format!(">{} hours", it.to_uppercase()),
            names::MEMORY => ">GiB hours".to_owned(),
            _ => format!(">{it} hours"),
        });
        let rest = [
            ">started",
            ">failed",
            ">mean wait",
            ">longest",
            ">evictions",
            ">CPU used",
            ">memory used",
        ];
        self.by
            .iter()
            .map(ToString::to_string)
            .chain(hours)
            .chain(rest.map(str::to_owned))
            .collect()
    }

    fn figures(&self, row: &ReportRow) -> Vec<String> {
        let rest = [
            row.started.to_string(),
            row.failed.to_string(),
            or_dash(row.mean_wait_s.map(time::length)),
            or_dash(row.max_wait_s.map(time::length)),
            row.evictions.to_string(),
            or_dash(row.cpu_efficiency.map(show_percent)),
            or_dash(row.memory_efficiency.map(show_percent)),
        ];
        self.resources.iter().map(|it| show_hours(hours(row, it))).chain(rest).collect()
    }

    /// For people: so many rows, and then the total of all.
    pub fn cells(&self, most: usize) -> impl Iterator<Item = Vec<String>> {
        let line = |names: Vec<&str>, row| {
            names.into_iter().map(str::to_owned).chain(self.figures(row)).collect()
        };
        let name = |row, by| Some(group(row, by)).filter(|it| !it.is_empty()).unwrap_or("-");
        let rows = self
            .rows
            .iter()
            .take(most)
            .map(move |row| line(self.by.iter().map(|&by| name(row, by)).collect(), row));
        let label = ["total", "", "", ""][..self.by.len()].to_vec();
        rows.chain((self.rows.len() > 1).then(|| line(label, &self.total)))
    }

    /// For spreadsheets: plain numbers, and no total.
    pub fn csv(&self) -> Vec<u8> {
        let hours_heading = |it: &String| match &**it {
            names::MEMORY => "memory_gib_hours".to_owned(),
            _ => format!("{}_hours", inert(it)),
        };
        let rest = "started succeeded failed cancelled evictions mean_wait_s max_wait_s lost_cpu_hours cpu_efficiency memory_efficiency";
        let headings =
            self.by.iter().map(ToString::to_string).chain(self.resources.iter().map(hours_heading));
        let lines = self.rows.iter().map(|row| {
            let counts = [row.started, row.succeeded, row.failed, row.cancelled, row.evictions]
                .map(|it| Some(it as f64));
            let rest = [
                row.mean_wait_s,
                row.max_wait_s,
                Some(row.lost_cpu_hours),
                row.cpu_efficiency,
                row.memory_efficiency,
            ];
            let figures =
                self.resources.iter().map(|it| Some(hours(row, it))).chain(counts).chain(rest);
            let names = self.by.iter().map(|&by| inert(group(row, by)).into_owned());
            names
                .chain(figures.map(|it| it.map(|it| show_number(it, 6)).unwrap_or_default()))
                .collect_vec()
        });
        let mut out = csv::Writer::from_writer(Vec::new());
        for line in
            [headings.chain(rest.split(' ').map(str::to_owned)).collect()].into_iter().chain(lines)
        {
            out.write_record(line).expect("the lines are of one length");
        }
        out.into_inner().expect("memory takes every write")
    }

    fn plot(&self, grouping: Grouping, resource: &str) -> Markup {
        let mut sums = BTreeMap::<&str, f64>::new();
        self.rows
            .iter()
            .for_each(|row| *sums.entry(group(row, grouping)).or_default() += hours(row, resource));
        let shown = match grouping {
            Grouping::Month | Grouping::Day => sums.into_iter().tail(MOST_PLOTTED).collect_vec(),
            _ => sums.into_iter().k_largest_by(MOST_PLOTTED, |a, b| a.1.total_cmp(&b.1)).collect(),
        };
        let name = |it: &str| if it.is_empty() { "no queue" } else { it }.to_owned();
        let (categories, values): (Vec<_>, Vec<_>) =
            shown.into_iter().map(|(it, sum)| (name(it), sum)).unzip();
        let unit = format!("{} hours", resource.to_uppercase());
        let (title, series) =
            (&format!("{unit} by {grouping}"), &[Series { name: unit, colour: 0, values }]);
        html! {
            @if categories.len() > 1 && hours(&self.total, resource) > 0.0 {
                (Plot { title, unit: Unit::Count, series }.bars(&categories))
            }
        }
    }

    /// Plots, and a table of so many rows.
    pub fn html(&self, most: usize) -> Markup {
        html! {
            @if self.is_empty() { p.empty { "Nothing ran in that time." } } @else {
                (apportion_plot::table(&self.headings(), self.cells(most)))
                @if self.rows.len() > most { p { (self.rows.len() - most) " more rows are in the total, and in the CSV file." } }
                p.faint {
                    "Hours are of what was held. A wait runs from submission to first start. "
                    "Use is against what was held, for attempts that have ended; of memory, at its peak."
                }
                @for resource in [names::CPU, names::GPU] { @for &by in self.by.iter().rev() { (self.plot(by, resource)) } }
            }
        }
    }

    /// A file that needs nothing else.
    pub fn page(&self) -> String {
        let title = format!("Usage by {}", self.by.iter().join(", "));
        apportion_plot::page(title.trim_end_matches(" by "), &self.html(usize::MAX)).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_or_a_month_has_a_first_and_a_last_day() {
        for (text, days) in [
            ("2030", [20300101, 20301231]),
            ("2030-2", [20300201, 20300231]),
            ("2032-02-29", [20320229; 2]),
        ] {
            assert_eq!([first_day(text), last_day(text)], days.map(Ok));
        }
        for bad in
            ["", "30", "2030-13", "2030-02-29", "2030-1-1-1", "20300101", "March", "4294967295-1"]
        {
            assert!(first_day(bad).is_err() && last_day(bad).is_err(), "{bad}");
        }
    }
}
