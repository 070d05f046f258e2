"""`evaluate`: a player, the environment that it is scored on, and the result."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.config import (
    TASK_BACKENDS,
    EnvConfig,
    PlayerConfig,
    beside_controller,
    env_settings,
)
from rl_lightning.envs.episode_metrics import SUCCESS_RATE
from rl_lightning.envs.make import kwargs_for_other_id
from rl_lightning.evaluation.config import (
    NAMED_PLAYERS,
    Baseline,
    EvaluationConfig,
    with_limits,
)
from rl_lightning.evaluation.constant import ROWS_TO_SEARCH
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.players import actor_of, as_players, player_name, with_names
from rl_lightning.evaluation.score import (
    WORST_TENTH,
    Interval,
    Margin,
    Score,
    Verdict,
    margins_over,
    verdict_of,
)
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.history import saved_group
from rl_lightning.settings.merge import names_an_env

_WORST_SEEDS = 5
_SUFFIXES = (".ckpt", ".pt", ".pth", ".zip", ".onnx", ".yaml")
_OF_TRAINING = ("training_wrappers", "randomize", "baselines", "every", "stop_at")
_HOW_TO_GIVE = (
    "give a kwarg with --env_kwargs '{NAME: VALUE}', or give the environment from Python, as in "
    "rl_lightning.evaluate(PATH, env=make_env)"
)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns, and what `evaluate --json` prints."""

    mean_return: float
    std_return: float
    episodes: int
    min_return: float
    max_return: float
    mean_length: float
    capped_episodes: int
    """How many episodes were cut before the environment ended them."""
    deterministic: bool
    seed: int
    env: str
    success_rate: float | None
    """None unless the environment reports `is_success`."""
    metrics: dict[str, float]
    """Everything that training logs under `eval/`, such as the means of `env.info_metrics`."""
    returns: list[float]
    """One for each episode, in the order of their seeds."""
    interval: Interval
    """The 95% interval of `mean_return`."""
    worst_seeds: list[int]
    """Of up to five episodes, from the lowest return up. None from a batch that has one seed."""
    worst_tenth: float
    """The mean return of the worst tenth of the episodes."""
    baselines: dict[str, Margin]
    """By name, how the player fared against each on the same episodes."""
    verdict: Verdict | None
    """`better` than every baseline, `worse` than one, or `unclear`. None without baselines."""
    max_episode_steps: int
    """Where episodes were cut, if the environment had not ended them."""
    opponents: list[str]
    """In a game between rivals, whom it was played against."""


class EnvChanges(NamedTuple):
    """Keys of the `env` group, and `controller`, to lay over those that a player has."""

    settings: dict[str, Any]


def assess(
    player: Policy | Baseline, env: EnvConfig, config: EvaluationConfig, seed: int = 0, **how: Any
) -> Evaluation:
    """Score a policy or any other player, then the baselines. `how` is for `Evaluator.run`."""
    seeds = range(seed, seed + config.episodes)
    searches = env.backend in TASK_BACKENDS and "constant" in (player, *(config.baselines or ()))
    with closing(Evaluator(env, config, rows=ROWS_TO_SEARCH if searches else 0)) as evaluator:
        evaluator.plays_alone = bool(how.get("render_mode"))
        if isinstance(player, Policy):
            if evaluator.info.stays_on_device and str(player.device) != evaluator.info.device:
                player = copy.deepcopy(player).to(evaluator.info.device)
            actor = evaluator.actor_for(player, sample=not config.deterministic)
        else:
            actor = actor_of(player, evaluator, metric=config.metric)
        others = {
            name: actor_of(each, evaluator, actor.actions, config.metric)
            for name, each in with_names(config.baselines or ()).items()
        }
        if evaluator.info.is_wide or how.get("render_mode"):  # each plays the whole batch
            scores = [
                evaluator.run(actor, seeds, **how),
                *(evaluator.run(x, seeds) for x in others.values()),
            ]
        else:
            scores = cast(list[Score], evaluator.run_each([actor, *others.values()], seeds, **how))
    score, played = scores[0], dict(zip(others, scores[1:], strict=True))
    margins = margins_over(score, played, config.metric)
    returns, metrics = score.returns, score.metrics
    worst = np.argsort(returns, kind="stable")[:_WORST_SEEDS]
    return Evaluation(
        mean_return=score.mean_return,
        std_return=metrics["std_return"],
        episodes=len(returns),
        min_return=float(returns.min()),
        max_return=float(returns.max()),
        mean_length=metrics["mean_length"],
        capped_episodes=score.capped,
        deterministic=config.deterministic,
        seed=seed,
        env=env.name,
        success_rate=metrics.get(SUCCESS_RATE),
        metrics=metrics,
        returns=returns.tolist(),
        interval=score.interval(),
        worst_seeds=[seeds[index] for index in worst] if evaluator.replays_seeds else [],
        worst_tenth=metrics[WORST_TENTH],
        baselines=margins,
        verdict=verdict_of(margins),
        max_episode_steps=score.cap,
        opponents=evaluator.opponents,
    )


