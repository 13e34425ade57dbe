"""Who may use which route, what the server does with abuse, and whether the document is true."""

import http.client
import json
import re
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from conftest import PATIENCE_S, REPOSITORY, UNTIL_GO, Api, eventually

EVERYONE, SIGNED_IN, OWNER, ADMIN = "everyone", "anyone but a read-only token", "the job's submitter", "administrators"
TEXT = {"text": ""}
# Each route, who may use it, and a body that would work. Job 1 is Bob's and runs, and job 2 is his and is held.
ROUTES = {
    "GET /v1/jobs/1/log": (OWNER, None),
    "POST /v1/jobs/1/exec": (OWNER, {"command": ["true"]}),
    "POST /v1/jobs/1/steps": (OWNER, {"command": ["true"]}),
    "GET /v1/jobs/1/steps/STEP": (OWNER, None),
    "POST /v1/jobs/1/steps/STEP": (OWNER, {"signal": 18}),
    "DELETE /v1/jobs/1/steps/STEP": (OWNER, None),
    "POST /v1/jobs/1/signal": (OWNER, {"signal": 18}),
    "PATCH /v1/jobs/2": (OWNER, {"name": "new"}),
    "POST /v1/jobs/1/hold": (OWNER, None),
    "POST /v1/jobs/1/release": (OWNER, None),
    "POST /v1/job-actions": (OWNER, {"action": "hold", "ids": [2]}),
    "POST /v1/jobs/2/cancel": (OWNER, None),
    "POST /v1/jobs": (SIGNED_IN, {"command": ["true"], "hold": True}),
    "POST /v1/dry-runs": (SIGNED_IN, {"command": ["true"]}),
    "GET /v1/tokens": (SIGNED_IN, None),
    "POST /v1/tokens": (SIGNED_IN, {"name": "more"}),
    "DELETE /v1/tokens/BOBS": (OWNER, None),
    "POST /v1/diagnoses": (SIGNED_IN, None),
    "POST /v1/simulations": (SIGNED_IN, {"input": "[[nodes]]\ncpu = 1\n[[jobs]]\nuser = 'a'\ncpu = 1\nruntime = '1s'"}),
    "POST /v1/imports": (SIGNED_IN, {"files": {"fair-scheduler.xml": "<allocations><queue name='x'/></allocations>"}}),
    "POST /policy/replay": (SIGNED_IN, {"input": "[[nodes]]\ncpu = 1\n[[jobs]]\nuser = 'a'\ncpu = 1\nruntime = '1s'"}),
    "POST /v1/policy/check": (EVERYONE, TEXT),
    "POST /v1/policy/preview": (ADMIN, TEXT),
    "POST /policy/check": (ADMIN, TEXT),
    "POST /v1/cycle": (ADMIN, {"action": "dry_run"}),
    "POST /v1/usage": (ADMIN, {"who": "bob", "times": 0}),
    "POST /v1/invitations": (ADMIN, {}),
    "POST /v1/set-aside": (ADMIN, {"queue": "lab", "node": "NODE", "part": {"cpu": 1}}),
    "DELETE /v1/set-aside?queue=lab": (ADMIN, None),
    "POST /v1/maintenance": (ADMIN, {"length": 60}),
    "DELETE /v1/maintenance/1": (ADMIN, None),
    "POST /v1/node-actions": (ADMIN, {"action": "drain", "nodes": ["NODE"]}),
    "POST /v1/backups": (ADMIN, None),
    "PUT /v1/policy": (ADMIN, TEXT),
} | {
    f"GET {path}": (EVERYONE, None)
    for path in [
        "/v1/jobs",
        "/v1/jobs/1",
        "/v1/jobs/1/why",
        "/v1/jobs/1/consumption",
        "/v1/jobs/1/wait?timeout_s=0",
        "/v1/overview",
        "/v1/shares",
        "/v1/shares/history",
        "/v1/usage",
        "/v1/nodes",
        "/v1/set-aside",
        "/v1/maintenance",
        "/v1/audit",
        "/v1/events",
        "/v1/events/stream",
        "/v1/report",
        "/v1/policy",
        "/v1/me",
        "/v1/openapi.json",
        "/metrics",
        "/",
        "/shares",
        "/jobs",
        "/jobs/1",
        "/jobs/1/why",
        "/nodes",
        "/nodes/NODE",
        "/report",
        "/policy",
    ]
}


