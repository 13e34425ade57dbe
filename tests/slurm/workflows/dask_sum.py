"""Sums squares on two Dask workers, each a job."""

import json
import os

from dask_jobqueue import SLURMCluster
from distributed import Client

with (
    SLURMCluster(
        cores=1,
        memory="512MiB",
        walltime="00:30:00",
        nanny=False,
        log_directory="logs",
        local_directory=".",
        scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host 127.0.0.1", "--no-dashboard", "--dashboard-address 127.0.0.1:0"],
    ) as cluster,
    Client(cluster) as client,
):
    cluster.scale(jobs=2)
    client.wait_for_workers(2)
    total = client.submit(sum, client.map(lambda number: number * number, range(20))).result()
    inside = client.run(lambda: os.environ["SLURM_JOB_ID"])
    submitted = [job.job_id for job in cluster.workers.values()]
    print(json.dumps({"total": total, "inside": sorted(inside.values()), "submitted": sorted(submitted)}))
