//! A throwaway control plane on loopback: the real etcd and API server, and nodes that are only objects.

#![allow(dead_code, reason = "the suite and the benchmark each use a part")]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::Request;
use ureq::tls::TlsConfig;

use crate::site::{Ran, Site, eventually, run};

#[derive(Clone)]
pub(crate) struct Api {
    url: String,
    token: String,
    agent: ureq::Agent,
}

impl Api {
    /// `line` is a method, and a path under `/api/v1` unless it starts with a slash.
    pub(crate) fn attempt(&self, line: &str, body: &Value) -> Result<Value, String> {
        let (method, path) = line.split_once(' ').unwrap();
        let base = if path.starts_with('/') { "" } else { "/api/v1/" };
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{base}{path}", self.url))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", format!("application/{kind}"));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut answer =
            self.agent.run(request.body(body).unwrap()).map_err(|it| it.to_string())?;
        let text = answer.body_mut().with_config().read_to_string().map_err(|it| it.to_string())?;
        match answer.status().is_success() {
            true => Ok(serde_json::from_str(&text).unwrap_or_default()),
            false => Err(text),
        }
    }

    #[track_caller]
    pub(crate) fn call(&self, line: &str, body: Value) -> Value {
        self.attempt(line, &body).unwrap()
    }

    #[track_caller]
    pub(crate) fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.call(&format!("GET {path}"), Value::Null)["items"].take())
            .unwrap()
    }
}

pub(crate) struct Cluster {
    /// As an administrator.
    pub(crate) api: Api,
    /// With the rights that are shipped.
    pub(crate) schedulers_api: Api,
    /// Of the API server, of etcd, and of etcd's peers.
    ports: [u16; 3],
    programs: BTreeMap<&'static str, Child>,
    folder: TempDir,
}

/// Lays `more` over `base`, object by object.
pub(crate) fn merge(mut base: Value, more: Value) -> Value {
    let (Some(fields), Value::Object(more)) = (base.as_object_mut(), &more) else { return more };
    for (key, value) in more {
        let former = fields.remove(key).unwrap_or_default();
        fields.insert(key.clone(), merge(former, value.clone()));
    }
    base
}

/// A pod of ours that asks for `cpu`. Its controller is none that runs here.
pub(crate) fn pod(name: &str, cpu: &str) -> Value {
    let owner = json!({"apiVersion": "example.org/v1", "kind": "Maker", "name": "maker", "uid": "1", "controller": true});
    let container =
        json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}});
    json!({
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"schedulerName": "apportion", "containers": [container]},
    })
}

