//! Both of YARN's schedulers.

use crate::support::{limits, read, sizes};
use crate::{assert_listed, assert_policy, attempt, imported, refused, route};

/// One property to a line, from the second.
fn properties(prefix: &str, lines: &str) -> String {
    let property = |line: &str| {
        let (name, value) = line.trim_start().split_once('=').unwrap();
        format!("<property><name>{prefix}{name}</name><value>{value}</value></property>\n")
    };
    format!("<configuration>\n{}</configuration>", lines.lines().map(property).collect::<String>())
}

pub(crate) fn capacity(lines: &str) -> String {
    properties("yarn.scheduler.capacity.", lines)
}

pub(crate) fn fair(inner: &str) -> String {
    format!("<?xml version=\"1.0\"?>\n<allocations>\n{inner}\n</allocations>\n")
}

#[test]
fn capacities_of_every_mode_come_to_their_amounts() {
    let policy = read(
        &imported(&capacity(
            "resource-calculator=org.apache.hadoop.yarn.util.resource.DominantResourceCalculator
        root.queues=fixed, half,light,heavy
        root.fixed.capacity=[memory=20Gi,vcores=20]
        root.half.capacity=50
        root.half.maximum-capacity=60
        root.half.queues=a,b
        root.half.a.capacity=25
        root.half.a.maximum-capacity=50
        root.half.b.capacity=75
        root.half.b.maximum-capacity=[memory=40960,vcores=75%]
        root.light.capacity=1w
        root.heavy.capacity=[memory=3w,vcores=1w]",
        ))
        .policy,
    );
    let queues = limits(&policy, 100, 100).queues;
    let guarantees: Vec<_> =
        queues.iter().map(|(path, it)| (&**path, sizes(&it.guarantee))).collect();
    let expected = [
        ("fixed", 20, 20),
        ("half", 40, 40),
        ("half/a", 10, 10),
        ("half/b", 30, 30),
        ("heavy", 20, 30),
        ("light", 20, 10),
    ];
    assert_eq!(guarantees, expected.map(|(path, cpus, memory)| (path, (cpus, memory << 10))));
    assert_eq!(sizes(&queues["half/a"].max), (30, 30 << 10));
    assert_eq!(sizes(&queues["half/b"].max), (45, 40 << 10));
}

#[test]
fn a_queue_keeps_its_limits_and_the_site_file_turns_preemption_on() {
    let queues = capacity(
        "root.queues=lab
        root.lab.capacity=10
        root.lab.capacity=100
        root.lab.user-limit-factor=0.5
        root.lab.minimum-user-limit-percent=25
        root.lab.user-settings.bob.smith.weight=2
        root.lab.ordering-policy=fair
        root.lab.maximum-application-lifetime=7200
        root.lab.maximum-allocation-mb=2048
        root.lab.disable_preemption=true
        root.lab.state=STOPPED
        root.lab.accessible-node-labels.ssd.capacity=40
        user.jane.max-parallel-apps=3
        root.gone.capacity=5
        root.lab.novelty=secret
        max-parallel-apps=2147483647",
    );
    let site = properties(
        "yarn.resourcemanager.",
        "scheduler.monitor.enable=true\nmonitor.capacity.preemption.max_wait_before_kill=60000",
    );
    let imported = attempt(&[("queues", &queues), ("site", &site)]).unwrap();
    assert_policy(
        &imported,
        r#"
        measure = "memory"
        history.half_life = "off"
        reclaim = { after = "3s", grace = "1m" }
        user.jane.max_running = 3
        [queue.lab]
        guarantee = { memory = "100% of cluster", cpu = "100% of cluster", "cpu:ssd" = "40% of cluster" }
        weight = "guarantee"
        members = ["*"]
        order = "fair"
        stopped = true
        max_running = "unlimited"
        max_time = "2h"
        max_job.memory = "2GiB"
        reclaim.evictable = false
        each_user = { factor = 0.5, min_percent = 25 }
        user_weights."bob.smith" = 2"#,
    );
    assert_listed(
        &imported,
        "Dropped",
        "queues:3: root.lab.capacity = 10",
        "set again at queues:4",
    );
    assert_listed(&imported, "Dropped", "queues:15: root.gone.capacity", "no `queues` lists");
    assert_listed(&imported, "Dropped", "queues:16: root.lab.novelty", "does not know");
    assert!(!imported.policy.contains("secret"));
}

