"""One Gymnasium environment, checked and translated to arrays."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.envs.actions import Actions
from rl_lightning.envs.observations import MASK, Arrays, Field, is_finite
from rl_lightning.envs.state import env_state, set_env_state

MaskSource = Literal["info", "observation", "method"]

_OLD_GYM = "as in old Gym; port the environment to Gymnasium's API or wrap it with shimmy"


@dataclass(frozen=True)
class Layout:
    """What to read from an environment, and how to act in it."""

    fields: tuple[Field, ...]
    actions: Actions
    mask_source: MaskSource | None
    reward_size: int
    info_rewards: tuple[str, ...] = ()
    """Entries of `info` that follow the environment's own reward as further columns."""


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if any(f"unexpected keyword argument '{n}'" in str(error) for n in ("seed", "options")):
            raise InputError(f"reset() takes no seed or options, {_OLD_GYM}") from None
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"reset() returned no (observation, info) pair, {_OLD_GYM}")
    return result


def checked_step(env: gymnasium.Env, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        # A wrapper may be the first to unpack the result.
        if "expected 5, got 4" in str(error):
            raise InputError(
                f"step() returned four values, not five with terminated and truncated, {_OLD_GYM}"
            ) from None
        raise
    return observation, reward, bool(terminated), bool(truncated), info


class EnvAdapter:
    def __init__(self, env: gymnasium.Env, layout: Layout, name: str) -> None:
        self.env, self.layout, self.name = env, layout, name
        self._steps = self._episode_steps = 0

    def reset(self, seed: int | None = None) -> Arrays:
        self._episode_steps = 0
        return self._read(*checked_reset(self.env, seed), needs_action=True)

    def step(self, values: np.ndarray) -> tuple[Arrays, list[float], bool, bool]:
        """Take one row of `Actions.values`. Returns observation, rewards and both end flags."""
        self._steps += 1
        self._episode_steps += 1
        action = self.layout.actions.unpack(values)
        observation, reward, terminated, truncated, info = checked_step(self.env, action)
        rewards = [float(reward)] if isinstance(reward, float | int) else _floats(reward)
        if len(rewards) != self.layout.reward_size:
            raise self._fault(f"{len(rewards)} rewards instead of {self.layout.reward_size}")
        if not math.isfinite(sum(rewards)):
            raise self._fault("NaN or infinity in the reward")
        for key in self.layout.info_rewards:
            rewards.append(float(info.get(key, 0.0)))
            if not math.isfinite(rewards[-1]):
                raise self._fault(f"NaN or infinity in the reward info[{key!r}]")
        arrays = self._read(observation, info, needs_action=not terminated)
        return arrays, rewards, terminated, truncated

    def _read(self, observation: Any, info: dict[str, Any], needs_action: bool) -> Arrays:
        arrays = {}
        for field in self.layout.fields:
            array = arrays[field.key] = field.read(observation)
            if field.dtype == "float32" and not is_finite(array):
                raise self._fault(f"NaN or infinity in the observation, key {field.key!r},")
            if field.kind == "discrete" and not _in_range(array, field):
                raise self._fault(f"{array} for key {field.key!r}, which is outside its space,")
        if self.layout.mask_source is not None:
            actions = self.layout.actions
            arrays[MASK] = np.ones(actions.mask_size, bool)
            if needs_action:
                arrays[MASK] = actions.read_mask(self._mask(observation, info))
                if not actions.has_legal_action(arrays[MASK]):
                    raise self._fault("an action mask with no legal action")
        return arrays

    def _mask(self, observation: Any, info: dict[str, Any]) -> Any:
        if self.layout.mask_source == "method":
            return self.env.get_wrapper_attr("action_masks")()
        holder = info if self.layout.mask_source == "info" else observation
        if MASK not in holder:
            raise self._fault(f"no {MASK} in its {self.layout.mask_source}")
        return holder[MASK]

    def _fault(self, what: str) -> RunError:
        return RunError(
            f"{self.name} returned {what} at step {self._steps} "
            f"(step {self._episode_steps} of its episode)"
        )

    def snapshot(self) -> dict[str, Any]:
        return {"env": env_state(self.env), "steps": (self._steps, self._episode_steps)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        set_env_state(self.env, snapshot["env"])
        self._steps, self._episode_steps = snapshot["steps"]


def _floats(reward: Any) -> list[float]:
    return np.asarray(reward, np.float64).ravel().tolist()


def _in_range(array: np.ndarray, field: Field) -> bool:
    entries = zip(array.ravel().tolist(), field.starts, field.sizes, strict=True)
    return all(start <= value < start + size for value, start, size in entries)
