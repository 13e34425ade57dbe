//! The `[queue]` tables.

use apportion_engine::{Amounts, EachUser, Limit, Policy, Queue, Selector, SetAside, Weight};

use super::limit::{self, Purpose, Written};
use super::terms::{self, LIMIT_KEYS, STEERING_KEYS};
use super::{Orders, RECLAIM_KEYS, order, principals, reclaim_settings, weight};
use crate::document::{Problem, Table, Value};
use crate::{label, name, quantity};

/// How many a policy may have.
pub const MOST_QUEUES: usize = 10_000;

const KEYS: [&str; 13] = [
    "weight",
    "guarantee",
    "members",
    "order",
    "lend",
    "surplus",
    "set_aside",
    "admins",
    "stopped",
    "constraint",
    "reclaim",
    "each_user",
    "user_weights",
];

pub(super) fn read_all(
    value: &Value,
    policy: &mut Policy,
    capacity: &Amounts,
    orders: Orders,
) -> Result<(), Problem> {
    let entries = value.entries()?;
    if let Some(entry) = entries.get(MOST_QUEUES) {
        return Err(entry.key_problem(format!("a policy may have at most {MOST_QUEUES} queues")));
    }
    let mut written = Vec::new();
    for entry in &entries {
        let queue = read(entry, &mut written, orders)?;
        (if Queue::is_template(entry.key) { &mut policy.templates } else { &mut policy.queues })
            .push(queue);
    }
    limit::check_bases(&written, policy, capacity)
}

