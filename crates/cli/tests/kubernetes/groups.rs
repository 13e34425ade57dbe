//! Pods that are placed all or none.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, pod};
use crate::kubelet::Kubelets;
use crate::pods::{job_of, labelled};
use crate::site::eventually;
use crate::{AT_ONCE, NAMESPACE};

const GROUP: &str = "/metadata/labels/apportion~1group";

fn member(group: &str, size: u32, number: u32) -> Value {
    let labels = json!({"apportion/group": group, "apportion/group-size": size.to_string()});
    labelled(pod(&format!("{group}-{number}"), "2"), labels)
}

#[test]
fn a_group_has_all_its_room_or_none() {
    let cluster = Cluster::start();
    ["one", "two", "three"].into_iter().for_each(|name| cluster.add_node(name, 4, json!({})));
    let site = cluster.site("");
    (0..5).for_each(|number| cluster.add_pod("bob", member("first", 6, number)));
    cluster.await_wait("bob/first-0", "its group has 5 of its 6 pods");
    cluster.add_pod("jane", pod("small", "1"));
    cluster.await_node_of("jane/small");
    cluster.add_pod("bob", member("first", 6, 5));
    (0..6)
        .for_each(|number| cluster.await_wait(&format!("bob/first-{number}"), "waiting for room"));
    (0..4).for_each(|number| cluster.add_pod("bob", member("second", 7, number + 10)));
    cluster.delete_pod("jane/small");
    cluster.await_counts(GROUP, json!({"first": 6}));
    assert_eq!(cluster.most_millicpus(), 4000);

    cluster.add_pod("bob", member("first", 6, 6));
    cluster.await_wait("bob/first-6", "its group has its 6 pods");
    let (vacated, job) = (cluster.await_node_of("bob/first-2"), job_of(&site, "first"));
    cluster.end_pod("bob/first-2", 1);
    assert_eq!(cluster.await_node_of("bob/first-6"), vacated);
    [0, 1, 3, 4, 5, 6]
        .into_iter()
        .for_each(|number| cluster.end_pod(&format!("bob/first-{number}"), 0));
    assert_eq!(site.ended(job)["state"], "succeeded");

    (0..2).for_each(|number| cluster.add_pod("jane", member("pair", 2, number)));
    cluster.await_counts(GROUP, json!({"pair": 2}));
    cluster.end_pod("jane/pair-0", 0);
    cluster.delete_pod("jane/pair-1");
    site.ended(job_of(&site, "pair"));
    cluster.add_pod("jane", member("pair", 2, 2));
    cluster.await_node_of("jane/pair-2");
    cluster.delete_pod("jane/pair-2");

    (0..3).for_each(|number| cluster.add_pod("bob", member("second", 7, number)));
    cluster.await_wait("bob/second-0", "7 nodes");
    assert_eq!(cluster.count_by(GROUP), json!({}));
}

#[test]
fn a_group_is_evicted_whole_and_so_is_one_that_stays_short() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    ["one", "two"].into_iter().for_each(|name| cluster.add_node(name, 4, json!({})));
    let (_kubelets, mut site) = (Kubelets::start(&cluster.api), cluster.site(AT_ONCE));
    for name in ["left", "right"] {
        let labels = json!({"apportion/group": name, "apportion/group-size": "4"});
        cluster.add_replicas("bob", name, 4, labelled(json!({}), labels));
    }
    cluster.await_counts("/status/phase", json!({"Running": 8}));
    cluster.kubectl("create pdb most --selector set --max-unavailable 1").ok();
    cluster
        .kubectl("wait pdb/most --for jsonpath={.status.disruptionsAllowed}=1 --timeout 100s")
        .ok();
    (0..2).for_each(|number| cluster.add_pod("jane", member("pair", 2, number)));
    eventually("the budget was in the way", || !cluster.events("EvictionRefused").is_empty());
    assert!(cluster.events("Evicted").is_empty());
    cluster.kubectl("delete pdb most").ok();
    // A restart forgets that the group was to be left alone for a minute.
    site.stop("server", Signal::SIGKILL);
    cluster.serve(&mut site, "");
    cluster.await_counts(NAMESPACE, json!({"bob": 4, "jane": 2}));
    assert_eq!(cluster.count_by(GROUP).as_object().unwrap().len(), 2);

    cluster.delete_pod("jane/pair-0");
    cluster.await_counts(NAMESPACE, json!({"bob": 8}));
}
