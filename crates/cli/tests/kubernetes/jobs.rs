//! Pods as jobs on the command line, and `submit --image`.

use std::process::Command;

use serde_json::{Value, json};

use crate::NAMESPACE;
use crate::cluster::{Cluster, merge, pod};
use crate::kubelet::Kubelets;
use crate::pods::{job_of, labelled, text};
use crate::site::{Site, eventually, run};

#[test]
fn a_submission_with_an_image_runs_as_a_job_of_kubernetes() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    cluster.add_node("plain", 4, json!({}));
    let fast = json!({"metadata": {"labels": {"apportion/ssd": ""}}, "status": {"allocatable": {"nvidia.com/gpu": "2"}}});
    cluster.add_node("fast", 8, fast);
    let (_kubelets, site) = (
        Kubelets::start(&cluster.api),
        cluster.site("[queue.lab]\n[queue.'lab/vision']\n[class.brief]\nmax_time = '1s'"),
    );
    let submit = |options: &str| {
        run(&mut cluster.point(site.command(&format!("submit --image debian {options}")), "admin"))
    };
    let made = submit("--name 'My Run' --cpus 2 --memory 1GiB --gpus 1 --time 1h --queue lab/vision --constraint ssd -- echo '$(HOME)'").ok();
    let name = made.trim().strip_prefix("job/").unwrap();
    cluster.await_counts("/status/phase", json!({"Running": 1}));
    let (pod, job) = (cluster.placed().remove(0), site.job(1));
    assert_eq!(pod["spec"]["containers"][0]["command"], json!(["echo", "$$(HOME)"]));
    let facts = ["user", "queue", "app", "cpus", "memory", "gpus", "time_limit_s", "nodes"]
        .map(|it| &job[it]);
    assert_eq!(json!(facts), json!(["bob", "lab/vision", name, 2, 1 << 30, 1, 3600, ["fast"]]));
    cluster.end_pod(&format!("bob/{}", text(&pod, "/metadata/name")), 0);
    cluster.kubectl(&format!("wait --for condition=Complete --timeout 100s {made}")).ok();
    site.run("wait 1").ok();

    let made = submit("--class brief -- sleep 1000").ok();
    cluster.kubectl(&format!("wait --for condition=Failed --timeout 100s {made}")).ok();
    assert_eq!(site.jobs("--all").len(), 2, "it was not made again");

    submit("--namespace jane --array 0-9%3 -- true").ok();
    submit("--nodes 2 -- true").ok();
    cluster.await_counts(NAMESPACE, json!({"jane": 3, "bob": 2}));
    assert_eq!(site.jobs("--user bob")[0]["node_count"], 2);
    submit("--after 1 -- true").refused("--after cannot be used with --image");
    submit("--array 1-3 -- true").refused("indexes run from 0");
    submit("--namespace nobody -- true").refused("nobody");
    site.run("submit -- true").refused("needs --image");
}

#[test]
fn a_pod_is_made_again_if_its_node_turns_it_down_but_not_if_it_fails() {
    let mut cluster = Cluster::start();
    cluster.start_controllers();
    cluster.add_node("one", 2, json!({}));
    let site = cluster.site("");
    let made =
        run(&mut cluster.point(site.command("submit --image debian -- false"), "admin")).ok();
    let placed = || {
        eventually("a pod had room", || cluster.placed().len() == 1);
        text(&cluster.placed()[0], "/metadata/name").to_owned()
    };
    let refusal = json!({"status": {"phase": "Failed", "reason": "OutOfcpu"}});
    cluster.api.call(&format!("PATCH namespaces/bob/pods/{}/status", placed()), refusal);
    cluster.end_pod(&format!("bob/{}", placed()), 3);
    cluster.kubectl(&format!("wait --for condition=Failed --timeout 100s {made}")).ok();
    assert_eq!(cluster.api.list("pods").len(), 2);
}

