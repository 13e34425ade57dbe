//! Where a pod may go, and what it is told when it may go nowhere.

use serde_json::{Value, json};

use crate::cluster::{Cluster, merge, pod};
use crate::pods::{job_of, labelled};
use crate::site::eventually;

fn with(name: &str, spec: Value) -> Value {
    merge(pod(name, "100m"), json!({"spec": spec}))
}

fn terms(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]})
}

#[test]
fn hard_constraints_are_honoured_or_the_pod_waits_and_says_so() {
    let cluster = Cluster::start();
    let rack = |number: &str| json!({"metadata": {"labels": {"rack": number}}});
    let taint = json!([{"key": "pool", "value": "own", "effect": "NoSchedule"}]);
    // The smallest are packed first, so a pod goes to another only if it must.
    cluster.add_node("cordoned", 1, json!({"spec": {"unschedulable": true}}));
    cluster.add_node("tainted", 2, json!({"spec": {"taints": taint}}));
    cluster.add_node("small", 4, rack("1"));
    cluster.add_node("middle", 8, rack("2"));
    cluster.add_node(
        "large",
        16,
        merge(rack("3"), json!({"status": {"allocatable": {"example.org/fpga": "1"}}})),
    );
    let volume = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/data"},
                        "nodeAffinity": {"required": terms("rack", "In", &["2"])}});
    cluster
        .api
        .call("POST persistentvolumes", json!({"metadata": {"name": "disk"}, "spec": volume}));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": "disk"});
    cluster.api.call(
        "POST namespaces/bob/persistentvolumeclaims",
        json!({"metadata": {"name": "data"}, "spec": claim}),
    );
    let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack", "labelSelector": {"matchLabels": {"is": "loud"}}}]});
    let quiet = json!({"schedulerName": "other", "nodeName": "small", "affinity": {"podAntiAffinity": apart}});
    cluster.add_pod("bob", with("quiet", quiet));
    let site = cluster.site("");

    let required = |it| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": it}}});
    let fpga = json!({"initContainers": [{"name": "load", "image": "none", "resources": {"limits": {"example.org/fpga": "1"}}}]});
    let greedy = json!({"name": "load", "image": "none", "resources": {"requests": {"cpu": "9"}}});
    for (pod, node) in [
        (with("plain", json!({})), "small"),
        (with("selector", json!({"nodeSelector": {"rack": "2"}})), "middle"),
        (with("affinity", required(terms("rack", "Gt", &["2"]))), "large"),
        (with("tolerant", json!({"tolerations": [{"key": "pool", "value": "own"}]})), "tainted"),
        (labelled(with("loud", json!({})), json!({"is": "loud"})), "middle"),
        (with("device", fpga.clone()), "large"),
        (with("greedy", json!({"initContainers": [greedy]})), "large"),
    ] {
        let path = format!("bob/{}", pod["metadata"]["name"].as_str().unwrap());
        cluster.add_pod("bob", pod);
        assert_eq!(cluster.await_node_of(&path), node, "{path}");
    }

    let runtime = json!({"metadata": {"name": "heavy"}, "handler": "heavy", "overhead": {"podFixed": {"cpu": "250m"}}});
    cluster.api.call("POST /apis/node.k8s.io/v1/runtimeclasses", runtime);
    let sidecar = json!({"name": "beside", "image": "none", "restartPolicy": "Always", "resources": {"requests": {"cpu": "400m"}}});
    cluster.add_pod(
        "bob",
        with("laden", json!({"runtimeClassName": "heavy", "initContainers": [sidecar]})),
    );
    assert_eq!(site.job(job_of(&site, "laden"))["cpus"], 0.75);

    let spread =
        json!([{"maxSkew": 1, "topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}]);
    cluster
        .add_pod("bob", with("gated", json!({"schedulingGates": [{"name": "example.org/gate"}]})));
    for (name, spec, cause) in [
        ("second-device", fpga, "waiting for room"),
        ("lost", json!({"nodeSelector": {"rack": "4"}}), "5 ruled out by its node selector"),
        (
            "apart",
            json!({"affinity": {"podAntiAffinity": apart}}),
            "does not implement required pod anti-affinity",
        ),
        (
            "near",
            json!({"affinity": {"podAffinity": apart}}),
            "does not implement required pod affinity",
        ),
        (
            "spread",
            json!({"topologySpreadConstraints": spread}),
            "does not implement required topology spread",
        ),
        (
            "stored",
            json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}),
            "data is not bound",
        ),
    ] {
        cluster.add_pod("bob", with(name, spec));
        cluster.await_wait(&format!("bob/{name}"), cause);
    }
    let bound = json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}});
    cluster.api.call("PATCH namespaces/bob/persistentvolumeclaims/data", bound);
    assert_eq!(cluster.await_node_of("bob/stored"), "middle");
    cluster
        .api
        .call("PATCH nodes/cordoned", merge(rack("4"), json!({"spec": {"unschedulable": false}})));
    assert_eq!(cluster.await_node_of("bob/lost"), "cordoned");
    assert!(cluster.count_by("/metadata/name")["gated"].is_null());
    cluster.api.call("PATCH namespaces/bob/pods/gated", json!({"spec": {"schedulingGates": []}}));
    cluster.await_node_of("bob/gated");
    cluster.await_agreement(&site);
}

