//! A policy's limits in amounts, as `policy check` and `policy show` print them.

use std::io::Write;

use anyhow::Result;
use apportion_api::Number;
use apportion_engine::{Amounts, NodeSpec, Policy, Principal, Queue, Weight};
use apportion_notation::document::Document;
use apportion_notation::name::printable;
use apportion_notation::policy::{self, Orders, Review};
use apportion_notation::quantity::{show_amount, show_amounts, show_number};
use apportion_server::numbers;
use itertools::Itertools;
use nix::unistd::Group;
use serde_json::json;

use crate::table::{Table, warn};

/// A misspelt group would let nobody in, without a word.
pub(super) fn unknown_groups(policy: &Policy) -> Vec<String> {
    let of_queues =
        policy.queues_and_templates().flat_map(|it| it.members.iter().flatten().chain(&it.admins));
    let of_tags = policy.tags.values().flat_map(|tag| tag.members.iter().flatten());
    let principals = of_queues
        .chain(of_tags)
        .chain(policy.placement.iter().flat_map(|it| &it.who))
        .chain(&policy.admins);
    let groups = principals.filter_map(|principal| match principal {
        Principal::Group(name) => Some(name),
        _ => None,
    });
    let unknown = groups.unique().filter(|name| matches!(Group::from_name(name), Ok(None)));
    unknown.map(|name| format!("this machine has no group named `{name}`")).collect()
}

/// A policy on some nodes.
pub(super) struct Resolved {
    document: Document,
    policy: Policy,
    review: Review,
}

impl Resolved {
    pub(super) fn new(document: Document, nodes: &[NodeSpec], orders: Orders) -> Result<Self> {
        let capacity = Review::new(&Policy::default(), nodes)?.capacity;
        let policy = policy::read(&document, &capacity, orders)?;
        let mut review = Review::new(&policy, nodes)?;
        review.warnings.extend(unknown_groups(&policy));
        Ok(Self { document, policy, review })
    }

    fn settings(&self, path: &str) -> Option<&Queue> {
        self.policy.queues_and_templates().find(|queue| queue.path == path)
    }

    fn weight(&self, path: &str) -> Option<f64> {
        match self.settings(path).map(|queue| queue.weight) {
            Some(Weight::Fixed(weight)) => Some(weight),
            Some(Weight::Guarantee) => None,
            None => Some(1.0),
        }
    }

    fn members(&self, path: &str) -> Vec<String> {
        let show = |principal: &Principal| match principal {
            Principal::User(user) => user.clone(),
            Principal::Group(group) => format!("@{group}"),
            Principal::Everyone => "*".to_owned(),
        };
        self.policy.members(path).unwrap_or(&[Principal::Everyone]).iter().map(show).collect()
    }

    /// A limit of nothing is worth showing, unless the cluster has none of the resource anyway.
    fn show(&self, amounts: &Amounts) -> String {
        let present = amounts
            .iter()
            .filter(|&(it, &amount)| amount > 0 || self.review.capacity.get(it) > Some(&0));
        let text =
            present.map(|(resource, &amount)| show_amount(resource, amount as f64)).join(", ");
        if text.is_empty() { "-".to_owned() } else { text }
    }

    pub(super) fn print(&self, whose: &str) -> Result<()> {
        let Review { capacity, limits, other_limits, warnings } = &self.review;
        warn(warnings);
        let mut text = printable(&format!(
            "{} is valid. On {whose}, with {}:",
            self.document.name,
            show_amounts(capacity)
        )) + "\n";
        let mut table = Table::new(["QUEUE", ">WEIGHT", "GUARANTEE", "MAXIMUM", "MEMBERS"]);
        for (path, it) in &limits.queues {
            let weight =
                self.weight(path).map_or("guarantee".to_owned(), |weight| show_number(weight, 6));
            table.push([
                path.clone(),
                weight,
                self.show(&it.guarantee),
                self.show(&it.max),
                self.members(path).join(", "),
            ]);
        }
        text.extend((!limits.queues.is_empty()).then(|| format!("\n{}", table.render())));
        let mut table = Table::new(["OF", "LIMIT", "COMES TO"]);
        other_limits.iter().for_each(|(whose, key, amounts)| {
            table.push([whose.clone(), key.clone(), self.show(amounts)])
        });
        table.push([
            "the cluster".to_owned(),
            "reclaim.max_protected".to_owned(),
            self.show(&limits.max_protected),
        ]);
        Ok(write!(std::io::stdout(), "{text}\n{}", table.render())?)
    }

    pub(super) fn json(&self) -> serde_json::Value {
        let Review { capacity, limits, other_limits, warnings } = &self.review;
        let queues = limits.queues.iter().map(|(path, limits)| {
            json!({
                "path": path,
                "weight": self.weight(path).map_or(json!("guarantee"), |weight| json!(Number(weight))),
                "guarantee": numbers(&limits.guarantee),
                "max": numbers(&limits.max),
                "members": self.members(path),
            })
        });
        let others = other_limits.iter().map(
            |(whose, key, amounts)| json!({ "of": whose, "key": key, "amounts": numbers(amounts) }),
        );
        json!({
            "text": self.document.text,
            "capacity": numbers(capacity),
            "queues": queues.collect_vec(),
            "other_limits": others.collect_vec(),
            "max_protected": numbers(&limits.max_protected),
            "warnings": warnings,
        })
    }
}
