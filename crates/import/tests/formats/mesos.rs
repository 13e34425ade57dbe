//! Mesos's weights and quota.

use crate::{assert_listed, assert_policy, attempt, refused};

pub(crate) const WEIGHTS: &str = r#"[
  {"role": "web", "weight": 2.5},
  {"role": "web/canary", "weight": 0.5, "colour": "red"}
]"#;

#[test]
fn weights_and_both_forms_of_quota_merge() {
    let new = r#"{"type": "UPDATE_QUOTA", "update_quota": {"quota_configs": [
        {"role": "web", "guarantees": {"cpus": {"value": 0.5}}, "limits": {"mem": {"value": 1536}}}]}}"#;
    let old = r#"{"role": "batch", "guarantee": [{"name": "gpus", "scalar": {"value": 2}}]}"#;
    let imported = attempt(&[("weights", WEIGHTS), ("new", new), ("old", old)]).unwrap();
    assert_policy(
        &imported,
        r#"
        measure = "dominant"
        history.half_life = "off"
        reclaim.after = "never"
        queue.web = { weight = 2.5, guarantee.cpu = 0.5, max.memory = "1536MiB", lend = false, members = ["*"] }
        queue."web/canary".weight = 0.5
        queue.batch = { guarantee.gpu = 2, max.gpu = 2, lend = false, members = ["*"] }"#,
    );
    assert_listed(&imported, "Dropped", "weights:3: role web/canary colour", "does not know");
}

#[test]
fn a_fault_is_named_at_its_line_even_if_only_the_policy_reader_finds_it() {
    refused(&WEIGHTS.replace("0.5,", "0.5"), "site:3:", "not valid JSON");
    refused(&WEIGHTS.replace("0.5", "\"heavy\""), "site:3: role web/canary weight", "not a number");
    refused(&WEIGHTS.replace("0.5", "1e12"), "site:3: role web/canary weight", "a weight must be");
    refused("{\"name\": \"a package\"}", "site:1:", "no Mesos role");
}
