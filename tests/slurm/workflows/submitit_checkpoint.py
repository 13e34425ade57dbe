"""A job that does half of a sum and waits to be evicted. Only its checkpoint lets it do the other half."""

import json
import os
import time
from pathlib import Path

import submitit


class Sum(submitit.helpers.Checkpointable):
    def __init__(self) -> None:
        self.total = 0
        self.ids: list[str] = []

    def __call__(self) -> dict[str, object]:
        self.ids.append(submitit.JobEnvironment().job_id)
        if not self.total:
            self.total = sum(range(50))
            Path("halfway").touch()
            while True:
                time.sleep(0.1)
        return {
            "total": self.total + sum(range(50, 101)),
            "ids": self.ids,
            "restarts": os.getenv("SLURM_RESTART_COUNT"),
        }


executor = submitit.AutoExecutor("logs")
# With a limit of ten minutes or less, submitit takes every signal for a timeout.
executor.update_parameters(timeout_min=60, cpus_per_task=2, slurm_signal_delay_s=30)
job = executor.submit(Sum())
print(json.dumps({"id": job.job_id, "result": job.result(), "log": job.stdout()}))
