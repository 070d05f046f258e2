"""Weighted completion time on one machine: pick the next job from those that wait.

Smith's rule (1956) is optimal: the highest weight per unit of duration goes first.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Scheduling(gymnasium.Env):
    """An episode has from `fewest` to `jobs` jobs, each a duration and a weight.

    With `padded`, they are rows of a table that ends in zeros, and otherwise a Sequence.
    """

    def __init__(self, jobs: int = 10, fewest: int | None = None, padded: bool = False) -> None:
        self.jobs, self.fewest, self.padded = jobs, fewest or jobs, padded
        table, job = spaces.Box(0, 1, (jobs, 2)), spaces.Box(0, 1, (2,))
        self.observation_space = table if padded else spaces.Sequence(job, stack=True)
        self.action_space = spaces.Discrete(jobs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.jobs + 1)
        self.waiting = self.np_random.uniform(0.1, 1, (count, 2)).astype(np.float32)
        return self._observe(), {}

    def action_masks(self) -> np.ndarray:
        return np.arange(self.jobs) < len(self.waiting)

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Every job that is not done pays its weight for the time that this one takes."""
        cost = float(self.waiting[action, 0] * self.waiting[:, 1].sum())
        self.waiting = np.delete(self.waiting, action, 0)
        return self._observe(), -cost, not len(self.waiting), False, {}

    def _observe(self) -> np.ndarray:
        return np.pad(self.waiting, [(0, (self.jobs - len(self.waiting)) * self.padded), (0, 0)])

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self.waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.waiting = state["waiting"]


def smiths_rule(jobs: np.ndarray) -> int:
    return int(np.argmax(jobs[:, 1] / np.maximum(jobs[:, 0], 1e-9)))


gymnasium.register("Scheduling-v0", Scheduling)
