import numpy as np
import pytest

from rl_lightning.envs.single.paired import PairedReward
from tests.evaluation.markets import Weather


@pytest.mark.parametrize("draws", ["own", "python", "numpy"])
def test_the_noise_cancels_in_copies_that_take_turns(draws):
    envs, rewards = [PairedReward(Weather(draws, cost=1), [0.5]) for _ in range(2)], []
    for episode in range(9):
        for seed, env in enumerate(envs):
            env.reset(seed=None if episode else seed)
        for env in 5 * envs:
            _, reward, _, _, info = env.step(np.zeros(1))
            assert info["gain"] == pytest.approx(0.25)
            rewards.append(reward)
    assert np.std(rewards) > 50


class Quittable(Weather):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool(action[0] < 0), truncated, info


def test_ending_early_forgoes_what_the_fixed_action_went_on_to_earn():
    env = PairedReward(Quittable(cost=1, noise=0), [1.0])
    env.reset(seed=0)
    assert env.step(-np.ones(1))[4]["gain"] == -1 - 5 * -1
