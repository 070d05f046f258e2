"""A batch of compiled environments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numpy import ndarray

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.jit import address_of, kernel, with_signature
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.env_batch import EnvBatch, Step
from rl_lightning.spaces.fields import Arrays, Field
from rl_lightning.spaces.values import is_finite

_STATE = types.float64[::1]
_RESET = types.none(_STATE, types.npy_rng)
_STEP = types.Tuple((types.float64, types.boolean))(_STATE, _STATE, types.npy_rng)
_OBSERVE = types.none(_STATE, types.float32[::1])
FUNCTION_TYPES = tuple(types.FunctionType(signature) for signature in (_RESET, _STEP, _OBSERVE))


class EnvStates(NamedTuple):
    """The state of a batch of compiled envs."""

    states: ndarray
    ages: ndarray
    """Steps taken in the current episode."""
    time_limit: int


class StepArrays(NamedTuple):
    """Arrays of [steps, envs, ...] for `step_all` to fill."""

    observations: ndarray
    """One step longer: step t fills row t + 1."""
    finals: ndarray
    rewards: ndarray
    terminated: ndarray
    truncated: ndarray


@kernel
def step_all(
    reset: Callable[..., None],
    step: Callable[..., tuple[float, bool]],
    observe: Callable[..., None],
    rng: np.random.Generator,
    batch: EnvStates,
    values: ndarray,
    out: StepArrays,
    t: int,
) -> None:
    """Step each env, reset those that end, and write the results into row `t` of `out`."""
    for env in range(len(values)):
        state = batch.states[env]
        out.rewards[t, env], out.terminated[t, env] = step(state, values[env], rng)
        batch.ages[env] += 1
        out.truncated[t, env] = batch.ages[env] == batch.time_limit
        if out.terminated[t, env] or out.truncated[t, env]:
            observe(state, out.finals[t, env])
            reset(state, rng)
            batch.ages[env] = 0
        observe(state, out.observations[t + 1, env])


class CompiledEnvs(EnvBatch):
    """A batch of envs that numba functions step."""

    def __init__(self, env: CompiledEnv, field: Field, count: int, time_limit: int | None) -> None:
        self._env, self.field = env, field
        self.batch = EnvStates(
            np.zeros((count, env.state_size)), np.zeros(count, np.int64), time_limit or 0
        )
        self.rng = np.random.default_rng()
        self._steps = 0
        self.functions = (
            address_of(env.reset, _RESET),
            address_of(env.step, _STEP),
            address_of(env.observe, _OBSERVE),
        )
        self.step_types = (
            *FUNCTION_TYPES,
            types.npy_rng,
            numba.typeof(self.batch),
            types.float64[:, ::1],
            numba.typeof(self.blank_arrays(1)),
            types.int64,
        )

    @functools.cached_property
    def step_all(self) -> Callable[..., None]:
        """The stepping kernel, compiled for this env's functions."""
        return with_signature(step_all, *self.step_types)

    def blank_arrays(self, steps: int) -> StepArrays:
        """Allocate the arrays for so many steps."""
        shape = (steps, len(self.batch.ages))
        width = math.prod(self.field.shape)
        return StepArrays(
            observations=np.zeros((steps + 1, shape[1], width), np.float32),
            finals=np.zeros((*shape, width), np.float32),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
        )

    def as_arrays(self, rows: ndarray) -> Arrays:
        """Turn flat observations into a dict under the field's key."""
        return {self.field.key: rows.reshape(*rows.shape[:-1], *self.field.shape)}

    def check_finite(self, out: StepArrays) -> None:
        """Call once for each filled `StepArrays`."""
        before, self._steps = self._steps, self._steps + len(out.rewards)
        if is_finite(out.rewards) and is_finite(out.observations) and is_finite(out.finals):
            return
        readable = np.isfinite(out.observations[1:]).all(2) & np.isfinite(out.finals).all(2)
        faults = np.argwhere(~(readable & np.isfinite(out.rewards)))
        if len(faults):
            step, env = faults[0]
            what = "reward" if readable[step, env] else f"observation, key {self.field.key!r},"
            raise RunError(
                f"env {env} returned NaN or infinity in the {what} at step {before + step + 1}"
            )

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self.rng = np.random.default_rng(seeds)
        self.batch.ages[:] = 0
        observations = self.blank_arrays(0).observations[0]
        for state, observation in zip(self.batch.states, observations, strict=True):
            self._env.reset(state, self.rng)
            self._env.observe(state, observation)
        return self.as_arrays(observations)

    def step(self, values: ndarray) -> Step:
        out = self.blank_arrays(1)
        self.step_all(*self.functions, self.rng, self.batch, values, out, 0)
        self.check_finite(out)
        terminated, truncated = out.terminated[0], out.truncated[0]
        ended = terminated | truncated
        finals = self.as_arrays(out.finals[0, ended]) if ended.any() else None
        return Step(
            self.as_arrays(out.observations[1]), out.rewards.T, terminated, truncated, finals
        )

    def snapshot(self) -> list[Any]:
        states, ages, _ = self.batch
        return [states.copy(), ages.copy(), self.rng.bit_generator.state, self._steps]

    def restore(self, snapshots: list[Any]) -> None:
        states, ages, _ = self.batch
        states[:], ages[:], self.rng.bit_generator.state, self._steps = snapshots

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        raise _no_attributes(name)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        raise _no_attributes(name)

    def close(self) -> None:
        """Do nothing, as there is nothing to release."""


def _no_attributes(name: str) -> InputError:
    return InputError(
        f"the training envs are compiled, and have no {name} to reach; set env.compiled to false"
    )
