"""Exploration noise that is correlated in time."""

import math

import numpy as np


class PinkNoise:
    """Standard normal noise with a spectrum near 1/f (Eberhard et al., 2023).

    It is a sum of Ornstein-Uhlenbeck processes, with time constants from 1 to `longest` steps. So
    it needs no episode length, and its whole state is a few numbers.
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: np.random.Generator) -> None:
        times = np.geomspace(longest, 1, math.ceil(math.log(longest, 4)) + 1)
        self._kept = np.exp(-1 / times)[:, None, None]
        self._renewed, self._rng = np.sqrt(1 - self._kept**2), rng
        self.state = rng.standard_normal((len(times), *shape))

    def __call__(self, steps: int) -> np.ndarray:
        """[steps, envs, actions]"""
        states = self._renewed * self._rng.standard_normal((steps, *self.state.shape))
        for state in states:
            state += self._kept * self.state
            self.state = state
        return (states.sum(1) / math.sqrt(len(self.state))).astype(np.float32)
