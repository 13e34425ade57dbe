//! The `[priority]` table.

use apportion_engine::{Component, Credential, Factor, Formula, Term};

use crate::document::{Problem, Table, Value};

const GREATEST: f64 = 1e15;

fn factors(component: &str) -> Vec<(&'static str, Factor)> {
    let each = |factor: fn(Credential) -> Factor| {
        Credential::ALL.map(|it| (it.word(), factor(it))).to_vec()
    };
    match component {
        "credentials" => each(Factor::Priority),
        "fair_share" => [each(Factor::Shortfall), vec![("tree", Factor::TreeRank)]].concat(),
        "service" => vec![("queue_time", Factor::QueueTime), ("expansion", Factor::Expansion)],
        _ => vec![
            ("nodes", Factor::Nodes),
            ("cpus", Factor::Cpus),
            ("memory", Factor::Memory),
            ("gpus", Factor::Gpus),
            ("time", Factor::Time),
            ("cpu_seconds", Factor::CpuSeconds),
            ("equivalents", Factor::Equivalents),
            ("fraction", Factor::Fraction),
        ],
    }
}

/// A table that has any component replaces the default formula whole.
pub(super) fn read(value: &Value) -> Result<Formula, Problem> {
    let names = ["credentials", "fair_share", "service", "size"];
    let table = value.table(&[&names[..], &["least_time", "relative_targets"]].concat())?;
    let mut formula = Formula::default();
    table.set("least_time", &mut formula.least_time, Value::positive_duration)?;
    table.set("relative_targets", &mut formula.relative_targets, Value::boolean)?;
    let stated = names.into_iter().filter_map(|name| Some(component(name, table.get(name)?)));
    let components: Vec<_> = stated.collect::<Result<_, _>>()?;
    if !components.is_empty() {
        formula.components = components;
    }
    Ok(formula)
}

fn signed(value: &Value) -> Result<f64, Problem> {
    value.number(-GREATEST..=GREATEST)
}

fn weight_and_cap(table: &Table) -> Result<(f64, Option<f64>), Problem> {
    let cap = |value: &Value| {
        value.number(1e-9..=GREATEST).map_err(|it| it.help("for no cap, leave it out"))
    };
    Ok((table.read("weight", signed)?.unwrap_or(1.0), table.read("cap", cap)?))
}

fn component(name: &'static str, value: &Value) -> Result<Component, Problem> {
    let factors = factors(name);
    let keys: Vec<_> = factors.iter().map(|factor| factor.0).chain(["weight", "cap"]).collect();
    let table = value.table(&keys)?;
    let (weight, cap) = weight_and_cap(&table)?;
    let terms = factors.iter().filter_map(|&(key, factor)| Some(term(factor, table.get(key)?)));
    let terms: Vec<_> = terms.collect::<Result<_, _>>()?;
    if terms.is_empty() {
        let example = format!("add, for example, {} = 1", keys[0]);
        return Err(value.key_problem(format!("`{name}` adds up nothing")).help(example));
    }
    if name == "service" && terms.iter().any(|term| term.weight * weight < 0.0) {
        return Err(value.key_problem("waiting may not lower a job's priority"));
    }
    Ok(Component { name, weight, cap, terms })
}

fn term(factor: Factor, value: &Value) -> Result<Term, Problem> {
    if !value.is_table() {
        return Ok(Term { factor, weight: signed(value)?, per: 1.0, cap: None });
    }
    let table = value.table(&["weight", "per", "cap"])?;
    let (weight, cap) = weight_and_cap(&table)?;
    let per = table.read("per", |value| match factor {
        Factor::QueueTime => Ok(value.positive_duration()?.as_secs_f64() / 60.0),
        Factor::Time => Ok(value.positive_duration()?.as_secs_f64()),
        _ => value.number(1e-9..=GREATEST),
    })?;
    Ok(Term { factor, weight, per: per.unwrap_or(1.0), cap })
}
