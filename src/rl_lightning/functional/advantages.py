"""Returns and advantages. Tensors are [steps, envs, streams]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.devices import to_tensor
from rl_lightning.functional.by_device import arrays_if_on_host, discounted_sums


def generalized_advantages(
    *,
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: Tensor,
    gae_lambda: float,
    horizon: int | None = None,
) -> Tensor:
    """Compute advantages by GAE (Schulman et al., 2016). γ is by reward stream, or by step.

        δ = r + γ (1 − terminated) V(s') − V(s)
        A = δ + γ λ (1 − ended) A'

    `next_values` are of the observation before any reset, and `ended` is terminated or truncated.
    A `horizon` of n keeps the first n terms of the sum; with λ = 1, A + V is the n-step target.
    """
    shapes = {each.shape for each in (rewards, values, next_values, terminated, ended)}
    if len(shapes) != 1 or gamma.shape not in (rewards.shape[2:], rewards.shape):
        raise ValueError(f"expected one shape [steps, envs, {gamma.shape[-1]}], got {shapes}")
    device = rewards.device
    rewards, values, next_values, terminated, ended, gamma = arrays_if_on_host(
        rewards, values, next_values, terminated, ended, gamma
    )
    library: Any = torch if isinstance(rewards, Tensor) else np
    errors = rewards + gamma * library.where(terminated, 0, next_values) - values
    decay = ~ended * (gamma * gae_lambda)
    if horizon is None:
        return discounted_sums(errors, decay)
    advantages = errors
    for _ in range(min(horizon, len(errors)) - 1):
        advantages = library.concatenate([errors[:-1] + decay[:-1] * advantages[1:], errors[-1:]])
    return to_tensor(advantages, device)


def discount_for(horizon: float) -> float:
    """Return the γ whose effective horizon, 1 / (1 − γ), is this many steps, and at least 10."""
    return round(1 - 1 / max(horizon, 10), 4)


def explained_variance(errors: Tensor, targets: Tensor) -> Tensor:
    """Return 1 − Var(target − V) / Var(target) for each column.

    It is not finite where the targets do not vary.
    """
    unexplained, total = (
        ((each - each.sum(0) / len(each)) ** 2).sum(0)
        for each in arrays_if_on_host(errors, targets)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return to_tensor((1 - unexplained / total)[...], errors.device)
