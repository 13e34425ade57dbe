//! The whole answer for one waiting job.

use std::collections::BTreeMap;

use apportion_engine::{Change, Exceeded, Explanation, Outlook, Room, Shortage, Wait, names};
use itertools::Itertools;

use super::wait::{bare, exceeded};
use super::{account, amount, counted, kind_of_wait, needs, wait};
use crate::quantity::{show_bytes, show_duration, show_number, show_percent};

/// How many jobs, users or nodes a sentence names.
const NAMED: usize = 5;

/// An [`Explanation`] in sentences.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Why {
    /// Each thing that blocks the job: a word for programs, and a sentence.
    pub blockers: Vec<(&'static str, String)>,
    /// What decides its place in the order.
    pub standing: Vec<String>,
    /// The work before it.
    pub ahead: String,
    /// What would together start it now.
    pub changes: Vec<String>,
    /// The options of `update` that make those of the changes that are to the job.
    pub options: Vec<String>,
}

/// By name, the state of each node that takes no jobs, which the engine does not know.
pub type NodeStates = BTreeMap<String, String>;

/// Puts all but the forecast into words, since that needs a clock.
pub fn why(explanation: &Explanation, states: &NodeStates) -> Why {
    let Explanation { waits, ahead, remedy, .. } = explanation;
    let by_user = ahead.by_user.iter().map(|(user, jobs)| format!("{jobs} of {user}"));
    Why {
        blockers: waits
            .iter()
            .map(|it| (kind_of_wait(it), blocker(it, explanation, states)))
            .collect(),
        standing: standing(explanation),
        ahead: match ahead.jobs {
            0 => "no waiting job".to_owned(),
            jobs => format!("{}: {}", counted(jobs, "waiting job"), some_of(by_user)),
        },
        changes: remedy.iter().take(NAMED * 2).map(change).collect(),
        options: remedy.iter().filter_map(option).collect(),
    }
}

