//! `shares`, and the drawing of the share tree that `simulate` and `demo` use too.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use apportion_api::{Number, ShareRow};
use apportion_engine::names;
use apportion_notation::quantity::{show_bytes, show_number};
use itertools::Itertools;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json};

const BAR_WIDTH: f64 = 20.0;
pub(crate) const LEGEND: &str = "█ held within its due   ▒ borrowed   ░ due, but not held";

pub(crate) fn shares(mut connection: Connection, format: Format) -> Result<()> {
    let rows = connection.shares()?;
    if format.json {
        return Ok(print_json(&rows)?);
    }
    let text = if rows.is_empty() {
        "Nobody has any jobs or recent usage.\n".to_owned()
    } else {
        format!("{}\n{LEGEND}\n", draw(&rows))
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

pub(crate) fn draw(rows: &[ShareRow]) -> String {
    let headings = ["MEMBER", "", ">HELD", ">DUE", ">RUN", ">WAIT", ">USAGE", "HELD/DUE"];
    let mut table = Table::new(headings);
    for (row, [member, bar, held, due, running, waiting]) in brief_rows(rows) {
        table.push([
            member,
            bar,
            held,
            due,
            running,
            waiting,
            percent(row.usage),
            amounts(&row.held, &row.due),
        ]);
    }
    table.render()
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
            bar(row.held_share, row.due_share),
            percent(row.held_share),
            percent(row.due_share),
            row.running.to_string(),
            row.waiting.to_string(),
        ];
        Some((row, cells))
    })
}

fn percent(share: f64) -> String {
    format!("{}%", show_number(share * 100.0, 1))
}

fn bar(held: f64, due: f64) -> String {
    let [held, due] = [held, due].map(|share| (share.min(1.0) * BAR_WIDTH).round() as usize);
    let cell = |position: usize| match (position < held, position < due) {
        (true, true) => '█',
        (true, false) => '▒',
        (false, true) => '░',
        (false, false) => '·',
    };
    (0..BAR_WIDTH as usize).map(cell).collect()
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
