"""Scans over time. Arrays are [steps, envs, streams]."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from rl_lightning.core.jit import kernel

Array = TypeVar("Array", np.ndarray, Tensor)


def generalized_advantages(
    *,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    ended: Array,
    gamma: Array,
    gae_lambda: float,
    horizon: int | None = None,
) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016), with one γ a stream.

        δ = r + γ (1 − terminated) V(s') − V(s)
        A = δ + γ λ (1 − ended) A'

    `next_values` are of the observation before any reset, and `ended` is terminated or truncated.
    A `horizon` of n keeps the first n terms of the sum; with λ = 1, A + V is the n-step target.
    Tensors stay on their device.
    """
    shapes = {array.shape for array in (rewards, values, next_values, terminated, ended)}
    if len(shapes) != 1 or rewards.shape[2:] != gamma.shape:
        raise ValueError(f"expected one shape [steps, envs, {len(gamma)}], got {shapes}")
    errors = rewards + gamma * ~terminated * next_values - values
    decay = gamma * gae_lambda * ~ended
    if horizon is None:
        if isinstance(errors, np.ndarray):
            return _discounted_sums(errors, decay)
        for step in range(len(errors) - 2, -1, -1):
            errors[step].addcmul_(decay[step], errors[step + 1])
        return errors
    advantages = errors + 0  # a copy, of an array or a tensor
    for _ in range(min(horizon, len(errors)) - 1):
        advantages[:-1] = errors[:-1] + decay[:-1] * advantages[1:]
    return advantages


@kernel
def _discounted_sums(terms: np.ndarray, decay: np.ndarray) -> np.ndarray:
    sums = terms.copy()
    steps, envs, streams = terms.shape
    for step in range(steps - 2, -1, -1):
        for env in range(envs):
            for stream in range(streams):
                sums[step, env, stream] += decay[step, env, stream] * sums[step + 1, env, stream]
    return sums


@kernel
def running_totals(
    rewards: np.ndarray, ended: np.ndarray, gamma: np.ndarray, carried: np.ndarray
) -> np.ndarray:
    """R = γ R + r at each step, restarting after an episode's end. Updates `carried` in place."""
    steps, envs, streams = rewards.shape
    totals = np.empty((steps, envs, streams))
    for step in range(steps):
        for env in range(envs):
            for stream in range(streams):
                total = gamma[stream] * carried[env, stream] + rewards[step, env, stream]
                totals[step, env, stream] = total
                carried[env, stream] = 0.0 if ended[step, env, stream] else total
    return totals


def discount_for(horizon: float) -> float:
    """The γ whose weights sum to this many steps, or to 10 if that is more."""
    return round(1 - 1 / max(horizon, 10), 4)


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float | None:
    """1 − Var(target − V) / Var(target), or None when the targets do not vary."""
    spread = _scatter(targets)
    return 1.0 - _scatter(targets - values) / spread if spread > 0 else None


def _scatter(vector: Array) -> float:
    """n times the variance. NumPy's `var` costs a tenth of a short A2C cycle."""
    shifted = vector - vector[0]  # so that equal values give exactly 0
    centered = shifted - shifted.sum() / len(vector)
    return float(centered @ centered)
