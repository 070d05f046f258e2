"""Observations that the first release read otherwise than today."""

import gymnasium
import numpy as np
from gymnasium import spaces


class PricesAndPlanes(gymnasium.Env):
    observation_space = spaces.Dict(
        planes=spaces.Box(0, 1, (12, 8, 8), np.uint8), prices=spaces.Box(0, np.inf, (5, 6, 5))
    )
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return {
            "planes": self.np_random.integers(2, size=(12, 8, 8), dtype=np.uint8),
            "prices": self.np_random.normal(100, 1, (5, 6, 5)).astype(np.float32),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action[0]), self.np_random.random() < 0.3, False, {}


SETTINGS = {
    "env": {"factory": "tests.envs.boards.PricesAndPlanes"},
    "network": {"hidden_sizes": [4], "image_features": 4, "shared": True},
    "rollout": {"steps": 8, "minibatch_size": 8},
    "evaluation": {"every": None},
}
