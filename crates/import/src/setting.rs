//! One setting of another scheduler, and sets of them by key.

use std::fmt::Display;
use std::rc::Rc;

use apportion_notation::quantity;
use indexmap::IndexMap;

use crate::ledger::Ledger;
use crate::source::{Error, Place, Result};
use crate::value::{self, shortened};

#[derive(Clone, Debug)]
pub(crate) struct Setting {
    /// Its position in the ledger.
    pub(crate) id: usize,
    pub(crate) place: Place,
    /// Whose it is, if anyone's, and then its key as the last word.
    pub(crate) name: Rc<str>,
    /// Not trimmed, since a space has a meaning in YARN's access lists.
    pub(crate) value: Rc<str>,
}

impl Setting {
    pub(crate) fn key(&self) -> &str {
        self.name.rsplit(' ').next().unwrap_or_default()
    }

    pub(crate) fn text(&self) -> &str {
        self.value.trim()
    }

    /// Whether its value fits one of the [patterns](value::fits).
    pub(crate) fn is(&self, patterns: &str) -> bool {
        value::fits(patterns, self.text())
    }

    pub(crate) fn error(&self, cause: impl Display) -> Error {
        self.place.error(format!("{}: {cause}", shortened(&self.name, 200)))
    }

    pub(crate) fn parse<T>(&self, read: impl FnOnce(&str) -> value::Parsed<T>) -> Result<T> {
        read(self.text()).map_err(|cause| self.error(cause))
    }

    pub(crate) fn number(&self) -> Result<f64> {
        self.parse(quantity::number)
    }

    pub(crate) fn signed(&self) -> Result<f64> {
        self.parse(quantity::signed)
    }

    pub(crate) fn boolean(&self) -> Result<bool> {
        self.parse(value::boolean)
    }

    /// The items of a list with commas or spaces.
    pub(crate) fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty())
    }

    /// Checks a name that this setting gives.
    pub(crate) fn check_name<'a>(&self, name: &'a str) -> Result<&'a str> {
        value::plain_name(name).map_err(|cause| self.error(cause))
    }
}

/// The last setting of each key.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    by_key: IndexMap<String, Setting>,
    exact_case: bool,
}

impl Settings {
    pub(crate) fn with_exact_case() -> Self {
        Self { exact_case: true, ..Self::default() }
    }

    fn folded(&self, key: &str) -> String {
        if self.exact_case { key.to_owned() } else { key.to_lowercase() }
    }

    pub(crate) fn insert(&mut self, key: &str, setting: Setting, ledger: &mut Ledger) {
        if let Some(earlier) = self.by_key.insert(self.folded(key), setting.clone()) {
            ledger.replaced(&earlier, &setting);
        }
    }

    /// Takes those of `defaults` that it lacks.
    pub(crate) fn fall_back_on(&mut self, defaults: &Self) {
        for (key, setting) in &defaults.by_key {
            self.by_key.entry(key.clone()).or_insert_with(|| setting.clone());
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Setting> {
        self.by_key.get(&self.folded(key))
    }

    /// The first of these keys, which spaces separate, that is set.
    pub(crate) fn any(&self, keys: &str) -> Option<&Setting> {
        keys.split(' ').find_map(|key| self.get(key))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Setting)> {
        self.by_key.iter().map(|(key, setting)| (key.as_str(), setting))
    }
}

/// A switch that is off unless it is set, and needs no key of its own.
pub(crate) fn is_on(switch: Option<&Setting>, ledger: &mut Ledger) -> Result<bool> {
    switch.inspect(|it| ledger.implied(it)).map_or(Ok(false), Setting::boolean)
}
