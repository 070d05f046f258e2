"""Playing a policy, or any function of an observation, into a dataset."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.faults import env_fault
from rl_lightning.envs.single.adapter import checked_reset, checked_step
from rl_lightning.envs.single.source import SingleSource
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.standalone import env_changes, left_open, prepare
from rl_lightning.experience.logged.writing import RecordedEpisode, destination_for
from rl_lightning.experience.sources import first_copy
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.values import UnfitValue, as_numbers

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

        def played() -> Iterator[RecordedEpisode]:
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


class EpisodePlayer:
    def __init__(
        self, actor: Any, env: gymnasium.Env, info: EnvInfo, deterministic: bool, epsilon: float
    ) -> None:
        if isinstance(actor, Policy):
            info.check_fits(actor.fields, actor.actions, "the policy", exactly=False)
        elif not deterministic:
            raise SettingError("deterministic", "is for a trained policy; epsilon suits a function")
        self._actor, self._env, self.info = actor, env, info
        self._deterministic, self._epsilon = deterministic, epsilon
        self._layout = info.layout(info.fields, info.actions)

    def _act(self, observation: Any, mask: np.ndarray | None, rng: np.random.Generator) -> Any:
        if isinstance(self._actor, Policy):  # also at a random step, to keep its memory
            takes_mask = all(field.key != MASK for field in self._actor.fields)
            action = self._actor.act(observation, self._deterministic, mask if takes_mask else None)
        else:
            action = self._actor(copy.deepcopy(observation))
        if rng.random() >= self._epsilon:
            return action
        actions = self.info.actions
        if mask is None:
            return self._env.action_space.sample()
        raw = rng.uniform(-1, 1, actions.width)
        for column, legal in enumerate(np.split(mask, np.cumsum(actions.sizes)[:-1])):
            raw[column] = rng.choice(np.flatnonzero(legal))
        return actions.unpack(actions.values(raw[None])[0])

    def play(self, seed: int, cap: int) -> RecordedEpisode:
        env, rng = self._env, np.random.default_rng([seed, 1])
        seed_globals(seed % 2**32)
        env.action_space.seed(int(rng.integers(2**31)))
        getattr(self._actor, "reset", lambda: None)()
        actions: list[Any] = []
        observations, masks, rewards = [], [], []
        terminated = truncated = False
        try:
            observation, info = checked_reset(env, seed)
            while True:
                arrays = self._layout.read_observation(observation, info, env, not terminated)
                observations.append(copy.deepcopy(observation))
                masks.append(arrays[MASK] if self.info.mask_source else None)
                if terminated or truncated or len(actions) == cap:
                    break
                action = self._act(observation, masks[-1], rng)
                actions.append(_in_space(action, env.action_space, seed, len(actions)))
                step = checked_step(env, copy.deepcopy(actions[-1]))
                observation, reward, terminated, truncated, info = step
                rewards.append(sum(self._layout.read_rewards(reward, info)))
        except UnfitValue as error:
            raise env_fault(f"episode {seed}: the env", error.what, len(actions)) from None
        return RecordedEpisode(
            seed,
            _stacked(env.observation_space, observations),
            _stacked(env.action_space, actions),
            np.array(rewards),
            terminated,
            truncated or not terminated,
            np.array(masks) if self.info.mask_source else None,
        )


def _stacked(space: gymnasium.Space[Any], items: list[Any]) -> Any:
    out: Any = create_empty_array(space, len(items), np.empty)
    return concatenate(space, items, out)


def _cast(action: Any, space: Any) -> Any:
    """As a controller may be written: a float for an array of one, a bool for a choice."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _cast(action[key], each) for key, each in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_cast(*pair) for pair in zip(action, space, strict=True))
    given = as_numbers(action, "the action").reshape(space.shape)
    if space.dtype.kind != "f" and (given % 1 != 0).any():
        raise ValueError
    return int(given) if isinstance(space, gymnasium.spaces.Discrete) else given.astype(space.dtype)


def _in_space(action: Any, space: gymnasium.Space[Any], seed: int, step: int) -> Any:
    with suppress(ValueError, TypeError, LookupError):
        if (cast := _cast(action, space)) in space:
            return cast
    raise InputError(
        f"at step {step} of the episode with seed {seed}, the policy gave {action!r:.80}, "
        f"which is outside the action space, {space!s:.200}"
    )
