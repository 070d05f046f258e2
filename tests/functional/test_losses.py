import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

from rl_lightning.functional.losses import (
    approximate_kl,
    clip_fraction,
    clipped_surrogate_loss,
    td_loss,
    value_loss,
)


@pytest.mark.parametrize(
    ("advantage", "ratio", "objective"),
    [(1.0, 1.1, 1.1), (1.0, 5.0, 1.2), (1.0, 0.1, 0.1), (-1.0, 5.0, -3.0), (-1.0, 0.1, -0.8)],
)
def test_dual_clip(advantage, ratio, objective):
    loss = clipped_surrogate_loss(tensor([ratio]), tensor([advantage]), 0.2, dual_clip=3.0)
    assert -loss.item() == pytest.approx(objective)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(0, 1000), st.floats(0.05, 0.9), st.none() | st.floats(1.1, 4))
def test_the_surrogate_and_its_gradient_are_the_papers(seed, clip, dual):
    log_ratio, advantages = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed))
    ratio = log_ratio.exp().requires_grad_()
    paper = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    if dual is not None:
        paper = torch.where(advantages < 0, torch.maximum(paper, dual * advantages), paper)
    losses = clipped_surrogate_loss(ratio, advantages, clip, dual), -paper.mean()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, ratio) for loss in losses))


def test_diagnostics():
    log_ratio = tensor([1.0, 2.0, 0.5, 1.1]).log()
    assert clip_fraction(log_ratio, 0.2) == 0.5
    assert approximate_kl(log_ratio[1:2]).item() == pytest.approx(0.30685, abs=1e-5)


def test_the_value_loss_is_the_mean_over_heads_and_clips_around_the_old_value():
    values, targets, old = tensor([[3.0, 0.0]]), tensor([[4.0, 2.0]]), tensor([[0.0, 0.0]])
    assert value_loss(values, targets, old) == (1 + 4) / 2
    assert value_loss(values, targets, old, clip_range=1.0) == (9 + 4) / 2


def test_the_td_loss_is_weighted_and_linear_beyond_delta():
    values, targets, weights = tensor([0.5, 3.0]), torch.zeros(2), tensor([1.0, 0.5])
    assert td_loss(values, targets, weights) == (0.25 + 4.5) / 2
    assert td_loss(values, targets, weights, huber_delta=1.0) == (0.125 + 1.25) / 2
