//! `shares`, and the drawing of the share tree that `simulate` and `demo` use too.

use std::io::Write;

use anyhow::Result;
use apportion_api::ShareRow;
use apportion_front::shares;
use apportion_notation::quantity::show_percent;

use crate::Format;
use crate::connection::Connection;
use crate::table::{Table, print_json, terminal_width};

const BAR_WIDTH: usize = 20;
const SMALL_BAR_WIDTH: usize = 10;
pub(crate) const LEGEND: &str = "█ held within its due   ▒ borrowed   ░ due, but not held";
const LEGEND_OF_LIMITS: &str = "   ■ guaranteed   ─ allowed   × past the maximum";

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

/// How much is drawn, from the most to the least.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Full,
    OneBar,
    NoAmounts,
}

/// The tree and its legend, with as much detail as fits the terminal.
pub(crate) fn draw(rows: &[ShareRow]) -> String {
    let room = terminal_width();
    let mut fuller = [Detail::Full, Detail::OneBar].into_iter().map(|it| (it, table(rows, it)));
    let fitting = fuller.find(|(_, table)| table.fits_within(room));
    let (detail, mut table) =
        fitting.unwrap_or_else(|| (Detail::NoAmounts, table(rows, Detail::NoAmounts)));
    let mut legend = LEGEND.to_owned();
    if detail == Detail::Full {
        legend += "   ▄ usage";
        legend.extend(rows.iter().any(has_limits).then_some(LEGEND_OF_LIMITS));
    }
    format!("{}\n{}\n", table.render_within(room), textwrap::fill(&legend, room))
}

fn has_limits(row: &ShareRow) -> bool {
    row.guarantee_share > 0.0 || row.max_share.is_some()
}

/// Limits have columns only if some member has any.
fn table(rows: &[ShareRow], detail: Detail) -> Table {
    let [guarantee, max] =
        if rows.iter().any(has_limits) { [">GUARANTEE", ">MAX"] } else { [""; 2] };
    let (main_width, small_width) =
        if detail == Detail::Full { (BAR_WIDTH, SMALL_BAR_WIDTH) } else { (SMALL_BAR_WIDTH, 0) };
    let amounts = if detail == Detail::NoAmounts { "" } else { "HELD/DUE" };
    let mut table = Table::new([
        "MEMBER", "", ">HELD", ">DUE", ">RUN", ">WAIT", "", ">USAGE", "", guarantee, max, amounts,
    ]);
    for (row, [member, main, held, due, running, waiting]) in brief_rows(rows, main_width) {
        let usage = bar(small_width, [row.usage, 0.0], ['▄', '▄', '·', '·']);
        let [limits, guarantee, max] = if has_limits(row) {
            let shares = [row.guarantee_share, row.max_share.unwrap_or(1.0)];
            let or_dash = |share: Option<f64>| share.map_or("-".to_owned(), show_percent);
            let guarantee = or_dash(Some(row.guarantee_share).filter(|&share| share > 0.0));
            [bar(small_width, shares, ['■', '■', '─', '×']), guarantee, or_dash(row.max_share)]
        } else {
            Default::default()
        };
        let percent = show_percent(row.usage);
        let amounts = (detail != Detail::NoAmounts).then(|| shares::amounts(&row.held, &row.due));
        let cells =
            [member, main, held, due, running, waiting, usage, percent, limits, guarantee, max];
        table.push(cells.into_iter().chain(amounts));
    }
    table
}

/// Narrow, and without the usage, which never stands still.
pub(crate) fn draw_brief(rows: &[ShareRow]) -> String {
    let mut table = Table::new(["MEMBER", "", ">HELD", ">DUE", ">RUN", ">WAIT"]);
    brief_rows(rows, BAR_WIDTH).for_each(|(_, cells)| table.push(cells));
    table.render_within(usize::MAX)
}

fn brief_rows(
    rows: &[ShareRow],
    bar_width: usize,
) -> impl Iterator<Item = (&ShareRow, [String; 6])> {
    shares::distinct(rows).map(move |row| {
        let (depth, name) = (row.path.matches('/').count(), shares::name(row));
        let cells = [
            format!("{}{name}{}", "  ".repeat(depth), if row.kind == "queue" { "/" } else { "" }),
            bar(bar_width, [row.held_share, row.due_share], ['█', '▒', '░', '·']),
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
