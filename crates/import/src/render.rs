//! Writes a draft as a commented policy file, and has the policy reader check it.

use apportion_engine::Amounts;
use apportion_notation::document::Document;
use apportion_notation::name::printable;
use apportion_notation::policy;
use itertools::Itertools;

use crate::draft::{Draft, Origin, Section};
use crate::format::System;
use crate::ledger::{Entry, Fate};
use crate::source::{Error, Place, Result, Source};
use crate::value::{quoted, shortened};

const WIDTH: usize = 100;
const COMMENT_COLUMN: usize = 40;

struct Page<'a> {
    draft: &'a Draft,
    text: String,
    /// Where the key that each setting gave starts, to trace the reader's complaints back.
    origins: Vec<(usize, Origin)>,
    /// With one file, a line's number is enough.
    names_files: bool,
}

pub(crate) fn policy(draft: &Draft, system: System, sources: &[Source]) -> Result<String> {
    let names_files = sources.len() > 1;
    let mut page = Page { draft, text: String::new(), origins: Vec::new(), names_files };
    let files = sources.iter().map(|source| &source.name).join(", ");
    page.paragraph("", &format!("Imported from {}: {files}", system.name()));
    page.paragraph(
        "",
        "Each key says where it comes from. The other settings are listed at the end.",
    );
    if !draft.usage.is_empty() {
        page.paragraph(
            "",
            "Past usage is no part of a policy. `apportion import --usage usage.sh FILE...` writes \
             it as a script: apply this policy, and then run `sh usage.sh`.",
        );
    }
    page.sections();
    page.reasons("Approximated", &[Fate::Approximated]);
    page.reasons("Dropped", &[Fate::Dropped, Fate::Unknown]);
    page.names("Carried over with no key of their own", Fate::Implied);
    page.names("No bearing on sharing", Fate::Unrelated);
    page.checked()
}

impl Page<'_> {
    /// Comment lines. Nothing in `text` can end one early.
    fn paragraph(&mut self, indent: &str, text: &str) {
        let mut line = format!("#{indent}");
        for (index, word) in text.split_whitespace().map(printable).enumerate() {
            if index > 0 && line.len() + word.len() >= WIDTH {
                self.text += &(std::mem::replace(&mut line, format!("#{indent}")) + "\n");
            }
            line.extend([" ", &word]);
        }
        self.text += &(line + "\n");
    }

    fn place(&self, place: &Place) -> String {
        if self.names_files { place.to_string() } else { format!("line {}", place.line) }
    }

    fn origin(&self, origin: Origin) -> String {
        match origin {
            Origin::Default(reason) => reason.to_owned(),
            Origin::Setting(id) => {
                let entry = &self.draft.ledger.entries[id];
                let remark = if entry.fate() == Fate::Approximated { ", approximated" } else { "" };
                format!("{}{remark}", self.place(&entry.setting.place))
            }
        }
    }

    fn sections(&mut self) {
        let rank = |section: &Section| match section {
            Section::Top => (0, ""),
            Section::Fixed(_) => (1, ""),
            Section::Named("queue", _) => (2, ""),
            Section::Named(kind, _) => (3, *kind),
            Section::Rule(_) => (4, ""),
        };
        for (section, keys) in self.draft.sections.iter().sorted_by_key(|it| rank(it.0)) {
            let origins = keys.values().flat_map(|key| &key.origins);
            let first = origins.copied().find(|it| matches!(it, Origin::Setting(_)));
            self.origins.extend(first.map(|origin| (self.text.len(), origin)));
            self.text += &match section {
                Section::Top => "\n".to_owned(),
                Section::Fixed(name) => format!("\n[{name}]\n"),
                Section::Named(kind, name) => format!("\n[{kind}.{}]\n", quoted(name)),
                Section::Rule(_) => "\n[[placement]]\n".to_owned(),
            };
            for (name, key) in keys {
                self.origins.push((self.text.len(), key.origins[0]));
                let comment = key.origins.iter().map(|&it| self.origin(it)).unique().join("; ");
                let pair = format!("{name} = {}", key.value);
                self.text += &format!("{pair:COMMENT_COLUMN$}  # {}\n", printable(&comment));
            }
        }
    }

    /// Settings with the same reason stand together under it.
    fn reasons(&mut self, heading: &str, fates: &[Fate]) {
        let mut by_reason = indexmap::IndexMap::<String, Vec<&Entry>>::new();
        for entry in self.draft.ledger.entries.iter().filter(|it| fates.contains(&it.fate())) {
            let reason = match entry.fate() {
                Fate::Unknown => "the importer does not know this setting".to_owned(),
                _ => entry.reasons.iter().map(|it| shortened(it, 400)).take(10).join("; "),
            };
            by_reason.entry(reason).or_default().push(entry);
        }
        self.text.extend((!by_reason.is_empty()).then(|| format!("\n# {heading}\n")));
        for (reason, entries) in by_reason {
            self.text += "#\n";
            for entry in entries {
                let setting = &entry.setting;
                let mut line =
                    format!("{}: {}", self.place(&setting.place), shortened(&setting.name, 200));
                // A setting that nobody knows may be a password.
                if entry.fate() != Fate::Unknown && !setting.text().is_empty() {
                    let value = shortened(setting.text(), 60);
                    line += &format!(" = {}", value.split_whitespace().join(" "));
                }
                self.text += &format!("# {}\n", printable(&line));
            }
            self.paragraph("    ", &reason);
        }
    }

    fn names(&mut self, heading: &str, fate: Fate) {
        let entries = self.draft.ledger.entries.iter().filter(|it| it.fate() == fate);
        let keys = entries.map(|it| shortened(it.setting.key(), 200)).unique().join(", ");
        if !keys.is_empty() {
            self.text += &format!("\n# {heading}\n#\n");
            self.paragraph("", &keys);
        }
    }

    /// The rules of a policy are the reader's alone, so a value that breaks one is found here.
    fn checked(self) -> Result<String> {
        let document = Document { name: "the imported policy".to_owned(), text: self.text };
        let Err(diagnostic) = policy::read(&document, &Amounts::new(), &[]) else {
            return Ok(document.text);
        };
        let traced = diagnostic.cause().and_then(|(offset, cause)| {
            let (_, origin) = self.origins.iter().rfind(|(start, _)| *start <= offset)?;
            Some(self.draft.error(*origin, cause))
        });
        Err(traced.unwrap_or_else(|| Error::general(diagnostic.to_string())))
    }
}
