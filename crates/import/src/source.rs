//! A file to import, and errors that name a place in it.

use std::fmt;
use std::rc::Rc;

use apportion_notation::document::{Document, LARGEST_FILE};
use apportion_notation::name::printable;

use crate::format::Format;
use crate::value::shortened;

const TEMPLATE_MARKS: [&str; 3] = ["{{", "{%", "<%"];

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why the files cannot be imported, on one line that is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Error {
    pub(crate) fn general(cause: impl AsRef<str>) -> Self {
        Self(printable(&shortened(cause.as_ref(), 1000)))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) file: Rc<str>,
    pub(crate) line: usize,
}

impl Place {
    pub(crate) fn error(&self, cause: impl fmt::Display) -> Error {
        Error::general(format!("{self}: {cause}"))
    }

    /// Refuses text that a template engine was meant to fill in.
    pub(crate) fn check_rendered(&self, text: &str) -> Result<()> {
        let Some(start) = TEMPLATE_MARKS.iter().filter_map(|mark| text.find(mark)).min() else {
            return Ok(());
        };
        let place = Self { line: self.line + text[..start].matches('\n').count(), ..self.clone() };
        let mark = shortened(text[start..].lines().next().unwrap_or_default(), 40);
        Err(place.error(format!("`{mark}` is part of a template: import the rendered file")))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

pub(crate) struct Source {
    pub(crate) name: Rc<str>,
    /// Its lines end in `\n`, however they were saved.
    pub(crate) text: String,
    pub(crate) format: Format,
    line_ends: Vec<usize>,
}

impl Source {
    pub(crate) fn new(document: &Document) -> Result<Self> {
        let name: Rc<str> = document.name.as_str().into();
        if document.text.len() > LARGEST_FILE {
            return Err(Error::general(format!("{name} is larger than {}MiB", LARGEST_FILE >> 20)));
        }
        let text = document.text.replace("\r\n", "\n").replace('\r', "\n");
        // DOS editors end a file with this character.
        let text = text.trim_end_matches('\u{1a}').to_owned();
        let format = Format::of(&text);
        if format != Some(Format::Xml) {
            for (line, text) in (1..).zip(text.lines()) {
                Place { file: name.clone(), line }.check_rendered(without_comment(text))?;
            }
        }
        let format = format.ok_or_else(|| unknown(&name, &text))?;
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Ok(Self { name, text, format, line_ends })
    }

    pub(crate) fn place(&self, line: usize) -> Place {
        Place { file: self.name.clone(), line }
    }

    pub(crate) fn place_of(&self, offset: usize) -> Place {
        self.place(1 + self.line_ends.partition_point(|&end| end < offset))
    }

    /// The lines that are not blank, as they stand.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (Place, &str)> {
        let filled = (1..).zip(self.text.lines()).filter(|(_, text)| !text.trim().is_empty());
        filled.map(|(line, text)| (self.place(line), text))
    }

    /// Lines joined where they end in a backslash. `content` gives what is not comment in a line,
    /// or nothing for one that a continuation passes over.
    pub(crate) fn statements(&self, content: fn(&str) -> Option<&str>) -> Vec<(Place, String)> {
        let mut statements: Vec<(Place, String)> = Vec::new();
        let mut continued = false;
        for (line, text) in (1..).zip(self.text.lines()) {
            let Some(text) = content(text).map(str::trim) else { continue };
            let part = text.strip_suffix('\\').unwrap_or(text);
            match statements.last_mut() {
                Some((_, statement)) if continued => statement.push_str(part),
                _ if text.is_empty() => {}
                _ => statements.push((self.place(line), part.to_owned())),
            }
            continued = part.len() < text.len();
        }
        statements.retain(|(_, statement)| !statement.trim().is_empty());
        statements
    }
}

pub(crate) fn of_format(sources: &[Source], format: Format) -> impl Iterator<Item = &Source> {
    sources.iter().filter(move |source| source.format == format)
}

pub(crate) fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default()
}

/// Splits at the separators that are outside quotes.
pub(crate) fn split_unquoted(
    text: &str,
    is_separator: fn(char) -> bool,
) -> std::result::Result<Vec<&str>, &'static str> {
    let mut open = None;
    let parts = text.split(|character| {
        match open {
            Some(quote) if quote == character => open = None,
            None if "'\"".contains(character) => open = Some(character),
            _ => {}
        }
        open.is_none() && is_separator(character)
    });
    let parts = parts.map(str::trim).filter(|part| !part.is_empty()).collect();
    if open.is_some() { Err("a quote is not closed") } else { Ok(parts) }
}

/// The pairs of `A=1 B = "2 3"`.
pub(crate) fn pairs(place: &Place, text: &str) -> Result<Vec<(String, String)>> {
    let words = split_unquoted(text, char::is_whitespace).map_err(|cause| place.error(cause))?;
    let mut words = words.into_iter().peekable();
    let mut pairs = Vec::new();
    while let Some(word) = words.next() {
        let mut pair = word.to_owned();
        pair.extend(words.next_if(|next| next.starts_with('=')));
        if pair.ends_with('=') {
            pair.extend(words.next_if(|next| pairs.is_empty() || !next.contains('=')));
        }
        pairs.push(key_and_value(place, &pair)?);
    }
    Ok(pairs)
}

pub(crate) fn key_and_value(place: &Place, text: &str) -> Result<(String, String)> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => {
            Ok((key.trim().to_owned(), unquoted(value).to_owned()))
        }
        _ => Err(place.error(format!("`{}` should be KEY=VALUE", shortened(text, 60)))),
    }
}

pub(crate) fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inner = ['\'', '"'].iter().find_map(|&it| text.strip_prefix(it)?.strip_suffix(it));
    inner.unwrap_or(text)
}

fn unknown(name: &Rc<str>, text: &str) -> Error {
    match text.lines().position(|line| !without_comment(line).trim().is_empty()) {
        None => Error::general(format!("{name}:1: the file has no settings")),
        Some(index) => Place { file: name.clone(), line: index + 1 }.error(
            "this is not a file of YARN, Mesos, HTCondor, Maui or Slurm that can be imported",
        ),
    }
}
