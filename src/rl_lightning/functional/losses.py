"""The losses of policies and of values, and their targets."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, mse_loss, smooth_l1_loss

_LARGEST_WEIGHT = 100.0


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """−A log π(a|s) (Mnih et al., 2016)."""
    return -(log_probs * advantages).mean()


def clipped_surrogate_loss(
    ratio: Tensor, advantages: Tensor, clip_range: float | Tensor, dual_clip: float | None = None
) -> Tensor:
    """−J, where J = min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) (Schulman et al., 2017).

    A dual clip c bounds it from below where A < 0: J = max(J, c A) (Ye et al., 2020).
    """
    # The clip only binds on the side that A points to, where it is (1 ± ε) A = A + ε |A|. Working
    # with −A from the start keeps the sign out of the graph.
    costs = -advantages
    losses = (ratio * costs).clamp_min(costs - costs.abs().mul_(clip_range))
    if dual_clip is not None:
        losses = losses.clamp_max(dual_clip * costs.clamp_min(0))
    return losses.mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """(ρ − 1) − log ρ: an unbiased, never negative estimate of KL(old ‖ new) from old's samples."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float | Tensor) -> Tensor:
    return (log_ratio.expm1().abs() > clip_range).float().mean()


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


def quantile_losses(quantiles: Tensor, targets: Tensor, huber_delta: float | None = 1.0) -> Tensor:
    """The mean of |τᵢ − 1(u < 0)| huber(u) / δ over all u = targetⱼ − quantileᵢ, for each sample.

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
    """Pool [critics, batch, N], less the top `dropped` a critic (Kuznetsov et al., 2020)."""
    critics, _, count = quantiles.shape
    pooled = quantiles.transpose(0, 1).flatten(1)
    return pooled.sort(1).values[:, : critics * (count - dropped)]


def _two_of(q: Tensor) -> Tensor:
    """A random pair (Chen et al., 2021), as the minimum of all would fall with their number."""
    if len(q) <= 2:
        return q
    return q.index_select(0, torch.rand(len(q), device=q.device).topk(2).indices)


def lower_of_two(q: Tensor) -> Tensor:
    """The minimum over [critics, batch]; of more than two, over a random pair."""
    return _two_of(q).amin(0)


def lower_distribution(logits: Tensor, support: Tensor) -> Tensor:
    """Likewise over [critics, batch, atoms]: the probabilities that have the lower mean."""
    pair = _two_of(logits).softmax(-1)
    means = (pair * support).sum(-1, keepdim=True)
    return torch.where(means[0] <= means[-1], pair[0], pair[-1])


def project(probabilities: Tensor, returns: Tensor, support: Tensor) -> Tensor:
    """Share the chance of each return, [batch, N], between its two nearest atoms.

    That keeps the mean, unless a return lies beyond the support (Bellemare et al., 2017).
    """
    last = len(support) - 1
    places = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = places.floor().clamp(max=last - 1)
    upper, index = probabilities * (places - below), below.long().clamp(min=0)  # NaN has no place
    blank = probabilities.new_zeros(len(returns), last + 1)
    return blank.scatter_add(1, index, probabilities - upper).scatter_add(1, index + 1, upper)


def expectile_loss(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """The mean of |τ − 1(u < 0)| u², where u = target − value (equation 5)."""
    errors = targets - values
    return (torch.where(errors < 0, 1 - expectile, expectile) * errors.square()).mean()


def advantage_weights(advantages: Tensor, inverse_temperature: float | Tensor) -> Tensor:
    """exp(β A), at most 100 (equation 7)."""
    return (inverse_temperature * advantages).exp().clamp(max=_LARGEST_WEIGHT)
