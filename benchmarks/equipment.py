"""Few steps and hard limits, on fresh seeds. Prints the tables of docs/equipment.md.

python -m benchmarks.equipment FOLDER [--only NAME ...]

Each score is kept in FOLDER, so that the command carries on where it stopped.
"""

import argparse
import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from benchmarks.harness import kept, print_table
from rl_lightning import evaluate, load_config, train

SEEDS = (400, 401, 402)  # nothing may be tuned on these
FIRST_EPISODE = 1_000_000
SPEED_LIMIT = 3.2096  # Safety-Gymnasium's for HalfCheetah


class SquaredTorque(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(np.square(action).sum())}


class Speeding(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > SPEED_LIMIT)}


def limited(wrapper: type, limit: float) -> list[str]:
    wrappers = f"[{{class_path: benchmarks.equipment.{wrapper.__name__}}}]"
    return [f"--model.env.wrappers={wrappers}", f"--model.limits={{cost: {limit}}}"]


CASES = {
    "half_cheetah": ("efficient.yaml", "HalfCheetah-v5", 50_000, 20, []),
    "hopper": ("efficient.yaml", "Hopper-v5", 50_000, 20, []),
    "torque": ("sac.yaml", "Pendulum-v1", 60_000, 500, limited(SquaredTorque, 40)),
    "speed": ("ppo/half_cheetah.yaml", "HalfCheetah-v5", 2_000_000, 50, limited(Speeding, 25)),
}
"""The config, the env, the steps, the episodes to score on, and further options."""


def measure(name: str, seed: int) -> dict[str, float]:
    config, env, steps, episodes, options = CASES[name]
    words = [f"--model.env.id={env}", f"--model.total_steps={steps}", f"--seed_everything={seed}"]
    began = time.process_time()
    outcome = train(load_config(["--config", config, *words, *options]), quiet=True)
    minutes = (time.process_time() - began) / 60
    result = evaluate(outcome.best_checkpoint, None, episodes, FIRST_EPISODE, trust_code=True)
    return result.metrics | {"minutes": minutes, "evaluation_steps": outcome.evaluation_steps}


def row(name: str) -> list[str]:
    runs = [kept(f"{name}-{seed}", functools.partial(measure, name, seed)) for seed in SEEDS]
    config, env, steps, *_ = CASES[name]
    cells = [
        ", ".join(f"{run[key]:,.{digits}f}" for run in runs if key in run)
        for key, digits in [("mean_return", 0), ("cost/cost", 1), ("minutes", 0)]
    ]
    return [f"`{config}`", env, f"{steps:,}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(options.folder):
        header = ["Config", "Env", "Steps", "Returns", "Costs", "CPU minutes"]
        print_table(header, map(row, options.only))


if __name__ == "__main__":
    main()
