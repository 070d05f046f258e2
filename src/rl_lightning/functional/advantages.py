"""Returns and advantages. Tensors are [steps, envs, streams]."""

import torch
from torch import Tensor

from rl_lightning.functional.by_device import discounted_sums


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
    """Generalised advantage estimation (Schulman et al., 2016), with one γ a stream.

        δ = r + γ (1 − terminated) V(s') − V(s)
        A = δ + γ λ (1 − ended) A'

    `next_values` are of the observation before any reset, and `ended` is terminated or truncated.
    A `horizon` of n keeps the first n terms of the sum; with λ = 1, A + V is the n-step target.
    """
    shapes = {each.shape for each in (rewards, values, next_values, terminated, ended)}
    if len(shapes) != 1 or rewards.shape[2:] != gamma.shape:
        raise ValueError(f"expected one shape [steps, envs, {len(gamma)}], got {shapes}")
    errors = rewards.addcmul(gamma, next_values.masked_fill(terminated, 0)) - values
    decay = torch.where(ended, 0, gamma * gae_lambda)
    if horizon is None:
        return discounted_sums(errors, decay)
    advantages = errors
    for _ in range(min(horizon, len(errors)) - 1):
        advantages = torch.cat([errors[:-1] + decay[:-1] * advantages[1:], errors[-1:]])
    return advantages


def discount_for(horizon: float) -> float:
    """The γ whose weights sum to this many steps, or to 10 if that is more."""
    return round(1 - 1 / max(horizon, 10), 4)


def explained_variance(errors: Tensor, targets: Tensor) -> Tensor:
    """1 − Var(target − V) / Var(target) of each column; not finite where targets do not vary."""
    return 1 - errors.var(0, correction=0) / targets.var(0, correction=0)
