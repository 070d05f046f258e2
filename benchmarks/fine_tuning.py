"""Fine-tunes a Pendulum policy for another gravity, and prints the table of docs/results.md.

python -m benchmarks.fine_tuning [--seeds N] [--first_seed N] [--gravity G]
"""

import argparse
import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import positive, print_table, progress, scratch_folder, train
from rl_lightning import evaluate, load_config

CONFIG, STEPS = "ppo/pendulum.yaml", 98_304
EPISODES, FIRST_EPISODE_SEED = 100, 1_000_000


def study(seed: int, gravity: float) -> Iterator[tuple[str, int, float]]:
    """Each arm's name, its steps under the new gravity, and the score of its last policy there."""

    def fit(steps: int, *options: str) -> Path:
        quiet = ["--model.evaluation.every=null", "--trainer.logger=false"]
        words = ["--config", CONFIG, f"--seed_everything={seed}", f"--model.total_steps={steps}"]
        return train(load_config([*words, *quiet, *options])).checkpoint

    def score(checkpoint: Path) -> float:
        how = {"episodes": EPISODES, "seed": FIRST_EPISODE_SEED, "env_kwargs": {"g": gravity}}
        return evaluate(checkpoint, **how).mean_return

    parent, other, third = fit(STEPS), f"--model.env.kwargs.g={gravity}", STEPS // 3
    yield "The parent, unchanged", 0, score(parent)
    yield "Fine-tuned", third, score(fit(third, other, f"--init_from={parent}"))
    yield "From scratch, as briefly", third, score(fit(third, other))
    yield "From scratch", STEPS, score(fit(STEPS, other))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=positive, default=5)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--gravity", type=float, default=15.0)
    options = parser.parse_args()
    arms: dict[tuple[str, int], list[float]] = {}
    with scratch_folder() as folder, contextlib.chdir(folder):
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for name, steps, score in study(seed, options.gravity):
                arms.setdefault((name, steps), []).append(score)
                progress(f"seed {seed}, {name}: {score:.0f}")
    rows = [
        [
            name,
            f"{steps:,}",
            f"{statistics.mean(scores):.0f}",
            ", ".join(f"{x:.0f}" for x in scores),
        ]
        for (name, steps), scores in arms.items()
    ]
    print_table(["Policy", f"Steps at g = {options.gravity:g}", "Mean return", "By seed"], rows)


if __name__ == "__main__":
    main()
