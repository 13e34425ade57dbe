//! The policy that the readers write, with the origin of each key.

use apportion_engine::ANY;
use apportion_notation::document::LARGEST_FILE;
use apportion_notation::name;
use apportion_notation::policy::{MOST_COUNTED, MOST_QUEUES};
use indexmap::{IndexMap, IndexSet};
use toml::Value;

use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::{Error, Result};
use crate::usage::Usage;
use crate::value::{self, quoted};

const MOST_RULES: usize = 100_000;

/// A table of the policy file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Section {
    Top,
    /// Such as `history`.
    Fixed(&'static str),
    /// Such as `user` and `bob`.
    Named(&'static str, String),
    /// The placement rule at this position.
    Rule(usize),
}

pub(crate) const HISTORY: &Section = &Section::Fixed("history");
pub(crate) const RECLAIM: &Section = &Section::Fixed("reclaim");

impl Section {
    pub(crate) fn named(kind: &'static str, name: &str) -> Self {
        Self::Named(kind, name.to_owned())
    }

    pub(crate) fn queue(path: &str) -> Self {
        Self::named("queue", path)
    }

    pub(crate) fn every_user() -> Self {
        Self::named("user", ANY)
    }
}

/// Why a key is in the policy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    /// The setting at this position in the ledger.
    Setting(usize),
    /// The other scheduler behaves so without being told.
    Default(&'static str),
}

impl Origin {
    pub(crate) fn or(setting: Option<&Setting>, otherwise: &'static str) -> Self {
        setting.map_or(Self::Default(otherwise), Self::from)
    }
}

impl From<&Setting> for Origin {
    fn from(setting: &Setting) -> Self {
        Self::Setting(setting.id)
    }
}

impl From<&'static str> for Origin {
    fn from(reason: &'static str) -> Self {
        Self::Default(reason)
    }
}

#[derive(Debug)]
pub(crate) struct Key {
    pub(crate) value: Value,
    pub(crate) origins: Vec<Origin>,
}

/// Whose jobs a placement rule takes, and where to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rule {
    pub(crate) who: Option<String>,
    pub(crate) app: Option<String>,
    /// With none, they are refused.
    pub(crate) queue: Option<String>,
    pub(crate) overrides: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub(crate) ledger: Ledger,
    pub(crate) usage: Usage,
    pub(crate) sections: IndexMap<Section, IndexMap<String, Key>>,
    /// The paths of the queues and templates.
    pub(crate) queues: IndexSet<String>,
    rules: usize,
    counted: usize,
    bytes: usize,
}

impl Draft {
    /// Writes a key, which is in TOML's spelling. A table adds to a table that is there.
    pub(crate) fn set(
        &mut self,
        section: &Section,
        key: &str,
        value: impl Into<Value>,
        origin: impl Into<Origin>,
    ) -> Result<()> {
        let (value, origin) = (value.into(), origin.into());
        // One setting can be repeated in every queue, so the input's size does not bound this.
        self.bytes += key.len() + value.to_string().len();
        if self.bytes > LARGEST_FILE {
            let cause = format!("the policy would be larger than {}MiB", LARGEST_FILE >> 20);
            return Err(self.error(origin, &cause));
        }
        if let Origin::Setting(id) = origin {
            self.ledger.carried(id);
        }
        let keys = self.sections.entry(section.clone()).or_default();
        match (keys.get_mut(key), value) {
            (Some(Key { value: Value::Table(table), origins }), Value::Table(more)) => {
                table.extend(more);
                origins.extend(Some(origin).filter(|it| origins.last() != Some(it)));
            }
            (_, value) => drop(keys.insert(key.to_owned(), Key { value, origins: vec![origin] })),
        }
        Ok(())
    }

    /// Writes a setting's number as it stands, if there is the setting.
    pub(crate) fn copy(&mut self, to: &Section, key: &str, from: Option<&Setting>) -> Result<()> {
        from.map_or(Ok(()), |from| self.set(to, key, value::number(from.signed()?), from))
    }

    pub(crate) fn get(&self, section: &Section, key: &str) -> Option<&Value> {
        Some(&self.sections.get(section)?.get(key)?.value)
    }

    /// Puts a table in the policy, even if it gets no keys.
    pub(crate) fn declare(&mut self, section: &Section) {
        self.sections.entry(section.clone()).or_default();
    }

    pub(crate) fn add_queue(&mut self, path: &str, from: &Setting) -> Result<Section> {
        name::check_queue(path).map_err(|cause| from.error(cause))?;
        self.queues.insert(path.to_owned());
        if self.queues.len() > MOST_QUEUES {
            return Err(from.error(format!("a policy may have at most {MOST_QUEUES} queues")));
        }
        self.ledger.carried(from.id);
        let section = Section::queue(path);
        self.declare(&section);
        Ok(section)
    }

    pub(crate) fn add_rule(&mut self, rule: Rule, origin: impl Into<Origin>) -> Result<()> {
        let (section, origin) = (Section::Rule(self.rules), origin.into());
        self.rules += 1;
        if self.rules > MOST_RULES {
            return Err(self.error(origin, &format!("at most {MOST_RULES} rules can be imported")));
        }
        let keys = [
            rule.who.map(|who| ("who", Value::from(vec![who]))),
            rule.app.map(|app| ("app", app.into())),
            Some(rule.queue.map_or(("reject", true.into()), |queue| ("queue", queue.into()))),
            rule.overrides.then(|| ("override", true.into())),
        ];
        keys.into_iter().flatten().try_for_each(|(key, it)| self.set(&section, key, it, origin))
    }

    /// A licence, or the like.
    pub(crate) fn add_counted(&mut self, name: &str, count: f64, from: &Setting) -> Result<()> {
        let refusal = match name::check_custom_resource(name) {
            Err(cause) => cause,
            Ok(()) if count < 1.0 => format!("there must be at least one `{name}`"),
            Ok(()) if self.counted == MOST_COUNTED => {
                format!("a policy counts at most {MOST_COUNTED} resources")
            }
            Ok(()) => {
                self.counted += 1;
                let count = value::number(count.floor());
                return self.set(&Section::Fixed("resources"), &quoted(name), count, from);
            }
        };
        self.ledger.dropped(from, refusal);
        Ok(())
    }

    pub(crate) fn error(&self, origin: Origin, cause: &str) -> Error {
        match origin {
            Origin::Setting(id) => self.ledger.entries[id].setting.error(cause),
            Origin::Default(_) => {
                Error::general(format!("the files give no valid policy: {cause}"))
            }
        }
    }
}
