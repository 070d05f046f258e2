"""Losses that fit values, and the targets that they fit."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, mse_loss


def value_loss(
    values: Tensor, targets: Tensor, old_values: Tensor, clip_range: float | None = None
) -> Tensor:
    """(V − target)², averaged over [batch, streams].

    With a range c, the larger of that and the error of V held within c of its old value.
    """
    if clip_range is None:
        return mse_loss(values, targets)
    held = values.clamp(old_values - clip_range, old_values + clip_range)
    return torch.maximum((values - targets).square(), (held - targets).square()).mean()


def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """y = r + discount V(s'), where the discount is γⁿ, or 0 after termination."""
    return rewards.addcmul(discounts, next_values)


def td_loss(
    values: Tensor, targets: Tensor, weights: Tensor, huber_delta: float | None = None
) -> Tensor:
    """The weighted mean of the squared or Huber error. `values` may be [critics, batch]."""
    targets = targets.expand_as(values)
    if huber_delta is None:
        errors = mse_loss(values, targets, reduction="none")
    else:
        errors = huber_loss(values, targets, reduction="none", delta=huber_delta)
    return (weights * errors).mean()
