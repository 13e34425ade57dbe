"""Sums squares with Parsl, in a job whose workers srun starts."""

import json
import time

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number: int) -> int:
    return number * number


@parsl.python_app
def add(*numbers: int) -> dict[str, object]:
    import os

    return {"total": sum(numbers), "inside": os.environ["SLURM_JOB_ID"], "step": os.environ["SLURM_STEP_ID"]}


provider = SlurmProvider(launcher=SrunLauncher(), walltime="00:30:00", cmd_timeout=60)
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2, provider=provider)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
    result = add(*map(square, range(20))).result()
    submitted = list(provider.resources)
    # In real Slurm, sacct lags.
    while (state := provider.status(submitted)[0].state.name) == "PENDING":
        time.sleep(0.2)
    print(json.dumps(result | {"submitted": submitted, "state": state}))
