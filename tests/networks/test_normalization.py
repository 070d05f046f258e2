import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import PPO
from rl_lightning.networks.normalization import RunningMoments
from tests.algorithms.running import small


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=8))
def test_moments_do_not_depend_on_how_samples_are_batched(sizes):
    samples, moments = (
        np.random.default_rng(0).normal(100, 3, (sum(sizes), 2)),
        RunningMoments((2,)),
    )
    for batch in np.split(samples, np.cumsum(sizes)[:-1]):
        moments.update(batch)
    np.testing.assert_allclose(moments.mean, samples.mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments.std, samples.std(0), rtol=1e-3)


def test_following_returns_changes_no_prediction():
    critic, inputs = small(PPO).critic, {"observation": torch.randn(5, 4)}
    before = critic(inputs, None)[0]
    critic.follow_returns(np.array([[10.0], [30.0]]))
    assert (critic.returns.mean.item(), critic.returns.std.item()) == (20, 10)
    torch.testing.assert_close(critic.unnormalize(critic(inputs, None)[0]), before)


@pytest.mark.parametrize("as_batch", [np.asarray, torch.as_tensor])
def test_single_samples_still_move_a_large_mean_after_many(as_batch):
    moments, resumed = RunningMoments(()), RunningMoments(())
    moments.update(as_batch(np.tile([999.0, 1001.0], 150_000)))
    for _ in range(300):
        moments.update(as_batch([1001.0]))
        resumed.update(as_batch([1001.0]))
        if moments.count == 300_100:
            resumed.load_state_dict(moments.state_dict())
    assert moments.mean.item() == pytest.approx(1000 + 300 / 300_300, abs=4e-5)
    torch.testing.assert_close(resumed.state_dict(), moments.state_dict(), rtol=0, atol=0)


def test_tensors_give_the_moments_of_arrays_without_reading_a_value():
    samples, on_host, on_device = torch.randn(50, 3), RunningMoments((3,)), RunningMoments((3,))
    for batch in samples.split([1, 0, 49]):
        on_host.update(batch.numpy())
        on_device.update(batch)
    torch.testing.assert_close(on_device(samples), on_host(samples))
    assert list(on_host.state_dict()) == ["mean", "std", "count"]
    RunningMoments((3,)).to("meta").update(samples.to("meta"))  # it has no values to read
