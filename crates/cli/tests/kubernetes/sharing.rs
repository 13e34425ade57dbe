//! Shares, maximums and reclaim.

use serde_json::json;

use crate::cluster::{Cluster, merge, pod};
use crate::kubelet::Kubelets;
use crate::pods::{job_of, labelled, text};
use crate::site::eventually;
use crate::{AT_ONCE, NAMESPACE};

/// What an autoscaler goes by.
const REASON: &str = "/status/conditions/0/reason";

#[test]
fn two_namespaces_settle_at_half_each_of_what_other_schedulers_leave() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    ["one", "two"].into_iter().for_each(|name| cluster.add_node(name, 8, json!({})));
    let (_kubelets, site) = (Kubelets::start(&cluster.api), cluster.site(AT_ONCE));
    let foreign = json!({"spec": {"schedulerName": "other", "nodeName": "one"}});
    cluster.add_pod("default", merge(pod("foreign", "6"), foreign));
    cluster.add_replicas("bob", "bobs", 12, json!({}));
    cluster.await_counts(NAMESPACE, json!({"bob": 10, "default": 1}));
    cluster.add_replicas("jane", "janes", 12, json!({}));
    cluster.await_counts(NAMESPACE, json!({"bob": 5, "jane": 5, "default": 1}));
    cluster.await_agreement(&site);
    eventually("each eviction had its event", || cluster.events("Evicted").len() == 5);
    assert_eq!([&site.share("bob")["held"]["cpu"], &site.share("jane")["due"]["cpu"]], [5, 5]);
    let ended = site.jobs("--state cancelled,failed,succeeded");
    assert_eq!(ended.len(), 5);
    assert!(
        ended.iter().all(|it| text(it, "/reason").contains("to return borrowed share")),
        "{ended:?}"
    );

    let waiting = site.jobs("--state pending").remove(0);
    let path = format!("{}/{}", text(&waiting, "/user"), text(&waiting, "/name"));
    cluster.await_wait(&path, "waiting for room for 1 CPU");
    assert_eq!(text(&cluster.pod(&path), REASON), "Unschedulable", "more nodes would help");
    let described = cluster.kubectl(&format!("describe pod -n {}", path.replace('/', " "))).ok();
    assert!(described.contains("waiting for room"), "{described}");
    assert_eq!(site.why(waiting["id"].as_u64().unwrap())["blockers"][0]["kind"], "room");
}

#[test]
fn a_maximum_holds_in_each_form_and_a_label_claims_no_others_queue() {
    let policy = r#"
        [queue.amount]
        max = { cpu = 3 }
        [queue.part]
        max = "10% of cluster"
        [queue.plain]
        max = "20%"
        [queue.lab]
        max = "50% of cluster"
        [queue."lab/half"]
        max = "50% of parent"
        [queue.cards]
        max = { gpu = 2 }
        [queue.firm]
        guarantee = { cpu = 1 }
        members = ["*"]
        surplus = false
        [queue.janes]
        members = ["jane"]"#;
    let cluster = Cluster::start();
    cluster.add_node("one", 20, json!({"status": {"allocatable": {"nvidia.com/gpu": "4"}}}));
    let site = cluster.site(policy);
    let expected =
        json!({"amount": 3, "part": 2, "plain": 4, "lab.half": 5, "cards": 2, "firm": 1});
    for (queue, most) in expected.as_object().unwrap() {
        for number in 0..=most.as_u64().unwrap() {
            let mut pod =
                labelled(pod(&format!("{queue}-{number}"), "1"), json!({"apportion/queue": queue}));
            pod["spec"]["containers"][0]["resources"]["limits"] =
                json!({"nvidia.com/gpu": u8::from(queue == "cards")});
            cluster.add_pod("bob", pod);
        }
    }
    for (queue, most) in expected.as_object().unwrap() {
        cluster.await_wait(
            &format!("bob/{queue}-{most}"),
            &format!("{} holds {most} of its {most} ", queue.replace('.', "/")),
        );
    }
    cluster.await_counts("/metadata/labels/apportion~1queue", expected);
    assert_eq!(text(&cluster.pod("bob/amount-3"), REASON), "Waiting", "more nodes would not help");

    cluster.add_pod("bob", labelled(pod("intruder", "10m"), json!({"apportion/queue": "janes"})));
    cluster.await_wait("bob/intruder", "janes");
    cluster.add_pod("jane", pod("own", "10m"));
    assert_eq!(site.job(job_of(&site, "own"))["queue"], "janes");
    site.apply(&policy.replace(r#"["jane"]"#, r#"["jane", "bob"]"#));
    cluster.await_node_of("bob/intruder");
}

#[test]
fn reclaim_goes_round_budgets_and_bare_pods_and_keeps_to_grace_periods() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    cluster.add_node("one", 4, json!({}));
    let (kubelets, site) = (Kubelets::start(&cluster.api), cluster.site(AT_ONCE));
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"set": "kept"}}});
    cluster.api.call(
        "POST /apis/policy/v1/namespaces/bob/poddisruptionbudgets",
        json!({"metadata": {"name": "kept"}, "spec": budget}),
    );
    cluster.add_pod(
        "bob",
        merge(pod("oldest", "1"), json!({"spec": {"terminationGracePeriodSeconds": 77}})),
    );
    cluster.await_node_of("bob/oldest");
    cluster.add_replicas("bob", "kept", 2, json!({}));
    cluster.add_pod("bob", merge(pod("bare", "1"), json!({"metadata": {"ownerReferences": null}})));
    cluster.await_counts("/status/phase", json!({"Running": 4}));
    drop(kubelets);
    cluster.kubectl("label pod oldest apportion/protect=true").ok();

    ["first", "second"].into_iter().for_each(|name| cluster.add_pod("jane", pod(name, "1")));
    eventually("the budget had refused twice", || cluster.events("EvictionRefused").len() == 2);
    let leaving = || {
        cluster.placed().into_iter().filter(|it| it["metadata"]["deletionTimestamp"].is_string())
    };
    eventually("the oldest was evicted", || leaving().count() > 0);
    cluster.await_wait("jane/first", "");
    let graces = leaving()
        .map(|it| json!([it["metadata"]["name"], it["metadata"]["deletionGracePeriodSeconds"]]));
    assert_eq!(graces.collect::<Vec<_>>(), [json!(["oldest", 77])]);
    cluster.delete_pod("bob/oldest");
    cluster.await_counts(NAMESPACE, json!({"bob": 3, "jane": 1}));
    cluster.await_agreement(&site);
    assert_eq!(site.job(job_of(&site, "bare"))["protected"], true);
}
