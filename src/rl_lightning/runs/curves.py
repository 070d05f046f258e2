"""The few curves of a run that its advice rests on. They are saved with it, and stay short."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_lightning.envs.episode_metrics import EXCESS
from rl_lightning.networks.policy import Policy

WEIGHT_SIZE, WEIGHT_CHANGE = "weights/size", "weights/change"
"""The norm of the policy's weights, and that of an epoch's change as a share of it."""
WITHIN_LIMITS = "eval/within_limits"
"""1 for an evaluation that met the limits, and 0 for one that did not."""

_KEPT = (
    "rollout/episode_return",
    "rollout/episode_length",
    "eval/mean_return",
    WITHIN_LIMITS,
    "policy/kl",
    "policy/entropy",
    "value/explained_variance",
    WEIGHT_SIZE,
    WEIGHT_CHANGE,
)
_MOST_POINTS = 50


def _merge_a_pair(points: list[list[float]]) -> None:
    """The pair that stands for the fewest reports, so that points stay spread over the run.

    The first point stays, as what the run began with.
    """
    at = min(range(1, len(points) - 1), key=lambda i: points[i][2] + points[i + 1][2])
    pair = np.array(points[at : at + 2])
    step, value = np.average(pair[:, :2], axis=0, weights=pair[:, 2])
    points[at : at + 2] = [[round(step), float(value), int(pair[:, 2].sum())]]


class History:
    """The curves of a run that its advice rests on, each of at most 50 points."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.points: dict[str, list[list[float]]] = {k: list(x) for k, x in (saved or {}).items()}
        """By metric: a step, a value, and the number of reports that these are the means of."""
        self._weights: torch.Tensor | None = None

    @property
    def is_partial(self) -> bool:
        """Whether it begins in the middle of a run."""
        return bool(self.points.get(WEIGHT_SIZE)) and self.points[WEIGHT_SIZE][0][0] > 0

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add an epoch's metrics, and merge old points to keep each curve short."""
        if (excess := metrics.get(f"eval/{EXCESS}")) is not None:
            metrics = {**metrics, WITHIN_LIMITS: excess <= 0}
        for name in _KEPT:
            if np.isfinite(value := float(metrics.get(name, np.nan))):
                points = self.points.setdefault(name, [])
                points.append([step, value, 1])
                if len(points) > _MOST_POINTS:
                    _merge_a_pair(points)

    @torch.no_grad()
    def add_weights(self, step: int, policy: Policy) -> None:
        """Add the size of the policy's weights, and how far they moved since the last call."""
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
        """Return a curve's values between two shares of the steps so far."""
        steps, values, _ = np.reshape(self.points.get(name, []), (-1, 3)).T
        steps = steps - (self.points[WEIGHT_SIZE][0][0] if self.is_partial else 0)
        shares = steps / max(steps.max(initial=0), 1)
        return values[(start <= shares) & (shares <= end)]

    def total(self, name: str) -> float:
        """Return the sum of a metric over all epochs."""
        return sum(value * reports for _, value, reports in self.points.get(name, []))

    def mean(self, name: str, start: float = 0.0, end: float = 1.0) -> float:
        """Return the mean of `values`, or NaN without any, so that any comparison is false."""
        values = self.values(name, start, end)
        return float(values.mean()) if len(values) else np.nan
