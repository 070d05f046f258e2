"""Lagrange multipliers that hold the mean cost of an episode at its limit."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.core.devices import widest_float
from rl_lightning.core.distributed import each_ranks
from rl_lightning.networks.normalization import RewardUnit

_SMALL, _FIRST, _LARGEST = 0.1, 1.0, 100.0  # of a multiplier
_EPISODES_AVERAGED = 5
_MARGIN = 0.06  # a policy that aimed at the limit itself would be over it half of the time
_FULL_ERROR = 0.3  # of the limit
_PROPORTIONAL = 1.4
_INTEGRAL_AN_UPDATE, _LARGEST_INTEGRAL_STEP = 1 / 125, 0.2
_UPDATES_OF_TREND, _TRENDS_AHEAD = 200, 1.0
_SETTLES_FROM = 0.3  # of the run


def settled_share(env_steps: int, total_steps: int) -> float:
    """Return how far a constrained run is through its settling phase, from 0 to 1.

    Limits are steered by training episodes, so those have to end up like greedy ones.
    """
    return min(max(env_steps / total_steps - _SETTLES_FROM, 0) / (1 - _SETTLES_FROM), 1)


def penalized(gain: Tensor, costs: Tensor, multipliers: Tensor) -> Tensor:
    """Return the Lagrangian (gain − Σ λ cost) / (1 + Σ λ), of values or of advantages."""
    multipliers = multipliers.to(gain.dtype)
    return (gain - costs.to(gain.dtype) @ multipliers) / (1 + multipliers.sum())


class Limits:
    """A Lagrange multiplier for each cost constraint, under PID control (Stooke et al., 2020).

    The error is relative to the limit, and what is controlled is the multiplier's logarithm. A
    multiplier of 1 makes a step's typical cost weigh as much as a step's typical reward.
    """

    def __init__(self, limits: Mapping[str, float]) -> None:
        self.keys = tuple(sorted(limits))
        self.updates_per_iteration = 1
        self.pace = 1.0
        """The policy's speed, as a share of the usual. An integral that outran it would swing."""
        self._limits = torch.tensor([limits[key] for key in self.keys], dtype=torch.float64)
        self._units = [RewardUnit() for _ in range(1 + len(self.keys))]
        self._control = self._limits.new_zeros(4, len(self.keys))
        self._control[:2] = torch.tensor([[_FIRST], [math.log1p(_FIRST / _SMALL)]], device="cpu")
        """Rows for the multipliers, the integrals, and the mean costs some time ago and now."""
        self._counts = self._limits.new_zeros(2)
        """The episodes that the means are of, and the updates since those last changed."""

    def move_to(self, device: torch.device) -> None:
        """Move its state to a device."""
        nn.ModuleList(self._units).to(device)
        self._limits, self._control, self._counts = (
            each.to(widest_float(device)).to(device)
            for each in (self._limits, self._control, self._counts)
        )

    @property
    def multipliers(self) -> Tensor:
        """The Lagrange multiplier of each cost."""
        return self._control[0]

    @property
    def cost_per_reward(self) -> Tensor:
        """How much of each cost is as large as a reward of 1."""
        sizes = torch.stack([unit.size for unit in self._units])
        return sizes[1:] / sizes[0]

    def update(self, rewards: Tensor, costs: Tensor, episodes: Tensor, totals: Tensor) -> None:
        """Adjust the multipliers to a rollout's steps, and to the episodes that it ended.

        All ranks must call this together. Without an episode, the multipliers stay.
        """
        for unit, values in zip(self._units, [rewards, *costs.unbind(-1)], strict=True):
            unit.observe(values)
        ended = each_ranks(torch.cat([episodes[None], totals])).sum(0).to(self._limits.dtype)
        count, totals = ended.to(self._limits.device).tensor_split([1])
        _, integral, earlier, mean = self._control
        averaged = self._counts[:1].clamp(max=_EPISODES_AVERAGED) + count
        updates = self._counts[1:] + self.updates_per_iteration
        mean = mean + (totals - count * mean) / averaged.clamp(min=1)
        # The policy answers by the update, however many episodes there are.
        earlier = earlier.lerp(mean, (updates / _UPDATES_OF_TREND).clamp(max=1))
        earlier = earlier.where(self._counts[:1] > 0, mean)
        # Going by where the cost is heading, the multiplier eases off before it gets there.
        expected = mean + _TRENDS_AHEAD * (mean - earlier)
        target = self._limits - _MARGIN * self._limits.abs()
        size = _FULL_ERROR * (mean.abs() + target.abs()) / 2
        # No cost at all is within a limit of 0, and lets the multiplier sink slowly.
        error = ((expected - target) / size).clamp(-2, 2).where(size > 0, -0.1)
        step = (updates * _INTEGRAL_AN_UPDATE).clamp(max=_LARGEST_INTEGRAL_STEP)
        most = math.log1p(_LARGEST / _SMALL)
        integral = (integral + self.pace * step * error).clamp(0, most)
        control = integral + _PROPORTIONAL * error
        multipliers = _SMALL * control.clamp(0, most).expm1()
        has_news = count > 0
        new = torch.stack([multipliers, integral, earlier, mean])
        self._control.copy_(new.where(has_news, self._control))
        self._counts.copy_(torch.cat([averaged, updates * ~has_news]))

    def metrics(self) -> dict[str, float]:
        """Return the multipliers, by the names that they are logged as."""
        multipliers = zip(self.keys, self.multipliers.tolist(), strict=True)
        return {f"limit/{key}/multiplier": each for key, each in multipliers}

    def state_dict(self) -> dict[str, Any]:
        """Return its state, for a checkpoint."""
        units = nn.ModuleList(self._units).state_dict()
        return {
            "units": {key: value.numpy(force=True).copy() for key, value in units.items()},
            "control": self._control.numpy(force=True).copy(),
            "counts": tuple(self._counts.tolist()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `state_dict` gave."""
        units = {key: torch.tensor(value) for key, value in state["units"].items()}
        nn.ModuleList(self._units).load_state_dict(units)
        self._control.copy_(torch.tensor(state["control"]))
        self._counts.copy_(torch.tensor(state["counts"]))
