//! Plots as SVG, in pages that need nothing else. All text is escaped by the templates.

mod axis;

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

pub use crate::axis::Unit;

/// How many series can be told apart. The last colour is grey, for "the rest".
pub const COLOURS: usize = 9;

/// How plots and tables look, and the colours of pages, light and dark.
pub const STYLE: &str = include_str!("style.css");

const WIDTH: f64 = 920.0;
const HEIGHT: f64 = 240.0;
/// Room for labels: beside a plot over time, beside bars, and on the other sides.
const GUTTER: f64 = 56.0;
const NAMES: f64 = 150.0;
const MARGIN: f64 = 24.0;
const BAR: f64 = 11.0;
const LONGEST_LABEL: usize = 20;

/// Values that are drawn in one colour.
#[derive(Clone, Debug)]
pub struct Series {
    /// Its name in the legend.
    pub name: String,
    /// Below [`COLOURS`].
    pub colour: usize,
    /// One for each period or category.
    pub values: Vec<f64>,
}

/// The time that a plot covers, in seconds.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    /// From the start of a run.
    Lasting(f64),
    /// Up to the present.
    Past(f64),
}

impl Extent {
    /// How far along the axis each mark is, from 0 to 1, and what it says.
    fn marks(self) -> impl Iterator<Item = (f64, String)> {
        let (Self::Lasting(length) | Self::Past(length)) = self;
        let times = Unit::Seconds.ticks_over([length].iter()).0.into_iter();
        times.filter(move |&time| time <= length && length > 0.0).map(move |time| match self {
            Self::Lasting(_) => (time / length, Unit::Seconds.show(time)),
            Self::Past(_) if time == 0.0 => (1.0, "now".to_owned()),
            Self::Past(_) => (1.0 - time / length, format!("−{}", Unit::Seconds.show(time))),
        })
    }
}

/// What is to be drawn.
#[derive(Clone, Copy, Debug)]
pub struct Plot<'a> {
    /// Its caption.
    pub title: &'a str,
    /// What the values are.
    pub unit: Unit,
    /// All of one length.
    pub series: &'a [Series],
}

/// A whole page, which may load and run nothing.
pub fn page(title: &str, body: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
            title { (title) }
            style { (PreEscaped(STYLE)) }
            body.sheet { h1 { (title) } (body) }
        }
    }
}

/// A heading that starts with `>` makes its column right-aligned.
pub fn table<Cell: Render>(
    headings: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = Cell>>,
) -> Markup {
    let headings = || headings.iter().map(AsRef::as_ref);
    html! {
        .scroll tabindex="0" { table {
            thead { tr { @for it in headings() { th.figure[it.starts_with('>')] scope="col" { (it.trim_start_matches('>')) } } } }
            tbody { @for row in rows {
                tr { @for (cell, heading) in row.into_iter().zip(headings()) { td.figure[heading.starts_with('>')] { (cell) } } }
            } }
        } }
    }
}

/// The class that gives an element a series' colour, as `--colour`.
pub fn class(colour: usize) -> String {
    format!("series{}", colour.min(COLOURS - 1))
}

fn rounded(position: f64) -> f64 {
    (position * 10.0).round() / 10.0
}

impl Plot<'_> {
    /// Each series as a line.
    pub fn lines(self, extent: Extent) -> Markup {
        self.over_time(extent, self.series.iter().map(|it| it.values.clone()).collect(), false)
    }

    /// Each series on top of the one before.
    pub fn stack(self, extent: Extent) -> Markup {
        let tops = self.series.iter().scan(Vec::new(), |top, series| {
            top.resize(series.values.len(), 0.0);
            top.iter_mut().zip(&series.values).for_each(|(top, value)| *top += value);
            Some(top.clone())
        });
        self.over_time(extent, tops.collect(), true)
    }

    fn over_time(self, extent: Extent, heights: Vec<Vec<f64>>, filled: bool) -> Markup {
        let (ticks, top) = self.unit.ticks_over(heights.iter().flatten());
        let x = |part: f64| rounded(GUTTER + part * (WIDTH - GUTTER - MARGIN));
        let y = |value: f64| rounded(MARGIN / 2.0 + HEIGHT * (1.0 - value / top));
        // A value is the mean of its period, so it is drawn as a step.
        let steps = |values: &[f64]| {
            let end = |period: usize| x((period + 1) as f64 / values.len() as f64);
            let steps = values.iter().enumerate();
            steps.map(|(period, &value)| format!("V{}H{}", y(value), end(period))).join("")
        };
        let body = html! {
            @for &tick in &ticks {
                line x1=(x(0.0)) x2=(x(1.0)) y1=(y(tick)) y2=(y(tick)) {}
                text x=(GUTTER - 6.0) y=(y(tick)) dy=".35em" text-anchor="end" { (self.unit.show(tick)) }
            }
            @for (part, label) in extent.marks() {
                text x=(x(part)) y=(y(0.0)) dy="1.4em" text-anchor="middle" { (label) }
            }
            @for (position, values) in heights.iter().enumerate().rev() {
                @let close = if filled { format!("V{}Z", y(0.0)) } else { String::new() };
                path.(class(self.series[position].colour)).area[filled].trace[!filled]
                    d={ "M" (x(0.0)) " " (y(values.first().filter(|_| !filled).copied().unwrap_or(0.0))) (steps(values)) (close) } {
                    title { (self.series[position].name) }
                }
            }
        };
        self.figure("over-time", HEIGHT + 1.5 * MARGIN, &body)
    }

    /// A row for each category, with a bar for each series.
    pub fn bars(self, categories: &[String]) -> Markup {
        let (ticks, top) = self.unit.ticks_over(self.series.iter().flat_map(|it| &it.values));
        let length = |value: f64| rounded(value / top * (WIDTH - NAMES - GUTTER));
        let row = BAR * (self.series.len() as f64 + 1.0);
        let bottom = row * categories.len() as f64;
        let body = html! {
            @for &tick in &ticks {
                line x1=(NAMES + length(tick)) x2=(NAMES + length(tick)) y1="0" y2=(bottom) {}
                text x=(NAMES + length(tick)) y=(bottom + 16.0) text-anchor="middle" {
                    (self.unit.show(tick))
                }
            }
            @for (index, category) in categories.iter().enumerate() {
                @let above = row * index as f64;
                text x=(NAMES - 6.0) y=(above + row / 2.0 + 4.0) text-anchor="end" {
                    (category.chars().take(LONGEST_LABEL).collect::<String>())
                }
                @for (position, series) in self.series.iter().enumerate() {
                    @let value = series.values[index];
                    @let y = above + BAR * (position as f64 + 0.5);
                    rect.(class(series.colour)).area x=(NAMES) y=(y) width=(length(value)) height=(BAR - 1.0) {
                        title { (category) ", " (series.name) }
                    }
                    text x=(NAMES + length(value) + 4.0) y=(y + BAR - 2.0) { (self.unit.show(value)) }
                }
            }
        };
        self.figure("bars", bottom + MARGIN, &body)
    }

    fn figure(self, kind: &str, height: f64, body: &Markup) -> Markup {
        html! {
            figure.(kind) {
                figcaption { (self.title) }
                ul.legend {
                    @for series in self.series {
                        li.(class(series.colour)) { (series.name) }
                    }
                }
                div { svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label=(self.title) { (body) } }
            }
        }
    }
}
