//! Between the engine's amounts, members and nodes, and those of listings.

use std::collections::BTreeMap;

use apportion_api::{NodeRow, Number, ShareRow};
use apportion_engine::{Amounts, MILLICPUS_PER_CPU, NodeSpec, Role, Share, names};

/// An amount as listings have it: CPUs, bytes or a count.
pub fn number(resource: &str, amount: f64) -> Number {
    Number(if names::whole_of(resource) == names::CPU {
        amount / MILLICPUS_PER_CPU as f64
    } else {
        amount
    })
}

/// The same, of several.
pub fn numbers(amounts: &Amounts) -> BTreeMap<String, Number> {
    amounts
        .iter()
        .map(|(resource, &amount)| (resource.clone(), number(resource, amount as f64)))
        .collect()
}

/// A member of the share tree as listings have it.
pub fn share_row(share: Share) -> ShareRow {
    // Rounded, since a due carries noise in its last digits.
    let due = |(resource, &due): (&String, &f64)| {
        let rounded = match (share.held.get(resource), names::whole_of(resource)) {
            (Some(&same), _) if (due - same as f64).abs() <= due * 1e-7 => same as f64,
            (_, names::CPU) => due.round(),
            (_, names::MEMORY) => (due / 4096.0).round() * 4096.0,
            _ => (due * 1000.0).round() / 1000.0,
        };
        (resource.clone(), number(resource, rounded))
    };
    let kind = match share.role {
        Role::Queue => "queue",
        Role::User => "user",
        Role::App => "app",
    };
    let rounded = |share: f64| (share * 1e6).round() / 1e6;
    ShareRow {
        due: share.due.iter().map(due).collect(),
        held: numbers(&share.held),
        guarantee: numbers(&share.guarantee),
        max: numbers(&share.max),
        path: share.path,
        kind: kind.to_owned(),
        weight: Number(share.weight),
        running: share.running,
        waiting: share.waiting,
        held_share: rounded(share.held_share),
        due_share: rounded(share.due_share),
        guarantee_share: rounded(share.guarantee_share),
        max_share: share.max_share.map(rounded),
        usage: share.usage,
    }
}

/// A node, as listings have it.
pub fn node_row(NodeSpec { name, capacity, gpu_model, labels }: NodeSpec) -> NodeRow {
    NodeRow { name, capacity, gpu_model, labels }
}

/// A node, as the engine has it.
pub fn node_spec(NodeRow { name, capacity, gpu_model, labels }: NodeRow) -> NodeSpec {
    NodeSpec { name, capacity, gpu_model, labels }
}
