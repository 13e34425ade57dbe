//! What a share is a share of.

use apportion_engine::{Billing, MILLICPUS_PER_CPU, Measure, Policy, names};

use crate::document::{Problem, Table, Value};
use crate::name;

pub(super) fn read(file: &Table, policy: &mut Policy) -> Result<(), Problem> {
    file.set("measure", &mut policy.measure, |value| {
        if value.is_table() { billing(value) } else { word(value) }
    })?;
    policy.unmeasured = file.each("unmeasured", resource)?;
    match file.get("unmeasured") {
        Some(value) if policy.measure != Measure::Dominant => Err(value
            .key_problem("only the dominant measure leaves resources out")
            .help("this `measure` already names all that it counts")),
        _ => Ok(()),
    }
}

fn resource(value: &Value) -> Result<String, Problem> {
    value.parse(|text| name::check_resource(text).map(|()| text.to_owned()))
}

fn word(value: &Value) -> Result<Measure, Problem> {
    let text = value.text()?;
    match name::nearest(&text, ["dominant"]) {
        Some(word) if word.eq_ignore_ascii_case(&text) => Ok(Measure::Dominant),
        Some(word) => {
            Err(value.problem(format!("unknown measure {text:?}: did you mean {word:?}?")))
        }
        None => resource(value).map(Measure::Resource),
    }
}

/// Prices are for a CPU, a GiB, or one of anything else.
fn billing(value: &Value) -> Result<Measure, Problem> {
    let (lists, prices): (Vec<_>, Vec<_>) =
        value.entries()?.into_iter().partition(|it| it.key == "largest_of");
    let mut billing = Billing::default();
    for entry in prices {
        name::check_resource(entry.key).map_err(|message| entry.key_problem(message))?;
        let unit = match names::whole_of(entry.key) {
            names::CPU => MILLICPUS_PER_CPU,
            names::MEMORY => 1 << 30,
            _ => 1,
        };
        let price = entry.number(0.0..=1e9).map_err(|it| {
            it.help("write the price of one CPU, one GiB, or one of anything else")
        })?;
        billing.rates.insert(entry.key.to_owned(), price / unit as f64);
    }
    if !billing.rates.values().any(|&rate| rate > 0.0) {
        return Err(value
            .problem("nothing has a price")
            .help("write, for example, measure = { cpu = 1, memory = 0.25 }"));
    }
    for item in lists.iter().map(Value::items).collect::<Result<Vec<_>, _>>()?.concat() {
        let name = resource(&item)?;
        if !billing.rates.contains_key(&name) {
            return Err(item.problem(format!("`{name}` has no price")));
        }
        billing.largest_of.push(name);
    }
    Ok(Measure::Billing(billing))
}
