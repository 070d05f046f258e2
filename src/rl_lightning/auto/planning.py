"""Turns the user's settings into candidates for successive halving, and shares out the budget."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Timer

from rl_lightning.auto.portfolio import Recipe, portfolio
from rl_lightning.auto.probe import Probe, probe
from rl_lightning.core.atomic import write_file
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.evaluation.players import function_of
from rl_lightning.evaluation.recording import record
from rl_lightning.runs.plan import make_plan
from rl_lightning.runs.training import resolve
from rl_lightning.settings.merge import merge
from rl_lightning.sweep.config_checks import check_trainer_for_sweep

_OF_THE_PARENT = ("name", "cluster", "cluster_gpus")
_DESCRIBE_THE_TASK = (
    "env",
    "total_steps",
    "evaluation",
    "streams",
    "limits",
    "network",
    "controller",
)
_COPIES = 8
_SHARE_OF_FIRST_ROUND, _SHARE_OF_A_FINALIST = 0.3, 0.2
_MOST_CANDIDATES, _LEAST_ROUND, _SHARE_TO_SPARE = 5, 4_000, 0.1
_EVALUATIONS, _SHARE_TO_EVALUATE, _SHARE_TO_DEMONSTRATE = 12, 0.01, 0.01
_EPOCH_STEPS, _EPOCHS_A_ROUND = 4_096, 8
_EPOCHS_IN_A_TIME_LIMIT, _EVERY_IN_A_TIME_LIMIT = 50, 10_000
_SHARE_TO_SCORE = 0.4  # of `evaluation.max_share`


@dataclass(frozen=True)
class Candidate:
    """One config that `auto.yaml` tries, and the reason for it."""

    name: str
    why: str
    config: dict[str, Any]
    """A plain one, with the budget that it has if it wins."""
    cost: float


@dataclass(frozen=True)
class HalvingPlan:
    """The candidates of successive halving, and the budget of each round."""

    candidates: Sequence[Candidate]
    rounds: Sequence[int]
    """The env steps by which each round ends. Two go on from the first, and one from the last."""
    episodes: int
    """That score a round."""
    probed_steps: int
    notes: Sequence[str]
    metric: str
    """That ranks the candidates."""
    untried: str
    """In words, what a larger budget would add; empty if nothing."""


def of_candidates(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config without the settings that only the parent run has."""
    run = {key: x for key, x in config.get("run", {}).items() if key not in _OF_THE_PARENT}
    return {**config, "run": run}


def described_task(config: Mapping[str, Any]) -> Algorithm:
    """Build a PPO that is never trained, to check and describe the task, as PPO takes any env."""
    for key in ("init_from", "freeze"):
        if config.get(key):
            raise SettingError(key, "cannot be combined with auto.yaml, which chooses the network")
    given = config["model"].get("init_args", {})
    arguments = {key: given[key] for key in _DESCRIBE_THE_TASK if key in given}
    task = {**of_candidates(config), "model": {"class_path": "PPO", "init_args": arguments}}
    if isinstance(env := arguments.get("env"), dict) and "num_envs" not in env:
        most = env.get("max_open") or env.get("step_seconds")
        task = merge(task, {"model.env.num_envs": 1 if most else _COPIES})
    check_trainer_for_sweep(trainer := resolve(task)["trainer"], "auto.yaml")
    for key in ("max_epochs", "max_steps"):
        if trainer.get(key) not in (None, -1):
            problem = (
                "differs between auto.yaml's candidates; use model.total_steps or trainer.max_time"
            )
            raise SettingError(f"trainer.{key}", problem)
    if isinstance(env, dict) and env.get("duration") and "gamma" not in given:
        problem = "is required with env.duration, as auto.yaml chooses a discount by the step"
        raise SettingError("model.gamma", problem)
    algorithm = make_plan(task).algorithm
    algorithm.close()
    return algorithm


