//! The syntax of what `sacctmgr dump` writes, and the associations in it.

use indexmap::IndexMap;

use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::{Result, Source, key_and_value, split_unquoted, unquoted};
use crate::value::{Parsed, fits};

pub(super) const ROOT: &str = "root";
const DEEPEST: usize = 32;
const MOST_FIELDS: usize = 256;

/// An account, a user in an account, or a quality of service.
#[derive(Debug)]
pub(super) struct Record {
    pub(super) name: Setting,
    /// The account that it is in.
    pub(super) parent: String,
    pub(super) settings: Settings,
    pub(super) raw_usage: f64,
}

#[derive(Debug, Default)]
pub(super) struct Associations {
    /// The root's settings.
    pub(super) cluster: Settings,
    /// Parents come before their children.
    pub(super) accounts: IndexMap<String, Record>,
    /// By account and name.
    pub(super) users: IndexMap<(String, String), Record>,
    pub(super) qualities: IndexMap<String, Record>,
    cluster_name: Option<Setting>,
}

pub(crate) fn is_line(line: &str) -> bool {
    line.split_once('-')
        .is_some_and(|(title, _)| fits("Cluster Parent Account User QOS", title.trim()))
}

impl Record {
    fn new(name: &Setting, parent: &str) -> Self {
        Self {
            name: name.clone(),
            parent: parent.to_owned(),
            settings: Settings::default(),
            raw_usage: 0.0,
        }
    }
}

impl Associations {
    pub(super) fn add(&mut self, source: &Source, ledger: &mut Ledger) -> Result<()> {
        let mut parent = ROOT.to_owned();
        for (place, line) in source.lines().filter(|(_, line)| !line.trim_start().starts_with('#'))
        {
            let (title, rest) =
                line.split_once('-').filter(|_| is_line(line)).ok_or_else(|| {
                    place.error(
                        "this should start with Cluster, Parent, Account, User or QOS, and -",
                    )
                })?;
            let fields = fields(rest).map_err(|cause| place.error(cause))?;
            let (title, name) = (title.trim(), fields.first().map_or("", |it| unquoted(it)));
            let name = ledger.enter(&place, title, name)?;
            name.check_name(name.text())?;
            ledger.implied(&name);
            let mut stated = Vec::new();
            for field in &fields[1..] {
                let (key, value) = key_and_value(&place, field)?;
                stated.push(ledger.enter(
                    &place,
                    &format!("{title} {} {key}", name.text()),
                    &value,
                )?);
            }
            let settings = match &*title.to_lowercase() {
                "parent" if name.text() == ROOT || self.accounts.contains_key(name.text()) => {
                    parent = name.text().to_owned();
                    continue;
                }
                "parent" => {
                    return Err(
                        name.error(format!("no account `{}` is defined above", name.text()))
                    );
                }
                "cluster" => self.cluster(&name)?,
                "account" if name.text() == ROOT => &mut self.cluster,
                "account" => &mut self.account(&name, &parent)?.settings,
                "user" => &mut self.user(&name, &parent).settings,
                _ => {
                    &mut self
                        .qualities
                        .entry(name.text().to_owned())
                        .or_insert_with(|| Record::new(&name, ROOT))
                        .settings
                }
            };
            for setting in stated {
                if fits("Partition", setting.key()) {
                    ledger.approximated(&setting, "a user has one association with an account");
                } else {
                    settings.insert(setting.key(), setting.clone(), ledger);
                }
            }
        }
        Ok(())
    }

    fn cluster(&mut self, name: &Setting) -> Result<&mut Settings> {
        match self.cluster_name.replace(name.clone()).filter(|it| it.text() != name.text()) {
            Some(other) => {
                Err(name
                    .error(format!("{} is of another cluster: import one at a time", other.place)))
            }
            None => Ok(&mut self.cluster),
        }
    }

    pub(super) fn account(&mut self, name: &Setting, parent: &str) -> Result<&mut Record> {
        if self.lineage(parent).count() >= DEEPEST {
            return Err(name.error(format!("accounts may be nested at most {DEEPEST} deep")));
        }
        Ok(self.accounts.entry(name.text().to_owned()).or_insert_with(|| Record::new(name, parent)))
    }

    pub(super) fn user(&mut self, name: &Setting, account: &str) -> &mut Record {
        let key = (account.to_owned(), name.text().to_owned());
        self.users.entry(key).or_insert_with(|| Record::new(name, account))
    }

    /// This account and those above it, but for the root.
    pub(super) fn lineage(&self, account: &str) -> impl Iterator<Item = &Record> {
        std::iter::successors(self.accounts.get(account), |it| self.accounts.get(&it.parent))
    }
}

/// Colons also stand unquoted in times and in the names of GPU models.
fn fields(text: &str) -> Parsed<Vec<String>> {
    let mut fields: Vec<String> = Vec::new();
    let parts = split_unquoted(text, |it| it == ':')?;
    if parts.len() > MOST_FIELDS {
        return Err(format!("a line may have at most {MOST_FIELDS} fields"));
    }
    for part in parts {
        let continues = |last: &str| {
            let name = last.rsplit([',', '=']).next().unwrap_or_default();
            fits("gres/*", name)
                || (last.contains('=') && part.bytes().all(|it| it.is_ascii_digit()))
        };
        match fields.last_mut() {
            Some(last) if continues(last) => last.extend([":", part]),
            _ => fields.push(part.to_owned()),
        }
    }
    Ok(fields)
}
