"""Many envs, symmetry, cameras and gaits, on fresh seeds. For docs/results.md.

python -m benchmarks.robots FOLDER --studies NAME ... [--seeds SEED ...] [--only WORD]

Each score is kept in FOLDER, so that the command carries on where it stopped. `many_envs` needs
rsl-rl-lib 6.1.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import lightning
import numpy as np
import torch
from gymnasium import wrappers

from benchmarks import many_envs
from benchmarks.harness import kept, print_table, train
from benchmarks.reach import FIRST_EPISODE, on
from rl_lightning import evaluate, load_config

Rows = Iterator[tuple[list[str], Callable[[int], Any], Callable[[list[Any]], list[str]]]]
"""A row's first cells, what it measures for a seed, and its other cells from those scores."""


def fit(config: str, seed: int, *options: str, **more: Any) -> Any:
    return train(load_config(["--config", config, *options, f"--seed_everything={seed}"]), **more)


def last_return(config: str, options: Sequence[str], episodes: int, seed: int) -> float:
    """Of the last policy, with no evaluation to choose a better one."""
    outcome = fit(config, seed, *options, "--model.evaluation.every=null")
    played = evaluate(outcome.checkpoint, episodes=episodes, seed=FIRST_EPISODE, trust_code=True)
    return played.mean_return


def summary(scores: list[float]) -> list[str]:
    each = ", ".join(f"{score:,.0f}" for score in scores)
    return [each, f"{statistics.mean(scores):,.0f}", f"{min(scores):,.0f}"]


def walkers() -> Rows:
    for env in ("Walker2d-v5", "Hopper-v5"):
        yield [env], partial(last_return, "auto.yaml", on(env, 600_000), 20), summary


def cheetah_at_10_000(seed: int) -> dict[str, float]:
    """The greedy return, and the largest share of an episode that is spent on its back."""

    class Stop(lightning.Callback):
        def on_report(self, trainer: Any, algorithm: Any, metrics: Any) -> None:
            self.policy, trainer.should_stop = algorithm.policy, algorithm.env_steps >= 10_000

    options = *on("HalfCheetah-v5", 50_000), "--model.evaluation.every=null"
    fit("efficient.yaml", seed, *options, callbacks=[stop := Stop()])
    env, steps = gymnasium.make("HalfCheetah-v5"), []
    for episode in range(3):
        seen, _ = env.reset(seed=FIRST_EPISODE + episode)
        for _ in range(1_000):
            seen, reward, *_ = env.step(stop.policy.act(seen))
            steps.append((reward, np.cos(seen[1]) < 0))
    returns, on_its_back = np.reshape(steps, (3, 1_000, 2)).sum(1).T
    return {"return": returns.mean(), "on_its_back": on_its_back.max() / 1_000}


def gait() -> Rows:
    def cells(runs: list[dict[str, float]]) -> list[str]:
        upright = sum(run["on_its_back"] < 0.05 for run in runs)
        return [f"{upright} of {len(runs)}", *summary([run["return"] for run in runs])[1:]]

    yield ["HalfCheetah-v5"], cheetah_at_10_000, cells


def rendered_pendulum() -> gymnasium.Env:
    """Gymnasium's own picture, as three grey frames of 32 by 32."""
    env = wrappers.AddRenderObservation(gymnasium.make("Pendulum-v1", render_mode="rgb_array"))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (32, 32)))
    return wrappers.FrameStackObservation(env, 3)


def pixels() -> Rows:
    camera = ["--model.env.id=null", "--model.env.factory=benchmarks.robots.rendered_pendulum"]
    yield ["State", "`sac.yaml`"], partial(last_return, "sac.yaml", [], 50), summary
    yield ["Camera", "`pixels.yaml`"], partial(last_return, "pixels.yaml", camera, 50), summary


def _signs(observations: torch.Tensor, *signs: int) -> torch.Tensor:
    return observations * observations.new_tensor(signs)


def mirror_pendulum(observations: torch.Tensor, actions: torch.Tensor) -> Any:
    return _signs(observations, 1, -1, -1), -actions


def mirror_acrobot(observations: torch.Tensor, actions: torch.Tensor) -> Any:
    return _signs(observations, 1, -1, 1, -1, -1, -1), 2 - actions


