"""From the user's settings to the entrants of a race, and how its budget is shared out."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_lightning.auto.portfolio import Candidate, portfolio
from rl_lightning.auto.survey import Survey, survey
from rl_lightning.core.atomic import replacing
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.config import EnvConfig
from rl_lightning.evaluation.players import function_of
from rl_lightning.evaluation.recording import record
from rl_lightning.runs.plan import make_plan
from rl_lightning.runs.training import resolve
from rl_lightning.settings.merge import merge
from rl_lightning.sweep.config_checks import check_trainer_for_sweep

_OF_THE_RACE = ("name", "cluster", "cluster_gpus")
_DESCRIBE_THE_TASK = ("env", "total_steps", "evaluation", "streams", "limits", "network")
_COPIES = 8
_SHARE_OF_FIRST_ROUND, _SHARE_OF_A_FINALIST = 0.3, 0.2
_MOST_ENTRANTS, _LEAST_ROUND = 5, 4_000
_EVALUATIONS, _SHARE_TO_EVALUATE, _SHARE_TO_DEMONSTRATE = 12, 0.01, 0.01
_EPOCH_STEPS, _EPOCHS_A_ROUND = 4_096, 8


@dataclass(frozen=True)
class Entrant:
    name: str
    why: str
    config: dict[str, Any]
    """A plain one, with the budget that it has if it wins."""
    cost: float


@dataclass(frozen=True)
class RacePlan:
    entrants: Sequence[Entrant]
    rounds: Sequence[int]
    """The env steps by which each round ends. Two go on from the first, and one from the last."""
    episodes: int
    """That score a round."""
    surveyed_steps: int
    notes: Sequence[str]


def with_env_as_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """From Python it may be a factory or an `EnvConfig`, to which no key could be added."""
    env = config["model"].get("init_args", {}).get("env")
    if env is None or isinstance(env, Mapping):
        return dict(config)
    return merge(
        config, {"model.env": vars(env) if isinstance(env, EnvConfig) else {"factory": env}}
    )


def of_entrants(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that are the race's own."""
    run = {key: x for key, x in config.get("run", {}).items() if key not in _OF_THE_RACE}
    return {**config, "run": run}


def described_task(config: Mapping[str, Any]) -> Algorithm:
    """PPO takes any environment, so one that is never trained checks and describes the task."""
    for key in filter(config.get, ("init_from", "freeze")):
        raise SettingError(key, "cannot be combined with auto.yaml, which chooses the network")
    given = config["model"].get("init_args", {})
    arguments = {key: given[key] for key in _DESCRIBE_THE_TASK if key in given}
    task = {**of_entrants(config), "model": {"class_path": "PPO", "init_args": arguments}}
    if isinstance(env := arguments.get("env"), dict) and "num_envs" not in env:
        most = env.get("max_open")
        task = merge(task, {"model.env.num_envs": 1 if most else _COPIES})
    check_trainer_for_sweep(resolve(task)["trainer"], "auto.yaml")
    return make_plan(task).algorithm


def _surveyed(task: Algorithm, folder: Path) -> Survey:
    """It is kept, so that a race which carries on has the same entrants."""
    if not (path := folder / "survey.json").is_file():
        seen = survey(task.env, task.evaluation, task.total_steps, task.policy.config.choose_from)
        with replacing(path) as file:
            file.write(json.dumps(dataclasses.asdict(seen)).encode())
    return Survey(**json.loads(path.read_bytes()))


def _demonstrate(task: Algorithm, episodes: int, length: int, path: Path) -> Path | None:
    """Record the first baseline that is a rule, if the environment allows."""
    players = task.evaluation.baselines or ()
    rules = [each for each in players if not isinstance(each, str) and each.function]
    if rules and not path.exists():
        with contextlib.suppress(InputError):  # a batch or a game
            record(
                function_of(rules[0]),
                task.env,
                episodes=episodes,
                max_episode_steps=length,
                output=path,
            )
    return path if path.exists() else None


def _room(budget: int, seen: Survey) -> int:
    """For how many entrants a first round is long enough to tell anything."""
    room = int(_SHARE_OF_FIRST_ROUND * budget / max(_LEAST_ROUND, 4 * seen.length))
    return min(max(room, 1), _MOST_ENTRANTS)


