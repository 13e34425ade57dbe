//! The settings of a queue.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{ANY, Limit, Principal, Reclaim, Terms};
use crate::constraint::Constraint;
use crate::order::OrderBy;
use crate::resources::Amounts;

/// A branch of the share tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Queue {
    /// Names from the root down, joined by `/`.
    pub path: String,
    /// Its weight among its siblings.
    pub weight: Weight,
    /// What it is due before weights count.
    pub guarantee: Limit,
    /// Whether others may use the guarantee while it is idle.
    pub lend: bool,
    /// Whether it may hold more than its guarantee.
    pub surplus: bool,
    /// The most it may hold.
    pub max: Limit,
    /// Nodes, or parts of nodes, that only it may use.
    pub set_aside: Vec<SetAside>,
    /// How its children are ordered. With none, as its parent's are.
    pub order: Option<OrderBy>,
    /// Who may use it. With none, whoever may use its parent.
    pub members: Option<Vec<Principal>>,
    /// Who may use it, and control the jobs in it and below it.
    pub admins: Vec<Principal>,
    /// It takes no new jobs, nor does any queue below it.
    pub stopped: bool,
    /// What all its jobs ask of their nodes, beside what they say themselves.
    pub constraint: Constraint,
    /// Where reclaim differs from its parent's.
    pub reclaim: QueueReclaim,
    /// Its priority, its target, and its limits other than `max`.
    pub terms: Terms,
    /// Limits on each user's jobs in it and below it.
    pub each_user: EachUser,
    /// The weights of users directly in it, where they differ from the users' own.
    pub user_weights: BTreeMap<String, f64>,
}

impl Queue {
    /// A queue with the defaults.
    pub fn new(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            weight: Weight::Fixed(1.0),
            guarantee: Limit::default(),
            lend: true,
            surplus: true,
            max: Limit::default(),
            set_aside: Vec::new(),
            order: None,
            members: None,
            admins: Vec::new(),
            stopped: false,
            constraint: Constraint::default(),
            reclaim: QueueReclaim::default(),
            terms: Terms::default(),
            each_user: EachUser::default(),
            user_weights: BTreeMap::new(),
        }
    }

    /// The paths from this one up to the top, the root left out.
    pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
            .filter(|path| !path.is_empty())
    }

    /// Whether `path` is the queue `outer`, or below it.
    pub fn is_within(path: &str, outer: &str) -> bool {
        path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Whether a path stands for queues that are made on demand.
    pub fn is_template(path: &str) -> bool {
        path.split('/').any(|step| step == ANY)
    }
}

/// A queue's weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    /// This number.
    Fixed(f64),
    /// The size of its guarantee in CPUs, so that spare room is shared as the guarantees are.
    Guarantee,
}

/// Room on particular nodes that is kept for one queue, and never lent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetAside {
    /// Which nodes.
    pub nodes: Selector,
    /// How much of each. With none, all of it. CPUs bring their part of the memory unless it is named.
    pub part: Option<Amounts>,
}

/// Some nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    /// The one of this name.
    Node(String),
    /// Those with this label.
    Label(String),
}

/// Each setting of [`Reclaim`] that a queue states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "each field is that of the same name in `Reclaim`")]
pub struct QueueReclaim {
    pub after: Option<Option<Duration>>,
    pub grace: Option<Duration>,
    pub min_runtime: Option<Duration>,
    pub evictable: Option<bool>,
    pub between_children: Option<bool>,
}

impl QueueReclaim {
    /// These settings, and the inherited ones for the rest.
    pub fn over(self, inherited: Reclaim) -> Reclaim {
        Reclaim {
            after: self.after.unwrap_or(inherited.after),
            grace: self.grace.unwrap_or(inherited.grace),
            min_runtime: self.min_runtime.unwrap_or(inherited.min_runtime),
            evictable: self.evictable.unwrap_or(inherited.evictable),
            between_children: self.between_children.or(inherited.between_children),
        }
    }
}

/// Limits on each user within a queue. The first two are multiplied by the user's weight.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EachUser {
    /// While others wait, a user stops at an even part of the queue, or this fraction if it is more.
    pub minimum_part: Option<f64>,
    /// A user holds at most this multiple of the queue's guarantee.
    pub factor: Option<f64>,
    /// The limits that any credential can have.
    pub terms: Terms,
}
