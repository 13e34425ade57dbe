//! What became of each setting in the files.

use std::collections::BTreeSet;

use crate::setting::Setting;
use crate::source::{Place, Result};
use crate::value::fits;

const MOST_SETTINGS: usize = 500_000;
const MOST_BYTES: usize = 64 << 20;

/// A setting has the last of these that anything has said of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    /// No reader knows it.
    Unknown,
    /// It does not bear on sharing.
    Unrelated,
    /// It holds with no key of its own.
    Implied,
    Dropped,
    Carried,
    Approximated,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) setting: Setting,
    fate: Fate,
    pub(crate) reasons: BTreeSet<String>,
}

impl Entry {
    pub(crate) fn fate(&self) -> Fate {
        match self.fate {
            // Some of it was dropped, and some was not.
            Fate::Carried if !self.reasons.is_empty() => Fate::Approximated,
            fate => fate,
        }
    }
}

/// How many settings there are of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// They have the same effect in the policy.
    pub carried: usize,
    /// They have a like effect.
    pub approximated: usize,
    /// They have none, or are not known.
    pub dropped: usize,
    /// They do not bear on sharing.
    pub unrelated: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) entries: Vec<Entry>,
    bytes: usize,
}

impl Ledger {
    pub(crate) fn enter(&mut self, place: &Place, name: &str, value: &str) -> Result<Setting> {
        let id = self.entries.len();
        if id == MOST_SETTINGS {
            return Err(place.error(format!("at most {MOST_SETTINGS} settings can be imported")));
        }
        // A name repeats its owner's, so the size of the files does not bound this.
        self.bytes += name.len() + value.len();
        if self.bytes > MOST_BYTES {
            return Err(
                place.error(format!("the settings come to more than {}MiB", MOST_BYTES >> 20))
            );
        }
        let setting = Setting { id, place: place.clone(), name: name.into(), value: value.into() };
        let reasons = BTreeSet::new();
        self.entries.push(Entry { setting: setting.clone(), fate: Fate::Unknown, reasons });
        Ok(setting)
    }

    fn mark(&mut self, id: usize, fate: Fate, reason: Option<String>) {
        let entry = &mut self.entries[id];
        entry.fate = entry.fate.max(fate);
        entry.reasons.extend(reason);
    }

    pub(crate) fn carried(&mut self, id: usize) {
        self.mark(id, Fate::Carried, None);
    }

    pub(crate) fn implied(&mut self, setting: &Setting) {
        self.mark(setting.id, Fate::Implied, None);
    }

    pub(crate) fn unrelated(&mut self, setting: &Setting) {
        self.mark(setting.id, Fate::Unrelated, None);
    }

    pub(crate) fn approximated(&mut self, setting: &Setting, reason: impl Into<String>) {
        self.mark(setting.id, Fate::Approximated, Some(reason.into()));
    }

    pub(crate) fn dropped(&mut self, setting: &Setting, reason: impl Into<String>) {
        self.mark(setting.id, Fate::Dropped, Some(reason.into()));
    }

    /// Drops a setting unless a reader has taken it up.
    pub(crate) fn otherwise_dropped(&mut self, setting: &Setting, reason: &str) {
        if self.entries[setting.id].fate == Fate::Unknown {
            self.dropped(setting, reason);
        }
    }

    pub(crate) fn replaced(&mut self, earlier: &Setting, later: &Setting) {
        if earlier.value == later.value {
            self.implied(earlier);
        } else {
            self.dropped(earlier, format!("it is set again at {}", later.place));
        }
    }

    /// Accounts for the settings that no reader took up, by [patterns](fits) of their keys: those
    /// that are `dropped`, each with the reason, and those that are `unrelated` to sharing.
    pub(crate) fn explain_rest(&mut self, dropped: &[(&str, &str)], unrelated: &str) {
        for entry in self.entries.iter_mut().filter(|it| it.fate == Fate::Unknown) {
            let key = entry.setting.key();
            if let Some((_, reason)) = dropped.iter().find(|(patterns, _)| fits(patterns, key)) {
                entry.fate = Fate::Dropped;
                entry.reasons.insert((*reason).to_owned());
            } else if fits(unrelated, key) {
                entry.fate = Fate::Unrelated;
            }
        }
    }

    pub(crate) fn tally(&self) -> Tally {
        let count =
            |fates: &[Fate]| self.entries.iter().filter(|it| fates.contains(&it.fate())).count();
        Tally {
            carried: count(&[Fate::Carried, Fate::Implied]),
            approximated: count(&[Fate::Approximated]),
            dropped: count(&[Fate::Dropped, Fate::Unknown]),
            unrelated: count(&[Fate::Unrelated]),
        }
    }
}
