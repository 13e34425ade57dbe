//! Mesos's weights and quota, as its operator calls take and give them.

use indexmap::IndexMap;
use toml::Value;

use crate::draft::{Draft, HISTORY, RECLAIM, Section};
use crate::element::Element;
use crate::json;
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::{Result, Source};
use crate::value::{amount, fits, table};

const UNRELATED: &str =
    "type force principal frameworks resources allocated offered reserved consumed";

/// A role's settings, under the keys `weight`, `guarantee.RESOURCE` and `max.RESOURCE`.
struct Role {
    name: Setting,
    settings: Settings,
}

type Roles = IndexMap<String, Role>;

pub(crate) fn read(sources: &[Source], draft: &mut Draft) -> Result<()> {
    let mut roles = Roles::new();
    for source in sources {
        let top = json::read(&source.text, &|offset| source.place_of(offset))?;
        if !find_roles(&top, &mut roles, &mut draft.ledger)? {
            return Err(top.place.error("this JSON has no Mesos role with a weight or a quota"));
        }
    }
    draft.set(&Section::Top, "measure", "dominant", "Mesos shares by dominant resource")?;
    draft.set(HISTORY, "half_life", "off", "Mesos keeps no history")?;
    draft.set(RECLAIM, "after", "never", "Mesos takes nothing back")?;
    roles.values().try_for_each(|role| write(role, draft))?;
    draft.ledger.explain_rest(&[], UNRELATED);
    Ok(())
}

/// Each call and endpoint wraps its roles in another way, so they are looked for at any depth.
fn find_roles(element: &Element, roles: &mut Roles, ledger: &mut Ledger) -> Result<bool> {
    let is_listed = element.child("weight").or(element.child("quota")).is_some();
    if let Some(name) = element.child("role").or(element.child("name").filter(|_| is_listed)) {
        let name = name.enter("", ledger)?;
        ledger.implied(&name);
        let role = roles.entry(name.text().to_owned());
        let role = role.or_insert_with(|| Role { name, settings: Settings::with_exact_case() });
        return read_role(element, role, ledger).map(|()| true);
    }
    let mut found = false;
    let has_configs = element.child("configs").is_some();
    for child in &element.children {
        if child.name == "infos" && has_configs {
            // An answer gives each quota in the old form too, which leaves the limits out.
            let repeated = child.enter("", ledger)?;
            ledger.implied(&repeated);
        } else if child.children.is_empty() {
            child.enter("", ledger)?;
        } else {
            found |= find_roles(child, roles, ledger)?;
        }
    }
    Ok(found)
}

fn read_role(element: &Element, role: &mut Role, ledger: &mut Ledger) -> Result<()> {
    let owner = format!("role {}", role.name.text());
    for child in &element.children {
        let is_list = child.children.iter().all(|it| it.name.is_empty());
        let keys: &[&str] = match child.name.as_str() {
            "role" | "name" => continue,
            "quota" => {
                read_role(child, role, ledger)?;
                continue;
            }
            // In the form that lists its resources, a guarantee is also the limit.
            "guarantee" if is_list => &["guarantee", "max"],
            "guarantee" | "guarantees" => &["guarantee"],
            "limit" | "limits" => &["max"],
            key => {
                role.settings.insert(key, child.enter(&owner, ledger)?, ledger);
                continue;
            }
        };
        if !child.text.is_empty() {
            return Err(child.place.error(format!("`{}` should hold resources", child.name)));
        }
        for resource in &child.children {
            let name = resource.field("name").unwrap_or(&resource.name);
            let scalar = resource.child("scalar").unwrap_or(resource);
            let value = scalar.child("value").unwrap_or(scalar);
            let full_name = format!("{owner} {}.{name}", child.name);
            let setting = ledger.enter(&value.place, &full_name, &value.text)?;
            for key in keys {
                role.settings.insert(&format!("{key}.{name}"), setting.clone(), ledger);
            }
        }
    }
    Ok(())
}

fn write(role: &Role, draft: &mut Draft) -> Result<()> {
    let path = role.name.text();
    if path == "*" {
        for (_, setting) in role.settings.iter().filter(|(key, _)| !fits(UNRELATED, key)) {
            draft
                .ledger
                .dropped(setting, "work with no role has no queue: its users share the root");
        }
        return Ok(());
    }
    path.split('/').try_for_each(|step| role.name.check_name(step).map(drop))?;
    let queue = draft.add_queue(path, &role.name)?;
    draft.copy(&queue, "weight", role.settings.get("weight"))?;
    for (key, setting) in role.settings.iter() {
        let Some((key @ ("guarantee" | "max"), resource)) = key.split_once('.') else { continue };
        let resource = match resource {
            "cpus" => "cpu",
            "mem" => "memory",
            "gpus" => "gpu",
            other => {
                let reason = format!("it holds only where nodes offer `--resource {other}=N`");
                draft.ledger.approximated(setting, reason);
                other
            }
        };
        draft.set(
            &queue,
            key,
            table([(resource, amount(resource, setting.number()?))]),
            setting,
        )?;
    }
    if draft.get(&queue, "guarantee").is_some() {
        draft.set(&queue, "lend", false, "Mesos keeps an unused guarantee idle")?;
        draft.set(
            &queue,
            "members",
            Value::from(vec!["*"]),
            "these files do not say who has a role",
        )?;
    }
    Ok(())
}