def seconds_allowed(config: Mapping[str, Any]) -> float:
    """Return `trainer.max_time` in seconds, or infinity."""
    limit = config.get("trainer", {}).get("max_time")
    return math.inf if limit is None else Timer(limit).time_remaining() or 0.0


def _probed(task: Algorithm, folder: Path, seconds: float) -> Probe:
    """Probe the env, or read the saved probe, so that a resumed search has the same candidates."""
    if not (path := folder / "survey.json").is_file():
        choose_from = task.policy.config.choose_from
        seen = probe(task.env, task.evaluation, task.total_steps, choose_from, seconds)
        write_file(path, json.dumps(dataclasses.asdict(seen)))
    return Probe(**json.loads(path.read_bytes()))


def _demonstrate(task: Algorithm, episodes: int, length: int, path: Path) -> Path | None:
    """Record the first baseline that is a rule, if the environment allows."""
    players = task.evaluation.baselines or ()
    rules = [each for each in players if not isinstance(each, str) and each.function]
    if rules and not (path.exists() or task.env.controller):
        with contextlib.suppress(InputError):  # a batch or a game
            record(
                function_of(rules[0]),
                task.env,
                episodes=episodes,
                max_episode_steps=length,
                output=path,
            )
    return path if path.exists() else None


def _capacity(budget: int, seen: Probe) -> int:
    """Return how many candidates can have a first round that is long enough to tell anything."""
    return min(max(int(budget / _budget_for_each(seen)), 1), _MOST_CANDIDATES)


def _budget_for_each(seen: Probe) -> float:
    return max(_LEAST_ROUND, 4 * seen.length) / _SHARE_OF_FIRST_ROUND


def _rounds(candidates: int, budget: int) -> list[int]:
    first = [int(_SHARE_OF_FIRST_ROUND * budget / candidates)] if candidates > 2 else []
    return first + ([int(_SHARE_OF_A_FINALIST * budget)] if candidates > 1 else [])


def _episodes_in(share: float, steps: int, seen: Probe) -> int:
    return min(max(int(share * steps / seen.length), 3), 100)


def _scorings(candidates: int) -> int:
    return (candidates if candidates > 2 else 0) + (2 if candidates > 1 else 0)


def _untried(recipes: Sequence[Recipe], tried: int, seen: Probe) -> str:
    if not (others := [each.name for each in recipes[tried:_MOST_CANDIDATES]]):
        return ""
    steps = (tried + len(others)) * _budget_for_each(seen) / (1 - _SHARE_TO_SPARE)
    return f"{', '.join(others)}; a new run tries them from about {round(steps, -3):,.0f} steps"


