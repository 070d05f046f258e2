"""One Gymnasium environment, checked and translated to arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.envs.actions import Actions
from rl_lightning.envs.masks import MaskSource as MaskSource
from rl_lightning.envs.masks import raw_mask, refuse_late_mask
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.state import env_state, set_env_state
from rl_lightning.envs.values import UnfitValue, as_numbers

_SCALARS = (float, int, np.floating, np.integer)
_SIGNAL_EXIT_CODES = range(129, 160)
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
    refuses_masks: bool = False
    """Masks are wanted but the first reset had none, so one that turns up later is a fault."""

    def read_observation(
        self, observation: Any, info: Mapping[str, Any], env: Any = None, needs_action: bool = True
    ) -> Arrays:
        """Checked copies of the fields, and the mask. Raises `UnfitValue`."""
        arrays = {}
        for field in self.fields:
            arrays[field.key] = field.read(observation)
        if self.mask_source is None:
            if self.refuses_masks and MASK in info:
                refuse_late_mask(info)
            return arrays
        if needs_action:
            mask = self.actions.read_mask(raw_mask(env, self.mask_source, observation, info))
            if not self.actions.has_legal_action(mask):
                raise UnfitValue("an action mask with no legal action")
        else:
            mask = np.ones(self.actions.mask_size, bool)
        arrays[MASK] = mask
        return arrays

    def read_rewards(self, reward: Any, info: Mapping[str, Any]) -> list[float]:
        """One step's reward columns. Raises `UnfitValue`."""
        rewards = _floats(reward, self.reward_size, "the reward")
        for key in self.info_rewards:
            rewards += _floats(info.get(key, 0.0), 1, f"the reward info[{key!r}]")
        return rewards


def _floats(reward: Any, size: int, where: str) -> list[float]:
    if isinstance(reward, _SCALARS):
        rewards = [float(reward)]
    else:
        rewards = as_numbers(reward, where).astype(np.float64).ravel().tolist()
    if len(rewards) != size:
        raise UnfitValue(f"{len(rewards)} numbers instead of {size} in {where}")
    if not math.isfinite(sum(rewards)):
        raise UnfitValue(f"NaN or infinity in {where}")
    return rewards


def env_fault(name: str, what: str, step: int, episode_step: int | None = None) -> RunError:
    """The error for an environment that returned `what`."""
    in_episode = "" if episode_step is None else f" (step {episode_step} of its episode)"
    return RunError(f"{name} returned {what}{',' * (',' in what)} at step {step}{in_episode}")


def exit_fault(error: SystemExit, who: str = "the environment", where: str = "") -> BaseException:
    """What to raise instead. Left alone, `sys.exit(0)` would end the run as if it had finished."""
    if error.code in _SIGNAL_EXIT_CODES:  # our own handler, which may interrupt any code
        return error
    return RunError(f"{who} called sys.exit({error.code!r}) {where}".strip())


def _unfit_info(method: str, info: Any) -> UnfitValue:
    return UnfitValue(
        f"{info!r:.40} as the info of {method}(), which should be a dict, even if empty"
    )


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if any(f"unexpected keyword argument '{n}'" in str(error) for n in ("seed", "options")):
            raise InputError(f"reset() takes no seed or options, {_OLD_GYM}") from None
        raise
    except SystemExit as error:
        raise exit_fault(error, where="in reset()") from None
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and result[1] is None:
        raise _unfit_info("reset", None)
    if not (is_pair and isinstance(result[1], dict)):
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
    except SystemExit as error:
        raise exit_fault(error, where="in step()") from None
    if type(info) is not dict and not isinstance(info, Mapping):
        raise _unfit_info("step", info)
    try:
        return observation, reward, bool(terminated), bool(truncated), info
    except (ValueError, RuntimeError):
        raise UnfitValue("an array as terminated or truncated, where one flag belongs") from None


class EnvAdapter:
    def __init__(self, env: gymnasium.Env, layout: Layout, name: str) -> None:
        self.env, self.layout, self.name = env, layout, name
        self.info: dict[str, Any] = {}
        """Of the last step or reset."""
        self._steps = self._episode_steps = 0
        self._is_plain_reward = layout.reward_size == 1 and not layout.info_rewards

    def reset(self, seed: int | None = None) -> Arrays:
        self._episode_steps = 0
        try:
            observation, self.info = checked_reset(self.env, seed)
            return self.layout.read_observation(observation, self.info, self.env)
        except (UnfitValue, RunError, SystemExit) as error:
            raise self._located(error) from None

    def step(self, values: np.ndarray) -> tuple[Arrays, list[float], bool, bool]:
        """Take one row of `Actions.values`. Returns observation, rewards and both end flags."""
        self._steps += 1
        self._episode_steps += 1
        layout, env = self.layout, self.env
        try:
            action = layout.actions.unpack(values)
            observation, reward, terminated, truncated, info = checked_step(env, action)
            self.info = info
            if self._is_plain_reward and isinstance(reward, _SCALARS) and math.isfinite(reward):
                rewards = [float(reward)]
            else:
                rewards = layout.read_rewards(reward, info)
            arrays = layout.read_observation(observation, info, env, not terminated)
        except (UnfitValue, RunError, SystemExit) as error:
            raise self._located(error) from None
        return arrays, rewards, terminated, truncated

    def _located(self, error: BaseException) -> BaseException:
        if isinstance(error, UnfitValue):
            return env_fault(self.name, error.what, self._steps, self._episode_steps)
        if isinstance(error, SystemExit):
            return exit_fault(error, self.name, f"at step {self._steps}")
        return RunError(f"{self.name} stopped at step {self._steps}: {error}")

    def snapshot(self) -> dict[str, Any]:
        return {"env": env_state(self.env), "steps": (self._steps, self._episode_steps)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        set_env_state(self.env, snapshot["env"])
        self._steps, self._episode_steps = snapshot["steps"]