def evaluate(
    policy_or_path: Policy | str | os.PathLike[str] | Callable[..., Any],
    env: Any = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    opponent: object = None,
    baselines: object = (),
    trust_code: bool = False,
) -> Evaluation:
    """Score a player on episodes that are seeded `seed`, `seed + 1` and so on.

    Args:
        policy_or_path: A checkpoint, a policy, an algorithm, a function from an observation to an
            action or its dotted path, `"random"`, or `"constant"` for the best fixed action.
        env: An id, a factory, an open environment, or the `env` group of settings. By default
            the one that the policy was trained on, whose wrappers also apply to another id.
        episodes: By default as many as in evaluations during training, or else 10.
        seed: Of the first episode.
        deterministic: Take the greedy action instead of sampling.
        env_kwargs: Replace these arguments of the environment.
        max_episode_steps: Cut episodes here.
        opponent: In a game: a checkpoint, `"random"` or a function, or a list of them.
        baselines: Other players, to compare it with on the same episodes.
        trust_code: Import any code that the checkpoint names.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise InputError(f"seed should be a whole number that is not negative, not {seed!r}")
    player, played, config = prepare(policy_or_path, env, env_kwargs, trust_code=trust_code)
    config = with_changes(
        config,
        episodes=episodes,
        deterministic=deterministic,
        max_episode_steps=max_episode_steps,
        baselines=as_players(baselines, sample=not deterministic, trust_code=trust_code),
    )
    played = against(played, opponent, sample=not deterministic, trust_code=trust_code)
    with left_open(env):
        return assess(player, played, config, int(seed))


def with_changes(config: EvaluationConfig, **changes: Any) -> EvaluationConfig:
    """Return the settings with these changes, of which None changes nothing."""
    return replace(config, **{key: value for key, value in changes.items() if value is not None})


def prepare(
    subject: Any, env: Any, env_kwargs: object = None, *, trust_code: bool = False
) -> tuple[Policy | Baseline, EnvConfig, EvaluationConfig]:
    """Return the player, where to play it and how, from the arguments of `evaluate`."""
    settings_given = {}
    controller = env.controller if isinstance(env, EnvConfig) else None
    if isinstance(env, EnvChanges):
        settings_given = dict(env.settings)
        controller = settings_given.pop("controller", None)
        env = settings_given.get("id") or settings_given.get("factory")
        env = import_object(env) if env and not settings_given.get("id") else env
    has_env = env is not None or names_an_env(settings_given)
    if not isinstance(env_kwargs, Mapping | None):
        raise SettingError("env_kwargs", f"should be a mapping, not {env_kwargs!r:.60}")
    kwargs = dict(env_kwargs or {})
    given = {"env": env_changes(env) | settings_given, "evaluation": {"env_kwargs": kwargs}}
    player, settings, file = read_player(subject, needs_file=not has_env, trust_code=trust_code)
    saved_env, evaluation = (
        {k: v for k, v in (settings.get(group) or {}).items() if k not in _OF_TRAINING}
        for group in ("env", "evaluation")
    )
    old_id = saved_env.get("id")
    if not (has_env or names_an_env(saved_env)):
        if file is None:
            who = "this policy" if isinstance(player, Policy) else player_name(player)
            raise InputError(f"{who} does not know its environment: pass env, or --env ID")
        fix = "so give one, or estimate its value from logs with --data"
        raise InputError(f"{file.name} was trained without an environment, {fix}")
    is_other_id = isinstance(env, str) and old_id is not None
    if has_env and not is_other_id:  # the kwargs were meant for another environment
        saved_env["kwargs"], evaluation["env_kwargs"] = {}, {}
    # A kwarg that evaluation replaces anyway need not be in the file.
    replaced = evaluation.get("env_kwargs", {}) | kwargs
    own = saved_env.get("kwargs", {})
    saved_env["kwargs"] = {key: None if key in replaced else own[key] for key in own}
    saved_env = {} if isinstance(env, EnvConfig | Mapping) else saved_env
    values = overlay({"env": saved_env, "evaluation": evaluation}, given, file, as_values=True)
    config = with_limits(
        saved_group(EvaluationConfig, values["evaluation"]), settings.get("limits")
    )
    played = saved_group(EnvConfig, values["env"])
    played = replace(played, kwargs=played.kwargs | config.env_kwargs)
    if is_other_id and played.backend in ("gymnasium", "vector"):
        kept = kwargs_for_other_id(played.kwargs, str(old_id), env)
        played = replace(played, kwargs=kept | settings_given.get("kwargs", {}) | kwargs)
        config = replace(config, env_kwargs=kwargs)
    if controller is None and isinstance(player, Policy):
        controller = player.actions.controller
    return player, beside_controller(played, controller), config


def _is_path(subject: object) -> bool:
    """Return whether a player is a checkpoint.

    Any file will do for a checkpoint, so only a dotted name that is none names a function.
    """
    if not isinstance(subject, str):
        return isinstance(subject, os.PathLike)
    is_dotted = "." in subject and all(part.isidentifier() for part in subject.split("."))
    is_name = subject in NAMED_PLAYERS or (is_dotted and not subject.endswith(_SUFFIXES))
    return not is_name or Path(subject).is_file()


def read_player(
    subject: Any, *, needs_file: bool, trust_code: bool
) -> tuple[Policy | Baseline, Mapping[str, Any], SettingsFile | None]:
    """Return the player, the settings that it was trained with as far as known, and their file."""
    path: Any
    if _is_path(subject):
        policy, path = load_policy(subject, trust_code=trust_code), subject
    elif isinstance(subject, Policy):
        policy, path = subject, getattr(subject, "loaded_from", None)
    elif isinstance(getattr(subject, "policy", None), Policy):
        live = {"env": env_settings(subject.env), "evaluation": vars(subject.evaluation)}
        return subject.policy, subject.settings | live, None
    elif isinstance(subject, str) or callable(subject):
        is_word = subject in NAMED_PLAYERS
        return cast(Baseline, subject) if is_word else PlayerConfig(function=subject), {}, None
    else:
        players = "a checkpoint's path, a policy, a function, random or constant"
        raise InputError(f"a player is {players}, not {subject!r:.60}")
    if path is None or not (needs_file or Path(path).exists()):
        return policy, {}, None
    file = SettingsFile(read_checkpoint(path), path, trust_code, _HOW_TO_GIVE)
    return policy, file.checkpoint["hyper_parameters"], file


def against(env: EnvConfig, opponents: object, *, sample: bool, trust_code: bool) -> EnvConfig:
    """Return the env with other opponents than the run's own, if any are given."""
    if opponents is None:
        return env
    players = as_players(opponents, sample=sample, trust_code=trust_code)
    return replace(env, agents=replace(env.agents, opponents=players))


