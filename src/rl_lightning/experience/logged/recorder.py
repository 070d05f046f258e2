"""Playing a policy, or any function of an observation, into a dataset."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.sources.choice import first_copy
from rl_lightning.envs.sources.single import SingleSource
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.preparation import env_changes, left_open, prepare
from rl_lightning.experience.logged.playing import EpisodePlayer
from rl_lightning.experience.logged.writing import Episode, destination_for
from rl_lightning.networks.policy import Policy

_CAP_WITHOUT_TIME_LIMIT = 10_000


@dataclass(frozen=True)
class Recording:
    """What `record` returns."""

    source: str
    """The value for `data.source`."""
    episodes: int
    steps: int
    mean_return: float


def record(
    policy: Policy[Any] | str | os.PathLike[str] | Callable[[Any], Any],
    env: Any = None,
    *,
    episodes: int,
    output: str | os.PathLike[str] | None = None,
    seed: int = 0,
    deterministic: bool = True,
    epsilon: float = 0.0,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    trust_code: bool = False,
    on_episode: Callable[[], object] | None = None,
) -> Recording:
    """Write episodes that are seeded `seed`, `seed + 1` and so on. Nothing is overwritten.

    Args:
        policy: A checkpoint, a policy, or a function from an observation to an action. If the
            function has a `reset` method, that is called before each episode.
        env: As for `evaluate`. By default the one that the policy was trained on.
        episodes: How many.
        output: An `.npz` file, a Minari id such as `cartpole/expert-v0`, or a folder for a Minari
            dataset. By default a new id, named after the environment.
        seed: Of the first episode.
        deterministic: Take a trained policy's greedy action instead of sampling.
        epsilon: The chance of a uniformly random legal action at each step.
        env_kwargs: Replace these arguments of the environment.
        max_episode_steps: Cut episodes here.
        trust_code: Import any code that the checkpoint names.
        on_episode: Called after each episode, as for a progress bar.
    """
    if not 0 <= epsilon <= 1:
        raise SettingError("epsilon", f"should be from 0 to 1, not {epsilon}")
    if seed < 0:
        raise SettingError("seed", f"should not be negative, not {seed}")
    actor, config, evaluation = _prepared(policy, env, env_kwargs, trust_code)
    limits = EvaluationConfig(
        episodes=episodes, max_episode_steps=max_episode_steps or evaluation.max_episode_steps
    )
    destination = destination_for(output, config.name)
    config = replace(config, kwargs=config.kwargs | evaluation.env_kwargs)
    with left_open(env), globals_preserved(), first_copy(config) as (source, opened):
        if not isinstance(source, SingleSource):
            raise InputError(
                f"record plays one gymnasium.Env, which {config.name} is not; "
                "give it a single env with the same spaces as env, or --env ID"
            )
        player = EpisodePlayer(actor, opened, source.describe(opened), deterministic, epsilon)
        cap = limits.max_episode_steps or player.info.max_episode_steps or _CAP_WITHOUT_TIME_LIMIT
        totals: list[tuple[float, int]] = []

        def played() -> Iterator[Episode]:
            for number in range(seed, seed + limits.episodes):
                episode = player.play(number, cap)
                totals.append((float(episode.rewards.sum()), len(episode.rewards)))
                yield episode
                if on_episode is not None:
                    on_episode()

        destination.write(played(), opened)
    returns, lengths = zip(*totals, strict=True)
    return Recording(destination.source, len(totals), sum(lengths), float(np.mean(returns)))


def _prepared(
    subject: Any, env: Any, env_kwargs: Any, trust_code: bool
) -> tuple[Any, EnvConfig, EvaluationConfig]:
    is_trained = isinstance(getattr(subject, "policy", subject), Policy)
    if is_trained or not callable(subject):
        return prepare(subject, env, env_kwargs, trust_code=trust_code)
    if env is None:
        raise InputError("a function does not know its environment: pass env")
    return subject, EnvConfig(**env_changes(env)), EvaluationConfig(env_kwargs=env_kwargs or {})
