//! `shares`, and the drawing of the share tree that `simulate` and `demo` use too.

use std::io::Write;

use anyhow::Result;
use apportion_api::ShareRow;
use apportion_front::shares;
use apportion_notation::quantity::show_percent;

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
        let (percent, amounts) = (show_percent(row.usage), shares::amounts(&row.held, &row.due));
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
    table.render_within(usize::MAX)
}

fn brief_rows(rows: &[ShareRow]) -> impl Iterator<Item = (&ShareRow, [String; 6])> {
    shares::distinct(rows).map(|row| {
        let (depth, name) = (row.path.matches('/').count(), shares::name(row));
        let cells = [
            format!("{}{name}{}", "  ".repeat(depth), if row.kind == "queue" { "/" } else { "" }),
            bar(BAR_WIDTH, [row.held_share, row.due_share], ['█', '▒', '░', '·']),
            show_percent(row.held_share),
            show_percent(row.due_share),
            row.running.to_string(),
            row.waiting.to_string(),
        ];
        (row, cells)
    })
}

/// Two shares laid over each other. The marks are for within both, the first, the second, and neither.
fn bar(width: usize, shares: [f64; 2], marks: [char; 4]) -> String {
    let [first, second] = shares.map(|share| (share.min(1.0) * width as f64).round() as usize);
    (0..width)
        .map(|cell| marks[2 * usize::from(cell >= first) + usize::from(cell >= second)])
        .collect()
}
