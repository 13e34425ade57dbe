//! What both suites ask of an imported policy.

use apportion_engine::{Amounts, Limits, Policy};
use apportion_notation::document::Document;
use apportion_notation::policy;

pub(crate) fn read(text: &str) -> Policy {
    policy::read(&Document::new("imported", text.as_bytes()), &Amounts::new(), &[]).unwrap()
}

pub(crate) fn limits(policy: &Policy, cpus: u64, gibibytes: u64) -> Limits {
    policy.limits(&[("cpu".into(), cpus * 1000), ("memory".into(), gibibytes << 30)].into())
}

/// CPUs and MiB, with 0 for none.
pub(crate) fn sizes(amounts: &Amounts) -> (u64, u64) {
    let of = |resource| amounts.get(resource).copied().unwrap_or(0);
    (of("cpu") / 1000, of("memory") >> 20)
}
