"""Losses that improve a stochastic policy. Arguments are [batch]."""

from torch import Tensor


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
