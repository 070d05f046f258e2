"""An environment whose score is one of its arguments, so that a sweep's answer is known."""

import os
import time

import gymnasium
import numpy as np

from tests.fitting import TINY


class Payout(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0, delay=0.0):
        self.reward, self.delay, self.steps = reward, delay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        time.sleep(self.delay)
        if self.steps > 20 and self.reward == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.steps > 20 and self.reward == "crash":
            os._exit(7)
        reward = 0.0 if isinstance(self.reward, str) else self.reward
        if self.reward == "gpu":
            reward = float(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0])
        info = {"is_success": reward < 1.5, "profit": -reward}  # both disagree with the return
        return np.zeros(1, np.float32), reward, True, False, info


gymnasium.register("Payout-v0", Payout)

PAYOUT = [*TINY, "--model.env.id=tests.sweep.payout:Payout-v0", "--episodes=3"]
REWARD = "model.env.kwargs.reward"