def plan_halving(config: Mapping[str, Any], task: Algorithm, folder: Path) -> HalvingPlan:
    """Probe the env, choose the candidates, and share out the budget."""
    seconds = seconds_allowed(config)
    seen = _probed(task, folder, seconds)
    is_timed = math.isfinite(seconds)
    reach = int(min(task.total_steps, seconds / max(seen.seconds, 1e-9)))
    shown = _episodes_in(_SHARE_TO_DEMONSTRATE, reach, seen)
    can_show = _capacity(reach, seen) > 1 and shown * seen.length < reach / 20
    episodes = _demonstrate(task, shown, seen.length, folder / "baseline.npz") if can_show else None
    probed = seen.steps + (shown * seen.length if episodes else 0)
    budget, notes = max(task.total_steps - probed, 1), list[str]()
    scored_on = _episodes_in(_SHARE_TO_EVALUATE, reach, seen)
    metric = task.evaluation.metric
    if seen.cost_of_lasting and "model.init_args.evaluation.metric" not in flatten(config):
        metric = "mean_length"
        notes.append(
            "It pays to fail early, so policies rank by how long they last, then by return"
        )

    def candidate(recipe: Recipe, steps: int, epoch_steps: int, **fixed: float) -> Candidate:
        steps = max(int(steps / recipe.cost), 1)
        every = math.ceil(min(steps, reach) / _EVALUATIONS)
        every = min(every, _EVERY_IN_A_TIME_LIMIT) if is_timed else every
        ours = {
            "model.env.num_envs": task.env.num_envs,
            "model.evaluation": {"every": max(every, 1), "episodes": scored_on, "metric": metric},
            "model.runtime.epoch_steps": max(epoch_steps, 1),
        }
        whole = _under(config, recipe, steps, ours)
        whole = merge(whole, {"model.evaluation": fixed})
        return Candidate(recipe.name, recipe.why, whole, recipe.cost)

    recipes = portfolio(task.env_info, seen, episodes)
    if task.settings["streams"]:  # they say what is to be learned from
        recipes = [each for each in recipes if "streams" not in each.settings]
    suitable = list(_that_fit([(x, candidate(x, budget, _EPOCH_STEPS)) for x in recipes], notes))
    count = min(_capacity(min(budget, reach), seen), len(suitable))
    share = task.evaluation.max_share
    to_score, fixed = 2 * scored_on, {}
    if share is not None:  # the rounds' scores come out of it too
        affordable = int(_SHARE_TO_SCORE * share * task.total_steps / seen.length)
        while _scorings(count) > affordable:
            count -= 1
        to_score = max(min(to_score, affordable // max(_scorings(count), 1)), 1)
        fixed = {"max_share": share - _scorings(count) * to_score * seen.length / task.total_steps}
    recipes = suitable[:count]
    rounds = _rounds(count, min(budget, reach))
    epoch_steps = min([_EPOCH_STEPS, *(steps // _EPOCHS_A_ROUND for steps in rounds)])
    epoch_steps = min(epoch_steps, reach // _EPOCHS_IN_A_TIME_LIMIT) if is_timed else epoch_steps
    # A loser pauses at the end of the epoch in which its round ends.
    losers = [*rounds[-1:], *rounds[:1] * (len(recipes) - 2)]
    spare = sum(_overrun(each, task, seen, budget) for each in recipes)
    left = max(budget - sum(losers) - len(losers) * epoch_steps - spare, budget // 2)
    candidates = [candidate(each, left, epoch_steps, **fixed) for each in recipes]
    untried = _untried(suitable, count, seen) if count == _capacity(budget, seen) else ""
    return HalvingPlan(candidates, rounds, to_score, probed, notes, metric, untried)


def _overrun(recipe: Recipe, task: Algorithm, seen: Probe, budget: int) -> int:
    """Return the steps past a budget: a last iteration, and with pairing an episode a copy."""
    settings = recipe.config(budget)["model"]["init_args"]
    steps = (settings.get("replay") or settings["rollout"])["steps"]
    ahead = seen.length if recipe.cost > 1 else 0
    return int(task.env_info.rows * (recipe.cost * steps + ahead))


def _under(
    given: Mapping[str, Any], recipe: Recipe, steps: int, ours: Mapping[str, Any]
) -> dict[str, Any]:
    """Put a recipe under the user's settings, which hold for every candidate."""
    arguments = dict(given["model"].get("init_args", {}))
    del arguments["total_steps"]
    trainer = {key: x for key, x in given.get("trainer", {}).items() if key != "max_time"}
    theirs = {**given, "model": {"init_args": arguments}, "trainer": trainer}
    own = merge(recipe.config(steps), ours)
    config = merge(own, theirs)
    added = own["model"]["init_args"]["env"].get("training_wrappers")
    if added and "training_wrappers" in arguments["env"]:
        return merge(config, {"model.env.training_wrappers+": added})
    return config


def _that_fit(pairs: Sequence[tuple[Recipe, Candidate]], notes: list[str]) -> Iterator[Recipe]:
    """Yield the recipes that the user's settings allow. If none is left, raise the first error."""
    errors = []
    for recipe, candidate in pairs:
        try:
            make_plan(candidate.config).algorithm.close()
        except InputError as error:
            errors.append(error)
            notes.append(f"{candidate.name} is left out: {error}")
        else:
            yield recipe
    if len(errors) == len(pairs):
        raise errors[0]
