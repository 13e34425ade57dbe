//! In what order waiting work is served: the trait that a site can implement, and what it is shown.

mod applicant;
mod built_in;
mod fair_tree;
mod sequence;

use std::fmt;
use std::ops::Deref;

pub use self::applicant::Applicant;
pub(crate) use self::sequence::{Place, Rank, Sequence, Sieve, Stop, Tier};
use crate::resources::{ResourceSet, Resources};
use crate::tree::{Member, MemberId, Role, Tree};

/// Decides who is served next. It changes the sequence, and not the dues or any limit.
///
/// An order implements whichever of [`Self::sibling_key`] and [`Self::job_key`] its basis calls
/// for. The least key goes first, and equals take turns or go by age. A key must depend only on
/// what the order is shown.
pub trait Order: Sync {
    /// Its name in the policy file.
    fn name(&self) -> &'static str;

    /// What it compares.
    fn basis(&self) -> Basis;

    /// A member's place among its siblings, compared number by number. Holding more must not
    /// lower it.
    fn sibling_key(&self, _sibling: &Sibling) -> [f64; 3] {
        [0.0; 3]
    }

    /// A job's place among all that wait below a queue. Of an app's like jobs only the oldest is
    /// shown, and keys are worked out again once a minute.
    fn job_key(&self, _job: &Applicant) -> f64 {
        0.0
    }
}

/// What an order compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// Members of the share tree, level by level.
    Siblings,
    /// Jobs, whoever owns them. Nothing is reclaimed between their owners unless the policy asks.
    Jobs,
}

/// An order, as a policy refers to it. Two of one name are the same.
#[derive(Clone, Copy)]
pub struct OrderBy(pub &'static dyn Order);

impl Deref for OrderBy {
    type Target = dyn Order;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for OrderBy {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Debug for OrderBy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A queue, user or app that waits for one kind of job.
pub struct Sibling<'a> {
    tree: &'a Tree,
    member: &'a Member,
    kind: ResourceSet,
    held: &'a Resources,
}

impl<'a> Sibling<'a> {
    /// Its key in its parent's order, if it held `held`.
    pub(crate) fn key(
        tree: &'a Tree,
        id: MemberId,
        kind: ResourceSet,
        held: &'a Resources,
    ) -> [i64; 3] {
        let member = &tree[id];
        let order = tree[member.parent.unwrap_or(id)].order;
        order.sibling_key(&Self { tree, member, kind, held }).map(ordered)
    }

    /// The last step of its path.
    pub fn name(&self) -> &str {
        &self.member.name
    }

    /// What it is.
    pub fn role(&self) -> Role {
        self.member.role
    }

    /// Its weight. One of zero is a tiny number instead.
    pub fn weight(&self) -> f64 {
        self.member.weight
    }

    /// Its weight, scaled down for use beyond its entitlement.
    pub fn weight_with_history(&self) -> f64 {
        self.member.weight_with_history
    }

    /// What it holds, as a share of the cluster.
    pub fn share(&self) -> f64 {
        self.tree.scale.size(self.kind, |it| self.held.get(it) as f64)
    }

    /// What it has held, as a share of a full history of the cluster.
    pub fn usage(&self) -> f64 {
        self.member.usage
    }

    /// A user's faded usage in CPUs, at least a half, times their factor.
    pub fn effective_priority(&self) -> f64 {
        self.member.real_priority * self.member.factor
    }

    /// Whether some of its guarantee is left for this kind of job.
    pub fn is_under_guarantee(&self) -> bool {
        self.member.is_under_guarantee(self.kind, self.held)
    }

    /// Whether some of its due is.
    pub fn is_under_due(&self) -> bool {
        self.member.has_work_under_due(self.kind, self.held, &self.tree.scale)
    }
}

/// A number that is not negative, as an integer of the same order. The last digits are rounded
/// away, so that 0.15 / 3 ties with 0.05.
pub(crate) fn sortable(value: f64) -> u64 {
    (value.to_bits() + (1 << 15)) >> 16
}

/// The same, for a number of either sign.
fn ordered(value: f64) -> i64 {
    let size = sortable(value.abs()) as i64;
    if value < 0.0 { -size } else { size }
}