def _rounds(entrants: int, budget: int) -> list[int]:
    heats = [int(_SHARE_OF_FIRST_ROUND * budget / entrants)] * (entrants > 2)
    return heats + [int(_SHARE_OF_A_FINALIST * budget)] * (entrants > 1)


def _episodes_in(share: float, task: Algorithm, seen: Survey) -> int:
    return min(max(int(share * task.total_steps / seen.length), 3), 100)


def plan_race(config: Mapping[str, Any], task: Algorithm, folder: Path) -> RacePlan:
    seen = _surveyed(task, folder)
    shown = _episodes_in(_SHARE_TO_DEMONSTRATE, task, seen)
    can_show = _room(task.total_steps, seen) > 1 and shown * seen.length < task.total_steps / 20
    episodes = _demonstrate(task, shown, seen.length, folder / "baseline.npz") if can_show else None
    surveyed = seen.steps + shown * seen.length * bool(episodes)
    budget, notes = max(task.total_steps - surveyed, 1), list[str]()
    scored_on = _episodes_in(_SHARE_TO_EVALUATE, task, seen)

    def entrant(candidate: Candidate, steps: int, epoch_steps: int) -> Entrant:
        steps = max(int(steps / candidate.cost), 1)
        ours = {
            "model.env.num_envs": task.env.num_envs,
            "model.evaluation": {"every": math.ceil(steps / _EVALUATIONS), "episodes": scored_on},
            "model.runtime.epoch_steps": epoch_steps,
        }
        return Entrant(
            candidate.name, candidate.why, _under(config, candidate, steps, ours), candidate.cost
        )

    candidates = portfolio(task.env_info, seen, episodes)
    if task.settings["streams"]:  # they say what is to be learned from
        candidates = [each for each in candidates if "streams" not in each.settings]
    candidates = list(_that_fit([(x, entrant(x, budget, _EPOCH_STEPS)) for x in candidates], notes))
    candidates = candidates[: _room(budget, seen)]
    rounds = _rounds(len(candidates), budget)
    epoch_steps = min([_EPOCH_STEPS, *(steps // _EPOCHS_A_ROUND for steps in rounds)])
    # A loser pauses at the end of the epoch in which its round ends.
    losers = [*rounds[-1:], *rounds[:1] * (len(candidates) - 2)]
    spare = sum(_overrun(each, task, seen, budget) for each in candidates)
    left = max(budget - sum(losers) - len(losers) * epoch_steps - spare, budget // 2)
    entrants = [entrant(each, left, epoch_steps) for each in candidates]
    return RacePlan(entrants, rounds, 2 * scored_on, surveyed, notes)


def _overrun(candidate: Candidate, task: Algorithm, seen: Survey, budget: int) -> int:
    """A run ends with a whole iteration, and pairing plays an episode ahead in each copy."""
    steps = candidate.settings.get("replay.steps") or candidate.sized(budget)["rollout.steps"]
    ahead = seen.length * (candidate.cost > 1)
    return int(task.env_info.rows * (candidate.cost * steps + ahead))


def _under(
    given: Mapping[str, Any], candidate: Candidate, steps: int, ours: Mapping[str, Any]
) -> dict[str, Any]:
    """Whatever the user has set holds for every candidate."""
    arguments = dict(given["model"].get("init_args", {}))
    del arguments["total_steps"]
    theirs = {**given, "model": {"init_args": arguments}}
    own = merge(candidate.config(steps), ours)
    config = merge(own, theirs)
    added = own["model"]["init_args"]["env"].get("training_wrappers")
    if added and "training_wrappers" in arguments["env"]:
        return merge(config, {"model.env.training_wrappers+": added})
    return config


def _that_fit(pairs: Sequence[tuple[Candidate, Entrant]], notes: list[str]) -> Iterator[Candidate]:
    """A setting of the user's may rule some out. If it rules out all, that is the error."""
    errors = []
    for candidate, entrant in pairs:
        try:
            make_plan(entrant.config).algorithm.close()
        except InputError as error:
            errors.append(error)
            notes.append(f"{candidate.name} is left out: {error}")
        else:
            yield candidate
    if len(errors) == len(pairs):
        raise errors[0]