def test_every_route_as_nobody_as_an_onlooker_as_another_user_and_as_an_administrator(site):
    site.up("--cpus 4 --listen 127.0.0.1:0", "[queue.lab]\nmembers = ['jane']")
    site.await_state(site.submit("", f"echo SECRET; {UNTIL_GO}", "bob"), "running")
    site.submit("--hold", "echo SECRET", "bob")
    admin, jane, onlooker = site.api(), site.api("jane"), site.api("bob", "--read-only")
    stand_ins = {"NODE": site.json("nodes")[0]["name"], "BOBS": site.api("bob").get("/v1/me").json()["token"]}
    stand_ins["STEP"] = admin.post("/v1/jobs/1/steps", json={"command": ["echo", "SECRET"]}).json()["step"]

    documented = {
        f"{method.upper()} {path}"
        for path, it in admin.get("/v1/openapi.json").json()["paths"].items()
        for method in it
    }
    pages = re.findall(r'route\("(.+?)", (\w+)', (REPOSITORY / "crates/web/src/pages/mod.rs").read_text())
    served = (
        documented | {f"{method.upper()} {path}" for path, method in pages} | {"GET /metrics", "GET /v1/openapi.json"}
    )
    walked = {re.sub(r"/(\d+|NODE|BOBS|STEP)\b", "/{}", it.split("?")[0]) for it in ROUTES}
    assert walked == {re.sub(r"\{\w+\}", "{}", it) for it in served}

    for route, (who, body) in ROUTES.items():
        request = json.dumps([*route.split(), body])
        method, path, body = json.loads(re.sub("NODE|BOBS|STEP", lambda it: stand_ins[it[0]], request))
        hidden = 404 if "BOBS" in route else 403
        for api, expected in [
            (site.api(None), 401),
            (Api(site.url, admin.token[:-1]), 401),
            (onlooker, 200 if who == EVERYONE else 403),
            (jane, 200 if who in (EVERYONE, SIGNED_IN) else hidden),
            (admin, 200),
        ]:
            with api.request(method, path, json=body, stream=True) as response:
                assert response.status_code in (expected, expected + (expected == 200)), (route, response.text)
                if expected != 200:
                    assert set(response.json()["error"]) == {"code", "message"}
                assert api is admin or "stream" in path or "SECRET" not in response.text, route
    assert [it["user"] for it in jane.get("/v1/tokens").json()["items"]] == ["jane", "jane"]
    assert any(it["action"] == "cancelled 1 job of others: 2" for it in site.json("audit"))
    for path in "/health/live", "/health/ready":
        assert site.api(None).get(path).text == "ok\n"
    shell = site.api(None).get("/jobs/1", headers={"Accept": "text/html"})
    assert shell.status_code == 401 and "bob" not in shell.text


def test_a_backup_is_not_for_the_policys_administrators(site):
    jane = site.up("--cpus 1", "admins = ['jane']").api("jane")
    assert jane.get("/v1/me").json()["admin"]
    assert jane.post("/v1/backups").status_code == 403


def test_a_job_by_token_runs_as_its_user_with_a_plain_environment(site):
    bob = site.up().api("bob")
    job = bob.post("/v1/jobs", json={"script": "id -un; pwd; echo $HOME"}).json()["id"]
    bob.get(f"/v1/jobs/{job}/wait")
    home = site.binary.parent / "bob"
    assert bob.get(f"/v1/jobs/{job}/log").text == f"bob\n{home}\n{home}\n"
    assert bob.post("/v1/jobs", json={"command": ["true"], "as": "jane"}).status_code == 403
    jane = site.api("jane")
    assert [len(it.get("/v1/jobs?state=all&search=script").json()["items"]) for it in (bob, jane)] == [1, 0]


def test_other_sites_and_foreign_hosts_are_refused(site):
    api = site.up("--cpus 1 --web-url https://head.example.org").api()
    api.url = f"http://127.0.0.1:{(site.state / 'web-port').read_text()}"
    for headers, code in [
        ({"Host": "evil.example.org"}, "foreign_host"),
        ({"Host": "127.0.0.1.evil.example.org"}, "foreign_host"),
        ({"Host": "192.0.2.1"}, "foreign_host"),
        ({"Origin": "https://evil.example.org"}, "cross_site"),
        ({"Origin": "http://127.0.0.1:1"}, "cross_site"),
        ({"Origin": "null"}, "cross_site"),
        ({"Sec-Fetch-Site": "same-site"}, "cross_site"),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, None),
        ({"Host": "head.example.org"}, None),
        ({"Origin": "https://head.example.org"}, None),
    ]:
        answer = api.post("/v1/dry-runs", json={"command": ["true"]}, headers=headers).json()
        assert answer.get("error", {}).get("code") == code, headers


def test_tls_serves_the_certificates_names_and_takes_up_a_renewal(site):
    def certify(name):
        subject = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,DNS:{name}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
        subprocess.run(["openssl", "req", "-x509", "-out", "chain.pem", *key, *subject], cwd=site.work, check=True)

    def status(host):
        context = ssl.create_default_context(cafile=site.work / "chain.pem")
        connection = http.client.HTTPSConnection(urlsplit(site.url).netloc, context=context)
        connection.request("GET", "/health/ready", headers={"Host": host})
        return connection.getresponse().status

    certify("old.example.org")
    assert site.up("--cpus 1 --web-certificate chain.pem --web-key key.pem").url.startswith("https://")
    assert [status("old.example.org"), status("new.example.org")] == [200, 403]
    certify("new.example.org")
    assert [status("old.example.org"), status("new.example.org")] == [403, 200]


