"""Environments whose reward is mostly, or wholly, beyond the policy's reach."""

import random

import numpy as np
import torch
from gymnasium import spaces

from tests import toys

DRAWS = {
    "own": lambda env: env.np_random.normal(),
    "python": lambda env: random.gauss(),
    "numpy": lambda env: np.random.normal(),
    "torch": lambda env: float(torch.randn(())),
}


class Weather(toys.Constant):
    """Noise, less `cost` times the squared distance of the action from `best`."""

    def __init__(self, draws="own", cost=0.0, best=0.0, noise=100.0, low=-1.0, high=1.0, width=1):
        super().__init__(length=5, action_space=spaces.Box(low, high, (width,)))
        self.draw, self.cost, self.best, self.noise = DRAWS[draws], cost, best, noise

    def step(self, action):
        observation, _, *rest = super().step(action)
        miss = float(np.square(action - np.asarray(self.best)).sum())
        return observation, self.noise * self.draw(self) - self.cost * miss, *rest


def half(observation):
    return 0.5


def restless(observation):
    """Its draws must not shift those of the environment."""
    return random.random() + np.random.random() * float(torch.rand(())) - 1


class Counting:
    """Right only at the first step of an episode."""

    def reset(self):
        self.calls = 0

    def __call__(self, observation):
        self.calls += 1
        return float(self.calls > 1)