fn some_of(items: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> String {
    let more = items.len().checked_sub(NAMED + 1).map(|rest| format!(", and {} more", rest + 1));
    items.take(NAMED).join(", ") + &more.unwrap_or_default()
}

fn blocker(it: &Wait, explanation: &Explanation, states: &NodeStates) -> String {
    match (it, &explanation.room) {
        (Wait::Held, _) => "it is held".to_owned(),
        (Wait::Dependencies(_), _) => {
            format!("{}: {}", wait(it), some_of(explanation.awaited.iter()))
        }
        (Wait::Room { .. } | Wait::NodesDown(_), Some(room)) => {
            format!("{}: {}", wait(it), nodes(room, states))
        }
        _ => wait(it),
    }
}

/// Tells nodes that are busy from nodes that are down.
fn nodes(
    Room { wanted, up, down, fitting, capacity, free, .. }: &Room,
    states: &NodeStates,
) -> String {
    let mut text = match (up, down.len() as u64) {
        (0, 0) => return "no node could hold it as the nodes and the policy now stand".to_owned(),
        (1, 0) => "the 1 node that could hold it is up".to_owned(),
        (_, 0) => format!("all {up} nodes that could hold it are up"),
        (_, down) => {
            format!("of {} that could hold it, {up} up and {down} down", counted(up + down, "node"))
        }
    };
    let named =
        down.iter().filter_map(|it| Some(format!("{it} is {}", states.get(it)?))).collect_vec();
    if !named.is_empty() {
        text += &format!(" ({})", some_of(named.iter()));
    }
    if *wanted > 1 {
        text += &format!(", and {fitting} of the {wanted} that it needs have room");
    }
    let mut in_use = capacity.iter().filter(|(_, total)| **total > 0).map(|(resource, &total)| {
        format!(
            "{} of {}",
            bare(resource, total - free[resource].min(total)),
            amount(resource, total)
        )
    });
    if *up > 0 {
        text += &format!(", with {} in use", in_use.join(" and "));
    }
    text
}

fn standing(
    Explanation { share, nice, beyond_soft_limits, priority, outlook, .. }: &Explanation,
) -> Vec<String> {
    let (held, due, usage) =
        (show_percent(share.held_share), show_percent(share.due_share), show_percent(share.usage));
    let mut lines = vec![format!(
        "{} holds {held} of the cluster, is due {due}, and has used {usage}",
        share.path
    )];
    lines.extend(outlook.map(|outlook| match outlook {
        Outlook::Off => "the policy evicts nothing for it, so it waits for jobs to end".to_owned(),
        Outlook::BeyondDue => "it would go beyond that due, or what history leaves of it, so nothing is evicted for it".to_owned(),
        Outlook::After(delay) => format!("it is within its due, so borrowed share may be reclaimed for it in {}", show_duration(delay)),
        Outlook::OverBudget(wait) => format!(
            "it is within that due, but no cheap evictions would make room for it, \
             and the budget for costly ones (reclaim.max_lost_work) is {}",
            wait.map_or("0".to_owned(), |it| format!("spent for another {}", show_duration(it)))
        ),
        Outlook::NoVictims => "it is within its due, but the jobs in its way may not be evicted: they are within \
                               their own dues or guarantees, protected, too young, or too large to be fair".to_owned(),
    }));
    if *nice {
        lines.push("it is nice, so it comes after all other work".to_owned());
    }
    for (name, limit) in beyond_soft_limits {
        lines.push(format!(
            "it comes after all work within its soft limits: {}",
            exceeded(name, limit)
        ));
    }
    if !priority.is_empty() {
        let parts = priority
            .iter()
            .map(|(name, value)| format!("{name} {}", show_number(*value, 2)))
            .join(", ");
        let total = show_number(priority.iter().map(|it| it.1).sum(), 2);
        lines.push(format!("its priority is {total}: {parts}"));
    }
    lines
}

/// Rounded down to what can be typed.
fn size(bytes: u64) -> String {
    match bytes >> 20 {
        mib if mib % 1024 == 0 => show_bytes(bytes as f64),
        mib => format!("{mib}MiB"),
    }
}

fn change(change: &Change) -> String {
    match change {
        Change::Release => "release it".to_owned(),
        Change::DropDependencies => "let it run without the jobs that it depends on".to_owned(),
        Change::Throttle(most) => format!("let its array run {most} at a time"),
        Change::Time(limit) => format!("ask for a time limit of at most {}", show_duration(*limit)),
        Change::Cpus(millicpus) => format!("ask for {}", amount(names::CPU, *millicpus)),
        Change::Memory(bytes) => format!("ask for {} of memory", size(*bytes)),
        Change::Gpus(gpus) => format!("ask for {}", amount(names::GPU, *gpus)),
        Change::Nodes(nodes) => format!("ask for {}", counted(*nodes, "node")),
        Change::AnyModel => "accept any model of GPU".to_owned(),
        Change::AnyNode => "drop its constraint".to_owned(),
        Change::Unprotect => "let it be evicted".to_owned(),
        Change::RunCycle => "an administrator runs a cycle".to_owned(),
        Change::Free(node, lack) => format!("{} more must come free on {node}", needs(lack)),
        Change::Lift(wait) => format!("an administrator {}", lift(wait)),
    }
}

fn lift(wait: &Wait) -> String {
    let to = |Shortage { resource, held, asked, .. }: &Shortage| amount(resource, held + asked);
    match wait {
        Wait::Max { queue, shortage, .. } => {
            format!("raises the maximum of queue {queue} to {}", to(shortage))
        }
        Wait::Counted(shortage) => format!("raises the cluster's count to {}", to(shortage)),
        Wait::MaxProtected(shortage) => format!("raises reclaim.max_protected to {}", to(shortage)),
        Wait::Limit(name, Exceeded::Resource(shortage)) => {
            format!("raises the maximum of {} to {}", account(name), to(shortage))
        }
        Wait::Limit(name, Exceeded::Running { running, .. }) => {
            format!("lets {} run {}", account(name), counted(running + 1, "job"))
        }
        Wait::Limit(name, Exceeded::EvenPart { .. }) => {
            format!("raises each_user.min_percent for {}", account(name))
        }
        Wait::Maintenance { .. } | Wait::NodeMaintenance { .. } => {
            "calls off the maintenance".to_owned()
        }
        Wait::Unlent { .. } => "lets the other queues' guarantees be lent".to_owned(),
        Wait::SetAside(queue) => format!("gives back what is set aside for {queue}"),
        Wait::ReservedFor(job) => format!("holds job {job}"),
        _ => "adds a node that can hold it, or brings one up".to_owned(),
    }
}

fn option(change: &Change) -> Option<String> {
    Some(match change {
        Change::DropDependencies => "--no-after".to_owned(),
        Change::Throttle(most) => format!("--throttle {most}"),
        Change::Time(limit) => format!("--time {}", show_duration(*limit)),
        Change::Cpus(millicpus) => format!("--cpus {}", bare(names::CPU, *millicpus)),
        Change::Memory(bytes) => format!("--memory {}", size(*bytes)),
        Change::Gpus(gpus) => format!("--gpus {gpus}"),
        Change::Nodes(nodes) => format!("--nodes {nodes}"),
        Change::AnyModel => "--gpu-model ''".to_owned(),
        Change::AnyNode => "--constraint ''".to_owned(),
        Change::Unprotect => "--protect=false".to_owned(),
        _ => return None,
    })
}
