import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference

from rl_lightning import NetworkConfig
from rl_lightning.networks.distributions import Categorical, to_noise, uniform_actions
from rl_lightning.networks.heads import SquashedHead, StochasticHead, bounded_log_std
from rl_lightning.spaces.actions import Actions, describe_actions

BOX = spaces.Box(-1, 1, (2,))


def actions_of(space):
    return Actions(describe_actions(space))


def noise_for(actions, count):
    return to_noise(torch.rand(count, actions.noise_size), actions)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_mixed_distribution_matches_torchs():
    actions = actions_of(spaces.Tuple([BOX, spaces.MultiDiscrete([2, 3])]))

    def pair(std):
        head, outputs = StochasticHead(actions, NetworkConfig(initial_std=std)), torch.randn(5, 7)
        first, second, mean = outputs.split([2, 3, 2], 1)
        gaussian = reference.Independent(reference.Normal(mean, std), 1)
        parts = reference.Categorical(logits=first), reference.Categorical(logits=second), gaussian
        return head.distribution(outputs, None), parts

    (ours, parts), (old, old_parts) = pair(0.5), pair(2.0)
    raw = ours.sample(noise_for(actions, 5))
    pieces = raw[:, 0], raw[:, 1], raw[:, 2:]
    log_prob = sum(part.log_prob(piece) for part, piece in zip(parts, pieces, strict=True))
    torch.testing.assert_close(ours.log_prob(raw), log_prob)
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in parts))
    kl = sum(map(reference.kl_divergence, old_parts, parts))
    torch.testing.assert_close(ours.kl_from(old.parameters()), kl)


def test_samples_have_the_distributions_frequencies_and_moments():
    actions = actions_of(spaces.Tuple([spaces.Discrete(3), BOX]))
    outputs = torch.cat([torch.tensor([0.1, 0.2, 0.7]).log(), torch.tensor([1.0, -2.0])])
    head = StochasticHead(actions, NetworkConfig(initial_std=0.5))
    raw = head.act(outputs.expand(40_000, 5), None, noise_for(actions, 40_000)).detach()
    assert (raw[:, 0].long().bincount() / 40_000).tolist() == pytest.approx(
        [0.1, 0.2, 0.7], abs=0.01
    )
    assert raw[:, 1:].mean(0).tolist() == pytest.approx([1, -2], abs=0.01)
    assert raw[:, 1:].std(0).tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_mask_is_the_same_as_not_having_the_action():
    logits, old = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    mask = torch.tensor([True, True, False]).expand(4, 3)
    masked, smaller = Categorical(logits, (3,), mask), Categorical(logits[:, :2], (2,))
    kl = masked.kl_from(Categorical(old, (3,), mask).parameters())
    torch.testing.assert_close(masked.entropy(), smaller.entropy())
    torch.testing.assert_close(kl, smaller.kl_from(Categorical(old[:, :2], (2,)).parameters()))
    (kl + masked.entropy()).sum().backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, 2].any()


def test_random_actions_are_uniform():
    actions = actions_of(BOX)
    values = uniform_actions(noise_for(actions, 20_000), None, actions)
    assert (values.histc(4, -1, 1) / 40_000).tolist() == pytest.approx([0.25] * 4, abs=0.01)


def test_the_squashed_log_probability_matches_torchs_and_survives_saturation():
    head, outputs, noise = (
        SquashedHead(actions_of(BOX), NetworkConfig()),
        torch.randn(6, 4) / 2,
        torch.randn(6, 2) / 2,
    )
    actions, log_probs = head.sample_with_log_prob(outputs, noise)
    gaussian = reference.Normal(outputs[:, :2], bounded_log_std(outputs[:, 2:]).exp())
    squashed = reference.TransformedDistribution(gaussian, reference.TanhTransform())
    torch.testing.assert_close(log_probs, squashed.log_prob(actions).sum(1), atol=1e-3, rtol=0)
    assert head.sample_with_log_prob(outputs + 50, noise)[1].isfinite().all()


def test_the_standard_deviation_is_bounded():
    assert bounded_log_std(torch.tensor([-99.0, 0, 99])).tolist() == pytest.approx(
        [-5, 0, 2], abs=1e-6
    )
