//! Rows under a header, whatever separates their fields and whatever stands above them.

use std::io::{BufRead, Read};

use csv::{ReaderBuilder, StringRecord};

use super::bars;
use super::source::{Place, Source, Unreadable};

const SEPARATORS: [u8; 4] = *b"|,;\t";
/// How far down a header is looked for.
const TITLE_LINES: usize = 50;

/// The spellings of one column's name, in lower case and without punctuation, the best first.
pub(super) type Names = &'static [&'static str];

pub(super) struct Sheet<'a> {
    pub(super) place: Place,
    pub(super) header: Header,
    /// The lines above where `rows` starts.
    skipped: u64,
    rows: csv::Reader<Box<dyn BufRead + 'a>>,
    record: StringRecord,
}

pub(super) struct Header {
    written: Vec<String>,
    plain: Vec<String>,
    separator: u8,
}

pub(super) struct Row<'a> {
    header: &'a Header,
    record: &'a StringRecord,
    /// How far bars within free text have moved each column. Empty if there are none.
    shifts: Vec<Option<usize>>,
    pub(super) line: u64,
}

fn reader<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    // `sacct` quotes nothing, so a quote in its output is only a quote.
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).quoting(separator != b'|');
    builder.delimiter(separator).from_reader(text)
}

fn fields(line: &str, separator: u8) -> Vec<String> {
    let record = reader(line.as_bytes(), separator).into_records().next().and_then(Result::ok);
    record.iter().flatten().map(|field| field.trim().to_owned()).collect()
}

impl Header {
    fn new(written: Vec<String>, separator: u8) -> Self {
        let plain =
            |name: &String| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
        Self { plain: written.iter().map(plain).collect(), written, separator }
    }

    pub(super) fn column(&self, names: Names) -> Option<usize> {
        names.iter().find_map(|name| self.plain.iter().position(|it| it == name))
    }

    pub(super) fn name(&self, column: usize) -> &str {
        &self.plain[column]
    }

    /// The names of the columns that are not among these.
    pub(super) fn others(&self, columns: &[Option<usize>]) -> Vec<&str> {
        let others = self.written.iter().enumerate().filter(|it| !columns.contains(&Some(it.0)));
        others.map(|(_, name)| &**name).filter(|name| !name.is_empty()).collect()
    }

    /// Refuses two columns of one of these names, since either might be the one that is meant.
    pub(super) fn check_unique(&self, columns: &[Option<usize>]) -> Result<(), String> {
        let repeats = |&&column: &&usize| self.plain[column + 1..].contains(&self.plain[column]);
        match columns.iter().flatten().find(repeats) {
            Some(&column) => Err(format!("two columns are named {:?}", self.written[column])),
            None => Ok(()),
        }
    }
}

impl<'a> Sheet<'a> {
    /// The first line, by its position, that has one of the `telling` columns among others.
    pub(super) fn find_header(source: &Source, telling: Names) -> Option<(usize, Header)> {
        let lines = source.opening.lines().take(TITLE_LINES).enumerate();
        let splits = lines.flat_map(|(position, line)| {
            SEPARATORS.map(|it| (position, Header::new(fields(line, it), it)))
        });
        let mut headers = splits.filter(|(_, it)| it.plain.len() > 1);
        headers.find(|(_, header)| header.column(telling).is_some())
    }

    pub(super) fn below(source: Source<'a>, (position, header): (usize, Header)) -> Self {
        Self::new(source, position as u64 + 1, header)
    }

    /// With names that the user gives. A first row with no digit in the `telling` column is a header.
    pub(super) fn named(source: Source<'a>, names: &[String], telling: Names) -> Self {
        let mut lines = source.opening.lines().enumerate();
        let (position, first) = lines.find(|(_, line)| !line.trim().is_empty()).unwrap_or((0, ""));
        let distance = |separator: &u8| fields(first, *separator).len().abs_diff(names.len());
        let separator = SEPARATORS.into_iter().min_by_key(distance).expect("there are several");
        let header = Header::new(names.to_vec(), separator);
        let cell = header.column(telling).and_then(|it| fields(first, separator).get(it).cloned());
        let is_header = cell.is_some_and(|it| !it.is_empty() && !it.contains(char::is_numeric));
        Self::new(source, position as u64 + u64::from(is_header), header)
    }

