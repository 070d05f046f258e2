"""Train the configs that have a target score, beside their controls, for docs/results.md.

python -m benchmarks.targets FOLDER [--only ROW ...]

Each seed's score is kept in FOLDER, so run again, it carries on from there.
"""

import argparse
import contextlib
import functools
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import kept, positive, print_table
from benchmarks.recipes import FIRST_EPISODE_SEED, Recipe
from rl_lightning import load_policy
from rl_lightning.evaluation.standalone import assess
from rl_lightning.sweep.definition import digest

EPISODES, SEEDS = 100, 5


class Row(NamedTuple):
    config: str
    target: float | None = None
    """None for a control."""
    changes: tuple[str, ...] = ()
    metric: str = "mean_return"
    first_seed: int = 300
    """No config may be tuned on these. One that is changed after it was scored moves on by 100."""

    def recipe(self) -> Recipe:
        overrides = (f"--model.{change}" for change in self.changes)
        return Recipe(f"{self.config}.yaml", EPISODES, *overrides)


_NO_HINDSIGHT, _NO_MEMORY = ("replay.hindsight=null",), ("network.memory=null",)
ROWS = {
    "dqn-cue": Row("dqn/cue_recall", 0.98),
    "dqn-cue-control": Row("dqn/cue_recall", None, _NO_MEMORY),
    "bits": Row("dqn/bit_flipping", 0.9, metric="success_rate"),
    "bits-control": Row("dqn/bit_flipping", None, _NO_HINDSIGHT, "success_rate"),
    "pqn-cartpole": Row("pqn", 495, first_seed=500),
    "pqn-acrobot": Row("pqn/acrobot", -95),
    "sac-car": Row("sac/mountain_car", 94),
    "sac-car-control": Row("sac/mountain_car", None, ("replay.noise_steps=null",)),
    # Reaching the goal pays 1 and ends the episode, so the return is the success rate.
    "maze": Row("sac/point_maze", 0.9),
    "maze-control": Row("sac/point_maze", None, _NO_HINDSIGHT),
    "sac-blind": Row("sac/blind_pendulum", -250, first_seed=400),
    "sac-blind-control": Row("sac/blind_pendulum", None, _NO_MEMORY, first_seed=400),
    "qrdqn-acrobot": Row("qrdqn/acrobot", -73, first_seed=400),
    "qrdqn-car": Row("qrdqn/mountain_car", -111, first_seed=500),
    "tqc-lander": Row("tqc/lunar_lander", 278, first_seed=400),
    "breakout": Row("pqn/minatar", 20),
    "invaders": Row("pqn/minatar", 60, ("env.kwargs.game=space_invaders", "total_steps=1e6")),
}


def measure(row: Row, seed: int) -> dict[str, float]:
    recipe, began = row.recipe(), time.process_time()
    policy = load_policy(recipe.train(seed))
    seconds, first = time.process_time() - began, FIRST_EPISODE_SEED + EPISODES * seed
    score = assess(policy, recipe.env, recipe.evaluation, seed=first).metrics[row.metric]
    return {"score": score, "seconds": seconds}


def cells(name: str, seeds: int) -> list[str]:
    row, recipe = ROWS[name], ROWS[name].recipe()
    stem = f"{name}-{digest(recipe.config)[:6]}"  # so that an edited config is trained anew
    runs = [
        kept(f"{stem}-{seed}", functools.partial(measure, row, seed))
        for seed in range(row.first_seed, row.first_seed + seeds)
    ]
    title = ", ".join((row.config, *row.changes))
    target = "control" if row.target is None else f"{row.target:g}"
    start = [title, f"{recipe.settings['total_steps']:,}", target]
    scores = np.array([run["score"] for run in runs])
    digits = 2 if np.abs(scores).max() <= 1 else 1
    met = "" if row.target is None else "yes" if scores.mean() >= row.target else "no"
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    seconds = np.median([run["seconds"] for run in runs])
    return [
        *start,
        f"{scores.mean():.{digits}f}",
        met,
        each,
        f"{seconds:.0f}",
        str(row.first_seed // 100 - 2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=ROWS, default=list(ROWS), metavar="ROW")
    parser.add_argument("--seeds", type=positive, default=SEEDS, help="fewer, for a first look")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(arguments.folder):
        header = ["Config", "Steps", "Target", "Mean", "Met", "By seed", "CPU seconds"]
        rows = (cells(name, arguments.seeds) for name in arguments.only)
        print_table([*header, "Configs tried"], rows)


if __name__ == "__main__":
    main()
