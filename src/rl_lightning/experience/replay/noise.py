"""Exploration noise that lasts over several steps. Each entry of it is standard normal."""

import math

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.randomness import DeviceRng


class PinkNoise:
    """Standard normal noise with a spectrum near 1/f (Eberhard et al., 2023).

    It is a sum of Ornstein-Uhlenbeck processes, with time constants from 1 to `longest` steps. So
    it needs no episode length, and its whole state is a few numbers.
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: DeviceRng) -> None:
        times = np.geomspace(longest, 1, math.ceil(math.log(longest, 4)) + 1)
        self._kept = torch.from_numpy(np.exp(-1 / times)[:, None, None]).float().to(rng.device)
        self._renewed, self._rng = (1 - self._kept.square()).sqrt(), rng
        self.state = rng.normal(len(times), *shape)

    def __call__(self, steps: int) -> Tensor:
        """[steps, envs, actions]"""
        states = self._renewed * self._rng.normal(steps, *self.state.shape)
        for state in states:
            self.state = state.addcmul_(self._kept, self.state)
        return states.sum(1) / math.sqrt(len(self.state))


class HeldNoise:
    """Noise that each env repeats for n ≤ `longest` steps, with a chance in proportion to 1/n².

    That is how FlashSAC explores (Kim et al., 2026).
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: DeviceRng) -> None:
        chances = np.arange(1, longest + 1) ** -2.0
        self._cumulative = torch.from_numpy(chances.cumsum() / chances.sum()).float().to(rng.device)
        self._rng = rng
        self.state = torch.zeros(shape[0], 1 + shape[1], device=rng.device)
        """For each env, the steps that its draw has left, and then the draw."""

    def __call__(self, steps: int) -> Tensor:
        """[steps, envs, actions]"""
        envs, width = self.state.shape
        repeats = torch.bucketize(self._rng.uniform(steps, envs, 1), self._cumulative)
        states = torch.cat([repeats + 1, self._rng.normal(steps, envs, width - 1)], 2)
        for state in states:
            self.state = state.copy_(self.state.where(self.state[:, :1] > 0, state))
            self.state[:, 0] -= 1
        return states[..., 1:].contiguous()


NOISES: dict[str, type[PinkNoise | HeldNoise]] = {"pink": PinkNoise, "held": HeldNoise}
