import gymnasium
import numpy as np
import pytest

from rl_lightning import PPO, InputError
from tests import toys
from tests.algorithms.running import fit, small, toy


class Hazards(gymnasium.Env):
    """It steps as Safety-Gymnasium does."""

    observation_space = action_space = toys.LINE

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(toys.LINE.shape, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(toys.LINE.shape, np.float32), 1.0, 0.5, False, self.time == 4, {}


def test_the_third_of_six_values_is_a_cost():
    evaluation = {"every": 64, "episodes": 1}
    watch = fit(small(PPO, env=toy(Hazards), limits={"cost": 1}, evaluation=evaluation))
    assert set(watch.curve("eval/cost/cost")) == {2}
    assert set(watch.curve("rollout/episode_return")) == {4}


def test_a_wrapper_that_cannot_pass_them_on_is_the_named_cause():
    with pytest.raises(InputError, match="more than five values"):
        small(PPO, env=toy(lambda: gymnasium.wrappers.TimeLimit(Hazards(), 9)))
