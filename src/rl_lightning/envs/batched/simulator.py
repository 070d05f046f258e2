"""A library's batch behind one convention. Its arrays or tensors pass through uncopied."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_lightning.core.errors import InputError
from rl_lightning.core.trees import map_leaves
from rl_lightning.envs.batched import libraries
from rl_lightning.envs.batched.libraries import (
    is_pool,
    jax_as_tensors,
    tensors_as_jax,
    with_seed,
)
from rl_lightning.envs.batched.vec_env import Proxy, VecEnvBatch
from rl_lightning.envs.episode_metrics import find_entry
from rl_lightning.envs.make import exit_fault, layers
from rl_lightning.envs.reuse import put_back
from rl_lightning.envs.source import SEED_LIMIT
from rl_lightning.spaces.values import Array, UnfitValue

_NEEDED = ("num_envs", "single_observation_space", "single_action_space")
_FINAL_OBSERVATION = ("final_obs", "final_observation")
_COUNTERS = ("common_step_counter", "_sim_step_counter")
_CLOCKS = "episode_length_buf"
_TIME_LIMIT = ("truncation", "time_outs")


def is_batch(made: object) -> bool:
    """Return whether it steps many envs at once. Isaac Lab's does, though it is no `VectorEnv`."""
    *wrappers, inner = layers(made)
    if isinstance(made, VectorEnv) or VecEnvBatch.accepts(made):
        return True
    # A wrapper, such as ManiSkill's CPUGymWrapper, may take the axis off a batch of one.
    if getattr(inner, "num_envs", None) == 1 and hasattr(inner, _NEEDED[1]):
        single = inner.single_observation_space
        batched = getattr(inner, "observation_space", None)
        if batched not in (None, single) and any(x.observation_space == single for x in wrappers):
            return False
    is_marked = getattr(inner, "is_vector_env", False) is True
    return is_marked or all(hasattr(inner, name) for name in _NEEDED[:2])


class SimulatorStep(NamedTuple):
    """What a simulator's `step` returned, unchecked."""

    observations: Any
    rewards: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]

    @property
    def final_observations(self) -> Any:
        """The last observations of the envs that were reset within the step, if it gave any."""
        return next((self.info[key] for key in _FINAL_OBSERVATION if key in self.info), None)

    @property
    def final_info(self) -> Mapping[str, Any]:
        """The info that the ended envs gave before they were reset."""
        final = self.info.get("final_info")
        return final if isinstance(final, Mapping) else self.info


def is_per_env(entry: object) -> bool:
    """Return whether it has an object for each env, instead of being a batch."""
    return isinstance(entry, list) or (isinstance(entry, np.ndarray) and entry.dtype == object)


def info_entry(info: Mapping[str, Any], key: str) -> tuple[Any, Any]:
    """Return the entry, and Gymnasium's flags for the envs that gave it. Either may be None."""
    if key in info or "." not in key:
        return info.get(key), info.get(f"_{key}")
    outer, _, name = key.rpartition(".")
    return find_entry(info, key), find_entry(info, f"{outer}._{name}")


