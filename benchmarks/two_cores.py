"""What a second core gives: DDP, subprocess envs, and two runs at once."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.contenders.our_config import config
from benchmarks.workloads import CHEETAH, NARROW, WIDE, Workload
from rl_lightning.runs.tracking.store import open_store

HEADER = ("Workload", "Set-up", "Steps/s in all", "× one process")

DDP = {"trainer.devices": 2, "trainer.strategy": "ddp"}
PPO = replace(WIDE, cycles=40)
MUJOCO = replace(CHEETAH, num_envs=8, steps=256, updates=8, batch_size=1024, cycles=20)
# A set-up is the overrides of each command that it starts at once. The first is the baseline.
CASES = {
    "ppo-narrow": (replace(NARROW, cycles=128), {"one process": [{}], "DDP, 2 ranks": [DDP]}),
    "ppo-wide": (PPO, {"one process": [{}], "DDP, 2 ranks": [DDP], "two runs": [{}, {}]}),
    "HalfCheetah, 8 envs": (
        MUJOCO,
        {
            "one process": [{}],
            "1 worker": [{"model.env.workers": 1}],
            "2 workers": [{"model.env.workers": 2}],
        },
    ),
}


def start_fit(workload: Workload, overrides: dict[str, Any], name: str) -> subprocess.Popen:
    Path(f"{name}.yaml").write_text(json.dumps(config(workload, seed=0)))
    options = [f"--{key}={value}" for key, value in (overrides | {"run.name": name}).items()]
    command = [sys.executable, "-m", "rl_lightning", "fit", "--config", f"{name}.yaml", *options]
    with Path(f"{name}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def steps_per_second(name: str) -> float:
    """From the run's first report to its last, which leaves out start-up and first calls."""
    client = open_store(create=False)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"run_name = '{name}'")
    history = client.get_metric_history(run.info.run_id, "time/elapsed")
    first, *_, last = sorted(history, key=lambda metric: metric.step)
    return (last.step - first.step) / (last.timestamp - first.timestamp) * 1000


def measure(workload: Workload, commands: list[dict[str, Any]], name: str) -> float:
    names = [f"{name}-{index}" for index in range(len(commands))]
    fits = [start_fit(workload, *fit) for fit in zip(commands, names, strict=True)]
    for name, code in zip(names, [fit.wait() for fit in fits], strict=True):
        if code:
            sys.exit(f"fit failed:\n{Path(f'{name}.log').read_text()}")
    return sum(map(steps_per_second, names))


def rows() -> Iterator[list[str]]:
    for case, (title, (workload, setups)) in enumerate(CASES.items()):
        rates = []
        for setup, commands in setups.items():
            rates.append(measure(workload, commands, f"run-{case}-{len(rates)}"))
            yield [title, setup, f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    os.sched_setaffinity(0, cores[-2:])
    os.environ.pop("OMP_NUM_THREADS", None)  # measure the thread counts that fit chooses
    with harness.scratch_folder() as folder, contextlib.chdir(folder):
        harness.print_table(HEADER, rows())


if __name__ == "__main__":
    main()