impl Cluster {
    /// With the manifests that are shipped, and namespaces for Bob and Jane.
    pub(crate) fn start() -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|it| it.local_addr().unwrap().port());
        #[expect(deprecated, reason = "it is the one that the product links")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().disable_verification(true).build())
            .http_status_as_error(false)
            .max_idle_connections(100)
            .max_idle_connections_per_host(100)
            .proxy(None);
        let (url, token) =
            (format!("https://127.0.0.1:{}", ports[0]), uuid::Uuid::new_v4().to_string());
        let api = Api { url, token, agent: config.build().into() };
        let folder = tempfile::tempdir().unwrap();
        let mut cluster =
            Self { schedulers_api: api.clone(), api, ports, programs: BTreeMap::new(), folder };
        fs::write(
            cluster.path("tokens"),
            format!("{},admin,admin,system:masters", cluster.api.token),
        )
        .unwrap();
        run(Command::new("openssl").args(["genrsa", "-out"]).arg(cluster.path("accounts.key")))
            .ok();
        cluster.start_etcd();
        cluster.start_api_server();
        cluster.write_kubeconfig("admin", &cluster.api.token);
        for name in ["bob", "jane"] {
            cluster.api.call("POST namespaces", json!({"metadata": {"name": name}}));
        }
        let manifests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/kubernetes");
        cluster.kubectl(&format!("apply -f {}", manifests.display())).ok();
        let token = cluster.kubectl("create token apportion -n apportion").ok();
        cluster.schedulers_api.token = token.trim().to_owned();
        cluster.write_kubeconfig("apportion", token.trim());
        cluster
    }

    fn start_etcd(&mut self) {
        let [own, peers] =
            [self.ports[1], self.ports[2]].map(|port| format!("http://127.0.0.1:{port}"));
        self.launch(
            "etcd",
            &format!(
                "--data-dir etcd --listen-client-urls {own} --advertise-client-urls {own} --listen-peer-urls {peers}
                 --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
            ),
        );
    }

    /// Has etcd forget its past and restart, so that no watch can go on from where it was.
    pub(crate) fn expire_watches(&mut self) {
        let made =
            self.api.call("POST namespaces", json!({"metadata": {"generateName": "later-"}}));
        let revision = made["metadata"]["resourceVersion"].as_str().unwrap();
        let endpoint = format!("--endpoints=127.0.0.1:{}", self.ports[1]);
        run(Command::new("etcdctl").args([&endpoint, "compact", "--physical", revision])).ok();
        self.kill("etcd");
        self.start_etcd();
    }

    pub(crate) fn start_api_server(&mut self) {
        let [port, etcd, _] = self.ports;
        // No controller here gives namespaces their accounts, or takes the taint off new nodes.
        let options = format!(
            "--etcd-servers http://127.0.0.1:{etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
             --secure-port {port} --cert-dir . --endpoint-reconciler-type none --token-auth-file tokens
             --authorization-mode RBAC --service-account-issuer test --service-account-key-file accounts.key
             --service-account-signing-key-file accounts.key --service-cluster-ip-range 10.0.0.0/24
             --disable-admission-plugins ServiceAccount,TaintNodesByCondition"
        );
        self.launch("kube-apiserver", &options);
        eventually("the API server was ready", || {
            self.api.attempt("GET /readyz", &Value::Null).is_ok()
        });
    }

    /// Those that make pods again, and that keep count for disruption budgets.
    pub(crate) fn start_controllers(&mut self) {
        let options =
            "--controllers job,replicaset,disruption --kube-api-qps 500 --kube-api-burst 500";
        let common = "--kubeconfig admin --leader-elect=false --secure-port 0";
        self.launch("kube-controller-manager", &format!("{common} {options}"));
    }

    /// With its rate limits lifted.
    pub(crate) fn start_kube_scheduler(&mut self) {
        let settings = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": false},
            "clientConnection": {"kubeconfig": self.path("admin"), "qps": 5000, "burst": 10_000},
        });
        fs::write(self.path("scheduler.json"), settings.to_string()).unwrap();
        self.launch("kube-scheduler", "--config scheduler.json --secure-port 0");
    }

    fn launch(&mut self, program: &'static str, options: &str) {
        let log = File::create(self.path(&format!("{program}.log"))).unwrap();
        let mut command = Command::new(program);
        command.args(options.split_whitespace()).current_dir(&self.folder).stderr(log);
        let child =
            command.spawn().unwrap_or_else(|it| panic!("{program} must be on the PATH: {it}"));
        self.programs.insert(program, child);
    }

    pub(crate) fn pid(&self, program: &str) -> u32 {
        self.programs[program].id()
    }

    pub(crate) fn kill(&mut self, program: &str) {
        let mut child = self.programs.remove(program).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write_kubeconfig(&self, user: &str, token: &str) {
        let cluster =
            json!({"server": self.api.url, "certificate-authority": self.path("apiserver.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": "bob"}}],
        });
        fs::write(self.path(user), config.to_string()).unwrap();
    }

    /// `user` is `admin` or `apportion`.
    pub(crate) fn point(&self, mut command: Command, user: &str) -> Command {
        command.env("KUBECONFIG", self.path(user)).env("KUBECACHEDIR", self.path("cache"));
        command.env_remove("HTTPS_PROXY").env_remove("https_proxy");
        command
    }

    pub(crate) fn kubectl(&self, line: &str) -> Ran {
        run(self.point(Command::new("kubectl"), "admin").args(shlex::split(line).unwrap()))
    }

    /// Starts a server on `site`, with only the rights that are shipped.
    pub(crate) fn serve(&self, site: &mut Site, options: &str) {
        let line = format!("server --kubernetes {options}");
        site.start_as(&line, self.point(site.command(&line), "apportion"));
    }

    pub(crate) fn site(&self, policy: &str) -> Site {
        let mut site = Site::new();
        site.write("policy.toml", policy);
        self.serve(&mut site, "--policy policy.toml");
        site.await_log("scheduling Kubernetes");
        site
    }

    pub(crate) fn add_node(&self, name: &str, cpus: u32, more: Value) {
        let room =
            json!({"cpu": cpus.to_string(), "memory": format!("{}Gi", 4 * cpus), "pods": "110"});
        let node = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "status": {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.api.call("POST nodes", merge(node, more));
    }

    #[track_caller]
    pub(crate) fn add_pod(&self, namespace: &str, pod: Value) {
        self.api.call(&format!("POST namespaces/{namespace}/pods"), pod);
    }

    /// `call` gets each number below `count`, on so many threads.
    pub(crate) fn in_parallel(
        &self,
        count: usize,
        threads: usize,
        call: impl Fn(&Api, usize) + Sync,
    ) {
        let (api, call) = (&self.api, &call);
        std::thread::scope(|scope| {
            for first in 0..threads {
                scope.spawn(move || (first..count).step_by(threads).for_each(|it| call(api, it)));
            }
        });
    }

    /// Whether any matches this selector of fields.
    pub(crate) fn any_pod(&self, fields: &str) -> bool {
        !self.api.list(&format!("pods?limit=1&fieldSelector={fields}")).is_empty()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for child in self.programs.values_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