class Simulator:
    """A library's batch behind one convention for resetting, stepping and drawing."""

    def __init__(self, env: Any) -> None:
        self.env = env
        if missing := [name for name in _NEEDED if self.holder_of(name) is None]:
            raise InputError(
                f"a batch should have {', '.join(_NEEDED)}, as a gymnasium.vector.VectorEnv does; "
                f"{type(env).__name__} has no {' or '.join(missing)}"
            )
        size, self.observation_space, self.action_space = (
            libraries.as_gymnasium_space(self.attribute(name)) for name in _NEEDED
        )
        self.size = int(size)
        self.declared_mode = _declared_mode(env)
        self.device: Any = None
        """Of its tensors, or None for arrays. Known after a reset."""
        self._takes_jax = False
        self._takes_column = self._takes_choices_as_column()
        self.starts_whole = self.attribute("starts_whole") is not False
        """Whether the first episode after a reset is a whole one, as far as is known."""
        self.has_finite_horizon = libraries.has_finite_horizon(env)
        self._first_counters = self.counters()

    def _takes_choices_as_column(self) -> bool:
        """Isaac Lab declares Discrete actions, but its own buffer for them is [envs, 1]."""
        declared = map(self.attribute, ("action_space", "actions"))
        shapes = [getattr(each, "shape", None) for each in declared]
        return isinstance(self.action_space, spaces.Discrete) and (self.size, 1) in shapes

    @property
    def unwrapped(self) -> Any:
        """The library's own object, under every wrapper."""
        *_, inner = layers(self.env)
        return inner.env if isinstance(inner, Proxy) else inner

    def holder_of(self, name: str) -> Any:
        """Return the outermost layer that has this attribute."""
        return next(
            (each for each in layers(self.env) if getattr(each, name, None) is not None), None
        )

    def attribute(self, name: str) -> Any:
        """Return an attribute of the outermost layer that has it, or None."""
        return getattr(self.holder_of(name), name, None)

    @property
    def mode(self) -> AutoresetMode:
        """How it resets. Tensor simulators do so within the step, which `ResetCheck` tests."""
        if self.declared_mode is None and self.device is None:
            raise InputError(
                'a batch should say how it resets: set metadata["autoreset_mode"] to a '
                "gymnasium.vector.AutoresetMode"
            )
        return self.declared_mode or AutoresetMode.SAME_STEP

    @property
    def can_stay_on_device(self) -> bool:
        """Whether it has tensors and resets its envs itself, so the host need not see each step."""
        return self.device is not None and self.mode is not AutoresetMode.DISABLED

    def counters(self) -> dict[str, int]:
        """Return the step counters that mjlab's and Isaac Lab's own curricula go by."""
        task = libraries.task_of(self.env)
        return {name: int(getattr(task, name)) for name in _COUNTERS if hasattr(task, name)}

    def set_counters(self, counters: Mapping[str, int]) -> None:
        """Restore what `counters` gave."""
        for name, value in counters.items():
            setattr(libraries.task_of(self.env), name, value)

    def reset(self, seed: int) -> tuple[Any, Mapping[str, Any]]:
        """Reset all envs. Env i gets `seed + i`."""
        seed %= SEED_LIMIT - self.size
        if is_pool(self.unwrapped):
            self.env = with_seed(self.env, seed)
            return self._reset()
        return self._reset(seed=seed)

    def stagger(self, seed: int) -> None:
        """Start each env's clock at a random step, as rsl_rl does, so that few end together."""
        holder = self.holder_of(_CLOCKS)
        limit = libraries.own_time_limit(self.env)
        if holder is None or not limit or self.has_finite_horizon:
            return
        clocks = getattr(holder, _CLOCKS)
        steps = np.random.default_rng(seed).integers(limit, size=self.size)
        setattr(holder, _CLOCKS, self.as_native(steps).to(clocks.dtype))
        self.starts_whole = False

    def reset_rows(self, ended: np.ndarray) -> tuple[Any, Mapping[str, Any]]:
        """Reset the envs that have ended, in a batch that does not do so itself."""
        mask = self.as_native(ended.copy())
        return self._reset(
            options={"reset_mask": tensors_as_jax(mask) if self._takes_jax else mask}
        )

    def _reset(self, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        try:
            result = self.env.reset(**arguments)
        except SystemExit as error:
            raise exit_fault(error, "the batch", "in reset()") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise UnfitValue("no (observations, info) pair from reset(), with a dict as the info")
        shared = jax_as_tensors(result)
        self.device = _device_of(shared[0])
        self._takes_jax = self.device is not None and _device_of(result[0]) is None
        return shared if self._takes_jax else result

    def step(self, actions: Array) -> SimulatorStep:
        """Step all envs, and accept the older form with `dones` too."""
        actions = actions[:, None] if self._takes_column else actions
        if self._takes_jax:
            result = jax_as_tensors(self.env.step(tensors_as_jax(actions)))
        else:
            result = self.env.step(actions)
        if isinstance(result, tuple) and result and isinstance(info := result[-1], Mapping):
            if len(result) == 5:
                return SimulatorStep(*result)
            if len(result) == 4 and (key := next(filter(info.__contains__, _TIME_LIMIT), None)):
                done, cut = result[2] != 0, info[key] != 0
                return SimulatorStep(result[0], result[1], done & ~cut, done & cut, info)
        raise UnfitValue(
            "something else than (observations, rewards, terminated, truncated, info) from "
            "step(), with a dict as the info"
        )

    def as_native(self, arrays: object) -> Any:
        """Convert nested arrays to the kind that the simulator takes."""
        if self.device is None:
            return arrays
        torch = sys.modules["torch"]  # the simulator has imported it; env workers must not
        return map_leaves(lambda array: torch.from_numpy(array).to(self.device), arrays)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The batch's `metadata`, or an empty dict."""
        return getattr(self.env, "metadata", {})

    def render(self) -> Any:
        """Draw the first env, or the whole scene if that is all that the batch draws."""
        frames = self.env.render()
        is_many = isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4
        frame = frames[0] if is_many else frames
        return frame.numpy(force=True) if hasattr(frame, "detach") else frame

    def close(self) -> None:
        """Close it, unless it is being kept for the next run."""
        restore = functools.partial(self.set_counters, self._first_counters)
        is_kept = self.device is not None and put_back([*layers(self.env), self.unwrapped], restore)
        if not is_kept and hasattr(self.env, "close"):
            self.env.close()


def _declared_mode(env: object) -> AutoresetMode | None:
    # Gymnasium and ALE write the mode into a dict that all instances of a class share.
    declared = [getattr(layer, "autoreset_mode", None) for layer in layers(env)]
    # In Gymnasium 1.2, any vector env writes its mode into the dict that all envs inherit.
    metadata = [getattr(layer, "metadata", {}) for layer in layers(env)]
    declared += [each.get("autoreset_mode") for each in metadata if each is not Env.metadata]
    mode = next((each for each in declared if each is not None), None)
    try:
        return None if mode is None else AutoresetMode(mode)
    except ValueError:
        raise InputError(
            f'metadata["autoreset_mode"] should be a gymnasium.vector.AutoresetMode, not {mode!r}'
        ) from None


def _device_of(observations: Any) -> Any:
    if isinstance(observations, Mapping) or (
        hasattr(observations, "values") and not hasattr(observations, "detach")
    ):
        observations = tuple(observations.values())
    if isinstance(observations, tuple) and observations:
        return _device_of(observations[0])
    return observations.device if hasattr(observations, "detach") else None
