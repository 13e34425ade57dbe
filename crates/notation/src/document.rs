//! Strict reading of a TOML file, with errors that point at the place.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::{name, quantity};

/// The largest file that is read.
pub const LARGEST_FILE: usize = 16 << 20;

/// A fault in a file, rendered with its line and a caret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic(String, Option<(usize, String)>);

impl Diagnostic {
    /// The byte at which the fault starts, and its bare message.
    pub fn cause(&self) -> Option<(usize, &str)> {
        self.1.as_ref().map(|(offset, message)| (*offset, message.as_str()))
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Diagnostic {}

/// A fault at some place in the text.
#[derive(Clone, Debug)]
pub struct Problem {
    message: String,
    span: Range<usize>,
    help: Vec<String>,
}

impl Problem {
    /// Adds a line of advice.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help.push(help.into());
        self
    }
}

/// A file's name and text.
#[derive(Clone, Debug)]
pub struct Document {
    /// What errors call it.
    pub name: String,
    /// Its content.
    pub text: String,
}

impl Document {
    /// Decodes a file that is UTF-8, or has a byte-order mark.
    pub fn new(name: impl Into<String>, bytes: &[u8]) -> Self {
        Self { name: name.into(), text: encoding_rs::UTF_8.decode(bytes).0.into_owned() }
    }

    /// Parses the text and hands its top table to `read`.
    pub fn read<T>(
        &self,
        read: impl FnOnce(&Value) -> Result<T, Problem>,
    ) -> Result<T, Diagnostic> {
        if self.text.len() > LARGEST_FILE {
            let name = name::printable(&self.name);
            let message = format!("{name} is larger than {}MiB", LARGEST_FILE >> 20);
            return Err(Diagnostic(message, None));
        }
        let parsed = DeTable::parse(&self.text).map_err(|error| {
            let span = error.span().unwrap_or(0..0);
            let cut_short = span.end >= self.text.trim_end().len() && !self.text.ends_with('\n');
            let help = cut_short.then(|| "the file ends here: is it complete?".to_owned());
            Problem { message: error.message().to_owned(), span, help: help.into_iter().collect() }
        });
        let top = parsed.map(|table| Spanned::new(0..0, DeValue::Table(table.into_inner())));
        let result = top.and_then(|top| read(&Value { key: "", key_span: 0..0, value: &top }));
        result.map_err(|problem| self.render(&problem))
    }

    fn render(&self, problem: &Problem) -> Diagnostic {
        let caret = AnnotationKind::Primary.span(problem.span.clone());
        let snippet =
            Snippet::source(&self.text).path(name::printable(&self.name)).annotation(caret);
        let help = problem.help.iter().map(|help| Level::HELP.message(name::printable(help)));
        let title = Level::ERROR.no_name().primary_title(name::printable(&problem.message));
        let rendered = Renderer::plain().render(&[title.element(snippet).elements(help)]);
        Diagnostic(rendered, Some((problem.span.start, problem.message.clone())))
    }
}

/// A value, with the key that it stands under.
#[derive(Clone, Debug)]
pub struct Value<'a> {
    /// The key.
    pub key: &'a str,
    key_span: Range<usize>,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table whose keys are all known.
#[derive(Debug)]
pub struct Table<'a> {
    whole: Value<'a>,
    entries: Vec<Value<'a>>,
}

