"""The two formulas of implicit Q-learning (Kostrikov et al., 2022)."""

import torch
from torch import Tensor

_LARGEST_WEIGHT = 100.0


def expectile_loss(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """The mean of |τ − 1(u < 0)| u², where u = target − value (equation 5)."""
    errors = targets - values
    return (torch.where(errors < 0, 1 - expectile, expectile) * errors.square()).mean()


def advantage_weights(advantages: Tensor, inverse_temperature: float | Tensor) -> Tensor:
    """exp(β A), at most 100 (equation 7)."""
    return (inverse_temperature * advantages).exp().clamp(max=_LARGEST_WEIGHT)
