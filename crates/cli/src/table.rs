//! Output for people and for programs. All text from users passes through here, and so is escaped.

use std::io::{self, BufWriter, Write};

use apportion_notation::name::printable;
use console::measure_text_width;
use itertools::Itertools;
use serde::Serialize;

pub(crate) fn stdout() -> impl Write {
    BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

/// Writes to standard error, where a failure is nothing to act on.
pub(crate) fn say(message: &str) {
    let _ = writeln!(io::stderr(), "{}", message.lines().map(printable).join("\n"));
}

pub(crate) fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = stdout();
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// Columns, each as wide as the widest cell so far. Long listings are written a page at a time.
pub(crate) struct Table {
    /// Each column's width, and whether it is right-aligned.
    columns: Vec<(usize, bool)>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` makes its column right-aligned. With every heading empty,
    /// there is no row of them.
    pub(crate) fn new(headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let headings = headings.into_iter().collect_vec();
        let headings = || headings.iter().map(AsRef::as_ref);
        let columns = headings().map(|heading| (0, heading.starts_with('>'))).collect();
        let mut table = Self { columns, rows: Vec::new() };
        if headings().any(|heading| !heading.is_empty()) {
            table.push(headings().map(|heading| heading.trim_start_matches('>').to_owned()));
        }
        table
    }

    pub(crate) fn push(&mut self, row: impl IntoIterator<Item = String>) {
        let row = row.into_iter().map(|cell| if is_plain(&cell) { cell } else { printable(&cell) });
        let row = row.collect_vec();
        for ((width, _), cell) in self.columns.iter_mut().zip(&row) {
            *width = width_of(cell).max(*width);
        }
        self.rows.push(row);
    }

    /// Takes the rows so far, as lines.
    pub(crate) fn render(&mut self) -> String {
        let mut text = String::new();
        for row in self.rows.drain(..) {
            for (cell, &(width, is_right)) in row.iter().zip(&self.columns) {
                if width == 0 {
                    continue;
                }
                let padding = width - width_of(cell);
                let before = if is_right { padding } else { 0 };
                text.extend(std::iter::repeat_n(' ', before));
                text.push_str(cell);
                text.extend(std::iter::repeat_n(' ', padding - before + 2));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }

    pub(crate) fn print(&mut self) -> io::Result<()> {
        io::stdout().write_all(self.render().as_bytes())
    }
}

pub(crate) fn is_plain(cell: &str) -> bool {
    cell.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

fn width_of(cell: &str) -> usize {
    if cell.is_ascii() { cell.len() } else { measure_text_width(cell) }
}
