"""Each command line in slurm/cases.toml must do what it did in real Slurm.

To record again, as root: `RECORD_SLURM=/path/to/slurm.conf pytest tests/test_slurm_lines.py [-k CASE]`. That cluster
must be one to throw away, with `FirstJobId=10000`, one node n1 of 4 CPUs and 4096 MB in the default partition main,
and slurmdbd enforcing associations. It needs a user bob with uid 61001, whose account is physics.
"""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from conftest import PATIENCE_S, UIDS, Site, eventually

FOLDER = Path(__file__).parent / "slurm"
RECORDED = FOLDER / "recorded.toml"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())
SLURM_CONF = os.environ.get("RECORD_SLURM")
POLICY = """
[queue.physics]
members = ["bob"]

[[placement]]
queue = "physics"
"""
# Job ids have five digits on both sides, so that widths and all other numbers can be compared exactly.
FIRST_ID = 10000
MASKS = {
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d": "YYYY-MM-DDThh:mm:ss",
    r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}": "DATE",
    r"\b00:00:\d\d\b": "00:00:ss",
    r"(?<= )0:\d\d\b": "0:ss",
    r"(?<!\d)(0*)1\d{4}(?!\d)": r"\1JOBID",
}


def shape(outcome, keys):
    shaped = {"status": outcome["status"]}
    for stream in ("stdout", "stderr"):
        text = outcome.get(stream, "")
        for pattern, mask in MASKS.items():
            text = re.sub(pattern, mask, text)
        shaped[stream] = text.split("\n")
    if keys:
        words = dict(word.split("=", 1) for line in shaped["stdout"] for word in line.split() if "=" in word)
        shaped["stdout"] = {key: words.get(key) for key in keys}
    return shaped


def run(script, environment):
    """Runs Bash as Bob in an empty folder, which is called /case in what it printed."""
    bob = UIDS["bob"]
    with tempfile.TemporaryDirectory(prefix="apportion-case-") as folder:
        os.chown(folder, bob, bob)
        shell = subprocess.Popen(
            ["bash", "-c", (FOLDER / "helpers.sh").read_text() + script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            user=bob,
            group=bob,
            extra_groups=[],
            cwd=folder,
            env=environment | {"HOME": folder, "USER": "bob", "LANG": "C.UTF-8", "POLL_S": str(PATIENCE_S // 2)},
            start_new_session=True,
        )
        try:
            stdout, stderr = (text.replace(folder, "/case") for text in shell.communicate(timeout=PATIENCE_S))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
    return {"status": shell.returncode, "stdout": stdout, "stderr": stderr}


@contextmanager
def slurm_site(machine):
    site = Site(machine)
    try:
        (site.work / "policy.toml").write_text(POLICY)
        site.start("server", "server --listen 127.0.0.1:0 --policy policy.toml")
        site.run(f"slurm install {site.root / 'bin'}")
        site.environment["PATH"] = f"{site.root / 'bin'}:{site.environment['PATH']}"
        yield site
    finally:
        site.close()


@pytest.fixture(scope="module")
def cluster(machine):
    with slurm_site(machine) as site:
        site.join("n1", "--cpus 4 --memory 4GiB --label main")
        site.run(f"cancel {site.submit(f'--hold --array 1-{FIRST_ID}', 'true')}")
        yield site


@pytest.fixture(scope="module")
def dead_cluster(machine):
    with slurm_site(machine) as site:
        site.kill("server")
        yield site


def is_emptied(site):
    jobs = site.json("jobs")
    if jobs:
        site.attempt("cancel " + " ".join({str(it["array"] or it["id"]) for it in jobs}))
    return not jobs


def compare(name, request):
    case = CASES[name]
    recorded = tomllib.loads(RECORDED.read_text())[name]
    ours = {key: case[key] for key in ("status", "stdout", "stderr") if key in case}
    expected = shape(recorded | ours, case.get("keys"))
    assert ("differs" in case) == (expected != shape(recorded, case.get("keys"))), "a difference goes with a reason"
    site = request.getfixturevalue("dead_cluster" if case.get("down") else "cluster")
    try:
        outcome = run(case["run"], site.environment)
    finally:
        eventually(lambda: case.get("down") or is_emptied(site))
    assert shape(outcome, case.get("keys")) == expected, f"\n{as_toml(name, outcome)}"


def as_toml(name, outcome):
    lines = [f"[{name}]", f"status = {outcome['status']}"]
    for stream in ("stdout", "stderr"):
        if text := outcome.get(stream):
            is_plain = "'''" not in text and text.replace("\n", "").isprintable()
            lines.append(f"{stream} = '''\n{text}'''" if is_plain else f"{stream} = {json.dumps(text)}")
    return "\n".join(lines) + "\n"


def record(name):
    case = CASES[name]
    environment = {"PATH": "/usr/bin:/bin", "SLURM_CONF": SLURM_CONF}
    if case.get("down"):
        # A port that is bound and not listened on refuses connections.
        with socket.socket() as closed, tempfile.NamedTemporaryFile("w") as conf:
            closed.bind(("127.0.0.1", 0))
            ports = r"(?m)^(SlurmctldPort|AccountingStoragePort)=.*"
            text = re.sub(ports, rf"\1={closed.getsockname()[1]}", Path(SLURM_CONF).read_text())
            print(text, "MessageTimeout=2", sep="\n", file=conf, flush=True)
            os.chmod(conf.name, 0o644)
            outcome = run(case["run"], environment | {"SLURM_CONF": conf.name})
    else:
        outcome = run(case["run"], environment)
        assert (
            run("scancel -u bob; poll prints '' squeue -h; poll prints idle sinfo -ho %t", environment)["status"] == 0
        )
    assert "never:" not in outcome["stderr"], outcome
    outcomes = tomllib.loads(RECORDED.read_text()) | {name: outcome}
    version = run("sinfo --version", environment)["stdout"].strip()
    heading = f"# What {version} did with cases.toml. Written by test_slurm_lines.py.\n"
    RECORDED.write_text("\n".join([heading, *(as_toml(it, outcomes[it]) for it in CASES if it in outcomes)]))


@pytest.mark.parametrize("name", CASES)
def test_line(name, request):
    if SLURM_CONF:
        record(name)
    else:
        compare(name, request)
