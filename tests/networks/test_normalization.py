import numpy as np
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
