//! Crashes, replicas, and races with another scheduler.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::NAMESPACE;
use crate::cluster::{Cluster, merge, pod};
use crate::kubelet::Kubelets;
use crate::postgres::Postgres;
use crate::site::{Site, eventually};

const BURST: usize = 400;

#[test]
fn a_crash_of_the_scheduler_or_the_api_server_in_a_burst_leaves_each_pod_bound_once() {
    let mut cluster = Cluster::start();
    (0..12).for_each(|number| cluster.add_node(&format!("node-{number}"), 10, json!({})));
    let mut site = cluster.site("");
    for (round, victim) in ["server", "kube-apiserver", "server"].into_iter().enumerate() {
        site.run("cycle pause").ok();
        cluster.in_parallel(BURST, 4, |api, number| {
            let labels = json!({"metadata": {"labels": {"round": round.to_string()}}});
            api.call(
                "POST namespaces/bob/pods",
                merge(pod(&format!("pod-{round}-{number}"), "100m"), labels),
            );
        });
        eventually("all waited", || site.jobs("--state pending").len() == BURST);
        site.run("cycle resume").ok();
        let first = format!("spec.nodeName!%3D&labelSelector=round%3D{round}");
        eventually("the burst had begun", || cluster.any_pod(&first));
        if victim == "server" {
            site.stop("server", Signal::SIGKILL);
            cluster.serve(&mut site, "");
        } else {
            cluster.kill(victim);
            cluster.start_api_server();
        }
        cluster.await_counts(NAMESPACE, json!({"bob": (round + 1) * BURST}));
        cluster.await_agreement(&site);
    }
    assert_eq!(cluster.most_millicpus(), 10_000);
    assert!(site.jobs("--all").iter().all(|it| it["state"] == "running" && it["attempts"] == 1));
    assert!(site.share("bob")["usage"].as_f64() > Some(0.0), "{}", site.share("bob"));
}

#[test]
fn a_binding_that_hangs_gives_way_to_anothers_or_to_a_deletion() {
    let cluster = Cluster::start();
    cluster.add_node("small", 2, json!({}));
    cluster.add_node("large", 8, json!({}));
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let hook = json!({
        "name": "down.example.org",
        "clientConfig": {"url": format!("https://{closed}")},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}],
        "matchConditions": [{"name": "ours", "expression": "request.userInfo.username != 'admin'"}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    let hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    cluster
        .api
        .call(&format!("POST {hooks}"), json!({"metadata": {"name": "down"}, "webhooks": [hook]}));
    let (binding, line) = (
        json!({"metadata": {"name": "taken"}, "target": {"name": "large"}}),
        "POST namespaces/bob/pods/taken/binding",
    );
    eventually("the API server had taken that up", || {
        cluster
            .schedulers_api
            .attempt(line, &binding)
            .is_err_and(|it| it.contains("down.example.org"))
    });
    let site = cluster.site("");
    for (name, job) in ["taken", "deleted", "patient"].into_iter().zip(1..) {
        cluster.add_pod(
            "bob",
            merge(pod(name, "500m"), json!({"metadata": {"finalizers": ["example.org/keep"]}})),
        );
        site.await_state(job, "running");
        assert_eq!(site.job(job)["nodes"], json!(["small"]));
    }
    cluster.api.call(line, binding);
    cluster.delete_pod("bob/deleted");
    site.await_state(2, "cancelled");
    cluster.api.call(&format!("DELETE {hooks}/down"), Value::Null);
    cluster.await_counts("/spec/nodeName", json!({"small": 1, "large": 1}));
    cluster.await_agreement(&site);
}

#[test]
fn watches_that_cannot_go_on_are_begun_again() {
    let mut cluster = Cluster::start();
    cluster.add_node("one", 2, json!({}));
    let site = cluster.site("");
    cluster.add_pod("bob", pod("before", "1"));
    cluster.await_node_of("bob/before");
    cluster.expire_watches();
    // The API server says that the watch has expired or, if asked sooner, that it is reloading.
    site.await_log("cannot watch");
    eventually("the API server took writes", || {
        cluster.api.attempt("POST namespaces/jane/pods", &pod("after", "1")).is_ok()
    });
    cluster.await_node_of("jane/after");
    cluster.await_agreement(&site);
    assert_eq!(site.jobs("--all").len(), 2);
}

#[test]
fn one_replica_leads_and_another_takes_over() {
    let (cluster, database) = (Cluster::start(), Postgres::start());
    cluster.add_node("one", 4, json!({}));
    let (shared, [mut first, mut second, mut apart]) =
        (format!("--store {}", database.database()), [(); 3].map(|()| Site::new()));
    cluster.serve(&mut first, &shared);
    for name in ["done", "lasting"] {
        cluster.add_pod("bob", pod(name, "1"));
        cluster.await_node_of(&format!("bob/{name}"));
    }
    cluster.end_pod("bob/done", 0);
    first.await_state(1, "succeeded");
    cluster.serve(&mut second, &shared);
    second.await_log("standing by");

    first.stop("server", Signal::SIGKILL);
    cluster.add_pod("jane", pod("later", "1"));
    cluster.await_node_of("jane/later");
    cluster.await_agreement(&second);
    let states = second.jobs("--all").into_iter().map(|mut it| it["state"].take());
    assert_eq!(states.collect::<Vec<_>>(), ["succeeded", "running", "running"]);

    cluster.serve(&mut apart, "");
    apart.await_log("schedules Kubernetes");
    assert!(apart.jobs("--all").is_empty());
    second.stop("server", Signal::SIGKILL);
    cluster.add_pod("jane", pod("last", "2"));
    cluster.await_node_of("jane/last");
    cluster.await_agreement(&apart);
}

#[test]
fn beside_kube_scheduler_no_node_stays_overfilled() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    cluster.start_kube_scheduler();
    (0..4).for_each(|number| cluster.add_node(&format!("node-{number}"), 10, json!({})));
    let (site, theirs) =
        (cluster.site(""), json!({"spec": {"schedulerName": "default-scheduler"}}));
    cluster.add_replicas("default", "first", 1, theirs.clone());
    cluster.await_counts(NAMESPACE, json!({"default": 1}));
    let kubelets = Kubelets::start(&cluster.api);
    cluster.add_replicas("default", "theirs", 30, theirs);
    cluster.add_replicas("bob", "ours", 30, json!({}));
    cluster.await_counts("/status/phase", json!({"Running": 40}));
    cluster.await_agreement(&site);
    assert_eq!(cluster.most_millicpus(), 10_000);

    // A race that is sure to be lost, and that no kubelet settles.
    drop(kubelets);
    cluster.kill("kube-scheduler");
    cluster.add_replicas("jane", "janes", 2, json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "new"}, "tolerations": [{"operator": "Exists"}]}}));
    cluster.add_node(
        "new",
        2,
        json!({"spec": {"taints": [{"key": "new", "effect": "NoSchedule"}]}}),
    );
    eventually("it was full", || cluster.count_by(NAMESPACE)["jane"] == 2);
    cluster.add_pod(
        "default",
        merge(pod("late", "1"), json!({"spec": {"schedulerName": "other", "nodeName": "new"}})),
    );
    let is_for_it = |event: &Value| event["message"] == "another scheduler took its room on new";
    eventually("one made way", || cluster.events("Evicted").iter().any(is_for_it));
    let _kubelets = Kubelets::start(&cluster.api);
    cluster.await_counts("/status/phase", json!({"Running": 42}));
    assert_eq!(cluster.count_by(NAMESPACE)["jane"], 1);
    cluster.await_agreement(&site);
}
