import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import PPO
from rl_lightning.networks.normalization import RunningMoments, SensorMoments
from tests.algorithms.running import fit, small
from tests.devices import on_each_device, using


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
    critic.update_units(np.array([[10.0], [30.0]]))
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


@on_each_device
@pytest.mark.parametrize("spoilt_batch", [0, 3])
def test_one_wild_reading_hardly_moves_a_sensors_moments(device, spoilt_batch):
    batches = torch.randn(4, 1024, 2, generator=torch.Generator().manual_seed(0))
    batches[spoilt_batch, 7, 0] = 1e6
    with using(device):
        moments = SensorMoments((2,)).to(device)
        for batch in batches:
            moments.update(batch.to(device))
        assert moments.std.tolist() == pytest.approx([1, 1], abs=0.07)
        assert moments.mean.tolist() == pytest.approx([0, 0], abs=0.04)


@pytest.mark.parametrize("before", [0.0, 1e-3])
def test_a_sensor_that_starts_to_move_is_followed(before):
    moments, rng = SensorMoments((), unit_free=True), np.random.default_rng(0)
    for scale in [before] * 4 + [1.0] * 12:
        moments.update(scale * rng.normal(size=1024))
    assert 0.7 < moments.std < 0.9  # of all that it has seen, 0.87


@on_each_device
def test_masked_samples_do_not_count(device):
    samples = torch.tensor([1.0, torch.nan, 3.0])
    with using(device):
        moments = RunningMoments((), unit_free=True).to(device)
        moments.update(samples.to(device), (samples > 9).to(device))
        assert moments.std.item() == torch.inf
        moments.update(samples.to(device), (samples > 0).to(device))
        assert [x.item() for x in (moments.count, moments.mean, moments.std)] == [2, 2, 1]


@pytest.mark.parametrize("unit_free", [False, True])
def test_a_sensor_that_has_never_varied_has_no_effect_until_it_does(unit_free):
    moments = SensorMoments((2,), unit_free)
    moments.update(torch.tensor([[20.0, 1.0], [20.0, 3.0]]))
    assert moments(torch.tensor([20.01, 3.0])).tolist() == [0, 1]
    moments.update(torch.tensor([[22.0, 1.0], [22.0, 3.0]]))
    assert moments(torch.tensor([22.0, 3.0])).tolist() == [1, 1]


def test_a_loss_can_turn_its_inputs_back_into_observations():
    radii = []

    class Looking(PPO):
        def loss(self, batch):
            seen = self.policy.normalizer.inverse(batch.inputs)
            torch.testing.assert_close(self.policy.normalizer(seen), batch.inputs)
            radii.append(seen["observation"][:, :2].norm(dim=1))  # of a cosine and a sine
            return super().loss(batch)

    fit(Looking(env="Pendulum-v1", total_steps=3_072, evaluation={"every": None}))
    # Only the first rollout is normalised by statistics that already include it.
    torch.testing.assert_close(radii[0], torch.ones_like(radii[0]))


def test_a_sensor_that_has_never_varied_is_recovered_too():
    normalizer = small(PPO, env="Pendulum-v1").policy.normalizer
    observations = {"observation": torch.tensor([[1.0, 5.0, 0.0], [3.0, 5.0, 2.0]])}
    normalizer.update(observations)
    torch.testing.assert_close(normalizer.inverse(normalizer(observations)), observations)
