//! What `condor_userprio` prints: real priorities, and factors, floors and ceilings.

use super::groups::{self, Group, Groups};
use crate::columns::Columns;
use crate::draft::{Draft, Section};
use crate::setting::Setting;
use crate::source::{Result, Source};
use crate::value::{number, table};

/// What HTCondor reads for a user with no usage.
const LEAST_REAL_PRIORITY: f64 = 0.5;
const LONGEST_NAME: usize = 512;

pub(crate) fn is_heading(line: &str) -> bool {
    line.trim_start().starts_with("User Name ")
}

pub(super) fn read(
    source: &Source,
    groups: &mut Groups,
    default_factor: f64,
    draft: &mut Draft,
) -> Result<()> {
    let columns = Columns::read(source, is_heading, 2)?;
    let has = |heading| columns.find(heading).is_some();
    if !(has("RealPriority") || has("EffectivePriority") && has("PriorityFactor")) {
        return Err(columns
            .place
            .error("there are no real priorities: use `condor_userprio -all -allusers`"));
    }
    // A group's row, and how far it is indented, heads those of its users.
    let mut heading: Option<(usize, Group)> = None;
    for row in &columns.rows {
        let name = draft.ledger.enter(&row.place, "UserName", row.cell(0))?;
        draft.ledger.implied(&name);
        if name.text().len() > LONGEST_NAME {
            return Err(name.error(format!("it is longer than {LONGEST_NAME} bytes")));
        }
        let mut cell = |heading| columns.setting(row, name.text(), heading, &mut draft.ledger);
        let factor = cell("PriorityFactor")?;
        let factor_value = factor.as_ref().map(Setting::number).transpose()?;
        let Some((submitter, _)) = name.text().split_once('@') else {
            let key = name.text().to_lowercase();
            if key != "<none>" && !groups.contains_key(&key) {
                add_group(&name, groups, draft)?;
            }
            factor.inspect(|it| draft.ledger.implied(it));
            let group = groups.get_mut(&key).map(|group| {
                group.factor = factor_value.or(group.factor);
                group.clone()
            });
            heading = group.map(|group| (row.indent, group));
            continue;
        };
        let bounds = [("guarantee", cell("SubmitterFloor")?), ("max", cell("SubmitterCeiling")?)];
        let (real, from) = match (cell("RealPriority")?, factor_value) {
            (Some(real), _) => (real.number()?, real),
            (None, factor) => match cell("EffectivePriority")?.zip(factor) {
                Some((effective, factor)) => (effective.number()? / factor.max(1.0), effective),
                None => return Err(row.place.error("this row has no priority")),
            },
        };
        let above = heading.as_ref().filter(|(indent, _)| row.indent > *indent);
        let (group, user) =
            above.map(|it| (&it.1, submitter)).or_else(|| split(submitter, groups)).unzip();
        let user = name.check_name(user.unwrap_or(submitter))?;
        if real > LEAST_REAL_PRIORITY {
            draft.usage.add_user(group.map_or("", |it| &it.path), user, real);
        }
        draft.ledger.carried(from.id);
        let section = Section::named("user", user);
        if let Some((setting, factor)) = factor.as_ref().zip(factor_value) {
            // A group's factor is left out, so one of its users keeps only their ratio to it.
            let usual = group.and_then(|it| it.factor).unwrap_or(default_factor);
            draft.ledger.implied(setting);
            if factor != usual {
                let factor = (factor * default_factor / usual.max(1.0)).max(1.0);
                draft.set(&section, "factor", number(factor), setting)?;
                group.inspect(|_| {
                    draft.ledger.approximated(setting, "it holds for the user in every queue")
                });
            }
        }
        for (key, bound) in bounds.iter().filter_map(|(key, bound)| Some((key, bound.as_ref()?))) {
            match bound.signed()? {
                ..=0.0 => draft.ledger.implied(bound),
                cpus => draft.set(&section, key, table([("cpu", number(cpus))]), bound)?,
            }
        }
    }
    Ok(())
}

/// A group that the configuration lacks. The listing leaves its parents out if they are idle.
fn add_group(name: &Setting, groups: &mut Groups, draft: &mut Draft) -> Result<()> {
    let text = name.text();
    for end in text.match_indices('.').map(|(dot, _)| dot).chain([text.len()]) {
        if !groups.contains_key(&text[..end].to_lowercase()) {
            groups::add(&text[..end], name, groups, draft)?;
        }
    }
    draft.ledger.approximated(name, "the group has no quota here: import the configuration too");
    Ok(())
}

/// `group.subgroup.user`, at the longest name of a group, since a user's name may have dots too.
fn split<'a>(submitter: &'a str, groups: &'a Groups) -> Option<(&'a Group, &'a str)> {
    let mut dots = submitter.rmatch_indices('.').map(|(position, _)| position);
    dots.find_map(|dot| {
        Some((groups.get(&submitter[..dot].to_lowercase())?, &submitter[dot + 1..]))
    })
}
