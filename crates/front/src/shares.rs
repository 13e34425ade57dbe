//! The share tree in words.

use std::collections::BTreeMap;

use apportion_api::overview::Overview;
use apportion_api::{Number, ShareRow};
use apportion_engine::{MILLICPUS_PER_CPU, names};
use apportion_notation::quantity::{show_amount, show_bytes, show_number};
use itertools::Itertools;

/// The last step of a member's path.
pub fn name(row: &ShareRow) -> &str {
    row.path.rsplit('/').next().unwrap_or_default()
}

/// All but each user's only app, if it has no name of their choosing. That would repeat their row.
pub fn distinct(rows: &[ShareRow]) -> impl Iterator<Item = &ShareRow> {
    let is_app = |index: usize| rows.get(index).is_some_and(|row| row.kind == "app");
    let repeats = move |index, row| {
        name(row) == "default" && is_app(index) && !is_app(index - 1) && !is_app(index + 1)
    };
    rows.iter().enumerate().filter(move |&(index, row)| !repeats(index, row)).map(|(_, row)| row)
}

/// Each resource that the cluster has, the built-in ones first: held, and capacity.
pub fn utilization(overview: &Overview) -> impl Iterator<Item = (&str, f64, f64)> {
    let built_in = [names::CPU, names::MEMORY, names::GPU];
    let all = built_in.into_iter().chain(overview.capacity.keys().map(String::as_str)).unique();
    let of = |amounts: &BTreeMap<String, Number>, resource: &str| {
        amounts.get(resource).map_or(0.0, |it| it.0)
    };
    let each = all.map(move |it| (it, of(&overview.held, it), of(&overview.capacity, it)));
    each.filter(|&(resource, _, whole)| {
        resource == names::CPU || (whole > 0.0 && !names::is_facet(resource))
    })
}

/// An amount from a listing, without its resource.
pub fn amount(resource: &str, amount: f64) -> String {
    if resource == names::MEMORY { show_bytes(amount) } else { show_number(amount, 3) }
}

/// The same, with it.
pub fn with_resource(resource: &str, amount: f64) -> String {
    let unit = if names::whole_of(resource) == names::CPU { MILLICPUS_PER_CPU as f64 } else { 1.0 };
    show_amount(resource, (amount * unit).round())
}

/// Those that are not zero.
pub fn show_numbers(numbers: &BTreeMap<String, Number>) -> String {
    let present = numbers.iter().filter(|(_, amount)| amount.0 > 0.0);
    let text = present.map(|(resource, amount)| with_resource(resource, amount.0)).join(", ");
    if text.is_empty() { "nothing".to_owned() } else { text }
}

/// Such as `10/12 cpu, 4GiB/8GiB`.
pub fn amounts(held: &BTreeMap<String, Number>, due: &BTreeMap<String, Number>) -> String {
    let pair = |resource: &String| {
        let [held, due] = [held, due].map(|amounts| amounts.get(resource).map_or(0.0, |it| it.0));
        (held > 0.0 || due > 0.0).then(|| match resource.as_str() {
            names::MEMORY => format!("{}/{}", show_bytes(held), show_bytes(due)),
            _ => format!("{}/{} {resource}", show_number(held, 2), show_number(due, 2)),
        })
    };
    held.keys().merge(due.keys()).dedup().filter_map(pair).join(", ")
}
