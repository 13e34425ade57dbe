"""Squares numbers in an array of submitit jobs."""

import json

import submitit


def square(number: int) -> tuple[int, str]:
    return number * number, submitit.JobEnvironment().job_id


executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=30, slurm_array_parallelism=2, mem_gb=0.5)
jobs = executor.map_array(square, range(4))
results = [job.result() for job in jobs]
print(json.dumps({"cluster": executor.cluster, "ids": [job.job_id for job in jobs], "results": results}))
