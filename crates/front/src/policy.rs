//! A policy's limits in amounts, for some nodes.

use std::collections::BTreeMap;

use apportion_api::Number;
use apportion_engine::{Amounts, NodeSpec, Policy, Principal, Weight};
use apportion_notation::document::{Diagnostic, Document};
use apportion_notation::policy::{self, Orders, Review};
use apportion_notation::quantity::show_number;
use itertools::Itertools;
use nix::unistd::{Group, User};
use serde::Serialize;
use utoipa::ToSchema;

use crate::rows::numbers;
use crate::shares;

/// What is shown while no policy has been applied.
const DEFAULTS: &str = include_str!("default-policy.toml");

/// The text of the policy in force, given what the server has.
pub fn in_force(stored: String) -> String {
    if stored.is_empty() { DEFAULTS.to_owned() } else { stored }
}

/// Each look-up may go to a directory server, and more than these are no misspelling.
const MOST_UNKNOWN: usize = 20;

/// A misspelt name would let nobody in, without a word.
pub fn unknown_names(policy: &Policy) -> Vec<String> {
    let of_queues =
        policy.queues_and_templates().flat_map(|it| it.members.iter().flatten().chain(&it.admins));
    let of_tags = policy.tags.values().flat_map(|tag| tag.members.iter().flatten());
    let principals = of_queues
        .chain(of_tags)
        .chain(policy.placement.iter().flat_map(|it| &it.who))
        .chain(&policy.admins);
    let names = principals.filter_map(|principal| match principal {
        Principal::Group(name) => Some(("group", name)),
        Principal::User(name) => Some(("user", name)),
        Principal::Everyone => None,
    });
    let unknown = names.unique().filter(|&(kind, name)| match kind {
        "group" => matches!(Group::from_name(name), Ok(None)),
        _ => matches!(User::from_name(name), Ok(None)),
    });
    let mut warnings =
        unknown.map(|(kind, name)| format!("this machine has no {kind} named `{name}`"));
    let first = warnings.by_ref().take(MOST_UNKNOWN).collect_vec();
    let more =
        warnings.next().map(|_| "this machine lacks more of the policy's names too".to_owned());
    first.into_iter().chain(more).collect()
}

/// A policy on some nodes. Amounts are CPUs, bytes and counts.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Resolved {
    /// The file.
    pub text: String,
    /// What the nodes have.
    pub capacity: BTreeMap<String, Number>,
    /// Each queue.
    pub queues: Vec<QueueLimits>,
    /// Every other limit on resources.
    pub other_limits: Vec<OtherLimit>,
    /// The most that protected jobs may hold.
    pub max_protected: BTreeMap<String, Number>,
    /// What cannot hold as it is written, and what has no effect.
    pub warnings: Vec<String>,
}

/// What a policy gives one queue.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct QueueLimits {
    /// Its path.
    pub path: String,
    /// Its weight.
    pub weight: StatedWeight,
    /// Its guarantee.
    pub guarantee: BTreeMap<String, Number>,
    /// Its maximum.
    pub max: BTreeMap<String, Number>,
    /// Users, `@groups`, or `*` for everyone.
    pub members: Vec<String>,
}

/// A number, or the word `guarantee`.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum StatedWeight {
    /// So much.
    Fixed(Number),
    /// In proportion to this.
    Word(&'static str),
}

/// A limit that is not a queue's guarantee or maximum.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct OtherLimit {
    /// Whose it is.
    pub of: String,
    /// Its key in the file.
    pub key: String,
    /// What it comes to.
    pub amounts: BTreeMap<String, Number>,
}

/// Why a file is no policy.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct PolicyFault {
    /// The line, from 1.
    pub line: Option<usize>,
    /// What is wrong.
    pub message: String,
    /// The same with the line, a caret and any advice, as a terminal shows it.
    pub rendered: String,
}

impl PolicyFault {
    fn at(document: &Document, diagnostic: &Diagnostic) -> Self {
        let (rendered, cause) = (diagnostic.to_string(), diagnostic.cause());
        let line =
            |offset| document.text.bytes().take(offset).filter(|&it| it == b'\n').count() + 1;
        let message = cause.map_or(&*rendered, |it| it.1).to_owned();
        Self { line: cause.map(|it| line(it.0)), message, rendered }
    }
}

impl Resolved {
    /// Reads a file, and works its limits out.
    pub fn new(
        document: Document,
        nodes: &[NodeSpec],
        orders: Orders,
    ) -> Result<Self, PolicyFault> {
        let review = |policy: &Policy| {
            Review::in_full(policy, nodes).map_err(|it| PolicyFault {
                line: None,
                message: it.to_string(),
                rendered: it.to_string(),
            })
        };
        let policy = policy::read(&document, &review(&Policy::default())?.capacity, orders);
        let policy = policy.map_err(|it| PolicyFault::at(&document, &it))?;
        let Review { capacity, limits, other_limits, mut warnings } = review(&policy)?;
        warnings.extend(unknown_names(&policy));
        let queues = limits
            .queues
            .iter()
            .map(|(path, it)| queue_limits(&policy, path, [&it.guarantee, &it.max]));
        let other = |(of, key, amounts)| OtherLimit { of, key, amounts: numbers(&amounts) };
        Ok(Self {
            text: document.text,
            capacity: numbers(&capacity),
            queues: queues.collect(),
            other_limits: other_limits.into_iter().map(other).collect(),
            max_protected: numbers(&limits.max_protected),
            warnings,
        })
    }

    /// In words. A limit of nothing is worth showing, unless the cluster has none of the resource anyway.
    pub fn show(&self, limit: &BTreeMap<String, Number>) -> String {
        let exists = |resource| self.capacity.get(resource).is_some_and(|it| it.0 > 0.0);
        let present = limit.iter().filter(|&(resource, amount)| amount.0 > 0.0 || exists(resource));
        let text =
            present.map(|(resource, amount)| shares::with_resource(resource, amount.0)).join(", ");
        if text.is_empty() { "-".to_owned() } else { text }
    }

    /// For each queue: its path, weight, guarantee, maximum and members.
    pub fn queue_cells(&self) -> impl Iterator<Item = [String; 5]> {
        self.queues.iter().map(|it| {
            let weight = match it.weight {
                StatedWeight::Fixed(weight) => show_number(weight.0, 6),
                StatedWeight::Word(word) => word.to_owned(),
            };
            [
                it.path.clone(),
                weight,
                self.show(&it.guarantee),
                self.show(&it.max),
                it.members.join(", "),
            ]
        })
    }
}

fn queue_limits(policy: &Policy, path: &str, limits: [&Amounts; 2]) -> QueueLimits {
    let weight = match policy.queues_and_templates().find(|it| it.path == path).map(|it| it.weight)
    {
        Some(Weight::Fixed(weight)) => StatedWeight::Fixed(Number(weight)),
        Some(Weight::Guarantee) => StatedWeight::Word("guarantee"),
        None => StatedWeight::Fixed(Number(1.0)),
    };
    let show = |principal: &Principal| match principal {
        Principal::User(user) => user.clone(),
        Principal::Group(group) => format!("@{group}"),
        Principal::Everyone => "*".to_owned(),
    };
    let members =
        policy.access(path).members().unwrap_or(&[Principal::Everyone]).iter().map(show).collect();
    let [guarantee, max] = limits.map(numbers);
    QueueLimits { path: path.to_owned(), weight, guarantee, max, members }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_that_are_shown_are_those_in_force() {
        let document = Document::new("defaults", DEFAULTS.as_bytes());
        assert_eq!(policy::read(&document, &Amounts::new(), &[]), Ok(Default::default()));
    }
}
