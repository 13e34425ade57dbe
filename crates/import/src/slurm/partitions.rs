//! Partitions as classes, their billing weights as prices, and licences.

use apportion_notation::quantity;
use itertools::Itertools;
use toml::Value;

use super::configuration::Configuration;
use super::units::{seconds, tracked};
use crate::draft::{Draft, Section};
use crate::setting::{Setting, Settings, is_on};
use crate::source::Result;
use crate::value::{duration, number, table};

pub(super) fn write(configuration: &Configuration, draft: &mut Draft) -> Result<()> {
    let mut default = None;
    for (name, (_, settings)) in &configuration.partitions {
        let class = Section::named("class", name);
        draft.declare(&class);
        if is_on(settings.get("Default"), &mut draft.ledger)? {
            default = Some((class.clone(), settings));
        }
        write_one(&class, settings, draft)?;
    }
    if let Some((class, Some(switch))) = default.as_ref().map(|it| (&it.0, it.1.get("Default"))) {
        draft.set(class, "default", true, switch)?;
    }
    prices(configuration, default.map(|it| it.1), draft)?;
    if let Some(list) = configuration.settings.get("Licenses") {
        draft.ledger.implied(list);
        for licence in list.items() {
            let (name, count) = licence.split_once([':', '*']).unwrap_or((licence, "1"));
            draft.add_counted(
                &name.to_lowercase(),
                list.parse(|_| quantity::number(count))?,
                list,
            )?;
        }
    }
    Ok(())
}

fn write_one(class: &Section, settings: &Settings, draft: &mut Draft) -> Result<()> {
    draft.copy(class, "priority", settings.any("PriorityJobFactor Priority"))?;
    if let Some(both) = settings.get("Priority") {
        draft.ledger.dropped(both, "it also sets a tier, and partitions are not served in tiers");
    }
    let mut longest = f64::INFINITY;
    for (key, ours) in [("MaxTime", "max_time"), ("DefaultTime", "default_time")] {
        let Some(time) = settings.get(key) else { continue };
        draft.ledger.implied(time);
        if let Some(seconds) = time.parse(seconds)? {
            longest = longest.min(seconds);
            draft.set(class, ours, duration(longest), time)?;
        }
    }
    match settings.get("AllowGroups") {
        Some(groups) if groups.is("ALL") => draft.ledger.implied(groups),
        Some(groups) => {
            let names = groups.items().map(|name| Ok(format!("@{}", groups.check_name(name)?)));
            draft.set(class, "members", names.collect::<Result<Vec<_>>>()?, groups)?;
        }
        None => {}
    }
    match settings.get("State") {
        Some(state) if state.is("UP") => draft.ledger.implied(state),
        Some(state) => {
            draft.set(class, "members", Value::Array(Vec::new()), state)?;
            draft.ledger.approximated(state, "only administrators may use the class");
            settings
                .get("AllowGroups")
                .inspect(|it| draft.ledger.dropped(it, "the partition is not up"));
        }
        None => {}
    }
    match settings.get("Nodes") {
        Some(nodes) if nodes.is("ALL") => draft.ledger.implied(nodes),
        Some(nodes) => draft.ledger.dropped(
            nodes,
            "a class has no nodes: give these a `--label`, for jobs' `--constraint`",
        ),
        None => {}
    }
    if let Some(quality) = settings.get("QOS") {
        draft
            .ledger
            .dropped(quality, "a class takes no limits from a QoS: write them in the class");
    }
    Ok(())
}

/// A policy has one set of prices: the default partition's, or with no default the commonest.
fn prices(
    configuration: &Configuration,
    default: Option<&Settings>,
    draft: &mut Draft,
) -> Result<()> {
    let all =
        configuration.partitions.values().map(|it| it.1.get("TRESBillingWeights")).collect_vec();
    let counts = all.iter().map(|it| it.map(Setting::text)).counts();
    let commonest =
        all.iter().copied().rev().max_by_key(|it| counts[&it.map(Setting::text)]).flatten();
    let chosen = default.map_or(commonest, |it| it.get("TRESBillingWeights"));
    for other in all.iter().flatten() {
        match chosen {
            Some(chosen) if chosen.text() == other.text() => draft.ledger.implied(other),
            _ => draft.ledger.dropped(
                other,
                "a policy has one measure, which is that of the default partition or of most",
            ),
        }
    }
    let Some(weights) = chosen else {
        return draft.set(&Section::Top, "measure", "cpu", "Slurm bills CPUs by default");
    };
    if counts.contains_key(&None) {
        draft
            .ledger
            .approximated(weights, "these prices also hold in the partitions that have none");
    }
    let mut prices = Vec::new();
    for it in weights.parse(tracked)? {
        let per_gibibyte = if it.name == "mem" { 1024.0 } else { 1.0 };
        match it.resource {
            Some(resource) => prices.push((resource, it.name, it.number / it.unit * per_gibibyte)),
            None => draft.ledger.dropped(weights, format!("`{}` cannot have a price", it.name)),
        }
    }
    if prices.iter().all(|it| it.2 == 0.0) {
        draft.ledger.dropped(weights, "something must have a price, so CPUs are measured");
        return draft.set(&Section::Top, "measure", "cpu", "Slurm bills CPUs by default");
    }
    draft.set(
        &Section::Top,
        "measure",
        table(prices.iter().map(|it| (&it.0, number(it.2)))),
        weights,
    )?;
    if let Some(flags) =
        configuration.settings.get("PriorityFlags").filter(|it| it.is("*MAX_TRES*"))
    {
        let is_added = |name: &str| {
            name.starts_with("license/")
                || (name.starts_with("gres/") && flags.is("*MAX_TRES_GRES*"))
        };
        let largest_of =
            prices.iter().filter(|it| !is_added(&it.1)).map(|it| it.0.as_str()).collect_vec();
        draft.set(&Section::Top, "measure", table([("largest_of", largest_of.into())]), flags)?;
        draft.ledger.approximated(
            flags,
            "the dearest resource is taken of a member's total, not of each job",
        );
    }
    Ok(())
}
