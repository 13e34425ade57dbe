//! Why a job is not taken.

use apportion_engine::{ANY, Credential, Policy, Refusal, RouteError, Stranded};
use itertools::Itertools;

use super::{account, amount, counted, needs};
use crate::name;
use crate::quantity::{show_amount, show_duration};

/// Why a job could never run, or may not wait.
pub fn refusal(refusal: &Refusal) -> String {
    let too_much = |resource: &str, asked: u64, limit: String, max: u64| {
        format!("the job needs {}, and {limit} {}", amount(resource, asked), amount(resource, max))
    };
    match refusal {
        Refusal::Empty => "the job asks for no CPU, memory or other resource".to_owned(),
        Refusal::UnknownResource(resource) => match resource.split_once(':') {
            Some(("gpu", model)) => format!("no node has a GPU of the model `{model}`"),
            Some(("cpu", label)) => format!("no node has the label `{label}`"),
            _ => format!("no node has the resource `{resource}`, nor does the policy count it"),
        },
        Refusal::UnknownNode(node) => format!("there is no node named `{node}`"),
        Refusal::NoSuchLabels(constraint) => {
            format!("no node's labels meet the constraint `{constraint}`")
        }
        Refusal::TooLarge { asked, node, largest } => {
            let asked_for =
                asked.iter().filter(|(it, amount)| **amount > 0 && !it.starts_with("cpu:"));
            let has = |resource: &String| largest.get(resource).map_or(0.0, |it| *it as f64);
            let has =
                asked_for.map(|(resource, _)| show_amount(resource, has(resource))).join(", ");
            format!("no node could ever hold {}: the largest, {node}, has {has}", needs(asked))
        }
        Refusal::SetAside => {
            "the nodes that could hold the job are set aside for other queues".to_owned()
        }
        Refusal::TooFewNodes { asked, available } => {
            let asked = counted(*asked, "node");
            format!("the job needs {asked}, and only {available} could ever hold its part")
        }
        Refusal::OverMax { queue, resource, asked, max } => {
            too_much(resource, *asked, format!("queue {queue} may hold at most"), *max)
        }
        Refusal::OverCounted { resource, asked, total } => {
            too_much(resource, *asked, "the cluster has".to_owned(), *total)
        }
        Refusal::OverLimit { account: name, per_job, resource, asked, max } => {
            let limit = match per_job {
                true => format!("one job of {} may have at most", account(name)),
                false => format!("{} may hold at most", account(name)),
            };
            too_much(resource, *asked, limit, *max)
        }
        Refusal::Unlent { resource, asked, left } => too_much(
            resource,
            *asked,
            "guarantees that other queues do not lend leave".to_owned(),
            *left,
        ),
        Refusal::TooLong(name, longest) => {
            format!(
                "a job of {} may have a time limit of at most {}",
                account(name),
                show_duration(*longest)
            )
        }
        Refusal::TooManyWaiting { account: name, waiting, added, max } => {
            format!(
                "{} may have at most {} waiting, and this would add {added} to its {waiting}",
                account(name),
                counted(*max, "job")
            )
        }
        Refusal::OverMaxProtected => {
            "a job that cannot be evicted, as one at a terminal cannot, may not be this large on \
             several nodes (reclaim.max_protected); submit it as a batch job, or ask for less"
                .to_owned()
        }
        Refusal::NiceAndProtected => {
            "a nice job makes way for any other, so it cannot be protected".to_owned()
        }
    }
}

/// Why a job of `user` cannot be charged as it asks.
pub fn route_error(error: &RouteError, user: &str, policy: &Policy) -> String {
    match error {
        RouteError::Unknown(Credential::Queue, path) => unknown_queue(path, policy),
        RouteError::Unknown(credential, name) => {
            let known = policy.tags.keys().filter(|it| it.0 == *credential && it.1 != ANY);
            unknown(*credential, name, &known.map(|it| it.1.as_str()).collect_vec())
        }
        RouteError::NotMember(credential, name) => {
            format!(
                "{user} is not a member of {credential} {name}; an administrator can add them to its `members`"
            )
        }
        RouteError::Stopped(queue) => format!("queue {queue} is stopped, and takes no new jobs"),
        RouteError::Rejected(position) => {
            format!(
                "placement rule {} of the policy refuses this job of {user}; a queue may need to be named",
                position + 1
            )
        }
    }
}

/// That the policy has no such queue, and which may have been meant.
pub fn unknown_queue(path: &str, policy: &Policy) -> String {
    unknown(
        Credential::Queue,
        path,
        &policy.queues.iter().map(|queue| queue.path.as_str()).collect_vec(),
    )
}

fn unknown(credential: Credential, name: &str, known: &[&str]) -> String {
    let by_last_step = known.iter().copied().find(|known| known.rsplit('/').next() == Some(name));
    let hint = match by_last_step.or_else(|| name::nearest(name, known.iter().copied())) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "the policy has none".to_owned(),
        None => format!("the policy has {}", known.iter().take(20).join(", ")),
    };
    format!("there is no {credential} `{name}`: {hint}")
}

/// A warning for whoever applies a policy.
pub fn stranded(Stranded { jobs, user, refusal: cause }: Stranded) -> String {
    let (jobs, cause) = (counted(jobs, "waiting job"), refusal(&cause));
    format!("{jobs} can never start under this policy; for one of {user}'s, {cause}")
}
