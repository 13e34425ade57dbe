"""One round on HyperQueue, whose wheel has a server, a worker and an API, but no command and no journal.

Usage: run_hyperqueue.py SLOTS TASKS
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

# With less, its scheduler holds every other job back for 20 ms.
PAUSE_S = 0.3
PATIENCE_S = 600


def seconds_until_clock(client: Client, job: Job, output: Path, tasks: int = 0) -> float:
    """Its own wait is too coarse, so a last task writes down the time."""
    before = [job.program(["/bin/true"], stdout=None, stderr=None) for _ in range(tasks)]
    job.program(["/bin/date", "+%s%N"], stdout=str(output), stderr=None, deps=before)
    start = time.time_ns()
    client.submit(job)
    for _ in range(int(PATIENCE_S / PAUSE_S)):
        time.sleep(PAUSE_S)
        if output.exists() and (text := output.read_text()).endswith("\n"):
            output.unlink()
            return (int(text) - start) / 1e9
    raise TimeoutError("the last task never ran")


def main(slots: int, tasks: int) -> None:
    # Its server describes itself on standard output, which is for the figures.
    with os.fdopen(os.dup(1), "w") as figures:
        os.dup2(2, 1)
        figures.write(measure(slots, tasks))


def measure(slots: int, tasks: int) -> str:
    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=slots)) as cluster:
        client, output = cluster.client(), Path(folder) / "started"
        delays = [seconds_until_clock(client, Job(), output) for _ in range(11)]
        rate = tasks / seconds_until_clock(client, Job(), output, tasks)
        return f"api {statistics.median(delays) * 1000}\narray {rate}\n"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