def env_changes(env: object) -> dict[str, Any]:
    """Return the keys of the `env` group that this argument of `evaluate` sets."""
    if env is None:
        return {}
    if isinstance(env, EnvConfig | Mapping):
        return env_settings(env if isinstance(env, EnvConfig) else EnvConfig(**env))
    if isinstance(env, str):
        return {"id": env, "factory": None}
    whole = {"id": None, "backend": "gymnasium", "wrappers": (), "workers": 0}
    if _is_open(env):
        return whole | {"factory": _Lent(env), "max_open": 1}
    if callable(env):
        return whole | {"factory": env}
    raise InputError(f"env should be an id, a factory or an environment, not {env!r:.60}")


def _is_open(env: object) -> bool:
    return hasattr(env, "step") and not isinstance(env, type)


class _Lent:
    """A factory that always gives the caller's own environment."""

    def __init__(self, env: object) -> None:
        self._env, inner = env, getattr(env, "unwrapped", env)
        self.__name__ = getattr(getattr(inner, "spec", None), "id", None) or type(inner).__name__

    def __call__(self) -> object:
        return self._env


@contextmanager
def left_open(env: Any) -> Iterator[None]:
    """Keep an env that the caller opened from being closed in here."""
    if not _is_open(env):
        yield
        return
    env.close = lambda: None
    try:
        yield
    finally:
        del env.close
