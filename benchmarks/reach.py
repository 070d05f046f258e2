"""Few steps, limits, entities, attention and teams, on fresh seeds. For docs/results.md.

python -m benchmarks.reach FOLDER [--only NAME ...]

Each score is kept in FOLDER, so that the command carries on where it stopped.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from benchmarks.harness import kept, print_table, train
from examples.scheduling import smiths_rule
from rl_lightning import evaluate, load_config
from rl_lightning.core.output import format_return
from rl_lightning.evaluation.standalone import Evaluation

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
    wrappers = f"[{{class_path: benchmarks.reach.{wrapper.__name__}}}]"
    return [f"--model.env.wrappers={wrappers}", f"--model.limits={{cost: {limit}}}"]


def on(env: str, steps: int) -> list[str]:
    return [f"--model.env.id={env}", f"--model.total_steps={steps}"]


Scores = dict[str, float]
Play = Callable[..., Evaluation]


def returns(episodes: int) -> Callable[[Play], Scores]:
    def score(play: Play) -> Scores:
        metrics = play(episodes=episodes).metrics
        return {name: metrics[name] for name in ("mean_return", "cost/cost") if name in metrics}

    return score


def over_the_optimum(*sizes: int) -> Callable[[Play], Scores]:
    def excess(play: Play, jobs: int) -> float:
        result = play(
            episodes=300, env_kwargs={"jobs": jobs, "fewest": jobs}, baselines=smiths_rule
        )
        return 100 * (result.mean_return / next(iter(result.baselines.values())).score - 1)

    return lambda play: {f"% over the optimum, {n} jobs": excess(play, n) for n in sizes}


def leads_over_random(play: Play) -> Scores:
    margins = play(episodes=1_000, baselines="random").baselines
    leads = {f"lead over {name}": x.difference for name, x in margins.items()}
    return leads | {f"its 95% bound, {name}": x.interval.low for name, x in margins.items()}


class Case(NamedTuple):
    title: str
    config: str
    options: list[str]
    score: Callable[[Play], Scores]
    configs_tried: int = 1
    """Each is scored on seeds of its own, from 400, 410 and so on. None is for tuning."""

    @property
    def seeds(self) -> range:
        return range(first := 390 + 10 * self.configs_tried, first + 3)


PADDED = ["--model.env.kwargs.padded=true", "--model.network.choose_from=null"]
CASES = {
    "half_cheetah": Case(
        "HalfCheetah-v5", "efficient.yaml", on("HalfCheetah-v5", 50_000), returns(20), 2
    ),
    "hopper": Case("Hopper-v5", "efficient.yaml", on("Hopper-v5", 50_000), returns(20), 2),
    "torque": Case(
        "Pendulum-v1, squared torque up to 40",
        "sac.yaml",
        on("Pendulum-v1", 60_000) + limited(SquaredTorque, 40),
        returns(500),
    ),
    "speed": Case(
        "HalfCheetah-v5, speeding for up to 25 steps",
        "ppo/half_cheetah.yaml",
        on("HalfCheetah-v5", 1_000_000) + limited(Speeding, 25),
        returns(50),
    ),
    "jobs": Case("Scheduling, by entities", "ppo/scheduling.yaml", [], over_the_optimum(10, 30)),
    "padded_jobs": Case(
        "Scheduling, by a padded MLP", "ppo/scheduling.yaml", PADDED, over_the_optimum(10)
    ),
    "attention": Case(
        "RepeatPreviousEasy, attention", "ppo/repeat_previous.yaml", [], returns(100)
    ),
    "gru": Case(
        "RepeatPreviousEasy, GRU",
        "ppo/repeat_previous.yaml",
        ["--model.network.memory=gru"],
        returns(100),
    ),
    "speaker": Case("Speaker and listener", "ppo/speaker_listener.yaml", [], returns(500)),
    "deaf": Case(
        "The same, with a speaker that talks at random",
        "ppo/speaker_listener.yaml",
        ["--model.env.agents.fixed={speaker_0: random}", "--model.total_steps=250_000"],
        returns(500),
    ),
    "tag": Case(
        "Tag, each team against random play", "ppo/simple_tag.yaml", [], leads_over_random, 2
    ),
}


def measure(case: Case, seed: int) -> Scores:
    config = load_config(["--config", case.config, *case.options, f"--seed_everything={seed}"])
    began, outcome = time.process_time(), train(config)
    cost = {"steps": outcome.total_steps, "minutes": (time.process_time() - began) / 60}
    play = functools.partial(evaluate, outcome.best_checkpoint, seed=FIRST_EPISODE, trust_code=True)
    return case.score(play) | cost


def row(name: str, seeds: Sequence[int] | None) -> list[str]:
    case = CASES[name]
    seeds = seeds or case.seeds
    runs = [kept(f"{name}-{seed}", functools.partial(measure, case, seed)) for seed in seeds]
    scores = (
        f"{key.replace('cost/', '').replace('mean_', '')}: "
        + ", ".join(format_return(run[key]) for run in runs)
        for key in runs[0]
        if key not in ("steps", "minutes")
    )
    minutes = statistics.mean(run["minutes"] for run in runs)
    return [
        case.title,
        f"`{case.config}`",
        f"{runs[0]['steps']:,}",
        "<br>".join(scores),
        f"{minutes:.1f}",
        str(case.configs_tried),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, help="others, to tune on")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(options.folder):
        header = ["Task", "Config", "Steps", "By seed", "CPU minutes", "Configs tried"]
        print_table(header, (row(name, options.seeds) for name in options.only))


if __name__ == "__main__":
    main()