/// What is guaranteed or set aside for a queue that anyone may use is nobody's in particular. Only
/// a placement rule sends anyone to a queue that is made on demand.
pub(super) fn check_members(value: &Value, policy: &Policy) -> Result<(), Problem> {
    let entries = value.entries()?;
    for (queue, entry) in
        policy.queues.iter().zip(entries.iter().filter(|it| !Queue::is_template(it.key)))
    {
        let what = match () {
            () if queue.guarantee != Limit::default() => "a guarantee",
            () if !queue.set_aside.is_empty() => "nodes set aside",
            () => continue,
        };
        if policy.access(&queue.path).members().is_none() {
            return Err(entry
                .key_problem(format!("queue `{}` has {what}, so it needs `members`", queue.path))
                .help(r#"add members = ["@group", "user"], or ["*"] to let anyone use it"#));
        }
    }
    Ok(())
}

fn read<'a>(
    entry: &Value<'a>,
    written: &mut Vec<Written<'a>>,
    orders: Orders,
) -> Result<Queue, Problem> {
    name::check_queue(entry.key).map_err(|message| entry.key_problem(message))?;
    let table = table_of(entry)?;
    let mut queue = Queue::new(entry.key);
    table.set("weight", &mut queue.weight, |value| {
        match value.choice(&[("guarantee", Weight::Guarantee)]) {
            Err(_) => weight(value)
                .map(Weight::Fixed)
                .map_err(|it| it.help(r#"write a number, or "guarantee""#)),
            named => named,
        }
    })?;
    queue.order = table.read("order", |value| order(value, orders))?;
    queue.members = table.read("members", principals)?;
    queue.set_aside = table.each("set_aside", set_aside)?;
    table.set("admins", &mut queue.admins, principals)?;
    table.set("lend", &mut queue.lend, Value::boolean)?;
    table.set("surplus", &mut queue.surplus, Value::boolean)?;
    table.set("stopped", &mut queue.stopped, Value::boolean)?;
    table.set("constraint", &mut queue.constraint, |value| value.parse(label::constraint))?;
    table.set("reclaim", &mut queue.reclaim, |value| {
        reclaim_settings(&value.table(&RECLAIM_KEYS)?)
    })?;
    table.set("each_user", &mut queue.each_user, each_user)?;
    for user in table.read("user_weights", Value::entries)?.unwrap_or_default() {
        name::check("user name", user.key).map_err(|message| user.key_problem(message))?;
        queue.user_weights.insert(user.key.to_owned(), weight(&user)?);
    }
    terms::read(&table, &mut queue.terms, true)?;
    let limits = [
        ("guarantee", Purpose::Guarantee, &mut queue.guarantee),
        ("max", Purpose::Max, &mut queue.max),
    ];
    for (key, purpose, limit) in limits {
        if let Some((read, parts)) = table.read(key, |value| limit::read(value, purpose))? {
            *limit = read;
            written.extend(parts.into_iter().map(|it| Written::new(entry.key, purpose, it)));
        }
    }
    check(&table, &queue)?;
    Ok(queue)
}

/// Refuses settings that contradict each other, or that would do nothing.
fn check(table: &Table, queue: &Queue) -> Result<(), Problem> {
    terms::check_order(table, ("guarantee", &queue.guarantee), ("max", &queue.max))?;
    terms::check_order(table, ("soft_max", &queue.terms.soft.max), ("max", &queue.max))?;
    let need_guarantee = [
        ("surplus", !queue.surplus, "surplus = false"),
        ("weight", queue.weight == Weight::Guarantee, r#"weight = "guarantee""#),
        ("each_user", queue.each_user.factor.is_some(), "`factor`"),
    ];
    for (key, _, what) in
        need_guarantee.iter().filter(|it| it.1 && queue.guarantee == Limit::default())
    {
        table.read(key, |value| {
            Err::<(), _>(value.problem(format!("{what} needs a `guarantee` in the same queue")))
        })?;
    }
    match table.get("set_aside").filter(|_| Queue::is_template(&queue.path)) {
        Some(value) => {
            Err(value.key_problem("nodes cannot be set aside for queues that are made on demand"))
        }
        None => Ok(()),
    }
}

fn table_of<'a>(entry: &Value<'a>) -> Result<Table<'a>, Problem> {
    let keys = [&KEYS[..], &STEERING_KEYS, &LIMIT_KEYS].concat();
    let is_stray =
        |it: &&Value| name::nearest(it.key, keys.iter().copied()).is_none() && it.is_table();
    match entry.entries()?.iter().find(is_stray) {
        Some(child) => Err(child.key_problem(format!("unknown key `{}`", child.key)).help(
            format!(r#"for a queue within another, write [queue."{}/{}"]"#, entry.key, child.key),
        )),
        None => entry.table(&keys),
    }
}

fn each_user(value: &Value) -> Result<EachUser, Problem> {
    let table = value.table(&[&["min_percent", "factor"][..], &LIMIT_KEYS].concat())?;
    let percent = |text: &str| match quantity::number(text.trim().trim_end_matches('%'))? {
        percent if percent <= 100.0 => Ok(percent / 100.0),
        _ => Err(format!("{text:?} is more than 100%")),
    };
    let mut each_user = EachUser {
        minimum_part: table.read("min_percent", |value| value.parse(percent))?,
        factor: table.read("factor", |value| value.number(0.001..=1e6))?,
        ..EachUser::default()
    };
    terms::read_with_max(&table, &mut each_user.terms, true)?;
    Ok(each_user)
}

/// `"node1"`, `{ label = "ssd" }`, or either key with amounts.
fn set_aside(value: &Value) -> Result<SetAside, Problem> {
    if !value.is_table() {
        return Ok(SetAside { nodes: Selector::Node(value.name("node name")?), part: None });
    }
    let (mut selectors, mut part) = (Vec::new(), Amounts::new());
    for entry in value.entries()? {
        match entry.key {
            "node" => selectors.push(Selector::Node(entry.name("node name")?)),
            "label" => selectors.push(Selector::Label(entry.parse(label::label)?)),
            resource => {
                name::check_resource(resource).map_err(|message| entry.key_problem(message))?;
                part.insert(
                    resource.to_owned(),
                    entry.parse(|text| quantity::amount(resource, text))?,
                );
            }
        }
    }
    match <[_; 1]>::try_from(selectors) {
        Ok([nodes]) => Ok(SetAside { nodes, part: Some(part).filter(|part| !part.is_empty()) }),
        Err(_) => Err(value.problem("this needs one of `node` and `label`")),
    }
}
