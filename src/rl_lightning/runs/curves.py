"""The few curves of a run that its advice rests on. They are saved with it, and stay short."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_lightning.networks.policy import Policy

WEIGHT_SIZE, WEIGHT_CHANGE = "weights/size", "weights/change"
"""The norm of the policy's weights, and that of an epoch's change as a share of it."""

_KEPT = (
    *("rollout/episode_return", "rollout/episode_length", "eval/mean_return"),
    *("policy/kl", "policy/entropy", "value/explained_variance", WEIGHT_SIZE, WEIGHT_CHANGE),
)
_MOST_POINTS = 256


class History:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.points: dict[str, list[list[float]]] = {k: list(x) for k, x in (saved or {}).items()}
        """By metric, pairs of a step and a value."""
        self._weights: torch.Tensor | None = None

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in filter(metrics.__contains__, _KEPT):
            points = self.points.setdefault(name, [])
            points.append([step, float(metrics[name])])
            if len(points) > _MOST_POINTS:  # the first stays, as what the run began with
                points[1:] = np.reshape(points[1:], (-1, 2, 2)).mean(1).tolist()

    @torch.no_grad()
    def add_weights(self, step: int, policy: Policy[Any]) -> None:
        networks = nn.ModuleList(each.network for each in policy.each())
        learning = [each.flatten() for each in networks.parameters() if each.requires_grad]
        weights, before = torch.cat(learning).float() if learning else None, self._weights
        self._weights = weights
        if weights is None:
            return
        size = float(weights.norm())
        if before is not None and before.shape == weights.shape:
            change = float((weights - before).norm()) / max(size, 1e-30)
            self.add(step, {WEIGHT_SIZE: size, WEIGHT_CHANGE: change})
        elif WEIGHT_SIZE not in self.points:
            self.add(step, {WEIGHT_SIZE: size})

    def values(self, name: str, start: float = 0.0, end: float = 1.0) -> np.ndarray:
        """Those between two shares of the steps so far."""
        steps, values = np.reshape(self.points.get(name, []), (-1, 2)).T
        shares = steps / max(steps.max(initial=0), 1)
        return values[(start <= shares) & (shares <= end) & np.isfinite(values)]

    def mean(self, name: str, start: float = 0.0, end: float = 1.0) -> float:
        """NaN if there is none, so that every comparison with it is false."""
        values = self.values(name, start, end)
        return float(values.mean()) if len(values) else np.nan
