"""Unmodified clients of Slurm each finish a workflow from slurm/workflows, run by Bob.

To tell our faults from a workflow's, `REAL_SLURM=/path/to/slurm.conf` runs them on the cluster that
test_slurm_lines.py describes.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from conftest import PATIENCE_S, UNTIL_GO, eventually

SLURM_CONF = os.environ.get("REAL_SLURM")
WORKFLOWS = Path(__file__).parent / "slurm/workflows"
NODE = "--cpus 4 --memory 4GiB --label main"
POLICY = "reclaim = { after = '0s', grace = '20s' }"
SNAKEMAKE = (
    "snakemake --executor slurm --jobs 2 --scheduler greedy --default-resources mem_mb=500 runtime=30"
    " --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
)
SUM_OF_SQUARES = sum(number * number for number in range(20))


@pytest.fixture
def cluster(site):
    for file in WORKFLOWS.iterdir():
        shutil.copyfile(file, site.work / file.name)
    commands = site.root / "bin"
    site.environment["PATH"] = f"{commands}:{Path(sys.executable).parent}:{site.environment['PATH']}"
    if SLURM_CONF:
        site.environment["SLURM_CONF"] = SLURM_CONF
        (site.root / "log").touch()
        # Snakemake unsets SLURM_CONF before it calls srun.
        commands.mkdir()
        (commands / "srun").write_text(f'#!/bin/sh\nSLURM_CONF={SLURM_CONF} exec {shutil.which("srun")} "$@"\n')
        (commands / "srun").chmod(0o755)
    else:
        (site.work / "policy.toml").write_text(POLICY)
        site.start("server", "server --listen 127.0.0.1:0 --policy policy.toml")
        site.join("n1", NODE)
        site.run(f"slurm install {commands}")
    yield site
    # Pytest shows these only after a failure.
    for file in sorted(site.work.rglob("*")):
        if file.suffix in (".out", ".err", ".log", ".stdout", ".stderr") and file.is_file():
            print(f"==> {file}", file.read_text(errors="replace")[-2000:], sep="\n")


@contextmanager
def started(site, line):
    process = subprocess.Popen(
        line, shell=True, stdout=subprocess.PIPE, text=True, start_new_session=True, **site.as_user("bob")
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def output(process, status=0):
    text, _ = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == status, text
    return text


def shell(site, line, status=0):
    with started(site, line) as process:
        return output(process, status)


def await_states(site, jobs, state):
    line = f"sacct -nXP -o state -j {','.join(jobs)}"
    eventually(lambda: [it.split()[0] for it in shell(site, line).splitlines()] == [state] * len(jobs))


def test_submitit_maps_an_array(cluster):
    said = json.loads(shell(cluster, "python submitit_array.py"))
    array = said["ids"][0].split("_")[0]
    assert said["cluster"] == "slurm"
    assert said["results"] == [[index * index, f"{array}_{index}"] for index in range(4)]
    await_states(cluster, said["ids"], "COMPLETED")


def test_submitit_checkpoints_and_requeues_when_evicted(cluster):
    if not SLURM_CONF:
        # Bob must keep his half: a single job on the whole node would be too large to evict fairly.
        cluster.await_state(cluster.submit("--cpus 2 --protect", UNTIL_GO, "bob"), "running")
    with started(cluster, "python submitit_checkpoint.py") as driver:
        eventually(lambda: (cluster.work / "halfway").exists() or driver.poll() is not None)
        if SLURM_CONF:
            # That cluster does not preempt, and keeps a requeued job back for two minutes.
            job = shell(cluster, "squeue --me -ho %i").strip()
            shell(cluster, f"scancel --signal USR2 {job}")
            eventually(lambda: shell(cluster, f"squeue -hj {job} -o %T") == "PENDING\n")
            shell(cluster, f"scontrol update JobId={job} StartTime=now")
        else:
            cluster.await_state(cluster.submit("--cpus 2", "true", "jane"), "succeeded")
        said = json.loads(output(driver))
    assert said["result"] == {"total": 5050, "ids": [said["id"]] * 2, "restarts": "1"}
    assert "this job is preempted" in said["log"]
    assert f"Requeued job {said['id']}" in said["log"]
    await_states(cluster, [said["id"]], "COMPLETED")


def test_dask_computes_on_workers_and_gives_them_back(cluster):
    said = json.loads(shell(cluster, "python dask_sum.py"))
    assert said["total"] == SUM_OF_SQUARES
    assert said["inside"] == said["submitted"] and len(set(said["inside"])) == 2
    eventually(lambda: shell(cluster, "squeue -h") == "")


@pytest.mark.parametrize("poller", ["sacct", "squeue"])
def test_snakemake_runs_each_rule_as_a_job(cluster, poller):
    shell(cluster, f"{SNAKEMAKE} --slurm-status-command {poller}")
    assert (cluster.work / "total").read_text() == "25\n"
    _, jobs, steps = zip(*(file.read_text().split() for file in cluster.work.glob("square-*")), strict=True)
    assert len(set(jobs)) == 2 and steps == ("0", "0")
    await_states(cluster, jobs, "COMPLETED")


def test_snakemake_learns_of_a_failure(cluster):
    assert "SLURM status is: 'FAILED'" in shell(cluster, f"{SNAKEMAKE} -- broken 2>&1", status=1)
    assert (cluster.work / "tried").exists()


def test_parsl_computes_on_workers_that_srun_starts(cluster):
    said = json.loads(shell(cluster, "python parsl_sum.py"))
    job = said["inside"]
    assert said == {"total": SUM_OF_SQUARES, "inside": job, "step": "0", "submitted": [job], "state": "RUNNING"}
    await_states(cluster, [job], "CANCELLED")


def test_mpirun_runs_ranks_on_two_nodes(cluster):
    if not SLURM_CONF:
        cluster.join("n2", NODE)
    elif "n2" not in shell(cluster, "sinfo -hN"):
        pytest.skip("that cluster has no node n2")
    shell(cluster, "mpicc -o ranks ranks.c && sbatch --wait ranks.sh")
    lines = sorted((cluster.work / "ranks.out").read_text().splitlines())
    assert lines in (
        [f"rank {rank} on {nodes[rank // 2]} has sum 6" for rank in range(4)] for nodes in (["n1", "n2"], ["n2", "n1"])
    )
