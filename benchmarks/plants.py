"""Learning beside a PI controller, acting in real time, and `attach`. For docs/results.md.

python -m benchmarks.plants FOLDER --studies NAME ... [--seeds SEED ...] [--only WORD] [OPTION ...]

Each score is kept in FOLDER, so that the command carries on where it stopped. `control` needs
pcgym and gym-electric-motor. `lateness` and `attach` need a quiet machine.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import lightning
import numpy as np
import torch
from scipy.optimize import minimize

from benchmarks.harness import kept, print_table, train
from benchmarks.plant_tasks import PI
from benchmarks.reach import FIRST_EPISODE
from rl_lightning import EnvConfig, attach, evaluate, load_config
from rl_lightning.envs.make import make_env
from tests.envs import tanks_fmu

FIRST_SEED, STEPS, EPISODES = 900, 20_000, 40
PLANTS = {
    "cstr": ("pcgym's CSTR", [[-1.0], [-0.5], [0.0]]),
    "cstr_series": ("pcgym's CSTRs in series", [[-3.0], [-0.3], [0.1]]),
    "pmsm": ("gym-electric-motor's PMSM", [[5.0, 15.0], [0.3, 0.5], [0.01, 0.05]]),
    "tanks": ("Two tanks, as an FMU", [[5.0], [0.3], [0.55]]),
}
"""Each one's title, and the gains that tuning starts from."""


def env_of(plant: str) -> dict[str, Any]:
    if plant != "tanks":
        return {"factory": f"benchmarks.plant_tasks.{plant}"}
    return {
        "fmu": tanks_fmu.settings(
            "Tanks.fmu" if Path("Tanks.fmu").exists() else tanks_fmu.build(".")
        )
    }


def tuned_pi(plant: str) -> dict[str, Any]:
    """The arguments with the least cost on 16 episodes, by Nelder and Mead's search."""
    env, start = make_env(EnvConfig(**env_of(plant))), np.array(PLANTS[plant][1])
    bounds = {"low": float(env.action_space.low[0]), "high": float(env.action_space.high[0])}

    def cost(gains: np.ndarray) -> float:
        total = 0.0
        for seed in range(16):
            (seen, _), pi, ends = env.reset(seed=seed), PI(gains.reshape(start.shape), **bounds), []
            while not any(ends):
                seen, reward, *ends, _ = env.step(pi(seen))
                total -= reward
        return total

    first = start.ravel()
    simplex = [first, *(first + np.diag(np.maximum(np.abs(first) / 2, 0.1)))]
    options = {"initial_simplex": simplex, "maxfev": 40 * len(first)}
    best = minimize(cost, first, method="Nelder-Mead", options=options).x
    return {"gains": best.reshape(start.shape).tolist(), **bounds}


class TrainingCosts(gymnasium.Wrapper):
    """Notes each episode's cost. Its seeds count up, so the controller can play the same ones."""

    costs: list[float] = []  # noqa: RUF012

    def __init__(self, env: gymnasium.Env, first_seed: int) -> None:
        super().__init__(env)
        self._first_seed = first_seed

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._cost = 0.0
        return self.env.reset(seed=self._first_seed + len(self.costs))

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._cost -= float(outcome[1])
        if outcome[2] or outcome[3]:
            self.costs.append(self._cost)
        return outcome


def beside_pi(plant: str, options: Sequence[str], seed: int) -> dict[str, Any]:
    """Costs as shares of the controller's: the last policy's, and that of all training episodes."""
    first_seed, arguments = 10_000 * (seed + 1), kept(f"pi-{plant}", partial(tuned_pi, plant))
    counted = {"class_path": f"{__name__}.TrainingCosts", "init_args": {"first_seed": first_seed}}
    player = {"class_path": "benchmarks.plant_tasks.PI", "init_args": arguments}
    words = [
        *("--config=plant.yaml", f"--seed_everything={seed}", f"--model.total_steps={STEPS}"),
        f"--model.env={json.dumps(env_of(plant) | {'training_wrappers': [counted]})}",
        f"--model.controller.player={json.dumps(player)}",
        *("--model.evaluation.every=null", "--model.evaluation.references=null", *options),
    ]
    TrainingCosts.costs.clear()
    path, costs = train(load_config(words)).checkpoint, np.array(TrainingCosts.costs)
    last = evaluate(path, episodes=EPISODES, seed=FIRST_EPISODE, baselines="controller")
    alone = -np.array(evaluate(PI(**arguments), env_of(plant), len(costs), first_seed).returns)
    fifths = zip(np.array_split(costs, 5), np.array_split(alone, 5), strict=True)
    return {
        "final": last.mean_return / last.baselines["controller"].score,
        "learning": costs.sum() / alone.sum(),
        "by_fifth": [round(ours.sum() / theirs.sum(), 2) for ours, theirs in fifths],
    }


