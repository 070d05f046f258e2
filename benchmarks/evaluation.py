"""What evaluating less costs: the quality of best.ckpt, and the truth of the verdict.

python -m benchmarks.evaluation [best] [verdicts] [--seeds N]
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import harness
from benchmarks.reach import FIRST_EPISODE
from rl_lightning import evaluate, load_config
from rl_lightning.evaluation.score import interval_of_mean

RUNS = [
    ("ppo.yaml", "LunarLander-v3", 100_000),
    ("ppo.yaml", "Hopper-v5", 100_000),
    ("a2c.yaml", "CartPole-v1", 100_000),
    ("dqn.yaml", "CartPole-v1", 50_000),
]
EPISODES, TRIALS = 100, 10_000
Draw = Callable[[np.random.Generator], np.ndarray]


def normal(mean: float, std: float = 1.0) -> Draw:
    return lambda rng: rng.normal(mean, std, EPISODES)


def jackpots(std: float) -> Draw:
    return lambda rng: np.where(rng.random(EPISODES) < 0.04, 100, normal(0, std)(rng))


def disasters(chance: float, loss: float) -> Draw:
    return lambda rng: np.where(rng.random(EPISODES) < chance, -loss, 1.0)


PAIRS = {
    "Equal, and normal": (normal(0), normal(0)),
    "Equal, and 1 or −1": (disasters(0.5, 1), disasters(0.5, 1)),
    "Ahead by 0.4 deviations": (normal(0.4), normal(0)),
    "Ahead by 3 deviations": (normal(3), normal(0)),
    "Behind, by a disaster in 1 episode of 10": (disasters(0.1, 100), normal(0, 0.1)),
    "Behind, by a disaster in 1 episode of 25": (disasters(0.04, 100), normal(0, 0.1)),
    "Behind a baseline that finds a sparse reward in 1 episode of 25": (normal(2), jackpots(0)),
    "The same, where the baseline's other returns vary": (normal(2), jackpots(0.1)),
}


def best(seeds: range) -> Iterator[list[str]]:
    """Both cadences train the same weights, so they differ only in which ones they keep."""
    for config, env, steps in RUNS:
        row = [f"`{config}`, {env}"]
        for every in (10_000, "auto"):
            played, returns = [], []
            for seed in seeds:
                words = [f"--config={config}", f"--model.env.id={env}", f"--seed_everything={seed}"]
                words += [f"--model.total_steps={steps}", f"--model.evaluation.every={every}"]
                outcome = harness.train(load_config(words))
                played.append(outcome.evaluation_steps)
                returns.append(
                    evaluate(outcome.best_checkpoint, None, 30, FIRST_EPISODE).mean_return
                )
            row += [f"{np.mean(played):,.0f}", ", ".join(f"{x:,.0f}" for x in returns)]
        yield row


def verdicts(seeds: range) -> Iterator[list[str]]:
    rng = np.random.default_rng(seeds[0])
    for title, (ours, theirs) in PAIRS.items():
        leads = [interval_of_mean(ours(rng) - theirs(rng)).low > 0 for _ in range(TRIALS)]
        yield [title, f"{np.mean(leads):.1%}"]


STUDIES = {
    "best": (
        best,
        ["Run", "Steps, at 10,000", "best.ckpt by seed", "Steps, `auto`", "best.ckpt by seed"],
    ),
    "verdicts": (verdicts, ["The policy is", "`better` on 100 episodes"]),
}


def main() -> None:
    names, seeds = harness.chosen_studies(list(STUDIES), __doc__)
    with harness.scratch_folder() as folder, contextlib.chdir(folder):
        for name in names:
            rows, header = STUDIES[name]
            harness.print_table(header, rows(seeds))


if __name__ == "__main__":
    main()
