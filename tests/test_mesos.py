"""Frameworks on the unmodified mesoshttp client, and bare calls for what that client cannot send or hear."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from conftest import PATIENCE_S, eventually

PATH = "/api/v1/scheduler"
POLICY = "reclaim = { after = '0s', grace = '1s' }\n[queue.lab]\nmembers = ['bob']\n[queue.other]\nmembers = ['jane']"
EQUALS = "reclaim = { after = '0s', grace = '1s' }"


def until_go(site):
    return f"while [ ! -e {site.work}/go ] && [ -e {site.work} ]; do sleep 0.5; done"


class Framework:
    def __init__(self, site, user, name, **settings):
        self.log = site.root / f"{name}-{len(list(site.root.iterdir()))}.events"
        settings = {"url": site.url, "name": name, "count": 10**6, "command": until_go(site)} | settings
        with open(self.log, "w") as log:
            command = [sys.executable, Path(__file__).parent / "mesos/framework.py", json.dumps(settings)]
            self.process = subprocess.Popen(command, stdout=log, env={"TOKEN": site.run("token create", user)})

    def heard(self, key):
        events = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [it for it in events if key in it]

    def tasks(self, state):
        return {it["task_id"]["value"] for it in self.heard("state") if it["state"] == state}

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def framework(site):
    started = []

    def start(*who, **settings):
        started.append(Framework(site, *who, **settings))
        return started[-1]

    yield start
    for it in started:
        it.kill()


def running(site):
    return Counter((it["user"], it["app"]) for it in site.json("jobs") if it["state"] == "running")


@pytest.mark.parametrize("bob_is_first", [False, True])
def test_five_frameworks_of_bobs_get_as_much_as_janes_one(site, framework, bob_is_first):
    site.up("--cpus 10 --memory 2GiB", EQUALS)
    bobs = [framework("bob", "crawl")]
    if bob_is_first:
        eventually(lambda: running(site) == {("bob", "crawl"): 10})
    bobs += [framework("bob", "crawl") for _ in range(4)]
    apps = [("bob", it) for it in ("crawl", "crawl-2", "crawl-3", "crawl-4", "crawl-5")]
    if bob_is_first:
        eventually(lambda: running(site) == dict.fromkeys(apps, 2))
    framework("jane", "train")
    settled = dict.fromkeys(apps, 1) | {("jane", "train"): 5}
    eventually(lambda: running(site) == settled)
    jobs = eventually(lambda: (now := site.json("jobs")) and len(now) == 10 and running(site) == settled and now)
    # Several leases go by, and nobody is evicted for one.
    time.sleep(5)
    assert [it["id"] for it in site.json("jobs")] == [it["id"] for it in jobs]
    if bob_is_first:
        assert {it["reason"] for it in bobs[0].heard("reason")} == {"REASON_CONTAINER_PREEMPTED"}
        reasons = {it["reason"].split(";")[0] for it in site.json("jobs --all") if it["ended"]}
        assert reasons == {"evicted to return borrowed share to a framework"}


def test_no_task_is_lost_when_the_framework_and_then_the_server_restart(site, framework):
    site.up()
    first = framework("bob", "crawl", count=3, failover=600, command=f"id -un >>{site.work}/ran; {until_go(site)}")
    tasks = eventually(lambda: len(it := first.tasks("TASK_RUNNING")) == 3 and it)
    first.kill()
    second = framework("bob", "crawl", count=0, failover=600, id=first.heard("subscribed")[0]["subscribed"])
    eventually(lambda: second.heard("subscribed"))
    site.kill()
    site.start("up", site.line)
    eventually(lambda: len(second.heard("subscribed")) == 2)
    assert running(site) == {("bob", "crawl"): 3}
    (site.work / "go").touch()
    eventually(lambda: second.tasks("TASK_FINISHED") == tasks)
    assert (site.work / "ran").read_text() == "bob\n" * 3, "the client calls its user root"


@pytest.mark.parametrize("timeout", [{}, {"failover": 2}])
def test_tasks_end_with_a_framework_that_stays_away_for_its_failover_timeout(site, framework, timeout):
    site.up()
    gone = framework("bob", "crawl", count=2, **timeout)
    eventually(lambda: len(gone.tasks("TASK_RUNNING")) == 2)
    gone.kill()
    eventually(lambda: site.json("jobs") == [])


class Bare:
    def __init__(self, site, user="bob", **info):
        self.site, self.api = site, site.api(user)
        call = {"type": "SUBSCRIBE", "novel": 1, "subscribe": {"framework_info": {"name": "bare", "user": ""} | info}}
        self.response = self.api.post(PATH, json=call | {"framework_id": info.get("id")}, stream=True)
        self.headers = {"Mesos-Stream-Id": self.response.headers["Mesos-Stream-Id"]}
        self.unread, self.first = [], self.read()
        self.id = self.first.get("subscribed", {}).get("framework_id")

    def read(self):
        length = b""
        while not length.endswith(b"\n"):
            length += self.response.raw.read(1) or pytest.fail("the stream ended")
        return json.loads(self.response.raw.read(int(length)))

    def hear(self, kind):
        deadline = time.monotonic() + PATIENCE_S
        while not (event := next((it for it in self.unread if it["type"] == kind), None)):
            assert time.monotonic() < deadline, self.unread
            self.unread.append(self.read())
        self.unread.remove(event)
        return event[kind.lower()]

    def post(self, kind, **body):
        call = {"type": kind, "framework_id": self.id, kind.lower(): body, "novel": [{}]}
        return self.api.post(PATH, json=call, headers=self.headers)

    def call(self, kind, **body):
        response = self.post(kind, **body)
        assert response.status_code == 202, response.text

    def offer(self):
        return self.hear("OFFERS")["offers"][0]

    def launch(self, offer, *tasks):
        def task(name, command, cpus=1, memory=32, gpus=0):
            amounts = {"cpus": cpus, "mem": memory} | ({"gpus": gpus} if gpus else {})
            resources = [{"name": key, "scalar": {"value": value}} for key, value in amounts.items()]
            return {"name": name, "task_id": {"value": name}, "resources": resources, "command": {"value": command}}

        launch = {"type": "LAUNCH", "launch": {"task_infos": [task(*it) for it in tasks]}}
        self.call("ACCEPT", offer_ids=[offer["id"]], operations=[launch], filters={"refuse_seconds": 0})

    def update(self):
        status = self.hear("UPDATE")["status"]
        if "uuid" in status:
            self.call("ACKNOWLEDGE", task_id=status["task_id"], agent_id=status["agent_id"], uuid=status["uuid"])
        return status["task_id"]["value"], status["state"], status.get("reason")


def amounts(offer):
    return {it["name"]: it["scalar"]["value"] for it in offer["resources"]}


@pytest.mark.parametrize("declines", [False, True])
def test_every_idle_node_is_offered_to_one_that_holds_offers_or_declines_at_once(site, declines):
    site.up("--cpus 2 --listen 127.0.0.1:0")
    for node in "two", "three":
        site.join(node, "--cpus 2")
    bob, seen, deadline = Bare(site), set(), time.monotonic() + PATIENCE_S
    while len(seen) < 3:
        assert time.monotonic() < deadline, seen
        for offer in bob.hear("OFFERS")["offers"]:
            seen.add(offer["hostname"])
            if declines:
                bob.call("DECLINE", offer_ids=[offer["id"]], filters={"refuse_seconds": 0})
    assert not [it for it in bob.unread if it["type"] == "RESCIND"]
    site.run("run --nodes 3 --cpus 2 -- true", "jane")


def test_an_offer_of_the_rest_of_a_node_does_not_rescind_that_of_its_first_part(site):
    site.up("--cpus 2 --memory 1GiB --listen 127.0.0.1:0")
    site.join("two", "--cpus 3 --memory 1GiB")
    bob, held = Bare(site), []
    while sum(amounts(it)["cpus"] for it in held) < 5:
        held += bob.hear("OFFERS")["offers"]
    assert len(held) > 2 and sum(amounts(it)["mem"] for it in held) == 2048
    first = next(it for it in held if it["hostname"] == "two")
    bob.launch(first, ("large", until_go(site), 1, amounts(first)["mem"]))
    assert bob.update()[1] == "TASK_RUNNING"


@pytest.mark.parametrize("holds_s", [0, 0.5])
def test_a_framework_that_declines_and_revives_for_ever_starves_no_wide_job(site, holds_s):
    site.up("--cpus 2 --listen 127.0.0.1:0")
    for node in "two", "three", "four":
        site.join(node, "--cpus 2")
    for _ in range(2):
        site.await_state(site.submit("--cpus 2", until_go(site), "jane"), "running")
    bob = Bare(site)
    offers = bob.hear("OFFERS")["offers"]
    site.submit("--nodes 2 --cpus 2", f"touch {site.work}/started", "jane")
    deadline = time.monotonic() + PATIENCE_S
    while not (site.work / "started").exists():
        assert time.monotonic() < deadline, "it starved"
        time.sleep(holds_s)
        bob.call("DECLINE", offer_ids=[it["id"] for it in offers], filters={"refuse_seconds": 0})
        bob.call("REVIVE")
        offers = bob.hear("OFFERS")["offers"]


def test_an_offer_has_the_memory_that_is_free_however_few_its_cpus(site):
    site.up("--cpus 4 --memory 1GiB", EQUALS)
    site.await_state(site.submit("--cpus 3 --memory 24MiB", until_go(site), "jane"), "running")
    bob = Bare(site)
    offer = bob.offer()
    assert amounts(offer) == {"cpus": 1, "mem": 1000}
    bob.launch(offer, ("large", f"echo $MESOS_SANDBOX >{site.work}/sandbox; {until_go(site)}", 1, 1000))
    assert bob.update()[1] == "TASK_RUNNING"
    (site.work / "go").touch()
    assert bob.update()[1] == "TASK_FINISHED"
    assert (site.work / "sandbox").read_text() == f"{site.binary.parent / 'bob'}\n"


def test_free_cpus_beside_little_memory_are_offered_before_anyone_is_evicted(site):
    site.up("--cpus 4 --memory 1GiB", EQUALS)
    janes = [site.submit("--cpus 0.5 --memory 224MiB", until_go(site), "jane") for _ in range(4)]
    site.await_state(janes[-1], "running")
    bob = Bare(site)
    offer = bob.offer()
    assert amounts(offer) == {"cpus": 2, "mem": 128}
    assert [(it["state"], it["attempts"], it["reason"]) for it in site.json("jobs")] == [("running", 1, None)] * 4
    for revives in (False, False, True):
        bob.call("DECLINE", offer_ids=[offer["id"]], filters={"refuse_seconds": 600 * revives})
        if revives:
            bob.call("REVIVE")
        offer = bob.offer()
        assert amounts(offer) == {"cpus": 2, "mem": 128}, "declining evicts nobody"
    bob.call("DECLINE", offer_ids=[offer["id"]])
    assert amounts(bob.offer())["mem"] >= 256, "it has work, is due more memory, and has shown that it needs it"


def test_a_framework_that_declines_what_was_reclaimed_for_it_has_nobody_evicted_again(site):
    site.up("--cpus 4 --memory 1GiB", EQUALS)
    janes = [site.submit("--cpus 0.5 --memory 224MiB", until_go(site), "jane") for _ in range(4)]
    site.await_state(janes[-1], "running")
    bob = Bare(site)
    bob.call("DECLINE", offer_ids=[bob.offer()["id"]], filters={"refuse_seconds": 600})
    bob.call("REVIVE")
    bob.call("DECLINE", offer_ids=[bob.offer()["id"]])
    offer = bob.offer()
    assert amounts(offer)["mem"] >= 256
    bob.call("SUPPRESS")
    bob.call("DECLINE", offer_ids=[offer["id"]])
    eventually(lambda: running(site) == {("jane", "default"): 4})
    attempts = [it["attempts"] for it in site.json("jobs")]
    for _ in range(3):
        bob.call("REVIVE")
        for _ in range(2):
            offer = bob.offer()
            assert amounts(offer)["mem"] == 128
            bob.call("DECLINE", offer_ids=[offer["id"]], filters={"refuse_seconds": 0})
    assert [it["attempts"] for it in site.json("jobs")] == attempts


def test_offers_to_two_users_together_keep_to_their_queues_maximum_and_declining_ends_none(site):
    site.up("--cpus 4 --memory 4GiB", "[queue.lab]\nmax = { memory = '600MiB' }\neach_user = { max = { cpu = 2 } }")
    bob, jane = Bare(site, role="lab"), Bare(site, "jane", role="lab")
    offers = [bob.offer(), jane.offer()]
    assert min(amounts(it)["mem"] for it in offers) == 64, "no spare memory is in both"
    jane.call("TEARDOWN")
    for _ in range(3):
        bob.call("DECLINE", offer_ids=[offers[0]["id"]], filters={"refuse_seconds": 0})
        bob.call("REVIVE")
        offers[0] = bob.offer()


def test_offered_memory_keeps_to_a_maximum_and_is_rescinded_when_a_job_takes_it(site):
    site.up("--cpus 4 --memory 1GiB", "[queue.lab]\nmembers = ['bob']\nmax = { cpu = 2, memory = '600MiB' }")
    bob = Bare(site, role="lab")
    offer = bob.offer()
    assert amounts(offer) == {"cpus": 2, "mem": 600}
    site.await_state(site.submit("--memory 900MiB", until_go(site), "jane"), "running")
    bob.launch(offer, ("late", "true", 1, 600))
    assert bob.update() == ("late", "TASK_LOST", "REASON_INVALID_OFFERS")


def test_a_task_is_a_job_in_its_roles_queue_that_can_be_reconciled_and_killed(site):
    bob = Bare(site.up(policy=POLICY), role="lab")
    offer = bob.offer()
    assert amounts(offer)["cpus"] == 4
    bob.launch(offer, ("long", until_go(site)), ("huge", "true", 4))
    assert bob.update() == ("huge", "TASK_ERROR", "REASON_TASK_INVALID")
    assert bob.update() == ("long", "TASK_RUNNING", None)
    assert [(it["name"], it["user"], it["queue"]) for it in site.json("jobs")] == [("long", "bob", "lab")]
    bob.launch(offer, ("late", "true"))
    assert bob.update() == ("late", "TASK_LOST", "REASON_INVALID_OFFERS")
    bob.call("RECONCILE")
    assert bob.update() == ("long", "TASK_RUNNING", "REASON_RECONCILIATION")
    bob.call("RECONCILE", tasks=[{"task_id": {"value": "never"}}])
    assert bob.update() == ("never", "TASK_LOST", "REASON_RECONCILIATION")
    bob.call("KILL", task_id={"value": "long"})
    assert bob.update() == ("long", "TASK_KILLED", None)
    assert "lab" in Bare(site, "jane", role="lab").first["error"]["message"]


def test_an_update_is_repeated_until_it_is_acknowledged(site):
    bob = Bare(site.up(), failover_timeout=600)
    bob.launch(bob.offer(), ("fails", f"{until_go(site)}; exit 3"))
    unheard = bob.hear("UPDATE")["status"]
    again = Bare(site, id=bob.id, failover_timeout=600)
    assert bob.hear("ERROR") == {"message": "Framework failed over"}
    assert again.hear("UPDATE")["status"]["uuid"] == unheard["uuid"]
    assert again.update() == ("fails", "TASK_RUNNING", None)
    (site.work / "go").touch()
    assert again.update() == ("fails", "TASK_FAILED", None)


def test_an_idle_framework_starves_nobody(site):
    bob = Bare(site.up())
    offer = bob.offer()
    site.await_state(site.submit("--cpus 4", "true", "jane"), "succeeded")
    assert bob.hear("RESCIND") == {"offer_id": offer["id"]}


def test_a_refusal_and_suppression_hold_until_it_revives(site):
    bob = Bare(site.up())
    for quieten in ("DECLINE", "SUPPRESS"):
        offer = bob.offer()
        if quieten == "SUPPRESS":
            bob.call("SUPPRESS")
        bob.call("DECLINE", offer_ids=[offer["id"]], filters={"refuse_seconds": 600 * (quieten == "DECLINE")})
        site.await_state(site.submit("--cpus 4", "sleep 1", "jane"), "succeeded")
        bob.call("KILL", task_id={"value": "marker"})
        bob.update()
        assert {it["type"] for it in bob.unread} == {"HEARTBEAT"}
        bob.call("REVIVE")
    assert bob.offer()


def test_reclaim_is_an_inverse_offer_and_then_a_kill(site):
    bob = Bare(site.up("--cpus 2", EQUALS))
    bob.launch(bob.offer(), ("a", until_go(site)), ("b", until_go(site)))
    assert {bob.update()[1], bob.update()[1]} == {"TASK_RUNNING"}
    janes = site.submit("", until_go(site), "jane")
    assert bob.update()[1:] == ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")
    [warning] = [it["inverse_offers"]["inverse_offers"][0] for it in bob.unread if it["type"] == "INVERSE_OFFERS"]
    assert warning["resources"][0]["scalar"] == {"value": 1} and "start" in warning["unavailability"]
    site.await_state(janes, "running")
    bob.call("TEARDOWN")
    eventually(lambda: [it["id"] for it in site.json("jobs")] == [janes])
    assert Bare(site, id=bob.id).first["error"] == {"message": "Framework has been removed"}


def test_a_malformed_call_gets_the_status_that_mesos_gives(site):
    bob = Bare(site.up())
    revive = {"type": "REVIVE", "framework_id": bob.id}
    subscribe = {"type": "SUBSCRIBE", "subscribe": {"framework_info": {"name": "x", "user": ""}}}
    as_json = {"Content-Type": "application/json"}
    for status, api, options in [
        (202, bob.api, {"json": revive, "headers": bob.headers}),
        (401, site.api(None), {"json": revive, "headers": bob.headers}),
        (403, site.api("bob", "--read-only"), {"json": revive, "headers": bob.headers}),
        (400, site.api("jane"), {"json": revive, "headers": bob.headers}),
        (400, bob.api, {"data": json.dumps(revive), "headers": bob.headers}),
        (415, bob.api, {"data": "x", "headers": {"Content-Type": "text/plain"}}),
        (400, bob.api, {"data": "{", "headers": as_json}),
        (400, bob.api, {"json": {"framework_id": bob.id}, "headers": bob.headers}),
        (400, bob.api, {"json": revive | {"type": "KILL"}, "headers": bob.headers}),
        (400, bob.api, {"json": revive | {"framework_id": {"value": "other"}}, "headers": bob.headers}),
        (400, bob.api, {"json": revive}),
        (400, bob.api, {"json": revive, "headers": {"Mesos-Stream-Id": "other"}}),
        (400, bob.api, {"json": subscribe, "headers": bob.headers}),
        (406, bob.api, {"json": subscribe, "headers": {"Accept": "text/html"}}),
    ]:
        with api.post(PATH, stream=True, **options) as response:
            assert response.status_code == status, options
    assert bob.api.get(PATH).status_code == 405
    with site.api("bob", "--read-only").post(PATH, json=subscribe) as refused:
        assert '"ERROR"' in refused.text and "SUBSCRIBED" not in refused.text