#[test]
fn in_a_pod_the_server_uses_its_account() {
    let (cluster, mut site) = (Cluster::start(), Site::new());
    cluster.add_node("one", 2, json!({}));
    let config: Value =
        serde_json::from_slice(&std::fs::read(cluster.path("apportion")).unwrap()).unwrap();
    site.write("token", text(&config, "/users/0/user/token"));
    site.write("ca.crt", std::fs::read(cluster.path("apiserver.crt")).unwrap());
    site.write("namespace", "apportion");
    let port = text(&config, "/clusters/0/cluster/server").rsplit(':').next().unwrap();
    // The account's files are where a kubelet would put them, in a mount namespace of its own.
    let script = r#"mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
                    cp -r . /var/run/secrets/kubernetes.io/serviceaccount && exec "$0" server --kubernetes"#;
    let mut server = Command::new("unshare");
    server
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .arg(&site.binary)
        .current_dir(&site.work);
    server
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("HOME", &site.work)
        .env("APPORTION_DIR", &site.state);
    server.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", port);
    site.start_as("server", server);
    cluster.add_pod("bob", pod("inside", "1"));
    assert_eq!(cluster.await_node_of("bob/inside"), "one");
}

#[test]
fn pods_are_controlled_and_accounted_as_jobs_and_the_scheduler_can_do_little_else() {
    let cluster = Cluster::start();
    cluster.add_node("one", 2, json!({}));
    let (_kubelets, site) =
        (Kubelets::start(&cluster.api), cluster.site("[class.brief]\nmax_time = '1s'"));
    let [failing, cancelled, held, unwanted] =
        ["failing", "cancelled", "held", "unwanted"].map(|name| {
            cluster.add_pod("bob", pod(name, "1"));
            job_of(&site, name)
        });
    cluster.await_counts("/status/phase", json!({"Running": 2}));
    site.run(&format!("logs {failing}")).refused("kubectl logs");
    site.run(&format!("exec {failing} -- true")).refused("kubectl exec");
    let api = site.api("");
    for (page, shown) in [
        ("/", "bob"),
        ("/shares", "bob"),
        ("/jobs", "failing"),
        ("/nodes/one", "bob"),
        ("/jobs/1", "kubectl logs"),
    ] {
        assert!(api.text(page).contains(shown), "{page}");
    }
    site.run(&format!("hold {held}")).ok();
    site.run(&format!("cancel {unwanted} {cancelled}")).ok();
    cluster.end_pod("bob/failing", 3);
    assert_eq!(site.ended(failing)["exit_code"], 3);
    assert_eq!(site.ended(cancelled)["state"], "cancelled");
    eventually("the cancelled pods were gone", || cluster.api.list("pods").len() == 2);
    cluster.await_wait("bob/held", "held");
    site.run(&format!("release {held}")).ok();
    cluster.await_node_of("bob/held");

    cluster.add_pod("jane", labelled(pod("brief", "1"), json!({"apportion/class": "brief"})));
    assert_eq!(site.ended(job_of(&site, "brief"))["ending"], "time_limit");
    cluster.add_pod("jane", merge(pod("pinned", "500m"), json!({"spec": {"nodeName": "one"}})));
    site.await_state(job_of(&site, "pinned"), "running");
    let larger =
        r#"{"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]}}"#;
    cluster.kubectl(&format!("patch pod -n jane pinned --subresource resize -p '{larger}'")).ok();
    eventually("it was charged for its new size", || site.share("jane")["held"]["cpu"] == 1);
    let smaller = larger.replace('1', "250m");
    cluster.kubectl(&format!("patch pod -n jane pinned --subresource resize -p '{smaller}'")).ok();
    eventually("and for its next", || site.share("jane")["held"]["cpu"] == 0.25);
    site.apply("[[placement]]\nreject = true");
    cluster.add_pod("jane", merge(pod("rejected", "500m"), json!({"spec": {"nodeName": "one"}})));
    site.await_state(job_of(&site, "rejected"), "running");
    assert_eq!(site.run("report --by user --json").json().as_array().unwrap().len(), 2);

    for act in
        ["create pods", "delete pods", "patch pods", "list secrets", "create jobs", "patch nodes"]
    {
        let asked = cluster
            .kubectl(&format!("auth can-i {act} --as system:serviceaccount:apportion:apportion"));
        assert_eq!(asked.stdout, "no\n", "{act}");
    }
}
