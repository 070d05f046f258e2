"""Trains each recipe and its controls over several seeds, for docs/results.md.

python -m benchmarks.recipes [STUDY ...] [--seeds N]
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.harness import chosen_studies, print_table, scratch_folder, train
from examples.order_execution import even_selling
from examples.portfolio import equal_weights
from rl_lightning import EnvConfig, EvaluationConfig, load_policy
from rl_lightning.analysis.statistics import estimate
from rl_lightning.config.command_line import load_config
from rl_lightning.envs.make import make_env
from rl_lightning.evaluation.standalone import assess

Rows = Iterator[tuple[str, list[float]]]
FIRST_EPISODE_SEED = 1_000_000


class Recipe:
    """A packaged config. All that it scores plays the same seeded episodes."""

    def __init__(self, name: str, episodes: int, *overrides: str) -> None:
        self.config = load_config(["--config", name, "--model.evaluation.every=null", *overrides])
        self.settings = self.config["model"]["init_args"]
        self.env = EnvConfig(**self.settings["env"])
        evaluation = EvaluationConfig(**self.settings["evaluation"])
        self.evaluation = dataclasses.replace(evaluation, episodes=episodes)

    def train(self, seed: int, teacher: Path | None = None) -> Path:
        """Do what `fit` does, and return last.ckpt."""
        changes = {"model.teacher.checkpoint": str(teacher)} if teacher else {}
        return train(self.config | changes | {"seed_everything": seed}).checkpoint

    def score(self, checkpoint: Path) -> float:
        policy = load_policy(checkpoint)
        return assess(policy, self.env, self.evaluation, seed=FIRST_EPISODE_SEED).mean_return

    def scores(self, seeds: Sequence[int]) -> list[float]:
        return [self.score(self.train(seed)) for seed in seeds]

    def baseline(self, act: Callable[[Any], Any] | None = None) -> float:
        """The mean return of a fixed rule, or else of random legal actions."""
        total = 0.0
        with contextlib.closing(make_env(self.env, **self.evaluation.env_kwargs)) as env:
            env.action_space.seed(0)
            for episode in range(self.evaluation.episodes):
                (observation, info), ended = env.reset(seed=FIRST_EPISODE_SEED + episode), False
                while not ended:
                    mask = info.get("action_mask")
                    action = act(observation) if act else env.action_space.sample(mask)
                    observation, reward, terminated, truncated, info = env.step(action)
                    total, ended = total + reward, terminated or truncated
        return total / self.evaluation.episodes


class RefuseIllegal(gymnasium.Wrapper):
    """Fails the run at the first action that the mask in `info` forbids."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action: int) -> tuple[Any, ...]:
        if not self.info["action_mask"][action]:
            raise AssertionError(f"action {action} is illegal under {self.info['action_mask']}")
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


def against_random(name: str, *overrides: str) -> Callable[[Sequence[int]], Rows]:
    def study(seeds: Sequence[int]) -> Rows:
        recipe = Recipe(name, 100, *overrides)
        yield "trained", recipe.scores(seeds)
        yield "random", [recipe.baseline()]

    return study


def curiosity(seeds: Sequence[int]) -> Rows:
    recipe = Recipe("recipes/curiosity.yaml", 100)
    yield "with curiosity", recipe.scores(seeds)
    del recipe.settings["streams"]["novelty"]
    yield "without", recipe.scores(seeds)
    yield "random", [recipe.baseline()]


def teacher(seeds: Sequence[int]) -> Rows:
    """One teacher serves all, and gains are paired by seed."""
    seer = Recipe("recipes/teacher.yaml", 1_000)
    student = Recipe("recipes/with_teacher.yaml", 1_000)
    checkpoint = seer.train(0)
    taught = [student.score(student.train(seed, checkpoint)) for seed in seeds]
    alone = Recipe("recipes/with_teacher.yaml", 1_000, "--model.teacher=null").scores(seeds)
    yield "teacher", [seer.score(checkpoint)]
    yield "student with teacher", taught
    yield "student alone", alone
    yield "gain", np.subtract(taught, alone).tolist()
    yield "even selling", [student.baseline(even_selling)]
    yield "random", [student.baseline()]


def portfolio(seeds: Sequence[int]) -> Rows:
    recipe = Recipe("recipes/portfolio.yaml", 400)
    yield "trained", recipe.scores(seeds)
    yield "equal weights", [recipe.baseline(equal_weights)]
    yield "random", [recipe.baseline()]


def memory(seeds: Sequence[int]) -> Rows:
    for kind in ("gru", "null"):
        recipe = Recipe("ppo/cue_recall.yaml", 1_000, f"--model.network.memory={kind}")
        yield f"memory: {kind}", recipe.scores(seeds)


STUDIES = {
    "minimal_ppo": against_random("recipes/minimal_ppo.yaml"),
    "reward_streams": against_random("recipes/reward_streams.yaml"),
    "curiosity": curiosity,
    "teacher": teacher,
    "dqn": against_random("recipes/dqn.yaml"),
    "portfolio": portfolio,
    "memory": memory,
    "masks": against_random(
        "ppo/taxi.yaml", "--model.env.wrappers+=benchmarks.recipes.RefuseIllegal"
    ),
}


def cells(name: str, scores: list[float]) -> list[str]:
    if len(scores) == 1:
        return [name, f"{scores[0]:.2f}", "", ""]
    mean, low, high = estimate(lambda sample: sample.mean(-1), np.array(scores))
    return [name, f"{mean:.2f}", f"{low:.2f} to {high:.2f}", ", ".join(f"{x:.2f}" for x in scores)]


def main() -> None:
    names, seeds = chosen_studies(list(STUDIES), __doc__)
    with scratch_folder() as folder, contextlib.chdir(folder):
        for name in names:
            rows = STUDIES[name](seeds)
            print_table(
                [name, "Mean return", "95% interval", "By seed"], (cells(*row) for row in rows)
            )


if __name__ == "__main__":
    main()
