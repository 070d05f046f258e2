"""`evaluate`: a trained policy, the environment that it is scored on, and the result."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, fields_of
from rl_lightning.envs.config import EnvConfig, PlayerConfig
from rl_lightning.envs.episode_metrics import SUCCESS_RATE
from rl_lightning.envs.make import kwargs_for_other_id
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Score, score_policy
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.history import saved_group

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


def summarize(score: Score, env: EnvConfig, config: EvaluationConfig, seed: int) -> Evaluation:
    metrics = score.metrics
    return Evaluation(
        mean_return=score.mean_return,
        std_return=score.std_return,
        episodes=len(score.returns),
        min_return=float(score.returns.min()),
        max_return=float(score.returns.max()),
        mean_length=float(score.lengths.mean()),
        capped_episodes=score.capped,
        deterministic=config.deterministic,
        seed=seed,
        env=env.name,
        success_rate=metrics.get(SUCCESS_RATE),
        metrics=metrics,
    )


def evaluate(
    policy_or_path: Policy[Any] | str | os.PathLike[str],
    env: Any = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    opponent: Any = None,
    trust_code: bool = False,
) -> Evaluation:
    """Score a policy on episodes that are seeded `seed`, `seed + 1` and so on.

    Args:
        policy_or_path: A checkpoint, a policy, or an algorithm.
        env: An id, a factory, an open environment, or the `env` group of settings. By default
            the one that the policy was trained on, whose wrappers also apply to another id.
        episodes: By default as many as in evaluations during training, or else 10.
        seed: Of the first episode.
        deterministic: Take the greedy action instead of sampling.
        env_kwargs: Replace these arguments of the environment.
        max_episode_steps: Cut episodes here.
        opponent: In a game: a checkpoint, `"random"` or a function, or a list of them.
        trust_code: Import any code that the checkpoint names.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise InputError(f"seed should be a whole number that is not negative, not {seed!r}")
    policy, played, config = prepare(policy_or_path, env, env_kwargs, trust_code=trust_code)
    config = with_changes(
        config, episodes=episodes, deterministic=deterministic, max_episode_steps=max_episode_steps
    )
    played = against(played, opponent, sample=not deterministic, trust_code=trust_code)
    with left_open(env):
        score = score_policy(policy, played, config, seed=seed)
    return summarize(score, played, config, int(seed))


def with_changes(config: EvaluationConfig, **changes: Any) -> EvaluationConfig:
    """None changes nothing."""
    return replace(config, **{key: value for key, value in changes.items() if value is not None})


def prepare(
    subject: Any, env: Any, env_kwargs: Any = None, *, trust_code: bool = False
) -> tuple[Policy[Any], EnvConfig, EvaluationConfig]:
    """The policy, where to play it and how, from the arguments of `evaluate`."""
    if not isinstance(env_kwargs, Mapping | None):
        raise SettingError("env_kwargs", f"should be a mapping, not {env_kwargs!r:.60}")
    kwargs = dict(env_kwargs or {})
    given = {"env": env_changes(env), "evaluation": {"env_kwargs": kwargs}}
    policy, settings, file = _trained(subject, needs_file=env is None, trust_code=trust_code)
    saved_env, evaluation = (dict(settings.get(key) or {}) for key in ("env", "evaluation"))
    old_id = saved_env.get("id")
    if env is None and not (old_id or saved_env.get("factory")):
        if file is None:
            raise InputError("this policy does not know its environment: pass env")
        raise InputError(f"{file.name} was trained without an environment, so give one")
    is_other_id = isinstance(env, str) and old_id is not None
    if env is not None and not is_other_id:  # the kwargs were meant for another environment
        saved_env["kwargs"], evaluation["env_kwargs"] = {}, {}
    # A kwarg that evaluation replaces anyway need not be in the file.
    replaced = evaluation.get("env_kwargs", {}) | kwargs
    own = saved_env.get("kwargs", {})
    saved_env["kwargs"] = {key: None if key in replaced else own[key] for key in own}
    saved_env = {} if isinstance(env, EnvConfig | Mapping) else saved_env
    values = overlay({"env": saved_env, "evaluation": evaluation}, given, file, as_values=True)
    config = saved_group(EvaluationConfig, values["evaluation"])
    played = saved_group(EnvConfig, values["env"])
    played = replace(played, kwargs=played.kwargs | config.env_kwargs)
    if is_other_id and played.backend != "envpool":
        played = replace(played, kwargs=kwargs_for_other_id(played.kwargs, str(old_id), env))
        config = replace(config, env_kwargs=kwargs)
    return policy, played, config


def _trained(
    subject: Any, *, needs_file: bool, trust_code: bool
) -> tuple[Policy[Any], Mapping[str, Any], SettingsFile | None]:
    """The policy, the settings that it was trained with as far as known, and their file."""
    path: Any
    if isinstance(subject, str | os.PathLike):
        policy, path = load_policy(subject, trust_code=trust_code), subject
    elif isinstance(subject, Policy):
        policy, path = subject, getattr(subject, "loaded_from", None)
    elif isinstance(getattr(subject, "policy", None), Policy):
        env = {key: getattr(subject.env, key) for key in fields_of(EnvConfig)}
        return subject.policy, {"env": env, "evaluation": vars(subject.evaluation)}, None
    else:
        raise InputError(f"evaluate takes a policy or a checkpoint's path, not {subject!r:.60}")
    if path is None or not (needs_file or Path(path).exists()):
        return policy, {}, None
    file = SettingsFile(read_checkpoint(path), path, trust_code, _HOW_TO_GIVE)
    return policy, file.checkpoint["hyper_parameters"], file


def against(env: EnvConfig, opponents: Any, *, sample: bool, trust_code: bool) -> EnvConfig:
    """With other opponents than those of the run's evaluations, if any are given."""
    if opponents is None:
        return env
    players = []
    for opponent in opponents if isinstance(opponents, list | tuple) else [opponents]:
        player = PlayerConfig.from_shorthand(opponent)
        if isinstance(player, Mapping) and "checkpoint" in player:
            player = {"sample": sample, "trust_code": trust_code} | dict(player)
        players.append(player)
    return replace(env, agents=replace(env.agents, opponents=tuple(players)))


def env_changes(env: Any) -> dict[str, Any]:
    """The keys of the `env` group that this argument of `evaluate` sets."""
    if env is None:
        return {}
    if isinstance(env, EnvConfig | Mapping):
        return dict(vars(env if isinstance(env, EnvConfig) else EnvConfig(**env)))
    if isinstance(env, str):
        return {"id": env, "factory": None}
    whole = {"id": None, "backend": "gymnasium", "wrappers": (), "workers": 0}
    if _is_open(env):
        return whole | {"factory": _Lent(env), "max_open": 1}
    if callable(env):
        return whole | {"factory": env}
    raise InputError(f"env should be an id, a factory or an environment, not {env!r:.60}")


def _is_open(env: Any) -> bool:
    return hasattr(env, "step") and not isinstance(env, type)


class _Lent:
    """A factory that always gives the caller's own environment."""

    def __init__(self, env: Any) -> None:
        self._env, inner = env, getattr(env, "unwrapped", env)
        self.__name__ = getattr(getattr(inner, "spec", None), "id", None) or type(inner).__name__

    def __call__(self) -> Any:
        return self._env


@contextmanager
def left_open(env: Any) -> Iterator[None]:
    if not _is_open(env):
        yield
        return
    env.close = lambda: None
    try:
        yield
    finally:
        del env.close
