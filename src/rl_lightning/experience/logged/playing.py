"""One episode of one Gymnasium environment, kept as the environment and the policy gave it."""

import copy
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import seed_globals
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.adapter import checked_reset, checked_step, env_fault
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.observations import MASK
from rl_lightning.envs.values import UnfitValue, as_numbers
from rl_lightning.experience.logged.writing import Episode
from rl_lightning.networks.policy import Policy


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

    def play(self, seed: int, cap: int) -> Episode:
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
        return Episode(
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
