//! Tables that commands print: with bars between the cells, or lined up over a row of dashes.

use std::ops::Range;

use itertools::Itertools;

use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::{Place, Result, Source};

const MOST_COLUMNS: usize = 64;

pub(crate) struct Row {
    pub(crate) place: Place,
    /// The spaces before the first cell, which show a tree.
    pub(crate) indent: usize,
    cells: Vec<String>,
}

pub(crate) struct Columns {
    pub(crate) place: Place,
    /// With no spaces.
    headings: Vec<String>,
    pub(crate) rows: Vec<Row>,
}

impl Columns {
    /// `is_heading` knows the last line of the headings, and `height` is how many they take.
    pub(crate) fn read(
        source: &Source,
        is_heading: fn(&str) -> bool,
        height: usize,
    ) -> Result<Self> {
        let lines = source.lines().filter(|(_, text)| !text.starts_with('#')).collect_vec();
        let position = lines.iter().position(|(_, text)| is_heading(text));
        let position = position.ok_or_else(|| source.place(1).error("the headings are missing"))?;
        let ((place, heading), below) = (&lines[position], &lines[position + 1..]);
        let is_rule = |text: &str| text.chars().all(|it| "- ".contains(it));
        let spans = match below.first() {
            _ if heading.contains('|') => None,
            Some((_, rule)) if is_rule(rule) => Some(words(rule).map(|it| it.0).collect_vec()),
            _ => {
                return Err(place.error("the headings need a row of dashes below, or bars between"));
            }
        };
        if spans.as_ref().map_or(heading.split('|').count(), Vec::len) > MOST_COLUMNS {
            return Err(place.error(format!("a table may have at most {MOST_COLUMNS} columns")));
        }
        let cells = |text: &str| match &spans {
            Some(spans) => lined_up(text, spans),
            None => text.split('|').map(|cell| cell.trim().to_owned()).collect(),
        };
        let upper =
            lines[(position + 1).saturating_sub(height)..position].last().map(|it| cells(it.1));
        let headings = cells(heading).into_iter().enumerate().map(|(column, lower)| {
            let upper = upper.iter().filter_map(|cells| cells.get(column));
            upper.chain([&lower]).join("").replace(' ', "")
        });
        let headings = headings.collect_vec();
        let mut rows = Vec::new();
        // A second row of dashes sets the totals off.
        for (place, text) in below.iter().skip(spans.iter().len()).take_while(|it| !is_rule(it.1)) {
            let (cells, indent) = (cells(text), text.len() - text.trim_start().len());
            if cells.len() != headings.len() {
                let (found, wanted) = (cells.len(), headings.len());
                return Err(place.error(format!("this row has {found} cells, not {wanted}")));
            }
            rows.push(Row { place: place.clone(), indent, cells });
        }
        Ok(Self { place: place.clone(), headings, rows })
    }

    pub(crate) fn find(&self, heading: &str) -> Option<usize> {
        self.headings.iter().position(|it| it.eq_ignore_ascii_case(heading))
    }

    /// Enters a row's cell in the ledger, if there is the column and the cell is not empty.
    pub(crate) fn setting(
        &self,
        row: &Row,
        owner: &str,
        heading: &str,
        ledger: &mut Ledger,
    ) -> Result<Option<Setting>> {
        let cell =
            self.find(heading).map(|column| row.cell(column)).filter(|cell| !cell.is_empty());
        cell.map(|cell| ledger.enter(&row.place, &format!("{owner} {heading}"), cell)).transpose()
    }
}

impl Row {
    pub(crate) fn cell(&self, column: usize) -> &str {
        &self.cells[column]
    }
}

/// Each with its bytes, by which these commands pad.
fn words(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    text.split_whitespace().map(move |word| {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        (start..start + word.len(), word)
    })
}

/// A word belongs to the column that it starts in. One that is too wide pushes the rest along.
fn lined_up(text: &str, spans: &[Range<usize>]) -> Vec<String> {
    let (mut cells, mut shift) = (vec![String::new(); spans.len()], 0);
    for (bytes, word) in words(text) {
        let column =
            spans.partition_point(|span| span.end + shift <= bytes.start).min(spans.len() - 1);
        shift = shift.max(bytes.end.saturating_sub(spans[column].end));
        let space = if cells[column].is_empty() { "" } else { " " };
        cells[column].extend([space, word]);
    }
    cells
}
