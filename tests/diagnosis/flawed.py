"""Three-step episodes that pay 1, 2 and 3, with one flaw to choose."""

import gymnasium
import numpy as np


class Flawed(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, flaw=None):
        self.flaw = flaw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        at_two = {"nan": np.nan, "outside": 200, "unseeded": np.random.random()}
        return np.float32([at_two.get(self.flaw, 20) if self.time == 2 else 10 * self.time])

    def step(self, action):
        self.time += 1
        reward = {"infinite": np.inf, "zero": 0}.get(self.flaw, self.time)
        return self.observe(), reward, self.time == 3 and self.flaw != "endless", False, {}


gymnasium.register("Flawed-v0", Flawed)
