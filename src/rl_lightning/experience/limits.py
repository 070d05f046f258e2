"""Lagrange multipliers that hold the mean cost of an episode at its limit."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_lightning.core.distributed import gather
from rl_lightning.networks.normalization import RewardUnit

_SMALL, _LARGEST = 0.01, 100.0  # of a multiplier
_EPISODES_AVERAGED = 5
_PROPORTIONAL, _DERIVATIVE = 1.0, 0.5
_INTEGRAL_AN_UPDATE, _LARGEST_INTEGRAL_STEP = 1 / 200, 0.1


class Limits:
    """PID control of each multiplier (Stooke et al., 2020), which depends on no units.

    The error is relative to the limit, and what is controlled is the multiplier's logarithm. A
    multiplier of 1 makes a step's typical cost weigh as much as a step's typical reward.
    """

    def __init__(self, limits: Mapping[str, float]) -> None:
        self.keys = tuple(sorted(limits))
        self.updates_per_cycle = 1
        self._limits = np.array([limits[key] for key in self.keys], float)
        self._units = [RewardUnit() for _ in range(1 + len(self.keys))]
        self.multipliers, self._integral, self._error, self._mean = np.zeros((4, len(self.keys)))
        self._episodes = self._updates = 0

    @property
    def cost_per_reward(self) -> np.ndarray:
        """How much of each cost is as large as a reward of 1."""
        reward, *costs = (unit.size for unit in self._units)
        return np.array(costs) / reward

    def penalized(self, gain: Any, costs: Any, multipliers: Any = None) -> Any:
        """(gain − Σ λ cost) / (1 + Σ λ), for rewards or advantages, with costs in their units."""
        multipliers = self.multipliers if multipliers is None else multipliers
        return (gain - costs @ multipliers) / (1 + multipliers.sum())

    def penalized_rewards(self, columns: np.ndarray) -> np.ndarray:
        """From a last axis that has the reward, then each cost as the environment gave it."""
        costs = columns[..., 1:] / self.cost_per_reward
        return self.penalized(columns[..., 0], costs).astype(columns.dtype)

    def follow(self, rewards: np.ndarray, costs: np.ndarray, totals: np.ndarray) -> None:
        """Takes a cycle's steps, and the costs of the episodes that it ended. All ranks call it."""
        for unit, values in zip(self._units, [rewards, *np.moveaxis(costs, -1, 0)], strict=True):
            unit.follow(values)
        self._updates += self.updates_per_cycle
        if not (count := len(totals := np.concatenate(gather(totals)))):
            return
        self._episodes = min(self._episodes, _EPISODES_AVERAGED) + count
        self._mean = self._mean + (totals.mean(0) - self._mean) * count / self._episodes
        size = (np.abs(self._mean) + np.abs(self._limits)) / 2
        # No cost at all is within a limit of 0, and lets the multiplier sink slowly.
        error = np.divide(self._mean - self._limits, size, np.full_like(size, -0.1), where=size > 0)
        # The policy answers by the update, however many episodes there are.
        step = min(self._updates * _INTEGRAL_AN_UPDATE, _LARGEST_INTEGRAL_STEP)
        most, rise = math.log1p(_LARGEST / _SMALL), np.maximum(error - self._error, 0)
        self._integral = (self._integral + step * error).clip(0, most)
        control = self._integral + _PROPORTIONAL * error + _DERIVATIVE * rise
        self.multipliers = _SMALL * np.expm1(control.clip(0, most))
        self._error, self._updates = error, 0

    def metrics(self) -> dict[str, float]:
        return {
            f"limit/{k}/multiplier": x for k, x in zip(self.keys, self.multipliers, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        units = nn.ModuleList(self._units).state_dict()
        return {
            "units": {key: value.numpy().copy() for key, value in units.items()},
            "control": np.array([self.multipliers, self._integral, self._error, self._mean]),
            "counts": (self._episodes, self._updates),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        units = {key: torch.tensor(value) for key, value in state["units"].items()}
        nn.ModuleList(self._units).load_state_dict(units)
        self.multipliers, self._integral, self._error, self._mean = state["control"]
        self._episodes, self._updates = state["counts"]
