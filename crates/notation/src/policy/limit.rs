//! Guarantees and maximums as written, and the check that each percentage has one meaning.

use apportion_engine::{Amounts, Base, Bound, Limit, Limits, Percentage, Policy, Queue, names};
use itertools::Itertools;

use super::weight_in;
use crate::document::{Problem, Value};
use crate::{name, quantity};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Guarantee,
    Max,
}

/// A percentage or a weight in the file.
pub(super) struct Stated<'a> {
    value: Value<'a>,
    /// None where one percentage covers every resource.
    resource: Option<&'a str>,
    percent: f64,
    /// None where it does not say what it is a percentage of.
    base: Option<Base>,
}

pub(super) struct Written<'a> {
    queue: &'a str,
    purpose: Purpose,
    stated: Stated<'a>,
}

impl<'a> Written<'a> {
    pub(super) fn new(queue: &'a str, purpose: Purpose, stated: Stated<'a>) -> Self {
        Self { queue, purpose, stated }
    }
}

/// A limit that has no parent. Unless `bare` percentages are plain there, they must say so.
pub(super) fn of_cluster(value: &Value, bare: bool) -> Result<Limit, Problem> {
    let (limit, parts) = read(value, Purpose::Max)?;
    match parts.iter().find(|it| it.base.map_or(!bare, |base| base != Base::Cluster)) {
        Some(it) => Err(it.value.problem(format!(
            r#"this can only be a part of the cluster: write "{}% of cluster""#,
            it.percent
        ))),
        None => Ok(limit),
    }
}

