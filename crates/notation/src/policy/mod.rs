//! The policy file.

mod limit;

use apportion_engine::{
    Amounts, CycleMode, Limit, Measure, OrderBy, Policy, Principal, Queue, UsageBase,
};

use self::limit::{Purpose, Written};
use crate::document::{Diagnostic, Document, Problem, Table, Value};
use crate::{name, quantity};

const GREATEST_WEIGHT: f64 = 1e9;
const LEAST_WEIGHT: f64 = 1e-6;
const MOST_QUEUES: usize = 10_000;

/// Reads a policy file. `capacity` serves only to show an ambiguous percentage in amounts.
pub fn read(document: &Document, capacity: &Amounts) -> Result<Policy, Diagnostic> {
    document.read(|value| {
        let policy = from_value(value, capacity)?;
        let queues = value.entries()?.into_iter().find(|entry| entry.key == "queue");
        for (queue, entry) in
            policy.queues.iter().zip(queues.map_or(Ok(Vec::new()), |it| it.entries())?)
        {
            if queue.guarantee != Limit::default() && policy.members(&queue.path).is_none() {
                return Err(entry
                    .key_problem(format!(
                        "queue `{}` has a guarantee, so it needs `members`",
                        queue.path
                    ))
                    .help(r#"add members = ["@group", "user"], or ["*"] to let anyone use it"#));
            }
        }
        Ok(policy)
    })
}

/// Reads a policy that is a table within a scenario. Any job there may use any queue, so a
/// guarantee needs no members.
pub fn from_value(value: &Value, capacity: &Amounts) -> Result<Policy, Problem> {
    let keys =
        ["measure", "admins", "order", "history", "reclaim", "backfill", "cycle", "queue", "user"];
    let file = value.table(&keys)?;
    let mut policy = Policy::default();
    let mut limits = Vec::new();
    file.set("measure", &mut policy.measure, measure)?;
    file.set("admins", &mut policy.admins, principals)?;
    file.set("order", &mut policy.order, order)?;
    file.read("history", |value| history(value, &mut policy))?;
    file.read("reclaim", |value| reclaim(value, &mut policy))?;
    file.read("backfill", |value| backfill(value, &mut policy))?;
    file.read("cycle", |value| value.table(&["mode"])?.set("mode", &mut policy.cycle, cycle_mode))?;
    for entry in file.read("user", Value::entries)?.unwrap_or_default() {
        name::check("user name", entry.key).map_err(|message| entry.key_problem(message))?;
        if let Some(weight) = entry.table(&["weight"])?.read("weight", weight)? {
            policy.user_weights.insert(entry.key.to_owned(), weight);
        }
    }
    let entries = file.read("queue", Value::entries)?.unwrap_or_default();
    if let Some(entry) = entries.get(MOST_QUEUES) {
        return Err(entry.key_problem(format!("a policy may have at most {MOST_QUEUES} queues")));
    }
    for entry in &entries {
        policy.queues.push(queue(entry, &mut limits)?);
    }
    limit::check_bases(&limits, &policy, capacity)?;
    Ok(policy)
}

fn measure(value: &Value) -> Result<Measure, Problem> {
    value.parse(|text| match name::nearest(text, ["dominant"]) {
        Some(word) if word.eq_ignore_ascii_case(text) => Ok(Measure::Dominant),
        Some(word) => Err(format!("unknown measure {text:?}: did you mean {word:?}?")),
        None => name::check_resource(text).map(|()| Measure::Resource(text.to_owned())),
    })
}

fn order(value: &Value) -> Result<OrderBy, Problem> {
    value.choice(&[("fair", OrderBy::Fair), ("fifo", OrderBy::Fifo)])
}

fn cycle_mode(value: &Value) -> Result<CycleMode, Problem> {
    let named = value.choice(&[("auto", CycleMode::Auto), ("manual", CycleMode::Manual)]);
    named.or_else(|problem| match value.duration() {
        Ok(period) if period.is_zero() => Ok(CycleMode::Auto),
        Ok(period) => Ok(CycleMode::Every(period)),
        Err(_) => Err(problem.help("or a period, such as \"60s\"")),
    })
}

fn history(value: &Value, policy: &mut Policy) -> Result<(), Problem> {
    let table = value.table(&["half_life", "base"])?;
    let bases = [("capacity", UsageBase::Capacity), ("delivered", UsageBase::Delivered)];
    table.set("base", &mut policy.usage_base, |value| value.choice(&bases))?;
    table.set("half_life", &mut policy.half_life, |value| {
        Ok(value.duration_or("off")?.filter(|half_life| !half_life.is_zero()))
    })
}

fn reclaim(value: &Value, policy: &mut Policy) -> Result<(), Problem> {
    let table = value.table(&["after", "grace", "max_protected", "max_lost_work"])?;
    table.read("max_lost_work", |value| value.choice(&[("unlimited", ())]))?;
    table.set("after", &mut policy.reclaim.after, |value| value.duration_or("never"))?;
    table.set("grace", &mut policy.reclaim.grace, Value::duration)?;
    table.set("max_protected", &mut policy.reclaim.max_protected, |value| Ok(limit::read(value)?.0))
}

fn backfill(value: &Value, policy: &mut Policy) -> Result<(), Problem> {
    let table = value.table(&["reservations", "age"])?;
    let reservations = |value: &Value| Ok(value.count(0..=1000)? as usize);
    table.set("reservations", &mut policy.backfill.reservations, reservations)?;
    table.set("age", &mut policy.backfill.age, |value| value.duration_or("never"))
}

fn queue<'a>(entry: &Value<'a>, written: &mut Vec<Written<'a>>) -> Result<Queue, Problem> {
    name::check_queue(entry.key).map_err(|message| entry.key_problem(message))?;
    let table = queue_table(entry)?;
    let mut queue = Queue::new(entry.key);
    table.set("weight", &mut queue.weight, weight)?;
    queue.order = table.read("order", order)?;
    table.set("lend", &mut queue.lend, Value::boolean)?;
    queue.members = table.read("members", principals)?;
    let limits = [
        ("guarantee", Purpose::Guarantee, &mut queue.guarantee),
        ("max", Purpose::Max, &mut queue.max),
    ];
    for (key, purpose, limit) in limits {
        if let Some((read, percentages)) = table.read(key, limit::read)? {
            *limit = read;
            written.extend(percentages.into_iter().map(|it| Written::new(entry.key, purpose, it)));
        }
    }
    Ok(queue)
}

fn queue_table<'a>(entry: &Value<'a>) -> Result<Table<'a>, Problem> {
    let keys = ["weight", "guarantee", "max", "members", "order", "lend"];
    let is_stray = |it: &&Value| name::nearest(it.key, keys).is_none() && it.is_table();
    match entry.entries()?.iter().find(is_stray) {
        Some(child) => Err(child.key_problem(format!("unknown key `{}`", child.key)).help(
            format!(r#"for a queue within another, write [queue."{}/{}"]"#, entry.key, child.key),
        )),
        None => entry.table(&keys),
    }
}

fn weight(value: &Value) -> Result<f64, Problem> {
    match value.parse(quantity::number)? {
        weight if weight == 0.0 || (LEAST_WEIGHT..=GREATEST_WEIGHT).contains(&weight) => Ok(weight),
        _ => Err(value.problem("a weight must be 0, or from 0.000001 to 1000000000")),
    }
}

fn principals(value: &Value) -> Result<Vec<Principal>, Problem> {
    let principal = |text: &str| {
        name::check("name", text.strip_prefix('@').unwrap_or(text))?;
        if text.contains(',') {
            return Err(format!(
                "{text:?} is one name with a comma: give each name its own quotes"
            ));
        }
        Ok(match text.strip_prefix('@') {
            Some(group) => Principal::Group(group.to_owned()),
            None if text == "*" => Principal::Everyone,
            None => Principal::User(text.to_owned()),
        })
    };
    value.items()?.iter().map(|item| item.parse(principal)).collect()
}