def test_abuse_is_refused_while_jobs_go_on(site):
    bob, jane = site.up().api("bob"), site.api("jane")
    address = urlsplit(site.url)
    head = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {bob.token}\r\n"
    big = site.submit("", "head -c 30000000 /dev/zero", "bob")
    site.run(f"wait {big}")
    with ExitStack() as stack:

        def send(text):
            connection = stack.enter_context(socket.create_connection((address.hostname, address.port), PATIENCE_S))
            connection.sendall(text.encode())
            return connection

        def status(connection):
            return int(connection.recv(12).split()[1])

        # It is refused before any of the body is sent.
        assert status(send(f"POST /v1/jobs {head}Content-Length: {1 << 30}\r\n\r\n")) == 413
        assert bob.post("/v1/jobs", data=(b" " * (1 << 20) for _ in range(21))).status_code == 413
        # Strangers who never finish a request make way, oldest first.
        strangers = [send("GET /") for _ in range(600)]
        assert strangers[0].recv(1) == b""
        # Bob takes all his connections, with logs and streams that he does not read.
        paths = [f"/v1/jobs/{big}/log"] * 5 + ["/v1/events/stream"] * 260
        statuses = [status(send(f"GET {path} {head}\r\n")) for path in paths]
        assert statuses[0] == 200 and statuses[-1] == 429
        job = jane.post("/v1/jobs", json={"command": ["true"]}).json()["id"]
        assert jane.get(f"/v1/jobs/{job}/wait").json()["state"] == "succeeded"
    eventually(lambda: site.api("bob").get("/v1/me").ok)


def test_prometheus_reads_the_metrics_whatever_a_queue_is_called(site):
    name = 'a"} 1\\n'
    site.up(policy=f"[queue.'{name}']")
    site.await_state(site.submit(f"--queue '{name}' --cpus 3", UNTIL_GO), "running")
    families = {
        it.name: it for it in text_string_to_metric_families(site.api("bob", "--read-only").get("/metrics").text)
    }
    samples = {it.labels["resource"]: (it.labels["queue"], it.value) for it in families["apportion_queue_due"].samples}
    assert samples["cpu"] == (name, 3)
    assert families["apportion_cycle_seconds"].type == "histogram"
    documented = (REPOSITORY / "docs/monitoring.md").read_text()
    assert [it for it in families if f"`{it.removeprefix('apportion_')}" not in documented] == []


@pytest.mark.parametrize("language", ["sh", "python"])
def test_the_examples_in_the_manual_work(site, language):
    site.up()
    example = re.search(f"```{language}\n(.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.DOTALL)[1]
    program = {"sh": ["sh", "-e"], "python": [sys.executable]}[language]
    options = site.as_user("root")
    options["env"] |= {"TOKEN": site.run("token create", "bob"), "SOCKET": site.run("web --socket", "bob")}
    printed = subprocess.check_output([*program, "-c", example], text=True, **options)
    assert "succeeded" in printed and "hello" in printed


def test_the_socket_has_the_guards_of_the_port_and_is_nobody_elses_while_the_server_is_down(site):
    site.up()
    socket, token = site.run("web --socket", "bob"), site.run("token create", "bob")

    def status(user, *headers):
        command = ["curl", "-so/dev/null", "-w%{http_code}", "--unix-socket", socket, "http://localhost/v1/jobs"]
        command += [f"-H{it}" for it in headers]
        return subprocess.run(command, capture_output=True, text=True, check=False, **site.as_user(user)).stdout

    bearer = f"Authorization: Bearer {token}"
    assert [status("bob", bearer), status("bob"), status("jane", bearer)] == ["200", "401", "403"]
    assert status("bob", bearer, "Host: example.org") == "403"
    site.kill()
    assert subprocess.run(["rm", "-f", socket], check=False, **site.as_user("jane")).returncode != 0
    assert status("bob", bearer) == "000"
    site.start("up", "up --cpus 4 --web off")
    assert "--web off" in site.attempt("web --socket").stderr


@pytest.mark.parametrize("user", ["bob", "root"])
def test_schemathesis_finds_no_fault(site, user):
    """Cycles stay paused, since the commands that it makes up must never run."""
    site.up("--cpus 4 --listen 127.0.0.1:0", "[queue.lab]\nmembers = ['jane']")
    site.run(f"wait {site.submit('', 'echo done', 'bob')}")
    site.run("cycle pause")
    site.submit("--array 1-3", "true", "bob")
    api = site.api(user)
    command = [
        Path(sys.executable).parent / "schemathesis",
        "--config-file",
        Path(__file__).parent / "schemathesis.toml",
    ]
    command += ["run", f"{site.url}/v1/openapi.json", "--header", f"Authorization: Bearer {api.token}"]
    # These run apart: had it learnt its own token's id, it might revoke that, and be refused from then on.
    apart = ["GET /v1/tokens", "GET /v1/me"]
    rest = [f"--exclude-name={it}" for it in apart] + (["--exclude-path=/v1/cycle"] if user == "root" else [])
    for chosen in (rest, [f"--include-name={it}" for it in apart]):
        assert subprocess.run(command + chosen, cwd=site.work, check=False).returncode == 0
    assert api.get("/v1/report?by=").json()[0]["started"] == 1
