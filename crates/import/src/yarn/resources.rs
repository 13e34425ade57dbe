//! The ways in which YARN writes amounts of resources.

use apportion_notation::quantity;
use indexmap::IndexMap;
use toml::Value;

use crate::value::{self, Parsed, fits};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    /// For memory, in MiB.
    Amount(f64),
    Percent(f64),
    Weight(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Resources {
    Every(Part),
    Each(IndexMap<String, Part>),
}

impl Part {
    /// `base` is what a percentage is of.
    pub(super) fn value(self, resource: &str, base: &str) -> Value {
        match self {
            Self::Amount(amount) => value::amount(resource, amount),
            Self::Percent(percent) => value::percentage(percent, base),
            Self::Weight(weight) => format!("{weight}w").into(),
        }
    }

    fn is_zero(self) -> bool {
        let (Self::Amount(number) | Self::Percent(number) | Self::Weight(number)) = self;
        number == 0.0
    }
}

impl Resources {
    /// The Capacity Scheduler's `30`, `3w` or `[memory=10240,vcores=50%]`.
    pub(super) fn of_capacity(text: &str) -> Parsed<Self> {
        if let Some(inner) = text.strip_prefix('[') {
            return named(inner.strip_suffix(']').ok_or("the closing ] is missing")?);
        }
        Ok(Self::Every(match part("", text)? {
            Part::Amount(percent) => Part::Percent(percent),
            other => other,
        }))
    }

    /// The Fair Scheduler's `50%`, `40% memory, 60% cpu`, `1024 mb, 4 vcores` or `vcores=4, ...`.
    pub(super) fn of_fair(text: &str) -> Parsed<Self> {
        if text.contains('=') {
            return named(text);
        }
        if let Some(Ok(percent)) = text.strip_suffix('%').map(quantity::number) {
            return Ok(Self::Every(Part::Percent(percent)));
        }
        let usage = || {
            format!("{text:?} should be like `1024 mb, 4 vcores`, `50%` or `40% memory, 60% cpu`")
        };
        let mut parts = IndexMap::new();
        let mut rest = text.trim();
        while let Some(start) = rest.find(char::is_alphabetic) {
            let after = rest[start..].trim_start_matches(char::is_alphabetic);
            let (number, unit) = (rest[..start].trim(), &rest[start..rest.len() - after.len()]);
            let units = if number.ends_with('%') { ["memory", "cpu"] } else { ["mb", "vcores"] };
            let position = units.iter().position(|it| fits(it, unit)).ok_or_else(usage)?;
            let resource = ["memory", "cpu"][position];
            parts.insert(resource.to_owned(), part(resource, number)?);
            rest = after.trim_start_matches(|it: char| it == ',' || it.is_whitespace());
        }
        if parts.len() == 2 && rest.is_empty() { Ok(Self::Each(parts)) } else { Err(usage()) }
    }

    /// One part of everything is written for each of `spread`, if that names any.
    pub(super) fn value(&self, base: &str, spread: &[&str]) -> Value {
        match self {
            Self::Every(part) if spread.is_empty() => part.value("", base),
            Self::Every(part) => value::table(spread.iter().map(|&it| (it, part.value(it, base)))),
            Self::Each(parts) => {
                value::table(parts.iter().map(|(it, part)| (it, part.value(it, base))))
            }
        }
    }

    pub(super) fn get(&self, resource: &str) -> Option<Part> {
        match self {
            Self::Every(part) => Some(*part),
            Self::Each(parts) => parts.get(resource).copied(),
        }
    }

    pub(super) fn is_zero(&self) -> bool {
        self.get("memory").is_none_or(Part::is_zero)
    }

    pub(super) fn is_everything(&self) -> bool {
        *self == Self::Every(Part::Percent(100.0))
    }

    /// Lowers what is plainly above `max`, and says whether anything was.
    pub(super) fn lower_to(&mut self, max: &Self) -> bool {
        let Self::Each(parts) = self else { return false };
        let before = parts.clone();
        for (resource, part) in parts.iter_mut() {
            if let (Part::Amount(own), Some(Part::Amount(most))) = (part, max.get(resource)) {
                *own = own.min(most);
            }
        }
        before != *parts
    }
}

fn named(text: &str) -> Parsed<Resources> {
    let entry = |entry: &str| {
        let (name, amount) =
            entry.split_once('=').ok_or_else(|| format!("{entry:?} should be NAME=AMOUNT"))?;
        let resource = match name.trim() {
            name if fits("memory memory-mb", name) => "memory",
            name if fits("vcores", name) => "cpu",
            // Such as yarn.io/gpu.
            name => name.rsplit('/').next().unwrap_or_default(),
        };
        Ok((resource.to_owned(), part(resource, amount.trim())?))
    };
    text.split(',').map(entry).collect::<Parsed<_>>().map(Resources::Each)
}

fn part(resource: &str, text: &str) -> Parsed<Part> {
    if let Some(number) = text.strip_suffix('%') {
        quantity::number(number).map(Part::Percent)
    } else if let Some(number) = text.strip_suffix(['w', 'W']) {
        quantity::number(number).map(Part::Weight)
    } else if resource == "memory" && text.ends_with(char::is_alphabetic) {
        // To YARN, `G` is decimal and only `Gi` is binary.
        let size =
            if text.ends_with(['i', 'B', 'b']) { text.to_owned() } else { format!("{text}B") };
        Ok(Part::Amount((quantity::bytes(&size)? >> 20) as f64))
    } else {
        let number = quantity::number(text)?;
        Ok(Part::Amount(if resource.is_empty() { number } else { number.floor() }))
    }
}