#[test]
fn a_node_has_each_port_once_and_only_so_many_pods() {
    let cluster = Cluster::start();
    let few = json!({"status": {"allocatable": {"pods": "3"}}});
    ["one", "two", "three"].into_iter().for_each(|name| cluster.add_node(name, 4, few.clone()));
    for number in 0..4 {
        let mut server = pod(&format!("server-{number}"), "100m");
        server["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
        cluster.add_pod("bob", server);
    }
    let site = cluster.site("");
    let one_each = json!({"one": 1, "two": 1, "three": 1});
    cluster.await_counts("/spec/nodeName", one_each.clone());
    let names = cluster.count_by("/metadata/name");
    let (left, placed): (Vec<_>, Vec<_>) =
        (0..4).map(|it| format!("server-{it}")).partition(|it| names[it].is_null());
    cluster.await_wait(&format!("bob/{}", left[0]), "3 ruled out by a host port that is in use");
    cluster.delete_pod(&format!("bob/{}", placed[0]));
    cluster.await_counts("/spec/nodeName", one_each);

    (0..7).for_each(|number| cluster.add_pod("jane", pod(&format!("tiny-{number}"), "0")));
    cluster.await_wait("jane/tiny-6", "waiting for room");
    cluster.await_counts("/spec/nodeName", json!({"one": 3, "two": 3, "three": 3}));

    cluster.api.call("DELETE nodes/one", Value::Null);
    site.await_node("one", "unreachable");
    for pod in cluster.placed().iter().filter(|it| it["spec"]["nodeName"] == "one") {
        cluster.delete_pod(
            &["namespace", "name"].map(|it| pod["metadata"][it].as_str().unwrap()).join("/"),
        );
    }
    eventually("the node was forgotten", || !site.run("nodes").ok().contains("one"));
    cluster.add_node("one", 4, few);
    assert_eq!(cluster.await_node_of("jane/tiny-6"), "one");
    cluster.await_agreement(&site);
}

#[test]
fn a_pod_that_is_malformed_impossible_or_refused_blocks_nobody() {
    let cluster = Cluster::start();
    cluster.add_node("one", 4, json!({}));
    let policy = json!({"matchConstraints": {"resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}]},
                        "validations": [{"expression": "request.name != 'denied'", "message": "not this one"}]});
    let (admission, metadata) = (
        "POST /apis/admissionregistration.k8s.io/v1/validatingadmissionpolic",
        json!({"name": "deny"}),
    );
    cluster.api.call(&format!("{admission}ies"), json!({"metadata": metadata, "spec": policy}));
    cluster.api.call(&format!("{admission}ybindings"), json!({"metadata": metadata, "spec": {"policyName": "deny", "validationActions": ["Deny"]}}));
    eventually("the API server had taken that up", || {
        let binding = json!({"metadata": {"name": "denied"}, "target": {"name": "one"}});
        let answer = cluster.api.attempt("POST namespaces/bob/pods/denied/binding", &binding);
        answer.is_err_and(|it| it.contains("not this one"))
    });
    let site = cluster.site("");
    let label =
        |key: &str, value: &str| labelled(pod("", "4"), json!({format!("apportion/{key}"): value}));
    let mut unknown = pod("", "1");
    unknown["spec"]["containers"][0]["resources"]["limits"] = json!({"example.org/none": "1"});
    for (name, pod, cause) in [
        ("size", label("group-size", "many"), "must be from 1 to 10000"),
        ("half", label("group", "alone"), "need each other"),
        ("slip", label("queu", "lab"), "did you mean apportion/queue?"),
        ("flag", label("nice", "yes"), "must be true or false"),
        ("queue", label("queue", "nowhere"), "nowhere"),
        ("large", pod("", "5"), "5 CPUs"),
        ("vast", pod("", "1e30"), "CPUs"),
        ("unknown", unknown, "example.org_none"),
        ("denied", pod("", "4"), "not this one"),
    ] {
        cluster.add_pod("bob", merge(pod, json!({"metadata": {"name": name}})));
        cluster.await_wait(&format!("bob/{name}"), cause);
    }
    cluster.add_pod("bob", merge(pod("pinned", "1e30"), json!({"spec": {"nodeName": "one"}})));
    cluster.end_pod("bob/pinned", 1);
    cluster.add_pod("bob", pod("sound", "4"));
    cluster.await_node_of("bob/sound");
    cluster.delete_pod("bob/sound");
    cluster.kubectl("label pod flag --overwrite apportion/nice=true").ok();
    cluster.await_node_of("bob/flag");
    cluster.await_agreement(&site);
}
