//! The policy file.

mod formula;
mod limit;
mod measure;
mod placement;
mod queue;
mod review;
mod terms;

use apportion_engine::{
    Amounts, CycleMode, Fading, OrderBy, Policy, Principal, QueueReclaim, UsageBase, Windows,
};

pub use self::queue::MOST_QUEUES;
pub use self::review::Review;
use crate::document::{Diagnostic, Document, Problem, Table, Value};
use crate::{name, quantity};

const GREATEST_WEIGHT: f64 = 1e9;
const LEAST_WEIGHT: f64 = 1e-6;
const MOST_WINDOWS: u32 = 1000;
/// How many resources a policy may count.
pub const MOST_COUNTED: usize = 32;

const KEYS: [&str; 16] = [
    "measure",
    "unmeasured",
    "admins",
    "order",
    "history",
    "reclaim",
    "backfill",
    "cycle",
    "priority",
    "resources",
    "placement",
    "queue",
    "user",
    "group",
    "class",
    "qos",
];
const RECLAIM_KEYS: [&str; 5] = ["after", "grace", "min_runtime", "evictable", "between_children"];

/// The orders that a program adds to the built-in ones.
pub type Orders = &'static [OrderBy];

/// Reads a policy file. `capacity` serves only to show an ambiguous percentage in amounts.
pub fn read(document: &Document, capacity: &Amounts, orders: Orders) -> Result<Policy, Diagnostic> {
    document.read(|value| {
        let policy = from_value(value, capacity, orders)?;
        value.table(&KEYS)?.read("queue", |queues| queue::check_members(queues, &policy))?;
        Ok(policy)
    })
}

/// Reads a policy that is a table within a scenario. Any job there may use any queue, so a
/// guarantee needs no members.
pub fn from_value(value: &Value, capacity: &Amounts, orders: Orders) -> Result<Policy, Problem> {
    let file = value.table(&KEYS)?;
    let mut policy = Policy::default();
    measure::read(&file, &mut policy)?;
    file.set("admins", &mut policy.admins, principals)?;
    file.set("order", &mut policy.order, |value| order(value, orders))?;
    file.read("history", |value| history(value, &mut policy))?;
    file.read("reclaim", |value| reclaim(value, &mut policy))?;
    file.read("backfill", |value| backfill(value, &mut policy))?;
    file.read("cycle", |value| value.table(&["mode"])?.set("mode", &mut policy.cycle, cycle_mode))?;
    file.set("priority", &mut policy.priority, formula::read)?;
    file.set("resources", &mut policy.counted, counted)?;
    terms::read_users_and_tags(&file, &mut policy)?;
    file.read("queue", |value| queue::read_all(value, &mut policy, capacity, orders))?;
    policy.placement = file.each("placement", |value| placement::read(value, &policy))?;
    Ok(policy)
}

fn order(value: &Value, orders: Orders) -> Result<OrderBy, Problem> {
    let known = OrderBy::BUILT_IN.iter().chain(orders);
    value.choice(&known.map(|&order| (order.name(), order)).collect::<Vec<_>>())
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
    let table = value.table(&["half_life", "windows", "base"])?;
    let bases = [("capacity", UsageBase::Capacity), ("delivered", UsageBase::Delivered)];
    table.set("base", &mut policy.usage_base, |value| value.choice(&bases))?;
    if let (Some(_), Some(windows)) = (table.get("half_life"), table.get("windows")) {
        return Err(windows.key_problem("history fades by `half_life` or by `windows`: remove one"));
    }
    table.set("half_life", &mut policy.fading, |value| {
        let half_life = value.duration_or("off")?.filter(|half_life| !half_life.is_zero());
        Ok(half_life.map_or(Fading::Off, Fading::HalfLife))
    })?;
    table.set("windows", &mut policy.fading, |value| windows(value).map(Fading::Windows))
}

fn windows(value: &Value) -> Result<Windows, Problem> {
    let table = value.table(&["length", "count", "decay"])?;
    let length = table.require("length")?.positive_duration()?;
    let count = table.require("count")?.count(1..=MOST_WINDOWS)?;
    Ok(Windows {
        length,
        count,
        decay: table.read("decay", |it| it.number(0.0..=1.0))?.unwrap_or(1.0),
    })
}

fn reclaim(value: &Value, policy: &mut Policy) -> Result<(), Problem> {
    let table = value.table(&[&RECLAIM_KEYS[..], &["max_protected", "max_lost_work"]].concat())?;
    table.set("max_lost_work", &mut policy.max_lost_work, |value| value.parse(limit::budget))?;
    policy.reclaim = reclaim_settings(&table)?.over(policy.reclaim);
    table.set("max_protected", &mut policy.max_protected, |value| limit::of_cluster(value, true))
}

fn reclaim_settings(table: &Table) -> Result<QueueReclaim, Problem> {
    Ok(QueueReclaim {
        after: table.read("after", |value| value.duration_or("never"))?,
        grace: table.read("grace", Value::duration)?,
        min_runtime: table.read("min_runtime", Value::duration)?,
        evictable: table.read("evictable", Value::boolean)?,
        between_children: table.read("between_children", Value::boolean)?,
    })
}

fn backfill(value: &Value, policy: &mut Policy) -> Result<(), Problem> {
    let table = value.table(&["reservations", "age"])?;
    let reservations = |value: &Value| Ok(value.count(0..=1000)? as usize);
    table.set("reservations", &mut policy.backfill.reservations, reservations)?;
    table.set("age", &mut policy.backfill.age, |value| value.duration_or("never"))
}

fn counted(value: &Value) -> Result<Amounts, Problem> {
    let entries = value.entries()?;
    if let Some(entry) = entries.get(MOST_COUNTED) {
        return Err(
            entry.key_problem(format!("a cluster may count at most {MOST_COUNTED} resources"))
        );
    }
    let read = |entry: &Value| {
        name::check_custom_resource(entry.key).map_err(|message| entry.key_problem(message))?;
        Ok((entry.key.to_owned(), entry.count(1..=1_000_000_000)?.into()))
    };
    entries.iter().map(read).collect()
}

fn weight(value: &Value) -> Result<f64, Problem> {
    value.parse(weight_in)
}

fn weight_in(text: &str) -> Result<f64, String> {
    match quantity::number(text)? {
        weight if weight == 0.0 || (LEAST_WEIGHT..=GREATEST_WEIGHT).contains(&weight) => Ok(weight),
        _ => Err("a weight must be 0, or from 0.000001 to 1000000000".to_owned()),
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