pub(super) fn read<'a>(
    value: &Value<'a>,
    purpose: Purpose,
) -> Result<(Limit, Vec<Stated<'a>>), Problem> {
    let mut all = Vec::new();
    let mut part = |value: &Value<'a>, resource| {
        let text = value.text()?.trim().to_lowercase();
        let (bound, percent, base) = match text.strip_suffix('w') {
            Some(number) => {
                (Bound::Weight(value.parse(|_| weight_in(number))?), 100.0, Some(Base::Rest))
            }
            None if text.contains('%') => {
                let (percent, base) = value.parse(percentage)?;
                (
                    Bound::Percentage(Percentage { percent, of: base.unwrap_or(Base::Cluster) }),
                    percent,
                    base,
                )
            }
            None => return Ok(None),
        };
        if base == Some(Base::Rest) && purpose == Purpose::Max {
            return Err(value.problem(r#"only a queue's guarantee can be a weight or "of rest""#));
        }
        all.push(Stated { value: value.clone(), resource, percent, base });
        Ok(Some(bound))
    };
    let limit = if value.is_table() {
        let bound = |entry: &Value<'a>| {
            name::check_resource(entry.key).map_err(|message| entry.key_problem(message))?;
            let amount =
                || entry.parse(|text| quantity::amount(entry.key, text)).map(Bound::Amount);
            Ok((entry.key.to_owned(), part(entry, Some(entry.key))?.map_or_else(amount, Ok)?))
        };
        Limit::Each(value.entries()?.iter().map(bound).collect::<Result<_, _>>()?)
    } else if let Some(bound) = part(value, None)? {
        Limit::Every(bound)
    } else {
        let (key, text) = (value.key, value.text()?);
        let number = if quantity::number(&text).is_ok() { &text } else { "50" };
        return Err(value
            .problem(format!("`{key}` does not say {text} of what"))
            .help(format!(r#"for a part of every resource, write {key} = "{number}% of cluster""#))
            .help(format!(
                r#"for amounts, write {key} = {{ cpu = {number}, memory = "64GiB" }}"#
            )));
    };
    Ok((limit, all))
}

/// A part of the cluster's time, or none for no limit.
pub(super) fn budget(text: &str) -> Result<Option<f64>, String> {
    match text.contains('%').then(|| percentage(text)).transpose()? {
        Some((percent, None | Some(Base::Cluster))) => Ok(Some(percent / 100.0)),
        None if text.trim().eq_ignore_ascii_case("unlimited") => Ok(None),
        _ => Err(format!(r#"{text:?} is not a budget: write, for example, "1%" or "unlimited""#)),
    }
}

fn percentage(text: &str) -> Result<(f64, Option<Base>), String> {
    let (number, rest) = text.split_once('%').unwrap_or((text, ""));
    let percent = quantity::number(number)?;
    if percent > 100.0 {
        return Err(format!("{text:?} is more than 100%"));
    }
    let rest = rest.to_lowercase();
    match rest.split_whitespace().filter(|&word| word != "the").collect_vec()[..] {
        [] => Ok((percent, None)),
        ["of", "parent"] => Ok((percent, Some(Base::Parent))),
        ["of", "cluster"] => Ok((percent, Some(Base::Cluster))),
        ["of", "rest"] => Ok((percent, Some(Base::Rest))),
        _ => {
            Err(format!(r#"write "{percent}% of parent" or "{percent}% of cluster", not {text:?}"#))
        }
    }
}

/// Refuses a bare percentage whose two readings differ on some cluster, and a guarantee that is a
/// part of one that the parent does not have.
pub(super) fn check_bases(
    all: &[Written],
    policy: &Policy,
    capacity: &Amounts,
) -> Result<(), Problem> {
    let built_in = [names::CPU, names::MEMORY, names::GPU].map(String::from);
    let resources = built_in.iter().chain(capacity.keys()).chain(policy.named_resources());
    // So large that no amount in the file equals all of it.
    let vast: Amounts = resources.map(|resource| (resource.clone(), 1 << 62)).collect();
    let on_vast = policy.limits(&vast);

    for written in all {
        let Written { queue, purpose, stated } = written;
        let Some(parent) = Queue::lineage(queue).nth(1) else { continue };
        let every = Limit::Every(Bound::Amount(0));
        let covers = |resource: &&String| match stated.resource {
            Some(only) => only == *resource,
            None => policy.bound(&every, resource).is_some(),
        };
        let settings = policy.queues_and_templates().find(|it| it.path == parent);
        let covered = vast.keys().filter(covers).collect_vec();
        let has_guarantee = |resource: &&String| {
            settings.is_some_and(|it| policy.bound(&it.guarantee, resource).is_some())
        };
        let no_guarantee = *purpose == Purpose::Guarantee && !covered.iter().any(has_guarantee);
        let base = |limits: &Limits, cluster: &Amounts, resource: &String| {
            let of = |path: &str| limits.queues.get(path);
            match purpose {
                Purpose::Guarantee if !has_guarantee(&resource) => 0,
                Purpose::Guarantee => {
                    of(parent).and_then(|it| it.guarantee.get(resource)).map_or(0, |it| *it)
                }
                Purpose::Max => {
                    let max = Queue::lineage(parent).find_map(|path| of(path)?.max.get(resource));
                    max.or(cluster.get(resource)).map_or(0, |it| *it)
                }
            }
        };
        let percent = stated.percent;
        if matches!(stated.base, Some(Base::Parent | Base::Rest)) && no_guarantee {
            return Err(stated
                .value
                .problem(format!("`{parent}` has no such guarantee to take a part of"))
                .help(format!(r#"give `{parent}` one, or write an amount or "N% of cluster""#)));
        }
        let differs = covered.iter().any(|&it| base(&on_vast, &vast, it) != vast[it]);
        if stated.base.is_none() && percent > 0.0 && differs {
            let limits = policy.limits(capacity);
            let reading = |whole: &dyn Fn(&String) -> u64| {
                let part =
                    |&it: &&String| (it.clone(), (whole(it) as f64 * percent / 100.0) as u64);
                quantity::show_amounts(&covered.iter().map(part).collect())
            };
            let of_parent = reading(&|it| base(&limits, capacity, it));
            let of_cluster = reading(&|it| capacity.get(it).copied().unwrap_or(0));
            return Err(stated
                .value
                .problem(format!("{percent}% of what? Write one of these"))
                .help(format!(r#""{percent}% of parent" is {of_parent}"#))
                .help(format!(r#""{percent}% of cluster" is {of_cluster}"#)));
        }
    }
    Ok(())
}
