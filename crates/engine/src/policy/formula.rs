//! A job's priority, as a weighted sum with caps.

use std::time::Duration;

use super::Credential;

/// The sum of its components. Higher goes first.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula {
    /// What is added up.
    pub components: Vec<Component>,
    /// A shorter time limit counts as this long in the expansion factor.
    pub least_time: Duration,
    /// A target's shortfall is a part of the target, and not a number of points.
    pub relative_targets: bool,
}

impl Default for Formula {
    /// A point for each minute waited.
    fn default() -> Self {
        let terms = vec![Term { factor: Factor::QueueTime, weight: 1.0, per: 1.0, cap: None }];
        Self {
            components: vec![Component { name: "service", weight: 1.0, cap: None, terms }],
            least_time: Duration::from_secs(120),
            relative_targets: false,
        }
    }
}

/// `weight * min(cap, the sum of its terms)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Component {
    /// What explanations call it.
    pub name: &'static str,
    /// Multiplies it, after the cap.
    pub weight: f64,
    /// Bounds it from above only.
    pub cap: Option<f64>,
    /// What it adds up.
    pub terms: Vec<Term>,
}

/// `weight * min(cap, factor / per)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    /// What is measured.
    pub factor: Factor,
    /// Multiplies it, after the cap.
    pub weight: f64,
    /// Divides it, before the cap.
    pub per: f64,
    /// Bounds it from above only.
    pub cap: Option<f64>,
}

/// Something about a waiting job, as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// The priority of one of its credentials.
    Priority(Credential),
    /// How far one of its credentials is under its target.
    Shortfall(Credential),
    /// Its user's rank by Fair Tree, from 0 to 1.
    TreeRank,
    /// Minutes for which it could have started.
    QueueTime,
    /// 1, plus its wait over its time limit.
    Expansion,
    /// Nodes.
    Nodes,
    /// CPUs over all its nodes.
    Cpus,
    /// MiB over all its nodes.
    Memory,
    /// GPUs over all its nodes.
    Gpus,
    /// Its time limit in seconds.
    Time,
    /// CPUs times its time limit in seconds.
    CpuSeconds,
    /// Its share by the policy's measure, in CPUs or in units of billing.
    Equivalents,
    /// The mean of its parts of the cluster's nodes and CPUs.
    Fraction,
}

impl Component {
    pub(crate) fn value(&self, factor: impl Fn(Factor) -> f64) -> f64 {
        let capped = |value: f64, cap: Option<f64>| cap.map_or(value, |cap| value.min(cap));
        let terms =
            self.terms.iter().map(|it| it.weight * capped(factor(it.factor) / it.per, it.cap));
        self.weight * capped(terms.sum(), self.cap)
    }
}

impl Formula {
    /// Whether any of its terms has such a factor.
    pub fn uses(&self, wanted: impl Fn(Factor) -> bool) -> bool {
        self.components.iter().flat_map(|it| &it.terms).any(|term| wanted(term.factor))
    }
}