def control(seeds: Sequence[int], only: str, options: Sequence[str]) -> Iterator[list[str]]:
    for plant, (title, _) in PLANTS.items():
        if only in ("", plant):
            runs = [
                kept(f"{plant}-{seed}", partial(beside_pi, plant, options, seed)) for seed in seeds
            ]
            yield [
                title,
                *(", ".join(f"{x[key]:.2f}" for x in runs) for key in ("final", "learning")),
            ]


class Stamps(gymnasium.Wrapper):
    times: list[float] = []  # noqa: RUF012

    def step(self, action: Any) -> Any:
        self.times.append(time.perf_counter())
        return self.env.step(action)


def lateness_at_50_hz(seed: int) -> list[float]:
    """In ms, by the env's own clock: the 99th percentile and the most. Then the updates made."""

    class Count(lightning.Callback):
        def on_train_start(self, trainer: Any, algorithm: Any) -> None:
            Stamps.times.clear()

        def on_train_end(self, trainer: Any, algorithm: Any) -> None:
            self.updates = trainer.global_step

    words = [
        *("--config=efficient.yaml", f"--seed_everything={seed}", "--model.total_steps=2000"),
        *("--model.env.step_seconds=0.02", f"--model.env.wrappers=[{__name__}.Stamps]"),
        *("--model.replay.warmup_steps=200", "--model.evaluation.every=null"),
        *("--model.runtime.epoch_steps=500", "--run.checkpoint_seconds=5"),
    ]
    train(load_config(words), callbacks=[count := Count()])
    late = 1000 * (np.diff(Stamps.times) - 0.02).clip(0)
    return [np.quantile(late, 0.99), late.max(), count.updates]


def lateness(seeds: Sequence[int], only: str, options: Sequence[str]) -> Iterator[list[str]]:
    for seed in seeds:
        p99, most, updates = kept(f"lateness-{seed}", partial(lateness_at_50_hz, seed))
        yield [str(seed), f"{p99:.2f}", f"{most:.1f}", f"{updates:,}"]


def fit_and_attach(config: str, env_id: str, steps: int, seed: int) -> list[float]:
    """Steps a second over the whole call, with one Python env."""
    words = [
        *(f"--config={config}", f"--seed_everything={seed}", "--model.evaluation.every=null"),
        f"--model.env={{id: {env_id}, num_envs: 1, compiled: false}}",
    ]

    def by_attach(settings: dict[str, Any]) -> None:
        env = gymnasium.make(env_id)
        with attach(settings, env.observation_space, env.action_space, quiet=True) as agent:
            while not agent.finished:
                action = agent.act(env.reset()[0])
                while action is not None:
                    action = agent.act(*env.step(action))

    def speed(run: Any, count: int) -> float:
        settings, began = load_config([*words, f"--model.total_steps={count}"]), time.perf_counter()
        run(settings)
        return count / (time.perf_counter() - began)

    speed(train, 1_100)  # whichever came first would pay for loading
    return [speed(train, steps), speed(by_attach, steps)]


def attached(seeds: Sequence[int], only: str, options: Sequence[str]) -> Iterator[list[str]]:
    for case in [("ppo.yaml", "CartPole-v1", 40_000), ("efficient.yaml", "Pendulum-v1", 2_000)]:
        runs = [kept(f"attach-{case[1]}-{x}", partial(fit_and_attach, *case, x)) for x in seeds]
        by_fit, by_attach = np.median(runs, 0)
        shares = ", ".join(f"{run[1] / run[0]:.2f}" for run in runs)
        yield [f"`{case[0]}`", case[1], f"{by_fit:,.0f}", f"{by_attach:,.0f}", shares]


STUDIES = {
    "control": (control, ["Plant", "The last policy's cost", "Cost while learning"]),
    "lateness": (lateness, ["Seed", "99th percentile, ms", "Most, ms", "Updates"]),
    "attach": (attached, ["Config", "Env", "`fit`", "`attach`", "Share, by seed"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_SEED, FIRST_SEED + 3))
    parser.add_argument("--only", default="", choices=["", *PLANTS])
    options, settings = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(options.folder):
        for study in options.studies:
            rows, header = STUDIES[study]
            print_table(header, rows(options.seeds, options.only, settings))


if __name__ == "__main__":
    main()
