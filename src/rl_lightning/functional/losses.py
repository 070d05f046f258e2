"""The losses of policies and of values, and their targets."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, mse_loss, smooth_l1_loss

_LARGEST_WEIGHT = 100.0


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Return the mean of −A log π(a|s) (Mnih et al., 2016)."""
    return -(log_probs * advantages).mean()


def clipped_surrogate_loss(
    ratio: Tensor, advantages: Tensor, clip_range: float | Tensor, dual_clip: float | None = None
) -> Tensor:
    """Return −J, where J = min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) (Schulman et al., 2017).

    A dual clip c bounds it from below where A < 0: J = max(J, c A) (Ye et al., 2020).
    """
    epsilon: Any = clip_range  # torch's stubs cannot tell that both bounds are of one type
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    objective = torch.minimum(ratio * advantages, clipped * advantages)
    if dual_clip is not None:
        objective = objective.where(advantages >= 0, objective.maximum(dual_clip * advantages))
    return -objective.mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Estimate KL(old ‖ new) as (ρ − 1) − log ρ, which is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float | Tensor) -> Tensor:
    """Return the share of samples whose probability ratio is outside the clip range."""
    return (log_ratio.expm1().abs() > clip_range).float().mean()


def value_loss(
    values: Tensor, targets: Tensor, old_values: Tensor, clip_range: float | None = None
) -> Tensor:
    """Return (V − target)², averaged over [batch, streams].

    With a range c, the larger of that and the error of V held within c of its old value.
    """
    if clip_range is None:
        return mse_loss(values, targets)
    held = values.clamp(old_values - clip_range, old_values + clip_range)
    return torch.maximum((values - targets).square(), (held - targets).square()).mean()


def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Return y = r + discount V(s'), where the discount is γⁿ, or 0 after termination."""
    return rewards.addcmul(discounts, next_values)


def td_loss(
    values: Tensor, targets: Tensor, weights: Tensor, huber_delta: float | None = None
) -> Tensor:
    """Return the weighted mean of the squared or Huber error. `values` may be [critics, batch]."""
    targets = targets.expand_as(values)
    if huber_delta is None:
        errors = mse_loss(values, targets, reduction="none")
    else:
        errors = huber_loss(values, targets, reduction="none", delta=huber_delta)
    return (weights * errors).mean()


def quantile_losses(quantiles: Tensor, targets: Tensor, huber_delta: float | None = 1.0) -> Tensor:
    """Return each sample's mean of |τᵢ − 1(u < 0)| huber(u) / δ, over u = targetⱼ − quantileᵢ.

    τᵢ = (i + ½) / N (Dabney et al., 2018). Without δ, |u| gives the plain pinball loss.
    `quantiles` are [batch, N] or [critics, batch, N], and `targets` [batch, M].
    """
    count = quantiles.shape[-1]
    midpoints = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    estimates, samples = torch.broadcast_tensors(quantiles[..., None], targets[:, None])
    weights = torch.where(samples < estimates, 1 - midpoints, midpoints)
    sizes = smooth_l1_loss(estimates, samples, reduction="none", beta=huber_delta or 0.0)
    return (weights * sizes).mean((-2, -1))


def truncated_quantiles(quantiles: Tensor, dropped: int) -> Tensor:
    """Pool the critics' quantiles, and drop the highest (Kuznetsov et al., 2020).

    `quantiles` are [critics, batch, N], and `dropped` counts for each critic.
    """
    critics, _, count = quantiles.shape
    pooled = quantiles.transpose(0, 1).flatten(1)
    return pooled.sort(1).values[:, : critics * (count - dropped)]


def _random_pair(q: Tensor) -> Tensor:
    """Pick a random pair (Chen et al., 2021), as the minimum of all falls with their number."""
    if len(q) <= 2:
        return q
    return q.index_select(0, torch.rand(len(q), device=q.device).topk(2).indices)


def min_q(q: Tensor) -> Tensor:
    """Return the minimum of two critics, [critics, batch]. Of more, it takes a random pair."""
    return _random_pair(q).amin(0)


def lower_distribution(logits: Tensor, support: Tensor) -> Tensor:
    """Return the probabilities of the critic with the lower mean, from [critics, batch, atoms]."""
    pair = _random_pair(logits).softmax(-1)
    means = (pair * support).sum(-1, keepdim=True)
    return torch.where(means[0] <= means[-1], pair[0], pair[-1])


def project(probabilities: Tensor, returns: Tensor, support: Tensor) -> Tensor:
    """Project a distribution over `returns`, [batch, N], onto the nearest atoms of `support`.

    That keeps the mean, unless a return lies beyond the support (Bellemare et al., 2017).
    """
    last = len(support) - 1
    places = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = places.floor().clamp(max=last - 1)
    upper, index = probabilities * (places - below), below.long().clamp(min=0)  # NaN has no place
    blank = probabilities.new_zeros(len(returns), last + 1)
    return blank.scatter_add(1, index, probabilities - upper).scatter_add(1, index + 1, upper)


def expectile_loss(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """Return the mean of |τ − 1(u < 0)| u², where u = target − value (IQL's equation 5)."""
    errors = targets - values
    return (torch.where(errors < 0, 1 - expectile, expectile) * errors.square()).mean()


def advantage_weights(advantages: Tensor, inverse_temperature: float | Tensor) -> Tensor:
    """Return exp(β A), capped at 100 (IQL's equation 7)."""
    return (inverse_temperature * advantages).exp().clamp(max=_LARGEST_WEIGHT)
