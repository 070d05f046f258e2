"""What a run with random actions saw."""

from dataclasses import dataclass, field

import numpy as np

from rl_lightning.envs.episode_metrics import Report


class Scale:
    """The range and spread of a stream of arrays, over all their entries."""

    def __init__(self) -> None:
        self.count, self.low, self.high = 0, np.inf, -np.inf
        self.non_finite = 0
        self.first_non_finite_step: int | None = None
        self._sum = self._squares = 0.0

    def add(self, array: np.ndarray, step: int) -> None:
        values = array[np.isfinite(array)].astype(np.float64)
        if values.size < array.size:
            self.first_non_finite_step = self.first_non_finite_step if self.non_finite else step
            self.non_finite += 1
        if values.size:
            self.count += values.size
            self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
            self._sum += values.sum()
            self._squares += values @ values

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def std(self) -> float:
        return max(self._squares / self.count - self.mean**2, 0.0) ** 0.5


@dataclass
class Fault:
    """Something that would stop training, as it was first seen."""

    what: str
    step: int
    count: int = 1


@dataclass
class RandomPlay:
    scales: dict[str, Scale] = field(default_factory=dict)
    """By observation key."""
    reward: Scale = field(default_factory=Scale)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    truncations: int = 0
    outside_space: int = 0
    """Observations that the observation space does not contain."""
    steps: int = 0
    seconds: float = 0.0
    """Time spent inside the environment."""
    reports: list[Report] = field(default_factory=list)
    faults: dict[str, Fault] = field(default_factory=dict)
    """By observation key, the values other than NaN and infinity that its space cannot hold."""
    stopped_by: str | None = None
    """The fault that the run could not get past."""
