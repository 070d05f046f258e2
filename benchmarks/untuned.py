"""What a user gets with only the environment and the budget set. For docs/results.md.

python -m benchmarks.untuned FOLDER [--studies ...] [--tasks ...] [--contenders ...]

Each score is kept in FOLDER, so that the command carries on where it stopped and several can share
the work. The applied tasks need the packages of `tasks.APPLIED_PACKAGES`.
"""

import argparse
import contextlib
import functools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import tasks
from benchmarks.harness import kept, print_table, train
from benchmarks.tasks import Task
from rl_lightning import evaluate, load_config

SEEDS = (400, 401, 402)  # nothing may be tuned on these
FIRST_EPISODE = 1_000_000
SUITES = {"known": tasks.KNOWN, "applied": tasks.APPLIED, "held_out": tasks.HELD_OUT}
UNITS = {
    "As it is": {},
    "Rewards × 10,000": {"reward": 1e4},
    "Rewards × 0.001": {"reward": 1e-3},
    "Sensors scaled and offset": {"sensors": True},
}
IN_OTHER_UNITS = {
    "ppo": ("Acrobot", 60_000),
    "dqn": ("Acrobot", 40_000),
    "sac": ("Pendulum", 10_000),
}


def score(player: Any, task: Task) -> float:
    """A number is its own score."""
    if isinstance(player, int | float):
        return player
    return evaluate(player, task.make, task.episodes, FIRST_EPISODE).mean_return


def fit(config: str, task: Task, steps: int, seed: int, *options: str) -> Path:
    words = [f"--model.total_steps={steps}", f"--seed_everything={seed}", *options]
    outcome = train(load_config(["--config", config, *task.options, *words]))
    return outcome.best_checkpoint


def ours(task: Task, seed: int) -> float:
    return score(fit("auto.yaml", task, task.steps, seed), task)


def stable_baselines3(task: Task, seed: int) -> float:
    from gymnasium import spaces, wrappers
    from stable_baselines3 import PPO

    space, env = task.make().observation_space, task.make()
    is_refused = isinstance(space, spaces.Tuple)
    flat = functools.partial(spaces.flatten, space) if is_refused else lambda x: x
    env = wrappers.FlattenObservation(env) if is_refused else env
    model = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(task.steps)
    return score(lambda x: model.predict(flat(x), deterministic=True)[0], task)


CONTENDERS = {"auto": ours, "sb3": stable_baselines3}


def seeds_of(who: str, task: Task) -> list[int]:
    return [300] if who == "sb3" else [seed + 10 * (task.tried - 2) for seed in SEEDS]


def _with_shares(scores: list[float], floor: float, reference: float) -> list[str]:
    shares = [(each - floor) / (reference - floor) for each in scores]
    worst = f" ({min(shares):z.2f})" if len(shares) > 1 else ""
    return [f"{statistics.mean(scores):,.6g}", f"{statistics.mean(shares):z.2f}{worst}"]


def suite_rows(suite: dict[str, Task], contenders: list[str]) -> Iterator[list[str]]:
    for name, task in suite.items():
        ends = [score(task.floor, task), score(task.reference, task)]
        row = [name, f"{task.steps:,}", *(f"{end:,.6g}" for end in ends)]
        for who in contenders:
            measure, seeds = CONTENDERS[who], seeds_of(who, task)
            runs = {f"{who}-{name}-{x}": functools.partial(measure, task, x) for x in seeds}
            row += _with_shares([kept(*run) for run in runs.items()], *ends)
        yield [*row, str(task.tried)]


def _in_units(config: str, units: dict[str, Any], seed: int) -> float:
    name, steps = IN_OTHER_UNITS[config]
    wrappers = [{"class_path": "benchmarks.tasks.OtherUnits", "init_args": units}]
    option = f"--model.env.wrappers={json.dumps(wrappers)}"
    checkpoint = fit(f"{config}.yaml", tasks.KNOWN[name], steps, seed, option)
    result = evaluate(checkpoint.with_name("last.ckpt"), None, 100, FIRST_EPISODE, trust_code=True)
    return result.mean_return / units.get("reward", 1)


def unit_rows() -> Iterator[list[str]]:
    for config, (name, steps) in IN_OTHER_UNITS.items():
        row, task = [f"`{config}.yaml`, {name}, {steps:,} steps"], tasks.KNOWN[name]
        for index, units in enumerate(UNITS.values()):
            runs = {
                f"units-{config}-{index}-{seed}": functools.partial(_in_units, config, units, seed)
                for seed in SEEDS
            }
            row += _with_shares([kept(*x) for x in runs.items()], task.floor, task.reference)[1:]
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--studies", nargs="+", choices=["units", *SUITES])
    parser.add_argument("--tasks", nargs="+", help="only these")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(options.folder):
        for study in options.studies or ["units", *SUITES]:
            if study == "units":
                print_table(["Config", *UNITS], unit_rows())
                continue
            suite = {k: v for k, v in SUITES[study].items() if k in (options.tasks or [k])}
            columns = [x for who in options.contenders for x in (who, "Share (worst)")]
            header = ["Task", "Steps", "Floor", "Reference", *columns, "Configs tried"]
            print_table(header, suite_rows(suite, options.contenders))


if __name__ == "__main__":
    main()
