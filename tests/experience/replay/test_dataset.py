import numpy as np
import pytest
import torch

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.experience.replay.dataset import HeldNoise, PinkNoise


def noise(envs):
    return PinkNoise(256, (envs, 1), DeviceRng(np.random.default_rng(0), torch.device("cpu")))


def test_it_is_standard_normal_from_the_first_step_with_power_as_one_over_frequency():
    samples = noise(1000)(512)[..., 0].numpy()
    assert samples[[0, -1]].std(1) == pytest.approx([1, 1], abs=0.07)
    power = np.square(np.abs(np.fft.rfft(samples, axis=0))).mean(1)
    frequencies = np.arange(2, 64)
    slope, _ = np.polyfit(np.log(frequencies), np.log(power[frequencies]), 1)
    assert slope == pytest.approx(-1, abs=0.15)


def test_it_carries_on_from_one_iteration_to_the_next():
    in_parts = noise(2)
    np.testing.assert_array_equal(np.concatenate([in_parts(1), in_parts(5)]), noise(2)(6))


def held(envs):
    return HeldNoise(4, (envs, 2), DeviceRng(np.random.default_rng(0), torch.device("cpu")))


def test_held_noise_is_standard_normal_and_lasts_n_steps_with_a_chance_as_one_over_n_squared():
    noise = held(200)
    samples = np.concatenate([noise(1) for _ in range(20)] + [noise(480)])
    assert samples.std() == pytest.approx(1, abs=0.02)
    changes = np.diff(samples[..., 0], axis=0).T != 0
    lengths = np.concatenate([np.diff(np.flatnonzero(each)) for each in changes])
    chances = 1 / np.arange(1, 5) ** 2
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(
        chances / chances.sum(), abs=0.01
    )
