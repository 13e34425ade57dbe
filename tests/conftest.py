"""Throwaway sites for the suites that need real clients. They run as root, to be several users."""

import ctypes
import ipaddress
import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import requests

REPOSITORY = Path(__file__).parent.parent
BINARY = os.environ.get("APPORTION_BINARY", REPOSITORY / "target/debug/apportion")
# Nothing is timed: this only keeps a broken build from hanging the suite.
PATIENCE_S = int(os.environ.get("PATIENCE_S", "120"))
UNTIL_GO = "while [ ! -e go ] && [ -e ../work ]; do sleep 0.1; done"
UIDS = {"root": 0, "bob": 61001, "jane": 61002}
CLONE_NEWNS = 0x20000
# While a server is down, one of another suite would take the usual address, and turn its clients away.
OWN_ADDRESS = ipaddress.ip_address("127.64.0.0") + os.getpid()


def eventually(holds):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result


@pytest.fixture(scope="session")
def machine():
    """A folder with the binary, on a machine that has accounts for Bob and Jane only in our mount namespace."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "these tests need root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with tempfile.TemporaryDirectory(prefix="apportion-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        people = [(user, uid) for user, uid in UIDS.items() if uid]
        for user, uid in people:
            (folder / user).mkdir()
            os.chown(folder / user, uid, uid)
        additions = {
            "passwd": [f"{user}:x:{uid}:{uid}::{folder / user}:/bin/sh\n" for user, uid in people],
            "group": [f"{user}:x:{uid}:\n" for user, uid in people],
        }
        for file, lines in additions.items():
            (folder / file).write_text("".join(lines) + Path("/etc", file).read_text())
            subprocess.run(["mount", "--bind", folder / file, f"/etc/{file}"], check=True)
        shutil.copy(BINARY, folder / "apportion")
        yield folder
        subprocess.run(["umount", "/etc/passwd", "/etc/group"], check=True)


class Api(requests.Session):
    def __init__(self, url, token):
        super().__init__()
        self.url, self.token, self.trust_env = url, token, False
        self.headers.update({"Authorization": f"Bearer {token}"} if token else {})

    def request(self, method, url, **options):
        return super().request(method, self.url + url, timeout=PATIENCE_S, **options)


class Site:
    def __init__(self, machine):
        self.binary, self.root = machine / "apportion", Path(tempfile.mkdtemp(dir=machine))
        self.work, self.state, self.daemons = self.root / "work", self.root / "state", {}
        self.work.mkdir()
        self.root.chmod(0o755)
        self.work.chmod(0o1777)
        self.environment = {
            "APPORTION_DIR": str(self.state),
            "PATH": f"{machine}:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
        }

    def as_user(self, user):
        home = {"HOME": str(self.binary.parent / user), "USER": user}
        return {
            "user": UIDS[user],
            "group": UIDS[user],
            "extra_groups": [],
            "cwd": self.work,
            "env": self.environment | home,
        }

    def attempt(self, line, user="root"):
        command = [self.binary, *shlex.split(line)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **self.as_user(user)
        )

    def run(self, line, user="root"):
        ran = self.attempt(line, user)
        assert ran.returncode == 0, ran
        return ran.stdout.strip()

    def start(self, name, line):
        with open(self.root / "log", "a") as log:
            self.daemons[name] = subprocess.Popen([self.binary, *shlex.split(line)], stderr=log, **self.as_user("root"))
        eventually(lambda: self.attempt("jobs").returncode == 0)

    def up(self, options="--cpus 4", policy=""):
        (self.work / "policy.toml").write_text(policy)
        self.line = f"up {options}" if "--web" in options else f"up {options} --web {OWN_ADDRESS}"
        self.start("up", f"{self.line} --policy policy.toml")
        return self

    def join(self, node, options):
        invitation = self.run("node invite").removeprefix("apportion ")
        self.start(node, f"{invitation} --name {node} --dir {self.root / node} --allow-root {options}")
        eventually(lambda: any(it["name"] == node and it["state"] == "up" for it in self.json("nodes")))

    def kill(self, name="up"):
        daemon = self.daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def json(self, line):
        return json.loads(self.run(f"{line} --json"))

    def submit(self, options, script, user="root"):
        return int(self.run(f"submit {options} -- sh -c {shlex.quote(script)}", user))

    def await_state(self, job, state):
        eventually(lambda: self.json(f"show {job}")["state"] == state)

    @property
    def url(self):
        return self.run("web").split("/#")[0]

    def api(self, user="root", options=""):
        return Api(self.url, self.run(f"token create {options}", user) if user else None)

    def close(self):
        # Jobs outlive their server, so they must be ended through it.
        def is_empty():
            jobs = json.loads(self.attempt("jobs --json").stdout or "[]")
            self.attempt("cancel " + " ".join({str(it["array"] or it["id"]) for it in jobs}))
            return not jobs

        try:
            eventually(is_empty)
        finally:
            for name in list(self.daemons):
                self.kill(name)
            print((self.root / "log").read_text())
            shutil.rmtree(self.root, ignore_errors=True)


@pytest.fixture
def site(machine):
    made = Site(machine)
    yield made
    made.close()
