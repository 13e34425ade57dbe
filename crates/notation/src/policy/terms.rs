//! The settings that users, groups, queues, classes and qualities of service have in common.

use apportion_engine::{
    ANY, Base, Bound, Credential, Limit, Policy, Tag, Target, TargetKind, Terms, User,
};

use super::{limit, principals, weight};
use crate::document::{Problem, Table, Value};
use crate::{name, quantity};

pub(super) const STEERING_KEYS: [&str; 2] = ["priority", "target"];
pub(super) const LIMIT_KEYS: [&str; 8] = [
    "max",
    "soft_max",
    "max_running",
    "soft_max_running",
    "max_waiting",
    "max_job",
    "max_time",
    "default_time",
];

/// Overwrites the terms that the table states, but for `max`, which in a queue is another thing.
/// Within a queue, a percentage must say that it is of the cluster.
pub(super) fn read(table: &Table, terms: &mut Terms, in_queue: bool) -> Result<(), Problem> {
    let count = |least| {
        move |value: &Value| match value.text()?.trim().eq_ignore_ascii_case("unlimited") {
            true => Ok(None),
            false => value.count(least..=1_000_000_000).map(Some),
        }
    };
    let time = |value: &Value| match value.duration_or("unlimited")? {
        Some(_) => value.positive_duration().map(Some),
        None => Ok(None),
    };
    table.set("priority", &mut terms.priority, |value| value.number(-1e15..=1e15).map(Some))?;
    table.set("target", &mut terms.target, |value| value.parse(target))?;
    table.set("soft_max", &mut terms.soft.max, |value| limit::of_cluster(value, !in_queue))?;
    table.set("max_job", &mut terms.max_job, |value| limit::of_cluster(value, !in_queue))?;
    table.set("max_running", &mut terms.hard.running, count(0))?;
    table.set("soft_max_running", &mut terms.soft.running, count(0))?;
    table.set(
        "max_waiting",
        &mut terms.max_waiting,
        |value| Ok(count(1)(value)?.map(u64::from)),
    )?;
    table.set("max_time", &mut terms.max_time, time)?;
    table.set("default_time", &mut terms.default_time, time)?;

    fn above<T: PartialOrd>(lower: Option<T>, upper: Option<T>) -> bool {
        lower.zip(upper).is_some_and(|(lower, upper)| lower > upper)
    }
    contradiction(
        table,
        "soft_max_running",
        "max_running",
        above(terms.soft.running, terms.hard.running),
    )?;
    contradiction(table, "default_time", "max_time", above(terms.default_time, terms.max_time))
}

/// Refuses two limits of one table of which the lower is plainly above the upper.
pub(super) fn check_order(
    table: &Table,
    lower: (&str, &Limit),
    upper: (&str, &Limit),
) -> Result<(), Problem> {
    let above = |lower: &Bound, upper: &Bound| match (lower, upper) {
        (Bound::Amount(lower), Bound::Amount(upper)) => lower > upper,
        (Bound::Percentage(lower), Bound::Percentage(upper)) => {
            lower.percent > upper.percent && [lower.of, upper.of] == [Base::Cluster; 2]
        }
        _ => false,
    };
    let contradicts = match (lower.1, upper.1) {
        (Limit::Every(lower), Limit::Every(upper)) => above(lower, upper),
        (Limit::Each(lower), Limit::Each(upper)) => lower
            .iter()
            .any(|(resource, lower)| upper.get(resource).is_some_and(|upper| above(lower, upper))),
        _ => false,
    };
    contradiction(table, lower.0, upper.0, contradicts)
}

fn contradiction(table: &Table, lower: &str, upper: &str, holds: bool) -> Result<(), Problem> {
    match table.get(lower).filter(|_| holds && table.get(upper).is_some()) {
        Some(value) => Err(value.problem(format!("`{lower}` is more than `{upper}`"))),
        None => Ok(()),
    }
}

/// The same as [`read`], with `max`.
pub(super) fn read_with_max(
    table: &Table,
    terms: &mut Terms,
    in_queue: bool,
) -> Result<(), Problem> {
    read(table, terms, in_queue)?;
    table.set("max", &mut terms.hard.max, |value| limit::of_cluster(value, !in_queue))?;
    check_order(table, ("soft_max", &terms.soft.max), ("max", &terms.hard.max))
}

fn target(text: &str) -> Result<Option<Target>, String> {
    let lower = text.trim().to_lowercase();
    let (kind, rest) = match (lower.strip_prefix("at least"), lower.strip_prefix("at most")) {
        _ if lower == "none" => return Ok(None),
        (Some(rest), _) => (TargetKind::Floor, rest),
        (_, Some(rest)) => (TargetKind::Ceiling, rest),
        _ => (TargetKind::Exactly, &*lower),
    };
    match rest.strip_suffix('%').map(quantity::number) {
        Some(Ok(percent)) if percent > 0.0 && percent <= 100.0 => {
            Ok(Some(Target { percent, kind }))
        }
        _ => Err(format!(
            r#"{text:?} is not a target: write "25%", "at least 25%" or "at most 25%", above 0 and up to 100"#
        )),
    }
}

/// The entry for `"*"` comes first, since the others start from it.
fn entries<'a>(file: &Table<'a>, credential: Credential) -> Result<Vec<Value<'a>>, Problem> {
    let mut entries = file.read(credential.word(), Value::entries)?.unwrap_or_default();
    for entry in &entries {
        name::check(&format!("{credential} name"), entry.key)
            .map_err(|message| entry.key_problem(message))?;
        if let Some(bare) = entry.key.strip_prefix('@') {
            return Err(entry
                .key_problem("a name here has no @")
                .help(format!("write [group.{bare}]")));
        }
    }
    entries.sort_by_key(|entry| entry.key != ANY);
    Ok(entries)
}

pub(super) fn read_users_and_tags(file: &Table, policy: &mut Policy) -> Result<(), Problem> {
    let keys = |own: &[&'static str]| [own, &STEERING_KEYS, &LIMIT_KEYS].concat();
    for entry in entries(file, Credential::User)? {
        let table = entry.table(&keys(&["weight", "factor", "guarantee"]))?;
        let mut user: User = policy.users.get(ANY).cloned().unwrap_or_default();
        table.set("weight", &mut user.weight, weight)?;
        table.set("factor", &mut user.factor, |value| value.parse(quantity::factor))?;
        table.set("guarantee", &mut user.guarantee, |value| limit::of_cluster(value, true))?;
        read_with_max(&table, &mut user.terms, false)?;
        check_order(&table, ("guarantee", &user.guarantee), ("max", &user.terms.hard.max))?;
        policy.users.insert(entry.key.to_owned(), user);
    }
    for credential in Credential::TAGS {
        for entry in entries(file, credential)? {
            let is_chosen = credential != Credential::Group && entry.key != ANY;
            let table =
                entry.table(&keys(if is_chosen { &["members", "default"] } else { &[] }))?;
            let mut tag: Tag = policy.tag(credential, ANY).cloned().unwrap_or_default();
            tag.members = table.read("members", principals)?;
            table.set("default", &mut tag.default, Value::boolean)?;
            read_with_max(&table, &mut tag.terms, false)?;
            policy.tags.insert((credential, entry.key.to_owned()), tag);
        }
    }
    Ok(())
}
