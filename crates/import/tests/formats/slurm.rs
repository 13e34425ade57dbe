//! Slurm's configuration, associations and shares.

use crate::{assert_listed, assert_policy, assert_usage, attempt, imported, refused};

pub(crate) const SITE: &str = r#"ClusterName=lab
AccountingStorageEnforce=limits,qos
AccountingStoragePass=secret
PriorityDecayHalfLife = 1-12
PriorityWeightFairshare= 5000
PriorityWeightAge=100
PriorityMaxAge=90
PriorityFavorSmall=YES
PriorityWeightJobSize=10
PriorityWeightQOS=200
PriorityWeightTRES=CPU=40,GRES/gpu=80
PriorityFlags=MAX_TRES_GRES
Licenses=Matlab:4
NodeName=DEFAULT Sockets=2 CoresPerSocket=4
NodeName=r[1-2]n[01-03,7],big Gres=gpu:a100:2
PartitionName=DEFAULT MaxTime=2-0
PartitionName=main Nodes=ALL Default=YES DefaultTime=10:30 \
    TRESBillingWeights="CPU=1.0,Mem=0.25G,GRES/gpu=2"
PartitionName=staff Nodes=big AllowGroups=staff MaxTime=UNLIMITED # for tests
"#;

pub(crate) const DUMP: &str = "QOS - 'fast':Priority=50:MaxWall=01:30:00
Cluster - 'lab':Fairshare=1:QOS='normal'
Parent - 'root'
Account - 'science':Description='a: b':Fairshare=40:GrpTRES=cpu=200,mem=1T,gres/gpu:a100=4:MaxJobs=10
Account - 'art':FairShare=10:GrpWall=600
Parent - 'science'
Account - 'through':Fairshare=parent
User - 'bob':DefaultAccount='art':Fairshare=3:MaxJobs=2
Parent - 'through'
User - 'jane':DefaultAccount='through':AdminLevel='Administrator':QOS='+fast':MaxSubmitJobs=20
Parent - 'art'
User - 'bob':DefaultAccount='art':Fairshare=2147483647
";

#[test]
fn a_configuration_and_a_dump_merge() {
    let imported = attempt(&[("dump", DUMP), ("conf", SITE)]).unwrap();
    assert_policy(
        &imported,
        r#"
        order = "priority"
        measure = { cpu = 1, memory = 0.25, gpu = 2, largest_of = ["cpu", "memory"] }
        admins = ["jane"]
        history = { half_life = "36h", base = "delivered" }
        reclaim.after = "never"
        resources.matlab = 4
        priority.fair_share.tree = 5000
        priority.service.queue_time = { weight = 100, per = "90m", cap = 1 }
        priority.credentials.qos = { weight = 200, per = 50 }
        priority.size = { fraction = -10, cpus = { weight = 40, per = 72 }, gpus = { weight = 80, per = 18 } }
        class.main = { default = true, max_time = "2d", default_time = "630s" }
        class.staff.members = ["@staff"]
        qos.fast = { priority = 50, max_time = "90m", members = ["jane"] }
        qos.normal.default = true
        user.jane.max_waiting = 20
        placement = [{ who = ["bob"], queue = "art" }]
        queue.art = { weight = 10, members = ["bob"], user_weights.bob = 1000000000 }
        [queue.science]
        weight = 40
        max = { cpu = 200, memory = "1024GiB", "gpu:a100" = 4 }
        each_user.max_running = 10
        members = ["bob", "jane"]
        user_weights = { bob = 3, jane = 1 }"#,
    );
    assert_listed(&imported, "Dropped", "dump:5: Account art GrpWall = 600", "no budgets");
    assert_listed(&imported, "Dropped", "dump:8: User bob MaxJobs = 2", "several accounts");
    assert_listed(
        &imported,
        "Approximated",
        "dump:7: Account through Fairshare",
        "joins its parent",
    );
    assert!(!imported.policy.contains("secret"));
}

#[test]
fn limits_that_slurm_does_not_enforce_are_left_out() {
    let imported = attempt(&[("dump", DUMP), ("conf", "PriorityWeightFairshare=1")]).unwrap();
    assert!(
        imported.policy.contains("order = \"fair-tree\"") && !imported.policy.contains("\nmax")
    );
    assert_listed(&imported, "Dropped", "Account science GrpTRES", "does not enforce");
}

#[test]
fn shares_give_usage_and_a_tree_from_either_layout() {
    // One CPU that is always held comes to 7 days over ln 2, or 872542 seconds.
    let bars = "Account|User|RawShares|RawUsage\nroot|||13088130\n lab||40|13088130\n  lab|bob|2|8725420\n  \
                inner||1|2617626\n   inner|jane|1|2617626\n";
    let lined_up = "\
Account                    User  RawShares    RawUsage
-------------------- ---------- ---------- -----------
root                                          13088130
 lab                                    40    13088130
  lab                       bob          2     8725420
  inner                                  1     2617626
   inner                   jane          1     2617626
";
    for text in [bars, lined_up] {
        let imported = imported(text);
        assert_usage(
            &imported,
            &[("queue:lab", 2.0), ("user:lab/bob", 10.0), ("user:lab/inner/jane", 3.0)],
        );
        assert!(imported.policy.contains("weight = 40") && imported.policy.contains("--usage"));
    }
    refused(&lined_up.replace("      jane", "janet_smi+"), "site:7:", "cut short");
    refused(&bars.replace("bob|", ""), "site:4:", "3 cells, not 4");
}

#[test]
fn faults_are_named() {
    refused("ClusterName=a\nPriorityDecayHalfLife=7d", "site:2:", "not a time");
    refused("ClusterName=a\nPartitionName=b Nodes=\"c", "site:2:", "quote is not closed");
    refused("ClusterName=a\nNodeName= CPUs=4", "site:2:", "needs a name");
    refused("Cluster - 'a'\nParent - 'b'", "site:2:", "no account `b`");
    refused("Cluster - 'a'\nAccount - 'b':Fairshare", "site:2:", "KEY=VALUE");
}
