//! Output for people and for programs. All text from users passes through here, and so is escaped.

use std::io::{self, BufWriter, Write};
use std::iter::repeat_n;

use apportion_notation::name::printable;
use console::measure_text_width;
use itertools::Itertools;
use serde::Serialize;
use textwrap::WordSplitter;

/// Between columns.
const GAP: usize = 2;
/// With less room than this, the last column starts a line of its own.
const NARROWEST_PROSE: usize = 16;

pub(crate) fn stdout() -> impl Write {
    BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

/// Of standard output. A pipe or a file has no end to it.
pub(crate) fn terminal_width() -> usize {
    console::Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into())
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

    /// Takes the rows so far, as lines that fit the terminal if they are for one.
    pub(crate) fn render(&mut self) -> String {
        self.render_within(terminal_width())
    }

    /// Whether every row's last cell would begin on its first line.
    pub(crate) fn fits_within(&self, room: usize) -> bool {
        let Some((&(last, _), others)) = self.columns.split_last() else { return true };
        let others: usize = others.iter().filter(|it| it.0 > 0).map(|it| it.0 + GAP).sum();
        others + last.min(NARROWEST_PROSE) <= room
    }

    /// A row that is too long goes on below, from the first cell that does not fit.
    pub(crate) fn render_within(&mut self, room: usize) -> String {
        let (mut text, mut line) = (String::new(), String::new());
        for row in self.rows.drain(..) {
            let (mut used, mut last_start) = (0, 0);
            for (number, (cell, &(width, is_right))) in (1..).zip(row.iter().zip(&self.columns)) {
                if width == 0 {
                    continue;
                }
                let is_prose = number == self.columns.len() && !is_right;
                let needed = if is_prose { width.min(NARROWEST_PROSE) } else { width };
                if used > GAP && used + needed > room {
                    end_line(&mut text, &mut line, last_start, room);
                    line.extend(repeat_n(' ', GAP));
                    used = GAP;
                }
                let padding = width - width_of(cell);
                let before = if is_right { padding } else { 0 };
                line.extend(repeat_n(' ', before));
                line.push_str(cell);
                line.extend(repeat_n(' ', padding - before + GAP));
                (last_start, used) = (used, used + width + GAP);
            }
            if row.iter().all(String::is_empty) {
                text.push('\n');
            }
            end_line(&mut text, &mut line, last_start, room);
        }
        text
    }

    pub(crate) fn print(&mut self) -> io::Result<()> {
        io::stdout().write_all(self.render().as_bytes())
    }
}

/// Moves `line` to `text`, unless it is blank. Only its last cell, which starts at `indent`, may be too long.
fn end_line(text: &mut String, line: &mut String, indent: usize, room: usize) {
    let trimmed = line.trim_end_matches(' ');
    if trimmed.len() > room {
        let indent = " ".repeat(indent);
        let options = textwrap::Options::new(room).subsequent_indent(&indent).break_words(false);
        text.extend([
            &textwrap::fill(trimmed, options.word_splitter(WordSplitter::NoHyphenation)),
            "\n",
        ]);
    } else if !trimmed.is_empty() {
        text.extend([trimmed, "\n"]);
    }
    line.clear();
}

pub(crate) fn is_plain(cell: &str) -> bool {
    cell.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

fn width_of(cell: &str) -> usize {
    if cell.is_ascii() { cell.len() } else { measure_text_width(cell) }
}
