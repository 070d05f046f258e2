"""How often the advice misses a fault or cries wolf, and what a verdict costs. Prints the tables of
docs/results.md.

python -m benchmarks.advice [faults] [healthy] [--seeds N] [--first_seed N]
"""

import contextlib
import re
import shlex
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from lightning import Callback, LightningModule, Trainer

from benchmarks.harness import chosen_studies, print_table, progress, scratch_folder, train
from rl_lightning import load_config
from rl_lightning.runs.training import Outcome


class _Timed(gymnasium.Env):
    """Episodes of a fixed length."""

    length = 20
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space: gymnasium.Space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time, self.state = 0, 0.0
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        return np.array([self.state], np.float32)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time += 1
        reward = self.move(action)
        return self.observe(), reward, False, self.time == self.length, {}

    def move(self, action: Any) -> float:
        raise NotImplementedError


class Valve(_Timed):
    """The best opening follows a pressure, which is read in pascals."""

    action_space = spaces.Box(-1, 1, (1,))

    def observe(self) -> np.ndarray:
        self.state = self.np_random.uniform(-0.5, 0.5)
        return np.array([1e5 + 1e4 * self.state], np.float32)

    def move(self, action: Any) -> float:
        return -abs(float(action[0]) - self.state)


class Remedies(_Timed):
    """One remedy helps a little with every ailment, and each ailment has one that cures it."""

    length = 1
    observation_space, action_space = spaces.Discrete(30), spaces.Discrete(31)

    def observe(self) -> Any:
        self.state = self.np_random.integers(30)
        return self.state

    def move(self, action: Any) -> float:
        return 0.5 if action == 30 else float(action == self.state)


def cure(ailment: int) -> int:
    return ailment


class Corridor(_Timed):
    """Every cell looks the same, and every other one swaps the actions (Sutton and Barto, 13.1)."""

    def observe(self) -> np.ndarray:
        return np.zeros(1, np.float32)

    def move(self, action: Any) -> float:
        goes_on = action == self.state % 2
        self.state += goes_on
        return float(goes_on)


class Savings(_Timed):
    """Spending pays 0.2 at once, and saving pays 0.05 at each step that follows."""

    length = 60

    def move(self, action: Any) -> float:
        income = self.state
        self.state += 0.05 * action
        return income + 0.2 * (1 - action)


class Case(NamedTuple):
    alarm: str
    """How the advice begins."""
    options: str


def _own(env: str) -> str:
    return f"--model.env.id=null --model.env.factory=benchmarks.advice.{env}"


FAULTS = (
    Case("The updates are too large", "ppo.yaml --model.optimizer.lr=1 --model.total_steps=3e4"),
    Case("The updates are too small", "ppo.yaml --model.optimizer.lr=1e-7 --model.total_steps=3e4"),
    Case(
        "An action is stuck",
        f"td3.yaml {_own('Valve')} --model.network.normalize_observations=false "
        "--model.total_steps=3000",
    ),
    Case(
        "The entropy is gone",
        f"ppo.yaml {_own('Remedies')} --model.evaluation.episodes=100 "
        "--model.evaluation.baselines=benchmarks.advice.cure",
    ),
    Case("The critic explains nothing", "ppo/cue_recall.yaml --model.network.memory=null"),
    Case("No reward was seen", "her.yaml --model.replay.hindsight=null"),
    Case(
        "The discount is too short",
        f"ppo.yaml {_own('Savings')} --model.gamma=0.5 --model.total_steps=2e4",
    ),
    Case("Greedy actions score far below", f"ppo.yaml {_own('Corridor')} --model.total_steps=2e4"),
    Case(
        "The policy fell",
        "a2c.yaml --model.optimizer.lr=2e-2 --model.total_steps=1e5 --model.evaluation.every=5000",
    ),
    Case(
        "The return was still rising", "ppo.yaml --model.env.id=Acrobot-v1 --model.total_steps=2e4"
    ),
)
HEALTHY = (
    *("ppo", "a2c", "dqn", "pqn", "her", "sac", "td3"),
    *("ppo/acrobot", "ppo/pendulum", "ppo/mountain_car", "ppo/cue_recall", "a2c/acrobot"),
)


def suggestion(sentence: str) -> str:
    """The first setting that a sentence names, as an option."""
    key, value = re.findall(r"(model\.[\w.]*\w) ('[^']*'|[\w.+-]*\w)", sentence)[0]
    return f"--{key}={value}"


def fit(options: str, seed: int, *callbacks: Callback) -> Outcome:
    config = load_config(["--config", *shlex.split(options), f"--seed_everything={seed}"])
    return train(config, callbacks=callbacks)


def try_advice(case: Case, seed: int) -> tuple[Outcome, Outcome | None]:
    """The faulty run, and the same with the fix that it suggests, unless it misses the fault."""
    faulty = fit(case.options, seed)
    sentences = [each for each in faulty.advice if each.startswith(case.alarm)]
    return faulty, fit(f"{case.options} {suggestion(sentences[0])}", seed) if sentences else None


def _fault_rows(seeds: range) -> Iterator[list[str]]:
    for case in FAULTS:
        runs = [try_advice(case, seed) for seed in seeds]
        for seed, (faulty, _) in zip(seeds, runs, strict=True):
            progress(f"{case.alarm}, seed {seed}: {faulty.score:.4g}, {faulty.advice}")
        scores = np.reshape([(a.score, b.score) for a, b in runs if b is not None], (-1, 2))
        before, after = scores.sum(0) / max(len(scores), 1)
        helped = (scores[:, 1] > scores[:, 0]).sum()
        counts = f"{len(scores)} of {len(runs)}", f"{helped} of {len(scores)}"
        yield [case.alarm, *counts, f"{before:.3g} → {after:.3g}"]


class _TimeOfLastUpdate(Callback):
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.at = time.process_time()


def _healthy_rows(seeds: range) -> Iterator[list[str]]:
    for name in HEALTHY:
        outcomes, shares = [], []
        for seed in seeds:
            began, ended = time.process_time(), _TimeOfLastUpdate()
            outcomes.append(fit(f"{name}.yaml", seed, ended))
            shares.append((time.process_time() - ended.at) / (ended.at - began))
            progress(f"{name}, seed {seed}: {outcomes[-1].score:.4g}, {outcomes[-1].advice}")
        better = sum(each.verdict == "better" for each in outcomes)
        alarms = sum(bool(each.advice) for each in outcomes)
        counts = (f"{count} of {len(seeds)}" for count in (better, alarms))
        yield [name, *counts, f"{statistics.median(shares):.1%}"]


def main() -> None:
    studies, seeds = chosen_studies(("faults", "healthy"), __doc__)
    with scratch_folder() as folder, contextlib.chdir(folder):
        if "faults" in studies:
            print_table(["Fault", "Named", "The fix helped", "Last score"], _fault_rows(seeds))
        if "healthy" in studies:
            print_table(["Config", "Better", "Any advice", "Time added"], _healthy_rows(seeds))


if __name__ == "__main__":
    main()