#[test]
fn access_lists_add_up_and_mappings_find_their_queues() {
    let imported = imported(&capacity(
        "root.queues=default,lab,home
        root.acl_submit_applications= \n\
        root.default.acl_submit_applications=*
        root.lab.acl_submit_applications= physics
        root.lab.queues=fast
        root.lab.fast.acl_submit_applications=bob
        root.home.acl_submit_applications=*
        root.home.auto-queue-creation-v2.enabled=true
        queue-mappings=u:bob:fast,g:students:home.%user,u:jane:nowhere",
    ));
    let policy = read(&imported.policy);
    assert_eq!(route(&policy, "bob", "staff", None).unwrap(), "lab/fast");
    assert_eq!(route(&policy, "bob", "staff", Some("lab")), None);
    assert_eq!(route(&policy, "jane", "physics", Some("lab/fast")).unwrap(), "lab/fast");
    assert_eq!(route(&policy, "jane", "physics", None).unwrap(), "default");
    assert_eq!(route(&policy, "jane", "students", None).unwrap(), "home/jane");
    assert_listed(&imported, "Approximated", "queue-mappings", "no queue fits `nowhere`");
}

#[test]
fn mappings_may_be_json() {
    let rules = r#"{"rules":[{"type":"user","matches":"bob","policy":"reject"},{"type":"user","matches":"*","policy":"specified"},{"type":"group","matches":"staff","policy":"custom","customPlacement":"root.b"}]}"#;
    let text =
        capacity(&format!("root.queues=a,b\nmapping-rule-format=json\nmapping-rule-json={rules}"));
    let policy = read(&imported(&text).policy);
    assert_eq!(route(&policy, "bob", "staff", Some("a")), None);
    assert_eq!(route(&policy, "jane", "staff", Some("a")).unwrap(), "a");
    assert_eq!(route(&policy, "jane", "staff", None).unwrap(), "b");
}

#[test]
fn every_spelling_of_a_fair_maximum_is_kept() {
    for (spelling, expected) in [
        ("25%", (25, 50 << 10)),
        ("25.0 %", (25, 50 << 10)),
        ("10% memory, 60% cpu", (60, 20 << 10)),
        ("60% CPU,10% Memory", (60, 20 << 10)),
        ("memory-mb=10%, vcores=60%", (60, 20 << 10)),
        ("vcores=7, memory-mb=3000", (7, 3000)),
        ("3000 mb, 7 vcores", (7, 3000)),
        ("7vcores 3000.9MB", (7, 3000)),
    ] {
        let text = fair(&format!(
            "<queue name='a'><minResources>1024 mb,2 vcores</minResources><maxResources>{spelling}</maxResources></queue>"
        ));
        let queues = limits(&read(&imported(&text).policy), 100, 200).queues;
        assert_eq!(sizes(&queues["a"].max), expected, "{spelling}");
        assert_eq!(sizes(&queues["a"].guarantee), (2, 1024));
    }
    for bad in ["4 gb, 2 vcores", "1024 mb", "-5%", "", "1,5 mb, 2 vcores"] {
        let text = fair(&format!("<queue name='a'>\n<maxResources>{bad}</maxResources></queue>"));
        refused(&text, "site:4: root.a maxResources: ", "");
    }
}

#[test]
fn a_fair_root_with_a_maximum_stays_and_rules_make_their_queues() {
    let imported = imported(&fair(
        "<queue name='root'><maxResources>80%</maxResources><schedulingPolicy>drf</schedulingPolicy>
           <queue name='home' type='parent'><maxChildResources>10%</maxChildResources></queue>
           <pool name='batch'><weight>2.5</weight><schedulingMode>FIFO</schedulingMode>
             <aclSubmitApps>bob</aclSubmitApps>
             <minResources>4096 mb, 1 vcores</minResources><maxResources>2048 mb, 2 vcores</maxResources>
             <minSharePreemptionTimeout>600</minSharePreemptionTimeout></pool></queue>
         <defaultFairSharePreemptionTimeout>300</defaultFairSharePreemptionTimeout>
         <user name='bob'><maxRunningApps>4</maxRunningApps></user>
         <queuePlacementPolicy><rule name='specified' create='false'/>
           <rule name='nestedUserQueue'><rule name='default' queue='root.home'/></rule></queuePlacementPolicy>",
    ));
    assert_policy(
        &imported,
        r#"
        measure = "dominant"
        history.half_life = "off"
        reclaim = { after = "5m", grace = "15s" }
        user.bob.max_running = 4
        placement = [{ queue = "root/home/%user" }]
        queue.root = { max = "80% of cluster", members = ["*"] }
        queue."root/home" = {}
        queue."root/home/*".max = "10% of cluster"
        [queue."root/batch"]
        weight = 2.5
        order = "fifo"
        guarantee = { memory = "2GiB", cpu = 1 }
        max = { memory = "2GiB", cpu = 2 }
        reclaim.after = "5m""#,
    );
    assert_listed(&imported, "Approximated", "line 7: root.batch minResources", "lowered");
    assert_listed(&imported, "Dropped", "line 6: root.batch aclSubmitApps", "keeps nobody out");
}
