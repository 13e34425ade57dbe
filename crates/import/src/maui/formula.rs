//! Maui's priority weights and caps.

use crate::draft::{Draft, Origin, Section};
use crate::setting::{Setting, Settings};
use crate::source::Result;
use crate::value::{duration, fits, number, table};

struct Component {
    ours: &'static str,
    /// What Maui's keys start with, before `WEIGHT` and `CAP`, in each spelling.
    prefixes: &'static [&'static str],
    /// The prefix of each part, and our name for it.
    parts: &'static [(&'static str, &'static str)],
}

const COMPONENTS: [Component; 4] = [
    Component {
        ours: "priority.credentials",
        prefixes: &["CRED"],
        parts: &[
            ("USER", "user"),
            ("GROUP", "group"),
            ("ACCOUNT", "queue"),
            ("CLASS", "class"),
            ("QOS", "qos"),
        ],
    },
    Component {
        ours: "priority.fair_share",
        prefixes: &["FS"],
        parts: &[
            ("FSUSER", "user"),
            ("FSGROUP", "group"),
            ("FSACCOUNT", "queue"),
            ("FSCLASS", "class"),
            ("FSQOS", "qos"),
        ],
    },
    Component {
        ours: "priority.service",
        prefixes: &["SERVICE", "SERV", "SERVICEW"],
        parts: &[("QUEUETIME", "queue_time"), ("XFACTOR", "expansion")],
    },
    Component {
        ours: "priority.size",
        prefixes: &["RES", "RESOURCE"],
        parts: &[
            ("NODE", "nodes"),
            ("PROC", "cpus"),
            ("MEM", "memory"),
            ("WALLTIME", "time"),
            ("PS", "cpu_seconds"),
            ("PE", "equivalents"),
        ],
    },
];

pub(super) fn write(settings: &Settings, has_fair_share: bool, draft: &mut Draft) -> Result<()> {
    if let Some(least) = settings.get("XFMINWCLIMIT") {
        let time = duration(least.parse(super::seconds)?.max(1.0));
        draft.set(&Section::Fixed("priority"), "least_time", time, least)?;
    }
    for component in &COMPONENTS {
        let is_off = component.prefixes == ["FS"] && !has_fair_share;
        write_component(component, settings, is_off, draft)?;
    }
    // A weight of 0 needs no counterpart.
    let zeros =
        settings.iter().filter(|(key, it)| fits("*WEIGHT *CAP", key) && it.signed() == Ok(0.0));
    zeros.for_each(|(_, setting)| draft.ledger.implied(setting));
    Ok(())
}

fn write_component(
    component: &Component,
    settings: &Settings,
    is_off: bool,
    draft: &mut Draft,
) -> Result<()> {
    let section = Section::Fixed(component.ours);
    let mut read = |prefixes: &[&str], suffix: &str, unset: f64| {
        let setting = prefixes.iter().find_map(|prefix| settings.get(&format!("{prefix}{suffix}")));
        match setting {
            Some(setting) if is_off => {
                draft.ledger.dropped(setting, "fair share is off without FSPOLICY")
            }
            Some(setting) => draft.ledger.implied(setting),
            None => {}
        }
        Ok((setting.map_or(Ok(unset), Setting::signed)?, setting))
    };
    let (weight, cap) =
        (read(component.prefixes, "WEIGHT", 1.0)?, read(component.prefixes, "CAP", 0.0)?);
    let mut parts = Vec::new();
    for &(prefix, ours) in component.parts {
        let unset = f64::from(ours == "queue_time");
        parts.push((ours, read(&[prefix], "WEIGHT", unset)?, read(&[prefix], "CAP", 0.0)?));
    }
    parts.retain(|(_, (weight, _), _)| *weight != 0.0);
    if is_off || weight.0 == 0.0 || parts.is_empty() {
        return Ok(());
    }
    draft.copy(&section, "weight", weight.1)?;
    draft.copy(&section, "cap", cap.1.filter(|_| cap.0 > 0.0))?;
    for (ours, (weight, setting), cap) in parts {
        let origin = Origin::or(setting, "Maui's default");
        match cap {
            (cap, Some(setting)) if cap > 0.0 => {
                draft.set(&section, ours, table([("weight", number(weight))]), origin)?;
                draft.set(&section, ours, table([("cap", number(cap))]), setting)?;
            }
            _ => draft.set(&section, ours, number(weight), origin)?,
        }
    }
    Ok(())
}
