"""Runs a Pong config for a few thousand steps on one core, and prints its speed and memory.

python -m benchmarks.pong ppo|dqn
"""

import argparse
import contextlib
import resource
import time
from typing import Any, NamedTuple

from benchmarks.harness import pin_to_one_core, print_table, scratch_folder

EPOCH = 2_048
WARMUP = 10 * EPOCH
OVERRIDES = {
    "ppo": [f"--model.total_steps={4 * EPOCH}"],
    "dqn": [f"--model.total_steps={WARMUP + 3 * EPOCH}", f"--model.replay.warmup_steps={WARMUP}"],
}


class Reading(NamedTuple):
    steps: int
    cpu_seconds: float
    peak_bytes: int


def measure(algorithm: str) -> list[Reading]:
    """A reading at the end of each epoch."""
    # Imported late, since torch reads its thread count on import.
    from lightning import Callback

    from rl_lightning.config.command_line import load_config
    from rl_lightning.runs.training import train

    readings = []

    class Meter(Callback):
        def on_report(self, trainer: Any, algorithm: Any, metrics: Any) -> None:
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            readings.append(Reading(algorithm.env_steps, time.process_time(), peak))

    shared = [f"--model.runtime.epoch_steps={EPOCH}", "--model.evaluation.every=null"]
    shared += ["--trainer.accelerator=cpu", "--trainer.enable_checkpointing=false"]
    config = load_config([f"--config={algorithm}/pong.yaml", *shared, *OVERRIDES[algorithm]])
    train(config, callbacks=[Meter()], quiet=True)
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=OVERRIDES)
    algorithm = parser.parse_args().algorithm
    pin_to_one_core()
    with scratch_folder() as folder, contextlib.chdir(folder):
        readings = measure(algorithm)
    first, last = readings[-3], readings[-1]
    speed = (last.steps - first.steps) / (last.cpu_seconds - first.cpu_seconds)
    figures = {
        "Steps": f"{last.steps:,}",
        "Steps/s while learning": f"{speed:.0f}",
        "Peak memory": f"{last.peak_bytes / 1e6:,.0f} MB",
    }
    if algorithm == "dqn":
        _, first, *_, last = (reading for reading in readings if reading.steps < WARMUP)
        growth = (last.peak_bytes - first.peak_bytes) / (last.steps - first.steps)
        figures["Bytes a stored step"] = f"{growth:,.0f}"
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
