//! HTCondor's configuration and priorities.

use crate::{assert_listed, assert_policy, assert_usage, attempt, imported, refused};

pub(crate) const GROUPS: &str = r"GROUP_NAMES = Physics, \
# not yet: biology, \
    physics.hep, physics.idle
GROUP_NAMES = $(GROUP_NAMES) art orphan.child
GROUP_QUOTA_physics = $(POOL) / 3
group_quota_dynamic_PHYSICS.hep = 0.7
GROUP_QUOTA_DYNAMIC_art = $(ART:0.25)
GROUP_ACCEPT_SURPLUS = True
GROUP_ACCEPT_SURPLUS_art = false
POOL = 100
PRIORITY_HALFLIFE = 1
NEGOTIATOR.PRIORITY_HALFLIFE = (2 * $(HOUR))
SLOT_WEIGHT = Cpus + Memory / 4096.0
if defined POOL
  MATLAB_LIMIT = 4
else
  MATLAB_LIMIT = 9
endif
START @=end
  Owner != nobody
@end
include command : /bin/generate --all
";

#[test]
fn groups_macros_and_conditions_are_read() {
    let imported = imported(GROUPS);
    assert_policy(
        &imported,
        r#"
        order = "inverse-usage"
        measure = { cpu = 1, memory = 0.25 }
        history.half_life = "2h"
        reclaim = { after = "never", grace = "10m" }
        resources.matlab = 4
        queue.art = { guarantee.cpu = "25% of rest", surplus = false, members = ["*"] }
        queue.Physics = { guarantee.cpu = 33, weight = "guarantee", members = ["*"] }
        queue."Physics/hep" = { guarantee.cpu = "70% of parent", weight = "guarantee" }
        queue."Physics/idle" = { guarantee.cpu = 0, weight = "guarantee" }"#,
    );
    assert_listed(&imported, "Dropped", "line 22: include command", "was not run");
    assert_listed(&imported, "Dropped", "line 17: MATLAB_LIMIT = 9", "not taken");
    assert_listed(&imported, "Dropped", "line 19: START", "not evaluated");
    assert_listed(&imported, "Approximated", "line 4: GROUP_NAMES", "orphan.child");
}

#[test]
fn macros_cannot_loop_or_blow_up() {
    refused(
        "A = $(B)\nB = $(A)\nGROUP_NAMES = $(A)",
        "site:3:",
        "loop: GROUP_NAMES -> A -> B -> A",
    );
    let tower = |base: &str, times: usize, levels: usize| {
        let level = |it| format!("M{} = {}\n", it + 1, format!("$(M{it})").repeat(times));
        format!(
            "GROUP_NAMES = $(M{levels})\nM0 = {base}\n{}",
            (0..levels).map(level).collect::<String>()
        )
    };
    refused(&tower(&"x".repeat(100), 10, 30), "site:1:", "more than 1MiB");
    refused(&tower("", 10, 30), "site:1:", "more than 64MiB");
    refused(&tower("x", 1, 100), "site:1:", "nested more than 64");
    refused(&format!("A = ab\n{}", "A = $(A)$(A)\n".repeat(100)), "site:21:", "more than 1MiB");
    refused(&format!("PRIORITY_HALFLIFE = {}1", "(".repeat(100_000)), "site:1:", "not a number");
}

#[test]
fn broken_statements_are_refused() {
    refused("GROUP_NAMES = a\nGROUP_QUOTA_a 5", "site:2:", "NAME = VALUE");
    refused("GROUP_NAMES = a\nGROUP_QUOTA_a = 1,5", "site:2:", "not a number");
    refused("GROUP_NAMES = a\nGROUP_QUOTA_DYNAMIC_a = 30", "site:2:", "more than 100%");
    refused("GROUP_NAMES = a # and b", "site:1:", "its own line");
    refused("GROUP_NAMES = a\nif true\n", "site:2:", "no `endif`");
}

#[test]
fn priorities_come_along_from_either_layout() {
    let nested = "\
Last Priority Update:  2/3  04:05
Group                 Effective   Priority  Submitter
  User Name            Priority    Factor    Ceiling
------------------- ------------ --------- ---------
physics.hep                        1000.00
  bob.b@example.org     40000.00   1000.00     16.00
<none>                             1000.00
  jane@example.org      25000.00   2000.00
  idle@example.org        500.00   1000.00
------------------- ------------ --------- ---------
Number of users: 3
";
    let imported = attempt(&[("priorities", nested)]).unwrap();
    assert_usage(&imported, &[("user:jane", 12.5), ("user:physics/hep/bob.b", 40.0)]);
    let users = &imported.policy.parse::<toml::Table>().unwrap()["user"];
    assert_eq!(
        users.to_string(),
        r#"{ "bob.b" = { max = { cpu = 16 } }, jane = { factor = 2000 } }"#
    );

    let flat = [
        "               Real   Priority",
        "User Name    Priority  Factor",
        "------------ -------- ---------",
        "physics.hep.bob.b@example.org     7.25   1000.00",
    ];
    let imported = attempt(&[("priorities", &flat.join("\n")), ("groups", GROUPS)]).unwrap();
    assert_usage(&imported, &[("user:Physics/hep/bob.b", 7.25)]);
}
