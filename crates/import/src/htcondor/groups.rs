//! Accounting groups and their quotas.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;

use super::macros::Macros;
use crate::draft::{Draft, Origin, Section};
use crate::setting::Setting;
use crate::source::Result;
use crate::value::{number, percentage, table, within};

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    pub(super) path: String,
    /// That of its users.
    pub(super) factor: Option<f64>,
}

/// By name in lower case.
pub(super) type Groups = IndexMap<String, Group>;

/// Adds a group's queue, unless its parent is missing.
pub(super) fn add(
    name: &str,
    from: &Setting,
    groups: &mut Groups,
    draft: &mut Draft,
) -> Result<Option<Section>> {
    let (parent, own) = name.rsplit_once('.').unwrap_or(("", name));
    let parent = match groups.get(&parent.to_lowercase()) {
        Some(parent) => &parent.path,
        None if parent.is_empty() => "",
        None => {
            draft
                .ledger
                .dropped(from, format!("the parent of {name} is not listed, so it is left out"));
            return Ok(None);
        }
    };
    let path = within(parent, from.check_name(own)?);
    let queue = draft.add_queue(&path, from)?;
    groups.insert(name.to_lowercase(), Group { path, factor: None });
    Ok(Some(queue))
}

pub(super) fn read(macros: &mut Macros, draft: &mut Draft) -> Result<Groups> {
    let mut groups = Groups::new();
    let Some(list) = macros.expanded("GROUP_NAMES", &mut draft.ledger)? else { return Ok(groups) };
    if list.value.contains('#') {
        return Err(
            list.error("to HTCondor, a comment here names more groups: give it its own line")
        );
    }
    let names = list.items().unique_by(|name| name.to_lowercase());
    let parent_of = |name: &str| name.rsplit_once('.').map(|it| it.0.to_lowercase());
    let mut quotas = Vec::new();
    let mut divided_statically = HashSet::new();
    for name in names.sorted_by_cached_key(|name| {
        name.to_lowercase().split('.').map(str::to_owned).collect_vec()
    }) {
        let Some(queue) = add(name, &list, &mut groups, draft)? else { continue };
        let fixed = macros.number(&format!("GROUP_QUOTA_{name}"), &mut draft.ledger)?;
        divided_statically.extend(fixed.is_some().then(|| parent_of(name)));
        quotas.push((name, queue, fixed));
    }
    for (name, queue, fixed) in quotas {
        let dynamic = macros.number(&format!("GROUP_QUOTA_DYNAMIC_{name}"), &mut draft.ledger)?;
        let (quota, origin) = match (&fixed, &dynamic) {
            (Some((cpus, setting)), unused) => {
                unused
                    .iter()
                    .for_each(|it| draft.ledger.dropped(&it.1, "the static quota prevails"));
                (number(*cpus), setting.into())
            }
            (None, Some((fraction, setting))) => {
                let base = match parent_of(name) {
                    parent if divided_statically.contains(&parent) => "rest",
                    Some(_) => "parent",
                    None => "cluster",
                };
                (percentage(fraction * 100.0, base), setting.into())
            }
            (None, None) => {
                (0.into(), Origin::Default("it has no quota, so it runs only on surplus"))
            }
        };
        draft.set(&queue, "guarantee", table([("cpu", quota)]), origin)?;
        surplus(name, &queue, macros, draft)?;
        if parent_of(name).is_none() {
            draft.set(&queue, "members", vec!["*"], "a job may name any group")?;
        }
        if let Some((factor, setting)) =
            macros.number(&format!("GROUP_PRIO_FACTOR_{name}"), &mut draft.ledger)?
        {
            groups[&name.to_lowercase()].factor = Some(factor);
            draft.ledger.dropped(
                &setting,
                "users are compared only within their group, where all have this factor",
            );
        }
    }
    Ok(groups)
}

fn surplus(name: &str, queue: &Section, macros: &mut Macros, draft: &mut Draft) -> Result<()> {
    let mut switch = |key: &str| {
        let general = macros.boolean(key, &mut draft.ledger)?;
        Ok(macros.boolean(&format!("{key}_{name}"), &mut draft.ledger)?.or(general))
    };
    let (accepts, regroups) = (switch("GROUP_ACCEPT_SURPLUS")?, switch("GROUP_AUTOREGROUP")?);
    if let Some((true, setting)) = &regroups {
        draft.ledger.approximated(
            setting,
            "what is left goes to groups by quota, not to users by priority",
        );
    }
    match accepts.iter().chain(&regroups).find(|it| it.0) {
        Some((_, setting)) => draft.set(queue, "weight", "guarantee", setting),
        None => {
            let origin = Origin::or(accepts.as_ref().map(|it| &it.1), "HTCondor's default");
            draft.set(queue, "surplus", false, origin)
        }
    }
}
