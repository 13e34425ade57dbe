//! Qualities of service, and who may use each.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::dump::{Associations, Record};
use super::limits::{self, Holder};
use crate::draft::{Draft, Origin, Section};
use crate::setting::Setting;
use crate::source::Result;

/// Each user is held against each, so this bounds the work.
const MOST_QUALITIES: usize = 256;

pub(super) fn write(
    associations: &Associations,
    is_enforced: bool,
    draft: &mut Draft,
) -> Result<()> {
    let mut members = IndexMap::<&str, IndexSet<&str>>::new();
    for (name, quality) in &associations.qualities {
        let section = Section::named("qos", name);
        draft.copy(&section, "priority", quality.settings.get("Priority"))?;
        limits::write(&section, Holder::Quality, &quality.settings, is_enforced, draft)?;
        members.entry(name).or_default();
    }
    let records = associations.accounts.values().chain(associations.users.values());
    let all = || records.clone().map(|it| &it.settings).chain([&associations.cluster]);
    for list in all().filter_map(|it| it.get("QOS")) {
        draft.ledger.carried(list.id);
        for item in list.items() {
            members.entry(list.check_name(item.trim_start_matches(['+', '-']))?).or_default();
        }
        if members.len().max(list.items().count()) > MOST_QUALITIES {
            return Err(list
                .error(format!("at most {MOST_QUALITIES} qualities of service can be imported")));
        }
    }
    for ((_, name), user) in &associations.users {
        allowed(associations, user)
            .into_iter()
            .for_each(|quality| _ = members[quality].insert(name));
    }
    let everyone = associations.users.keys().map(|(_, name)| name).unique().count();
    let has_lists = all().any(|it| it.get("QOS").is_some());
    let usual = associations.cluster.get("DefaultQOS");
    let usual_name = usual.map_or("normal", Setting::text);
    for (name, users) in members {
        let section = Section::named("qos", name);
        draft.declare(&section);
        if has_lists && users.len() < everyone {
            draft.set(
                &section,
                "members",
                Vec::from_iter(users),
                "those with it in any of their accounts",
            )?;
        }
        if name == usual_name {
            draft.set(&section, "default", true, Origin::or(usual, "Slurm's default"))?;
        }
    }
    for own in all().filter_map(|it| it.get("DefaultQOS")) {
        match own.text() == usual_name {
            true => draft.ledger.implied(own),
            false => {
                draft.ledger.dropped(own, "everyone has the same default: name this one with --qos")
            }
        }
    }
    Ok(())
}

/// A list replaces the one above it, unless its names start with + or -.
fn allowed<'a>(associations: &'a Associations, user: &'a Record) -> IndexSet<&'a str> {
    let upwards =
        [user].into_iter().chain(associations.lineage(&user.parent)).map(|it| &it.settings);
    let lists = upwards.chain([&associations.cluster]).filter_map(|it| it.get("QOS")).collect_vec();
    let mut allowed = IndexSet::new();
    for list in lists.into_iter().rev() {
        if list.items().any(|item| !item.starts_with(['+', '-'])) {
            allowed.clear();
        }
        for item in list.items() {
            let name = item.trim_start_matches(['+', '-']);
            _ = if item.starts_with('-') {
                allowed.swap_remove(name)
            } else {
                allowed.insert(name)
            };
        }
    }
    allowed
}
