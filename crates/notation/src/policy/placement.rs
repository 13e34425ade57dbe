//! The `[[placement]]` rules.

use apportion_engine::{ANY, Policy, Principal, Queue, Rule};

use super::principals;
use crate::document::{Problem, Value};
use crate::{explain, name};

pub(super) fn read(value: &Value, policy: &Policy) -> Result<Rule, Problem> {
    let table = value.table(&["who", "app", "queue", "reject", "override"])?;
    let queue = table.read("queue", |value| value.parse(|path| target(path, policy)))?;
    if queue.is_some() == table.read("reject", Value::boolean)?.unwrap_or(false) {
        return Err(table.problem("a rule has either `queue` or reject = true"));
    }
    Ok(Rule {
        who: table.read("who", principals)?.unwrap_or_else(|| vec![Principal::Everyone]),
        app: table.read("app", |value| value.name("app name"))?,
        queue,
        overrides: table.read("override", Value::boolean)?.unwrap_or(false),
    })
}

/// A rule that could never find a queue would pass every job on without a word.
fn target(path: &str, policy: &Policy) -> Result<String, String> {
    name::check_queue(path)?;
    let is_variable = |step: &str| Rule::VARIABLES.contains(&step);
    if let Some(step) =
        path.split('/').find(|&step| step == ANY || (step.contains('%') && !is_variable(step)))
    {
        return Err(format!(
            "{step:?} is not a queue's name, nor one of {}",
            Rule::VARIABLES.join(", ")
        ));
    }
    let could_be = |known: &str| {
        let (known, steps) = (known.split('/'), path.split('/'));
        known.clone().count() == steps.clone().count()
            && known
                .zip(steps)
                .all(|(known, step)| known == step || known == ANY || is_variable(step))
    };
    let implied = policy.queues_and_templates().flat_map(|queue| Queue::lineage(&queue.path));
    let mut known = implied
        .filter(|it| !Queue::is_template(it))
        .chain(policy.templates.iter().map(|it| &*it.path));
    match (known.any(could_be), path.contains('%')) {
        (true, _) => Ok(path.to_owned()),
        (false, false) => Err(explain::unknown_queue(path, policy)),
        (false, true) => {
            let steps: Vec<_> =
                path.split('/').map(|step| if is_variable(step) { ANY } else { step }).collect();
            Err(format!(
                "no queue fits this: to make them on demand, add [queue.\"{}\"]",
                steps.join("/")
            ))
        }
    }
}
