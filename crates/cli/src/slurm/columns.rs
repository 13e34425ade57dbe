//! Slurm's two kinds of table: that of `squeue` and `sinfo`, and that of the accounting commands.

use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use apportion_notation::name::printable;
use itertools::Itertools;

use super::options::Options;

const USUAL_WIDTH: usize = 20;
const USUAL_LINE: usize = 128;
const WIDEST: usize = 10_000;
const SPACES: &str = match str::from_utf8(&[b' '; WIDEST]) {
    Ok(spaces) => spaces,
    Err(_) => unreachable!(),
};

/// Something that can be listed. `Value` says how to get it.
#[derive(Clone, Copy)]
pub(super) struct Field<Value> {
    /// For `%` formats; a space if it has none.
    pub(super) letter: char,
    /// In lower case, with spaces between them.
    pub(super) names: &'static str,
    pub(super) heading: &'static str,
    pub(super) value: Value,
}

pub(super) const fn field<Value>(
    letter: char,
    names: &'static str,
    heading: &'static str,
    value: Value,
) -> Field<Value> {
    Field { letter, names, heading, value }
}

pub(super) struct Column<Value> {
    pub(super) field: Field<Value>,
    /// With 0, as wide as its text.
    width: usize,
    is_right: bool,
    suffix: String,
}

pub(super) struct Columns<Value> {
    prefix: String,
    pub(super) all: Vec<Column<Value>>,
    /// Headings are underlined, and what is cut short ends with `+`.
    is_ruled: bool,
    has_headings: bool,
}

/// Takes `.10` from the start of a text.
fn take_width(text: &str) -> (bool, Option<usize>, &str) {
    let rest = text.strip_prefix('.').unwrap_or(text);
    let (digits, after) =
        rest.split_at(rest.find(|it: char| !it.is_ascii_digit()).unwrap_or(rest.len()));
    (rest.len() < text.len(), digits.parse().ok().map(|it: usize| it.min(WIDEST)), after)
}

impl<Value: Copy> Columns<Value> {
    /// From `--Format` or `--format`, or else `usual`, which is like the latter.
    pub(super) fn of_listing(
        options: &Options,
        usual: &str,
        fields: &[Field<Value>],
    ) -> Result<Self> {
        let mut columns = Self {
            prefix: String::new(),
            all: Vec::new(),
            is_ruled: false,
            has_headings: !options.has("noheader"),
        };
        let latest = options.latest(&["format", "Format"]).0;
        if let Some(format) = options.get("Format").filter(|_| latest == Some("Format")) {
            for item in format.split(',') {
                let (name, rest) = item.split_once(':').unwrap_or((item, "20"));
                let field = fields
                    .iter()
                    .find(|it| it.names.split(' ').any(|it| it.eq_ignore_ascii_case(name)));
                let (field, (is_right, width, suffix)) = (
                    *field.ok_or_else(|| anyhow!("Invalid job format specification: {name}"))?,
                    take_width(rest),
                );
                columns.all.push(Column {
                    field,
                    width: width.unwrap_or(0),
                    is_right,
                    suffix: suffix.to_owned(),
                });
            }
            return Ok(columns);
        }
        ensure!(
            options.get("format") != Some("%all"),
            "%all is not supported by Apportion; name the fields"
        );
        let mut pieces = options.get("format").unwrap_or(usual).split('%');
        columns.prefix = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (is_right, width, rest) = take_width(piece);
            let mut characters = rest.chars();
            let field = characters
                .next()
                .and_then(|letter| fields.iter().find(|it| it.letter == letter && letter != ' '));
            let field = *field.ok_or_else(|| {
                anyhow!("Invalid job format specification: {}", rest.chars().take(1).join(""))
            })?;
            columns.all.push(Column {
                field,
                width: width.unwrap_or(0),
                is_right,
                suffix: characters.collect(),
            });
        }
        Ok(columns)
    }

    /// From names such as `state%20`. A field's heading has its usual width after a `%`, which is
    /// negative if it is set to the left.
    pub(super) fn of_accounts(
        options: &Options,
        format: &[&str],
        fields: &[Field<Value>],
    ) -> Result<Self> {
        let style = options.latest(&["parsable", "parsable2"]).0;
        let delimiter = options.get("delimiter").unwrap_or("|");
        let column = |item: &&str| {
            let (name, stated) =
                item.split_once('%').map_or((*item, None), |(name, width)| (name, Some(width)));
            let lower = name.to_lowercase();
            let named = |test: &dyn Fn(&str) -> bool| {
                fields.iter().find(|it| it.heading.contains('%') && it.names.split(' ').any(test))
            };
            let field = named(&|it| it == lower).or_else(|| named(&|it| it.starts_with(&lower)));
            let field = *field.ok_or_else(|| anyhow!("Invalid field requested: \"{name}\""))?;
            let (heading, usual) = field.heading.split_once('%').unwrap_or_default();
            let width = stated.unwrap_or(usual).parse::<isize>().unwrap_or(USUAL_WIDTH as isize);
            let (is_right, width, suffix) = match style {
                Some(_) => (false, 0, delimiter),
                None => (width > 0, width.unsigned_abs().min(WIDEST), " "),
            };
            anyhow::Ok(Column {
                field: Field { heading, ..field },
                width,
                is_right,
                suffix: suffix.to_owned(),
            })
        };
        let mut all: Vec<_> = format.iter().map(column).try_collect()?;
        if let Some(it) = all.last_mut().filter(|_| style == Some("parsable2")) {
            it.suffix.clear();
        }
        Ok(Self {
            prefix: String::new(),
            all,
            is_ruled: style.is_none(),
            has_headings: !options.has("noheader"),
        })
    }

    pub(super) fn write_headings(&self, out: &mut impl Write) -> io::Result<()> {
        if self.has_headings {
            self.write_line(out, self.all.iter().map(|it| it.field.heading.to_owned()), false)?;
            if self.is_ruled {
                self.write(out, self.all.iter().map(|it| "-".repeat(it.width)))?;
            }
        }
        Ok(())
    }

    pub(super) fn write(
        &self,
        out: &mut impl Write,
        cells: impl IntoIterator<Item = String>,
    ) -> io::Result<()> {
        self.write_line(out, cells, self.is_ruled)
    }

    fn write_line(
        &self,
        out: &mut impl Write,
        cells: impl IntoIterator<Item = String>,
        marks_cuts: bool,
    ) -> io::Result<()> {
        let mut line = String::with_capacity(USUAL_LINE);
        self.add_line(&mut line, cells, marks_cuts);
        out.write_all(line.as_bytes())
    }

    pub(super) fn add_line(
        &self,
        text: &mut String,
        cells: impl IntoIterator<Item = String>,
        marks_cuts: bool,
    ) {
        *text += &self.prefix;
        for (Column { width, is_right, suffix, .. }, cell) in self.all.iter().zip(cells) {
            let mut cell = if crate::table::is_plain(&cell) { cell } else { printable(&cell) };
            let length = if cell.is_ascii() { cell.len() } else { cell.chars().count() };
            if *width > 0 && length > *width {
                cell = cell
                    .chars()
                    .take(width - usize::from(marks_cuts))
                    .chain(marks_cuts.then_some('+'))
                    .collect();
            }
            let padding = &SPACES[..width.saturating_sub(length)];
            text.extend(if *is_right {
                [padding, &cell, suffix]
            } else {
                [&cell, padding, suffix]
            });
        }
        text.push('\n');
    }
}
