//! The orders that every site has.

use super::{Applicant, Basis, Order, OrderBy, Sibling, fair_tree};

impl OrderBy {
    /// The least served first.
    pub const FAIR: Self = Self(&Fair);
    /// The oldest job first.
    pub const FIFO: Self = Self(&Fifo);
    /// Users are served in inverse proportion to their effective priorities, as in HTCondor.
    pub const INVERSE_USAGE: Self = Self(&InverseUsage);
    /// The least usage per weight first, at each level, as in Slurm.
    pub const FAIR_TREE: Self = Self(&FairTree);
    /// The job with the highest [`crate::Formula`] first, as in Maui.
    pub const PRIORITY: Self = Self(&Priority);
    /// All of them.
    pub const BUILT_IN: [Self; 5] =
        [Self::FAIR, Self::FIFO, Self::INVERSE_USAGE, Self::FAIR_TREE, Self::PRIORITY];
}

fn guarantees_first(sibling: &Sibling) -> f64 {
    if sibling.is_under_guarantee() { 0.0 } else { 1.0 }
}

struct Fair;

impl Order for Fair {
    fn name(&self) -> &'static str {
        "fair"
    }

    fn basis(&self) -> Basis {
        Basis::Siblings
    }

    fn sibling_key(&self, it: &Sibling) -> [f64; 3] {
        let need = match () {
            () if it.is_under_guarantee() => 0.0,
            () if it.is_under_due() => 1.0,
            () => 2.0,
        };
        [need, it.share() / it.weight_with_history(), it.usage() / it.weight()]
    }
}

struct Fifo;

impl Order for Fifo {
    fn name(&self) -> &'static str {
        "fifo"
    }

    fn basis(&self) -> Basis {
        Basis::Jobs
    }
}

struct InverseUsage;

impl Order for InverseUsage {
    fn name(&self) -> &'static str {
        "inverse-usage"
    }

    fn basis(&self) -> Basis {
        Basis::Siblings
    }

    /// Serving the least share times priority divides the room by the inverse of the priorities.
    fn sibling_key(&self, it: &Sibling) -> [f64; 3] {
        let priority = it.effective_priority() / it.weight();
        [guarantees_first(it), it.share() * priority, priority]
    }
}

struct FairTree;

impl Order for FairTree {
    fn name(&self) -> &'static str {
        "fair-tree"
    }

    fn basis(&self) -> Basis {
        Basis::Siblings
    }

    fn sibling_key(&self, it: &Sibling) -> [f64; 3] {
        [
            guarantees_first(it),
            fair_tree::overuse(it.usage(), it.weight()),
            it.share() / it.weight(),
        ]
    }
}

struct Priority;

impl Order for Priority {
    fn name(&self) -> &'static str {
        "priority"
    }

    fn basis(&self) -> Basis {
        Basis::Jobs
    }

    fn job_key(&self, job: &Applicant) -> f64 {
        -job.priority()
    }
}
