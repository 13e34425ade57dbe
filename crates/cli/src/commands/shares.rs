//! `shares`, and the drawing of the share tree that `simulate` and `demo` use too.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use apportion_api::{Number, ShareRow};
use apportion_engine::{Amounts, MILLICPUS_PER_CPU, names};
use apportion_notation::quantity::{show_amounts, show_bytes, show_number, show_percent};
use itertools::Itertools;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json};

const BAR_WIDTH: usize = 20;
const SMALL_BAR_WIDTH: usize = 10;
pub(crate) const LEGEND: &str = "█ held within its due   ▒ borrowed   ░ due, but not held";

pub(crate) fn shares(mut connection: Connection, format: Format) -> Result<()> {
    let rows = connection.shares()?;
    if format.json {
        return Ok(print_json(&rows)?);
    }
    let text = if rows.is_empty() {
        "Nobody has any jobs or recent usage.\n".to_owned()
    } else {
        draw(&rows)
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// The tree and its legend. Limits have columns only if some member has any.
pub(crate) fn draw(rows: &[ShareRow]) -> String {
    let has_limits = rows.iter().any(|row| row.guarantee_share > 0.0 || row.max_share.is_some());
    let [guarantee, max] = if has_limits { [">GUARANTEE", ">MAX"] } else { [""; 2] };
    let headings = [
        "MEMBER", "", ">HELD", ">DUE", ">RUN", ">WAIT", "", ">USAGE", "", guarantee, max,
        "HELD/DUE",
    ];
    let mut table = Table::new(headings);
    for (row, [member, main, held, due, running, waiting]) in brief_rows(rows) {
        let usage = bar(SMALL_BAR_WIDTH, [row.usage, 0.0], ['▄', '▄', '·', '·']);
        let [limits, guarantee, max] = if row.guarantee_share > 0.0 || row.max_share.is_some() {
            let shares = [row.guarantee_share, row.max_share.unwrap_or(1.0)];
            let or_dash = |share: Option<f64>| share.map_or("-".to_owned(), show_percent);
            let guarantee = or_dash(Some(row.guarantee_share).filter(|&share| share > 0.0));
            [bar(SMALL_BAR_WIDTH, shares, ['■', '■', '─', '×']), guarantee, or_dash(row.max_share)]
        } else {
            Default::default()
        };
        let (percent, amounts) = (show_percent(row.usage), amounts(&row.held, &row.due));
        table.push([
            member, main, held, due, running, waiting, usage, percent, limits, guarantee, max,
            amounts,
        ]);
    }
    let limits =
        if has_limits { "   ■ guaranteed   ─ allowed   × past the maximum" } else { "" };
    format!("{}\n{LEGEND}   ▄ usage{limits}\n", table.render())
}

/// Narrow, and without the usage, which never stands still.
pub(crate) fn draw_brief(rows: &[ShareRow]) -> String {
    let mut table = Table::new(["MEMBER", "", ">HELD", ">DUE", ">RUN", ">WAIT"]);
    brief_rows(rows).for_each(|(_, cells)| table.push(cells));
    table.render()
}

fn brief_rows(rows: &[ShareRow]) -> impl Iterator<Item = (&ShareRow, [String; 6])> {
    rows.iter().enumerate().filter_map(|(index, row)| {
        let (depth, name) = (row.path.matches('/').count(), row.path.rsplit('/').next()?);
        // A user's only app, if it has no name of their choosing, would repeat the user's row.
        let is_app = |index: usize| rows.get(index).is_some_and(|row| row.kind == "app");
        if name == "default" && is_app(index) && !is_app(index - 1) && !is_app(index + 1) {
            return None;
        }
        let cells = [
            format!("{}{name}{}", "  ".repeat(depth), if row.kind == "queue" { "/" } else { "" }),
            bar(BAR_WIDTH, [row.held_share, row.due_share], ['█', '▒', '░', '·']),
            show_percent(row.held_share),
            show_percent(row.due_share),
            row.running.to_string(),
            row.waiting.to_string(),
        ];
        Some((row, cells))
    })
}

/// Two shares laid over each other. The marks are for within both, the first, the second, and neither.
fn bar(width: usize, shares: [f64; 2], marks: [char; 4]) -> String {
    let [first, second] = shares.map(|share| (share.min(1.0) * width as f64).round() as usize);
    (0..width)
        .map(|cell| marks[2 * usize::from(cell >= first) + usize::from(cell >= second)])
        .collect()
}

/// Amounts from a listing, in words.
pub(crate) fn show_numbers(numbers: &BTreeMap<String, Number>) -> String {
    let unit = |resource: &str| {
        if names::whole_of(resource) == names::CPU { MILLICPUS_PER_CPU as f64 } else { 1.0 }
    };
    let amounts: Amounts = numbers
        .iter()
        .map(|(it, number)| (it.clone(), (number.0 * unit(it)).round() as u64))
        .collect();
    show_amounts(&amounts)
}

/// Such as `10/12 cpu, 4GiB/8GiB`.
fn amounts(held: &BTreeMap<String, Number>, due: &BTreeMap<String, Number>) -> String {
    let pair = |resource: &String| {
        let [held, due] = [held, due].map(|amounts| amounts.get(resource).map_or(0.0, |it| it.0));
        (held > 0.0 || due > 0.0).then(|| match resource.as_str() {
            names::MEMORY => format!("{}/{}", show_bytes(held), show_bytes(due)),
            _ => format!("{}/{} {resource}", show_number(held, 2), show_number(due, 2)),
        })
    };
    held.keys().merge(due.keys()).dedup().filter_map(pair).join(", ")
}
