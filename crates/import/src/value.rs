//! Values that several schedulers write alike, and the same as a policy writes them.

use std::borrow::Cow;

use apportion_engine::ANY;
use apportion_notation::name;
use apportion_notation::quantity::{self, show_number};
use toml::Value;
use toml_writer::{ToTomlKey, TomlKeyBuilder};

/// The error is a cause that still lacks its place.
pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) const MINUTE: f64 = 60.0;
pub(crate) const HOUR: f64 = 60.0 * MINUTE;
pub(crate) const DAY: f64 = 24.0 * HOUR;

/// Whether `text` is, in any case, one of the words in `patterns`. A word may start or end with a
/// `*`, which stands for anything.
pub(crate) fn fits(patterns: &str, text: &str) -> bool {
    let text = text.as_bytes();
    patterns.split_whitespace().any(|pattern| {
        let word = pattern.trim_matches('*').as_bytes();
        let is_word = |part: &[u8]| part.eq_ignore_ascii_case(word);
        match (pattern.starts_with('*'), pattern.ends_with('*')) {
            _ if word.is_empty() => true,
            (true, true) => text.windows(word.len()).any(is_word),
            (true, false) => text.rchunks(word.len()).next().is_some_and(is_word),
            (false, true) => text.chunks(word.len()).next().is_some_and(is_word),
            (false, false) => is_word(text),
        }
    })
}

pub(crate) fn shortened(text: &str, characters: usize) -> Cow<'_, str> {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &text[..end]).into(),
        None => text.into(),
    }
}

pub(crate) fn boolean(text: &str) -> Parsed<bool> {
    match (fits("true yes on t 1", text), fits("false no off f 0", text)) {
        (false, false) => Err(format!("{text:?} is neither true nor false")),
        (truth, _) => Ok(truth),
    }
}

/// A name that would not stand for a group, a pattern or a path in a policy.
pub(crate) fn plain_name(text: &str) -> Parsed<&str> {
    name::check("name", text)?;
    if text == ANY || text.starts_with(['@', '%']) {
        return Err(format!("{text:?} cannot be a name, since it has a meaning in a policy"));
    }
    Ok(text)
}

/// Seconds, from numbers with colons between them that are in these `units`.
pub(crate) fn clock(text: &str, units: impl IntoIterator<Item = f64>) -> Parsed<f64> {
    let mut units = units.into_iter();
    let seconds = text.split(':').map(|part| Some(quantity::number(part).ok()? * units.next()?));
    seconds.sum::<Option<f64>>().ok_or_else(|| format!("{text:?} is not a duration"))
}

/// The path of a queue within another, which is empty for the root.
pub(crate) fn within(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}/{name}") }
}

pub(crate) fn number(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 1e15 {
        (number as i64).into()
    } else {
        number.into()
    }
}

/// Exactly, in the largest unit that divides it.
pub(crate) fn duration(seconds: f64) -> Value {
    let units = [(DAY, "d"), (HOUR, "h"), (MINUTE, "m")];
    let dividing = units.into_iter().find(|(unit, _)| seconds > 0.0 && seconds % unit == 0.0);
    let (unit, letter) = dividing.unwrap_or((1.0, "s"));
    format!("{}{letter}", show_number(seconds / unit, 3)).into()
}

/// An amount of a resource, which for memory is in MiB.
pub(crate) fn amount(resource: &str, amount: f64) -> Value {
    match resource {
        "memory" if amount > 0.0 && amount % 1024.0 == 0.0 => {
            format!("{}GiB", amount / 1024.0).into()
        }
        "memory" => format!("{amount}MiB").into(),
        _ => number(amount),
    }
}

pub(crate) fn percentage(percent: f64, base: &str) -> Value {
    format!("{}% of {base}", show_number(percent, 6)).into()
}

pub(crate) fn table<K: Into<String>>(entries: impl IntoIterator<Item = (K, Value)>) -> Value {
    Value::Table(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

/// A name as one step of a TOML key.
pub(crate) fn quoted(name: &str) -> String {
    TomlKeyBuilder::new(name).as_default().to_toml_key()
}
