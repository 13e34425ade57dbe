//! The tree that XML and JSON files are both read into.

use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::{Error, Place, Result};

pub(crate) const DEEPEST: usize = 64;
pub(crate) const MOST_ELEMENTS: usize = 1_000_000;

#[derive(Debug)]
pub(crate) struct Element {
    /// The tag or key; empty for an item of a JSON list.
    pub(crate) name: String,
    pub(crate) place: Place,
    pub(crate) text: String,
    pub(crate) attributes: Vec<(String, String)>,
    pub(crate) children: Vec<Element>,
}

impl Element {
    pub(crate) fn new(name: &str, place: Place) -> Self {
        let name = name.to_owned();
        Self { name, place, text: String::new(), attributes: Vec::new(), children: Vec::new() }
    }

    pub(crate) fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().rfind(|child| child.name == name)
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.trim())
    }

    /// An attribute, or else the text of a child.
    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        self.attribute(name).or_else(|| Some(self.child(name)?.text.trim()))
    }

    /// Enters it in the ledger as a setting of `owner`, which may be empty.
    pub(crate) fn enter(&self, owner: &str, ledger: &mut Ledger) -> Result<Setting> {
        ledger.enter(&self.place, format!("{owner} {}", self.name).trim(), &self.text)
    }
}

pub(crate) fn too_deep(place: &Place) -> Error {
    place.error(format!("this is nested more than {DEEPEST} deep"))
}

pub(crate) fn too_many(place: &Place) -> Error {
    place.error(format!("a file may have at most {MOST_ELEMENTS} elements"))
}
