import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning.functional.advantages import (
    explained_variance,
    generalized_advantages,
)
from rl_lightning.functional.by_device import running_totals
from tests.devices import on_each_device, using


def naive(rewards, values, next_values, terminated, ended, gamma, gae_lambda, horizon):
    errors = rewards + gamma * (1 - terminated) * next_values - values
    advantages = np.zeros_like(rewards)
    for start, env, stream in np.ndindex(rewards.shape):
        for k, step in enumerate(range(start, len(rewards))[:horizon]):
            weight = (gamma[stream] * gae_lambda) ** k
            advantages[start, env, stream] += weight * errors[step, env, stream]
            if ended[step, env, stream]:
                break
    return advantages


@on_each_device
@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    steps=st.integers(1, 12),
    gae_lambda=st.sampled_from([0.0, 0.95, 1.0]),
    horizon=st.none() | st.integers(1, 14),
)
def test_gae_matches_a_double_loop(device, seed, steps, gae_lambda, horizon):
    rng, shape = np.random.default_rng(seed), (steps, 3, 2)
    terminated = rng.random(shape) < 0.15
    arguments = {name: rng.normal(size=shape) for name in ("rewards", "values", "next_values")} | {
        "terminated": terminated,
        "ended": terminated | (rng.random(shape) < 0.15),
        "gamma": rng.random(2),
        "gae_lambda": gae_lambda,
        "horizon": horizon,
    }
    with using(device):
        tensors = {name: on(device, x) for name, x in arguments.items()}
        advantages = generalized_advantages(**tensors).numpy(force=True)
    np.testing.assert_allclose(advantages, naive(**arguments), atol=1e-5)


def on(device, value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value if value.dtype == bool else value.astype(np.float32)).to(device)


def column(*values):
    return torch.tensor(values).view(-1, 1, 1)


THREE_STEPS = {
    "rewards": column(1.0, 1, 1, 5),
    "values": column(0.0, 3, 4, 8),
    "next_values": column(3.0, 4, 8, 9),
    "terminated": column(*[False] * 4),
    "ended": column(*[False] * 4),
    "gamma": torch.tensor([0.5]),
    "gae_lambda": 1.0,
}


def test_the_n_step_target_bootstraps_once():
    assert generalized_advantages(**THREE_STEPS, horizon=3)[0].item() == 2.75


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        generalized_advantages(**THREE_STEPS | {"values": torch.zeros(4, 1)})


@on_each_device
def test_running_totals_restart_after_an_end_and_carry_over(device):
    given = column(1.0, 1, 1, 1), column(False, True, False, False), torch.tensor([0.5])
    with using(device):
        carried = torch.tensor([[2.0]]).to(device)
        totals = running_totals(*(each.to(device) for each in given), carried)
        assert (totals.ravel().tolist(), carried.item()) == ([2, 2, 1, 1.5], 1.5)


def test_explained_variance():
    targets = torch.tensor([1.0, 2, 3])
    assert explained_variance(torch.full((3,), 5.0), targets) == 1
    assert explained_variance(targets, targets) == 0
    assert not explained_variance(targets, torch.full((3,), 0.1)).isfinite()
