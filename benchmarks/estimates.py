"""How well `estimate` ranks policies, against their true values. Prints the table of
docs/results.md.

python -m benchmarks.estimates [TASK ...] [--seeds N] [--first_seed N]
"""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from scipy.stats import spearmanr

from benchmarks.harness import chosen_studies, print_table, progress, scratch_folder, train
from rl_lightning import Policy, estimate, load_config, record

TASKS = {"CartPole-v1": 8_192, "Pendulum-v1": 61_440, "Acrobot-v1": 24_576}
"""Each with the steps in which PPO goes from bad to good."""
POLICIES, LOGGED_EPISODES, TRUE_EPISODES, GAMMA = 8, 30, 30, 0.99


class Snapshots(Callback):
    def on_train_start(self, trainer: Trainer, algorithm: Any) -> None:
        self.policies: list[Policy] = [copy.deepcopy(algorithm.policy)]

    def on_report(self, trainer: Trainer, algorithm: Any, metrics: Mapping[str, float]) -> None:
        self.policies.append(copy.deepcopy(algorithm.policy))


def stages_of_learning(task: str, seed: int) -> list[Policy]:
    """From the untrained policy to the last."""
    options = [f"--model.env.id={task}", f"--model.total_steps={TASKS[task]}"]
    options += ["--model.evaluation.every=null", "--model.runtime.epoch_steps=1024"]
    config = load_config(["--config=ppo.yaml", f"--seed_everything={seed}", *options])
    train(config, callbacks=[snapshots := Snapshots()])
    chosen = np.linspace(0, len(snapshots.policies) - 1, POLICIES).astype(int)
    return [snapshots.policies[index] for index in chosen]


def true_value(policy: Policy, task: str, path: str) -> float:
    record(policy, task, episodes=TRUE_EPISODES, seed=1_000_000, output=path)
    steps = np.load(path)
    episodes = np.split(
        steps["rewards"], np.flatnonzero(steps["terminations"] | steps["truncations"]) + 1
    )
    return sum(each @ GAMMA ** np.arange(len(each)) for each in episodes) / TRUE_EPISODES


def measure(task: str, seed: int) -> tuple[float, float]:
    """The rank correlation, and the mean error as a share of the range of the true values.

    The logs are of another run's first, middle and last policies, with 30% of random actions.
    """
    logs = [f"{task}-{seed}-log{index}.npz" for index in range(3)]
    loggers = stages_of_learning(task, seed + 1_000)
    for index, (path, stage) in enumerate(zip(logs, (0, POLICIES // 2, -1), strict=True)):
        first = index * LOGGED_EPISODES
        record(loggers[stage], task, episodes=LOGGED_EPISODES, epsilon=0.3, seed=first, output=path)
    policies = stages_of_learning(task, seed)
    truths = [true_value(x, task, f"{task}-{seed}-{n}.npz") for n, x in enumerate(policies)]
    with warnings.catch_warnings(action="ignore"):
        values = [estimate(each, logs, gamma=GAMMA).value for each in policies]
    progress(f"{task}, seed {seed}: true {np.round(truths)}, estimated {np.round(values)}")
    error = np.abs(np.subtract(values, truths)).mean() / np.ptp(truths)
    return spearmanr(truths, values).statistic, error


def rows(tasks: list[str], seeds: range) -> Iterator[list[str]]:
    for task in tasks:
        correlations, errors = np.transpose([measure(task, seed) for seed in seeds])
        by_seed = ", ".join(f"{each:.2f}" for each in correlations)
        yield [task, f"{correlations.mean():.2f}", by_seed, f"{errors.mean():.0%}"]


def main() -> None:
    tasks, seeds = chosen_studies(list(TASKS), __doc__)
    with scratch_folder() as folder, contextlib.chdir(folder):
        print_table(["Task", "Rank correlation", "By seed", "Error"], rows(list(tasks), seeds))


if __name__ == "__main__":
    main()
