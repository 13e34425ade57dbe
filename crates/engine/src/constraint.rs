//! What a job asks of its nodes' labels.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;

/// A node must meet one alternative of every clause. The default has none, and any node will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constraint(pub Vec<Vec<LabelTest>>);

/// That a node has a label, or lacks it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LabelTest {
    /// The label.
    pub label: String,
    /// Whether the node must have it.
    pub present: bool,
}

impl Constraint {
    /// Whether any node will do.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a node with these labels will do.
    pub fn is_met_by(&self, labels: &BTreeSet<String>) -> bool {
        self.0.iter().all(|clause| clause.iter().any(|it| labels.contains(&it.label) == it.present))
    }

    /// The labels that every such node has.
    pub(crate) fn required(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|clause| match &clause[..] {
            [LabelTest { label, present: true }] => Some(label.as_str()),
            _ => None,
        })
    }

    pub(crate) fn and(&mut self, other: &Self) {
        let added = other.0.iter().filter(|clause| !self.0.contains(clause)).cloned().collect_vec();
        self.0.extend(added);
    }
}

impl fmt::Display for Constraint {
    /// Such as `ssd,a100|h100,!old`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let test = |it: &LabelTest| format!("{}{}", if it.present { "" } else { "!" }, it.label);
        self.0.iter().map(|clause| clause.iter().map(test).join("|")).format(",").fmt(formatter)
    }
}