def mirror_double_pendulum(observations: torch.Tensor, actions: torch.Tensor) -> Any:
    return _signs(observations, -1, -1, -1, 1, 1, -1, -1, -1, -1), -actions


def steps_without_and_with(
    config: str, env: str, steps: int, goal: float, mirror: Callable[..., Any], seed: int
) -> list[int]:
    """Until 20 greedy episodes reach the goal, or the budget ends."""
    every = steps // 100
    options = [
        *on(env, steps),
        f"--model.evaluation={{every: {every}, episodes: 20, stop_at: {goal}, baselines: []}}",
        f"--model.runtime.epoch_steps={every}",
    ]
    mirrored = f"--model.symmetry=benchmarks.robots.{mirror.__name__}"
    return [fit(config, seed, *options, *more).env_steps for more in ([], [mirrored])]


def symmetry() -> Rows:
    def cells(runs: list[list[int]]) -> list[str]:
        without, mirrored = np.mean(runs, 0)
        worst = max(run[1] / run[0] for run in runs)
        return [f"{without:,.0f}", f"{mirrored:,.0f}", f"{mirrored / without:.2f} ({worst:.2f})"]

    for case in [
        ("ppo.yaml", "Pendulum-v1", 300_000, -250, mirror_pendulum),
        ("ppo.yaml", "InvertedDoublePendulum-v5", 200_000, 9_000, mirror_double_pendulum),
        ("sac.yaml", "Pendulum-v1", 20_000, -250, mirror_pendulum),
        ("dqn.yaml", "Acrobot-v1", 100_000, -100, mirror_acrobot),
    ]:
        config, env, _, goal, _ = case
        yield [env, f"`{config}`", f"{goal:,}"], partial(steps_without_and_with, *case), cells


def many() -> Rows:
    def cells(curves: list[many_envs.Curve]) -> list[str]:
        """A curve has a point for each tenth of its budget."""
        mean = np.mean(curves, 0)[:, 1]
        return [f"{mean[tenths - 1]:,.0f}" for tenths in (1, 10)]

    ppo = [
        ("rsl_rl's PPO", many_envs.rsl_rl, "PPO", 2_000_000),
        ("`ppo/locomotion.yaml`", many_envs.ours, "ppo/locomotion.yaml", 2_000_000),
    ]
    sac = [
        ("rsl_rl's SAC", many_envs.rsl_rl, "SAC", 400_000),
        ("`sac/locomotion.yaml`", many_envs.ours, "sac/locomotion.yaml", 400_000),
    ]
    for task, learners in {
        "HalfCheetah-v5": ppo + sac,
        "Ant-v5": ppo + sac,
        "Walker2d-v5": sac,
    }.items():
        for title, measure, learner, steps in learners:
            yield [task, title, f"{steps:,}"], partial(measure, learner, task, steps), cells


BY_SEED = ["By seed", "Mean", "Worst"]
TENTHS = ["After a tenth", "At the end"]
STUDIES = {
    "many_envs": (many, ["Task", "Learner", "Steps", *TENTHS], range(800, 801)),
    "symmetry": (
        symmetry,
        ["Task", "Config", "Goal", "Steps", "Mirrored", "Ratio (worst)"],
        range(800, 803),
    ),
    "pixels": (pixels, ["Input", "Config", *BY_SEED], range(800, 801)),
    "walkers": (walkers, ["Task", *BY_SEED], range(808, 811)),
    "gait": (gait, ["Task", "Upright", "Mean return", "Worst"], range(800, 820)),
}
"""Each one's rows, its header, and its seeds."""


def table(study: str, seeds: Sequence[int] | None, only: str) -> Iterator[list[str]]:
    rows, _, fresh = STUDIES[study]
    for first, measure, cells in rows():
        name = "".join(filter(str.isalnum, "".join(first)))
        if only in name:
            chosen = seeds or fresh
            yield first + cells([kept(f"{study}-{name}-{x}", partial(measure, x)) for x in chosen])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, help="others, to tune on")
    parser.add_argument("--only", default="", help="the rows whose letters and digits have this")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(options.folder):
        for study in options.studies:
            print_table(STUDIES[study][1], table(study, options.seeds, options.only))


if __name__ == "__main__":
    main()