    fn new(mut source: Source<'a>, skipped: u64, header: Header) -> Self {
        // These lines are in memory, so reading them cannot fail.
        (0..skipped).for_each(|_| drop(source.text.skip_until(b'\n')));
        let rows = reader(source.text, header.separator);
        Self { place: source.place, header, skipped, rows, record: StringRecord::new() }
    }

    /// Hands `visit` each row that is not blank, a comment, a rule or the header again.
    pub(super) fn each(
        &mut self,
        mut visit: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<(), Unreadable> {
        let header = &self.header;
        let may_overflow = header.separator == b'|' && header.column(bars::FREE_TEXT).is_some();
        while self.rows.read_record(&mut self.record).map_err(|it| self.place.fault(it))? {
            let record = &self.record;
            let line = self.skipped + record.position().map_or(0, csv::Position::line);
            let is_row =
                |line: &str| line.split(char::from(header.separator)).count() >= header.plain.len();
            if record.iter().any(|cell| cell.lines().skip(1).any(is_row)) {
                return Err(self.place.fault_at(line, "a quote is not closed"));
            }
            let cells = || record.iter().map(str::trim);
            if cells().all(|cell| cell.bytes().all(|byte| byte == b'-'))
                || (record[0].starts_with('#') && record.len() != header.plain.len())
                || cells().eq(header.written.iter().map(String::as_str))
            {
                continue;
            }
            let shifts =
                if may_overflow { bars::shifts(&header.plain, record) } else { Vec::new() };
            let row = Row { header, record, shifts, line };
            if !may_overflow && cells().skip(header.plain.len()).any(|it| !it.is_empty()) {
                let (found, named) = (record.len(), header.plain.len());
                let cause = format!("it has {found} fields, but the header names {named}");
                return Err(self.place.fault_at(line, cause));
            }
            visit(&row).map_err(|cause| self.place.fault_at(line, cause))?;
        }
        Ok(())
    }
}

impl Row<'_> {
    /// A cell that has something in it.
    pub(super) fn text(&self, column: Option<usize>) -> Option<&str> {
        let position = column? + self.shifts.get(column?).copied().unwrap_or(Some(0))?;
        self.record.get(position).map(str::trim).filter(|text| !text.is_empty())
    }

    /// What `reader` makes of a cell, given its text and its column's name.
    pub(super) fn read<T>(
        &self,
        column: Option<usize>,
        reader: impl FnOnce(&str, &str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let Some((text, column)) = self.text(column).zip(column) else { return Ok(None) };
        let in_column = |cause| format!("in `{}`, {cause}", self.header.written[column]);
        // Where semicolons separate fields, a point often separates thousands.
        let has_thousands = |(whole, rest): (&str, &str)| {
            whole.len() <= 3 && rest.len() == 3 && !whole.starts_with('0')
        };
        if self.header.separator == b';'
            && text.parse::<f64>().is_ok()
            && text.split_once('.').is_some_and(has_thousands)
        {
            return Err(in_column(format!(
                "{text:?} is ambiguous: write thousands with no mark, or add a 0 to the decimals"
            )));
        }
        reader(text, self.header.name(column)).map(Some).map_err(in_column)
    }

    /// Whether it is known where each of these columns is.
    pub(super) fn has_all(&self, columns: &[Option<usize>]) -> bool {
        let is_lost = |&column: &usize| self.shifts.get(column) == Some(&None);
        self.record.len() >= self.header.plain.len() && !columns.iter().flatten().any(is_lost)
    }
}