impl<'a> Value<'a> {
    /// A fault in this value.
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem { message: message.into(), span: self.value.span(), help: Vec::new() }
    }

    /// A fault in this value's key.
    pub fn key_problem(&self, message: impl Into<String>) -> Problem {
        Problem { span: self.key_span.clone(), ..self.problem(message) }
    }

    fn mismatch(&self, expected: &str) -> Problem {
        let found = self.value.get_ref().type_str();
        self.problem(format!("`{}` should be {expected}, but is of type {found}", self.key))
    }

    /// Whether this is a table.
    pub fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }

    /// The entries of a table with keys of the writer's choosing, in the order written.
    pub fn entries(&self) -> Result<Vec<Value<'a>>, Problem> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.mismatch("a table"))?;
        let entries = table.iter().map(|(key, value)| Value {
            key: key.get_ref(),
            key_span: key.span(),
            value,
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.key_span.start);
        Ok(entries)
    }

    /// A table that may have only the `known` keys.
    pub fn table(&self, known: &[&str]) -> Result<Table<'a>, Problem> {
        let entries = self.entries()?;
        if let Some(entry) = entries.iter().find(|entry| !known.contains(&entry.key)) {
            let problem = entry.key_problem(format!("unknown key `{}`", entry.key));
            return Err(match name::nearest(entry.key, known.iter().copied()) {
                Some(meant) => problem.help(format!("did you mean `{meant}`?")),
                None => problem.help(format!("the keys here are {}", known.join(", "))),
            });
        }
        Ok(Table { whole: self.clone(), entries })
    }

    /// The items of an array.
    pub fn items(&self) -> Result<Vec<Value<'a>>, Problem> {
        let Some(array) = self.value.get_ref().as_array() else {
            let key = self.key;
            let example =
                if self.is_table() { format!("[[{key}]]") } else { format!("{key} = [...]") };
            return Err(self.mismatch("a list").help(format!("write {example}")));
        };
        Ok(array.iter().map(|value| Value { value, ..self.clone() }).collect())
    }

    /// A string, or a number as it was written.
    pub fn text(&self) -> Result<Cow<'a, str>, Problem> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(Cow::Borrowed(text)),
            DeValue::Float(number) => Ok(Cow::Borrowed(number.as_str())),
            DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix())
            {
                Ok(number) => Ok(Cow::Owned(number.to_string())),
                Err(_) => Err(self.problem("this number is far too large")),
            },
            _ => Err(self.mismatch("a string or a number")),
        }
    }

    /// What `reader` makes of the text.
    pub fn parse<T>(&self, reader: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Problem> {
        reader(&self.text()?).map_err(|message| self.problem(message))
    }

    /// `true` or `false`.
    pub fn boolean(&self) -> Result<bool, Problem> {
        self.value.get_ref().as_bool().ok_or_else(|| self.mismatch("true or false"))
    }

    /// A duration.
    pub fn duration(&self) -> Result<Duration, Problem> {
        self.parse(quantity::duration)
    }

    /// A duration that is more than 0.
    pub fn positive_duration(&self) -> Result<Duration, Problem> {
        let duration = Some(self.duration()?).filter(|duration| !duration.is_zero());
        duration.ok_or_else(|| self.problem(format!("`{}` must be more than 0", self.key)))
    }

    /// A number within `range`.
    pub fn number(&self, range: std::ops::RangeInclusive<f64>) -> Result<f64, Problem> {
        let number = Some(self.parse(quantity::signed)?).filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.problem(format!(
                "`{}` must be from {:?} to {:?}",
                self.key,
                range.start(),
                range.end()
            ))
        })
    }

    /// A duration, or the `word` for none.
    pub fn duration_or(&self, word: &str) -> Result<Option<Duration>, Problem> {
        if self.text()?.trim().eq_ignore_ascii_case(word) {
            return Ok(None);
        }
        self.duration().map(Some).map_err(|problem| problem.help(format!("or write {word:?}")))
    }

    /// A whole number within `range`.
    pub fn count(&self, range: std::ops::RangeInclusive<u32>) -> Result<u32, Problem> {
        let count = u32::try_from(self.parse(quantity::count)?).ok();
        count.filter(|count| range.contains(count)).ok_or_else(|| {
            self.problem(format!(
                "`{}` must be from {} to {}",
                self.key,
                range.start(),
                range.end()
            ))
        })
    }

    /// A name that may stand in a path. `what` is for the error.
    pub fn name(&self, what: &str) -> Result<String, Problem> {
        self.parse(|text| name::check(what, text).map(|()| text.to_owned()))
    }

    /// The meaning of one of several words, in any case.
    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T, Problem> {
        let text = self.text()?;
        let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        chosen.map(|(_, meaning)| meaning.clone()).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| format!("{word:?}")).collect();
            self.problem(format!("`{}` cannot be {text:?}", self.key))
                .help(format!("write {}", words.join(" or ")))
        })
    }
}

impl<'a> Table<'a> {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&Value<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// The value under `key`, which must be there.
    pub fn require(&self, key: &str) -> Result<&Value<'a>, Problem> {
        self.get(key).ok_or_else(|| self.problem(format!("`{key}` is missing")))
    }

    /// What `read` makes of the value under `key`, if there is one.
    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        self.get(key).map(read).transpose()
    }

    /// Overwrites `setting` if there is a value under `key`.
    pub fn set<T>(
        &self,
        key: &str,
        setting: &mut T,
        read: impl FnOnce(&Value<'a>) -> Result<T, Problem>,
    ) -> Result<(), Problem> {
        if let Some(value) = self.read(key, read)? {
            *setting = value;
        }
        Ok(())
    }

    /// What `read` makes of each item of the array under `key`, if there is one.
    pub fn each<T>(
        &self,
        key: &str,
        read: impl FnMut(&Value<'a>) -> Result<T, Problem>,
    ) -> Result<Vec<T>, Problem> {
        self.read(key, Value::items)?.unwrap_or_default().iter().map(read).collect()
    }

    /// A fault in the table as a whole.
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        self.whole.problem(message)
    }
}
