"""Hold a compiled environment to its Python version."""

import copy

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.core.errors import InputError
from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL
from rl_lightning.envs.compiled.interface import CompiledEnv

_TOLERANCE = 1e-5  # room for a Python version that computes in float32
_RESETS = 2_000
# The Kolmogorov-Smirnov distance that two samples of one distribution pass with probability 1e-8.
_MAX_DISTANCE = np.sqrt(np.log(2 / 1e-8) / _RESETS)


def check_compiled(
    env: gymnasium.Env, compiled: CompiledEnv | None = None, *, steps: int = 2_000, seed: int = 0
) -> None:
    """Raise an `InputError` at the first difference between `env` and its compiled version.

    Each step starts both from the same state, with the same random action and a copy of
    `env.np_random`, so a noisy step must draw the same numbers in the same order. Resets need only
    give each entry of the state the same distribution.

    Args:
        env: The Python environment, as `gymnasium.make` returns it.
        compiled: By default what `env.unwrapped.compiled()` returns, or the built-in version.
        steps: Steps to compare.
        seed: Seeds the environment and the actions.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    compiled = compiled or _compiled_version(env)
    _check_steps(env, compiled, steps, seed)
    _check_resets(env, compiled, seed)


def _compiled_version(env: gymnasium.Env) -> CompiledEnv:
    if hasattr(env.unwrapped, "compiled"):
        if (own := env.unwrapped.compiled()) is None:
            raise InputError(f"compiled() of {env.unwrapped} returned None")
        return own
    if env.spec and env.spec.id in CLASSIC_CONTROL:
        return CLASSIC_CONTROL[env.spec.id]
    raise InputError(f"{env.unwrapped} has no compiled() method and no built-in compiled version")


def _check_steps(env: gymnasium.Env, compiled: CompiledEnv, steps: int, seed: int) -> None:
    time_limit = env.spec.max_episode_steps if env.spec else None
    env.action_space.seed(seed)
    env.reset(seed=seed)
    length = 0
    for step in range(steps):
        state, action = _read_state(env, compiled), env.action_space.sample()
        where = f"step {step}, from state {state} with action {action}"
        flat_action = np.array(action, dtype=np.float64).ravel()
        fast_reward, fast_terminated = compiled.step(
            state, flat_action, copy.deepcopy(env.np_random)
        )
        observation, reward, terminated, truncated, _ = env.step(action)
        length += 1
        fast_observation = np.full(np.size(observation), np.nan, dtype=np.float32)
        compiled.observe(state, fast_observation)
        _compare("next state", where, _read_state(env, compiled), state)
        _compare("observation", where, np.ravel(observation), fast_observation)
        _compare("reward", where, float(reward), fast_reward)
        _compare("terminated flag", where, terminated, fast_terminated)
        if truncated and length != time_limit:
            raise InputError(
                f"The Python environment truncates itself after {length} steps, which a compiled "
                "one cannot: register the limit as max_episode_steps"
            )
        if terminated or truncated:
            env.reset()
            length = 0


def _read_state(env: gymnasium.Env, compiled: CompiledEnv) -> np.ndarray:
    state = np.array(compiled.read_state(env.unwrapped), dtype=np.float64)
    if state.shape != (compiled.state_size,):
        raise InputError(
            f"read_state gives shape {state.shape}, but state_size is {compiled.state_size}"
        )
    return state


def _compare(what: str, where: str, python: ArrayLike, fast: ArrayLike) -> None:
    if not np.allclose(fast, python, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise InputError(
            f"The {what} differs at {where}: {python!s} in Python, {fast!s} when compiled"
        )


def _check_resets(env: gymnasium.Env, compiled: CompiledEnv, seed: int) -> None:
    rng = np.random.default_rng(seed)
    python, fast = np.full((2, _RESETS, compiled.state_size), np.nan)
    for i in range(_RESETS):
        env.reset()
        python[i] = _read_state(env, compiled)
        compiled.reset(fast[i], rng)
    for entry, (expected, got) in enumerate(zip(python.T, fast.T, strict=True)):
        if np.isnan(got).any():
            raise InputError(f"The compiled reset leaves state[{entry}] unset or NaN")
        if max(_largest_cdf_gap(expected, got), _largest_cdf_gap(got, expected)) > _MAX_DISTANCE:
            raise InputError(
                f"After a reset, state[{entry}] is distributed differently: "
                f"{_describe(expected)} in Python, {_describe(got)} when compiled"
            )


def _largest_cdf_gap(sample: np.ndarray, other: np.ndarray) -> float:
    """Return how far the distribution function of `sample` rises above that of `other`."""
    points = np.sort(sample)
    # The slack keeps a constant from differing from its own float32 rounding.
    behind = np.searchsorted(np.sort(other), points + _TOLERANCE * (1 + abs(points)), side="right")
    return float(np.max(np.arange(1, len(points) + 1) - behind) / len(points))


def _describe(sample: np.ndarray) -> str:
    return f"mean {sample.mean():.3g} and range [{sample.min():.3g}, {sample.max():.3g}]"
