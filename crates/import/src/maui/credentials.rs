//! `USERCFG` and its kin: targets, priorities and limits.

use apportion_engine::ANY;
use apportion_notation::quantity;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use toml::Value;

use crate::draft::{Draft, Rule, Section};
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::Result;
use crate::value::{amount, fits, number, table};

const KINDS: [(&str, &str); 5] = [
    ("USERCFG", "user"),
    ("GROUPCFG", "group"),
    ("ACCOUNTCFG", "queue"),
    ("CLASSCFG", "class"),
    ("QOSCFG", "qos"),
];

/// Maui's key, and the resource that it bounds, or none for the number of jobs.
const LIMITS: [(&str, Option<&str>); 4] = [
    ("MAXJOB", None),
    ("MAXPE", Some("cpu")),
    ("MAXPROC", Some("cpu")),
    ("MAXMEM", Some("memory")),
];

/// Our word for the credential that a key configures.
pub(super) fn kind(key: &str) -> Option<&'static str> {
    KINDS.iter().find(|it| fits(it.0, key)).map(|it| it.1)
}

/// By kind and name, each with the setting that first names it.
#[derive(Debug, Default)]
pub(super) struct Credentials(IndexMap<(&'static str, String), (Setting, Settings)>);

impl Credentials {
    pub(super) fn insert(
        &mut self,
        kind: &'static str,
        name: &str,
        setting: Setting,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let name = if name == "DEFAULT" { ANY } else { setting.check_name(name)? };
        let entry = self
            .0
            .entry((kind, name.to_owned()))
            .or_insert_with(|| (setting.clone(), Settings::default()));
        entry.1.insert(setting.key(), setting.clone(), ledger);
        Ok(())
    }

    /// Jobs can name only the queues, classes and qualities of service that a policy has.
    pub(super) fn mention(&mut self, kind: &'static str, name: &str, from: &Setting) {
        if !["user", "group"].contains(&kind) {
            self.0
                .entry((kind, name.to_owned()))
                .or_insert_with(|| (from.clone(), Settings::default()));
        }
    }

    pub(super) fn write(mut self, draft: &mut Draft) -> Result<()> {
        self.write_choices(draft)?;
        let none = Settings::default();
        for ((kind, name), (first, own)) in
            self.0.iter().sorted_by_key(|((_, name), _)| name != ANY)
        {
            let defaults = self.0.get(&(*kind, ANY.to_owned())).map_or(&none, |it| &it.1);
            let section = Section::named(kind, name);
            draft.declare(&section);
            if *kind == "queue" {
                draft.queues.insert(name.clone());
                // Queues have no defaults, so each is given them.
                write_terms(&section, defaults, &none, draft)?;
                if name == ANY {
                    let reason = "it is copied to each account that these files name; \
                                  give any other a queue like them";
                    draft.ledger.approximated(first, reason);
                }
            }
            write_terms(&section, own, defaults, draft)?;
        }
        Ok(())
    }

    /// The qualities of service that users and groups may choose, and their usual accounts.
    fn write_choices(&mut self, draft: &mut Draft) -> Result<()> {
        let mut members = IndexMap::<String, (IndexSet<String>, Vec<Setting>)>::new();
        let mut accounts = Vec::new();
        // A user's own account comes before their group's, and that before everyone's.
        let choosers =
            self.0.iter().sorted_by_key(|((kind, name), _)| (name == ANY, *kind != "user"));
        for ((kind, name), (_, settings)) in choosers {
            let who = match *kind {
                "group" if name != ANY => format!("@{name}"),
                "user" | "group" => name.clone(),
                _ => ANY.to_owned(),
            };
            for list in ["QLIST", "QDEF"].iter().filter_map(|key| settings.get(key)) {
                for qos in list.text().split([':', ',']).map(|it| it.trim_end_matches(['&', '^'])) {
                    let entry = members.entry(list.check_name(qos)?.to_owned()).or_default();
                    entry.0.insert(who.clone());
                    entry.1.push(list.clone());
                }
                if who == ANY && name != ANY {
                    draft.ledger.approximated(
                        list,
                        "anyone may use these, whatever their class or account",
                    );
                }
            }
            match settings.get("QDEF") {
                Some(usual) if name == ANY => {
                    draft.set(&Section::named("qos", usual.text()), "default", true, usual)?
                }
                Some(usual) => {
                    draft.ledger.approximated(usual, "they may use it, but must name it with --qos")
                }
                None => {}
            }
            if let Some(account) = settings.get("ADEF").filter(|_| ["user", "group"].contains(kind))
            {
                let queue = Some(account.check_name(account.text())?.to_owned());
                draft.add_rule(Rule { who: Some(who), queue, ..Rule::default() }, account)?;
                accounts.push(account.clone());
            }
        }
        accounts.iter().for_each(|account| self.mention("queue", account.text(), account));
        for (qos, (members, lists)) in members {
            lists.iter().for_each(|list| draft.ledger.carried(list.id));
            draft.set(
                &Section::named("qos", &qos),
                "members",
                Vec::from_iter(members),
                &lists[0],
            )?;
        }
        Ok(())
    }
}

fn write_terms(
    section: &Section,
    own: &Settings,
    defaults: &Settings,
    draft: &mut Draft,
) -> Result<()> {
    match own.get("PRIORITY") {
        // To Maui, 0 is the same as no priority of one's own.
        Some(priority) if priority.signed()? == 0.0 => draft.ledger.implied(priority),
        priority => draft.copy(section, "priority", priority)?,
    }
    own.get("FSTARGET").map_or(Ok(()), |target| write_target(section, target, draft))?;
    let is_queue = matches!(section, Section::Named("queue", _));
    for (key, resource) in LIMITS {
        let has_soft_default = defaults.get(key).is_some_and(|it| it.value.contains(','));
        let per_user = own.get(&format!("{key}[USER]")).filter(|_| is_queue);
        for (prefix, limit) in [("", own.get(key)), ("each_user.", per_user)] {
            let Some(limit) = limit else { continue };
            let read = |text| limit.parse(|_| quantity::signed(text));
            let (soft, hard) = limit.text().split_once(',').unwrap_or((limit.text(), limit.text()));
            let (soft, hard) = (read(soft)?, read(hard)?);
            if hard <= 0.0 {
                draft.ledger.implied(limit);
                continue;
            }
            let ours = if resource.is_some() { "max" } else { "max_running" };
            let value = |most| resource.map_or(number(most), |it| table([(it, amount(it, most))]));
            let soft = if soft > 0.0 { soft.min(hard) } else { hard };
            if soft < hard || has_soft_default {
                draft.set(section, &format!("{prefix}soft_{ours}"), value(soft), limit)?;
            }
            draft.set(section, &format!("{prefix}{ours}"), value(hard), limit)?;
            if key == "MAXPE" {
                draft.ledger.approximated(
                    limit,
                    "CPUs are counted, not their equivalents, and MAXPROC prevails",
                );
            }
        }
    }
    // A table of limits replaces the default one whole, whereas in Maui each falls back by itself.
    for key in ["max", "soft_max"] {
        let Section::Named(kind, _) = section else { break };
        let tables = [&Section::named(kind, ANY), section]
            .map(|it| draft.get(it, key).and_then(Value::as_table));
        if let [Some(default), Some(own)] = tables {
            let missing =
                default.clone().into_iter().filter(|(resource, _)| !own.contains_key(resource));
            let missing = missing.collect_vec();
            if !missing.is_empty() {
                draft.set(section, key, table(missing), "with the default's")?;
            }
        }
    }
    Ok(())
}

fn write_target(section: &Section, target: &Setting, draft: &mut Draft) -> Result<()> {
    let digits = target.text().trim_end_matches(['+', '-', '%', '^']);
    let percent = target.parse(|_| quantity::number(digits))?;
    if percent == 0.0 {
        draft.ledger.implied(target);
        return Ok(());
    }
    let words = match &target.text()[digits.len()..] {
        "" => "",
        "+" => "at least ",
        "-" => "at most ",
        "%" => {
            draft
                .ledger
                .approximated(target, "usage above it lowers a job's priority, and blocks nothing");
            "at most "
        }
        _ => {
            draft
                .ledger
                .dropped(target, "past usage blocks nothing; `max` bounds what is held now");
            return Ok(());
        }
    };
    draft.set(section, "target", format!("{words}{percent}%"), target)
}
