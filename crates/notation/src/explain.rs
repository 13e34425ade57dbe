//! The engine's typed answers, in words.

use apportion_engine::{
    Amounts, Bound, Limit, Limits, Measure, OrderBy, Policy, Queue, Refusal, Wait, names,
};
use itertools::Itertools;

use crate::name;
use crate::quantity::{show_amount, show_amounts, show_duration};

/// Why a job could never run.
pub fn refusal(refusal: &Refusal) -> String {
    match refusal {
        Refusal::Empty => "the job asks for no CPU, memory or other resource".to_owned(),
        Refusal::UnknownResource(resource) if names::is_gpu_model(resource) => {
            format!("no node has a GPU of the model `{}`", &resource[names::GPU.len() + 1..])
        }
        Refusal::UnknownResource(resource) => format!("no node has the resource `{resource}`"),
        Refusal::UnknownNode(node) => format!("there is no node named `{node}`"),
        Refusal::TooLarge { asked, node, largest } => {
            let asked_for = asked.iter().filter(|(_, amount)| **amount > 0);
            let has = |resource: &String| largest.get(resource).map_or(0.0, |it| *it as f64);
            let has =
                asked_for.map(|(resource, _)| show_amount(resource, has(resource))).join(", ");
            format!(
                "no node could ever hold {}: the largest, {node}, has {has}",
                show_amounts(asked)
            )
        }
        Refusal::TooFewNodes { asked, available } => {
            format!("the job needs {asked} nodes, and only {available} could ever hold its part")
        }
        Refusal::OverMax { queue, resource, asked, max } => format!(
            "the job needs {}, and queue {queue} may hold at most {}",
            show_amount(resource, *asked as f64),
            show_amount(resource, *max as f64),
        ),
        Refusal::Unlent { resource, asked, left } => format!(
            "the job needs {}, and guarantees that other queues do not lend leave {}",
            show_amount(resource, *asked as f64),
            show_amount(resource, *left as f64),
        ),
        Refusal::OverMaxProtected => {
            "the job is larger than all protected work may be (reclaim.max_protected)".to_owned()
        }
    }
}

/// Why a job waits.
pub fn wait(wait: &Wait) -> String {
    match wait {
        Wait::Held => "held".to_owned(),
        Wait::Dependencies(1) => "waiting for a job that it depends on".to_owned(),
        Wait::Dependencies(count) => format!("waiting for {count} jobs that it depends on"),
        Wait::Throttle(most) => format!("its array runs at most {most} at a time"),
        Wait::Claim => "room is being freed for it".to_owned(),
        Wait::NodesDown(needed) => format!("too few nodes with {} are up", show_amounts(needed)),
        Wait::Max { queue, resource, held, max } => format!(
            "queue {queue} holds {}, and its maximum is {}",
            show_amount(resource, *held as f64),
            show_amount(resource, *max as f64),
        ),
        Wait::Unlent { resource, amount } => format!(
            "other queues keep {} idle, as guarantees that they do not lend",
            show_amount(resource, *amount as f64)
        ),
        Wait::MaxProtected => "protected work is at its cap (reclaim.max_protected)".to_owned(),
        Wait::ReservedFor(job) => format!("the free room is reserved for job {job}"),
        Wait::KeptForGpus => "the free CPUs and memory are kept for idle GPUs".to_owned(),
        Wait::Room { needed, reserved_in: None } => {
            format!("waiting for room for {}", show_amounts(needed))
        }
        Wait::Room { needed, reserved_in: Some(delay) } => format!(
            "waiting for room for {}, reserved to be free within {}",
            show_amounts(needed),
            show_duration(*delay),
        ),
        Wait::Paused => "scheduling is paused".to_owned(),
        Wait::NextCycle => "waiting for the next cycle (cycle.mode)".to_owned(),
        Wait::Turn => "about to be scheduled".to_owned(),
    }
}

/// That the policy has no such queue, and which may have been meant.
pub fn unknown_queue(path: &str, policy: &Policy) -> String {
    let paths = || policy.queues.iter().map(|queue| queue.path.as_str());
    let by_last_name = paths().find(|known| known.rsplit('/').next() == Some(path));
    let hint = match by_last_name.or_else(|| name::nearest(path, paths())) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if policy.queues.is_empty() => "the policy has no queues".to_owned(),
        None => format!("the queues are {}", paths().take(20).join(", ")),
    };
    format!("there is no queue `{path}`: {hint}")
}

/// What an administrator should know of a valid policy, on a cluster with this capacity.
pub fn warnings(policy: &Policy, limits: &Limits, capacity: &Amounts) -> Vec<String> {
    let mut warnings = Vec::new();
    for it in &limits.oversubscribed {
        let (promised, available) = (it.promised as f64, it.available as f64);
        let (within, owner) = match it.parent.as_str() {
            "" => (String::new(), "the cluster has".to_owned()),
            parent => (format!(" within {parent}"), format!("{parent} is guaranteed")),
        };
        warnings.push(format!(
            "guarantees{within} add up to {}, but {owner} {}, so they are scaled down in proportion",
            show_amount(&it.resource, promised),
            show_amount(&it.resource, available),
        ));
    }
    for queue in &policy.queues {
        let parent = Queue::lineage(&queue.path).nth(1).unwrap_or_default();
        if queue.lend
            && queue.guarantee != Limit::default()
            && policy.order_in(parent) == OrderBy::Fifo
        {
            warnings.push(format!(
                "nothing is reclaimed under \"fifo\", so the guarantee of {} holds only with lend = false",
                queue.path
            ));
        }
        for (resource, &max) in &limits.queues[&queue.path].max {
            if matches!(policy.bound(&queue.guarantee, resource), Some(Bound::Amount(it)) if it > max)
            {
                let max = show_amount(resource, max as f64);
                warnings
                    .push(format!("the guarantee of {} is cut to its maximum, {max}", queue.path));
            }
        }
    }
    let measured = match &policy.measure {
        Measure::Resource(resource) => Some(resource),
        Measure::Dominant => None,
    };
    let named = policy.named_resources().chain(measured).unique();
    let absent = named.filter(|&resource| capacity.get(resource).is_none_or(|it| *it == 0));
    warnings.extend(absent.map(|resource| format!("no node that is up has any `{resource}`")));
    warnings
}
