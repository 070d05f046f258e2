"""Logged steps in memory, with each observation held once."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_lightning.envs.observations import Arrays
from rl_lightning.experience.replay.ring import Transitions


@dataclass(frozen=True)
class LoggedSteps:
    """A step's next observation is in the next row, or in `finals` if the step is an end.

    An end is a termination, a truncation, or any step whose next observation is not in the next
    row. So shuffled transitions are episodes of one step.
    """

    stored: Arrays
    """The observations and masks, in the narrowest type that holds them."""
    dtypes: dict[str, str]
    """The types in which a policy reads them."""
    actions: np.ndarray
    """Raw, as a policy gives them."""
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    ends: np.ndarray
    """The rows in which `ended` is set."""
    finals: Arrays
    """The next observation of each end. Empty unless transitions were asked for."""
    knows_episodes: bool

    def __len__(self) -> int:
        return len(self.actions)

    def __deepcopy__(self, memo: object) -> "LoggedSteps":
        """A copy of an algorithm, as for weight averaging, shares its data."""
        return self

    @property
    def bytes_per_observation(self) -> int:
        return sum(array.nbytes for array in self.observations(np.zeros(1, int)).values())

    def _widened(self, arrays: Arrays) -> Arrays:
        return {key: rows.astype(self.dtypes[key], copy=False) for key, rows in arrays.items()}

    def observations(self, rows: np.ndarray) -> Arrays:
        return self._widened({key: array.take(rows, 0) for key, array in self.stored.items()})

    def first_rows(self, episodes: np.ndarray) -> np.ndarray:
        return np.where(episodes > 0, self.ends[episodes - 1].astype(np.int64) + 1, 0)

    def transitions(self, rows: np.ndarray, gamma: float, n_steps: int = 1) -> Transitions:
        """Σ γᵏ rₖ up to n steps or the episode's end, and where that leads."""
        rewards, last = self.rewards[rows], rows
        discounts = np.full(len(rows), gamma, np.float32)
        for _ in range(n_steps - 1):
            continues = ~self.ended[last]
            last = last + continues
            rewards = rewards + continues * discounts * self.rewards[last]
            discounts = np.where(continues, discounts * np.float32(gamma), discounts)
        is_end = self.ended[last]
        following = {key: array.take(last + ~is_end, 0) for key, array in self.stored.items()}
        episodes = self.ends.searchsorted(last[is_end].astype(self.ends.dtype))
        for key, array in following.items():
            array[is_end] = self.finals[key][episodes]
        discounts *= ~self.terminated[last]
        return Transitions(
            self.observations(rows),
            self.actions[rows],
            rewards,
            discounts,
            self._widened(following),
        )

    def checksum(self) -> int:
        arrays: Sequence[np.ndarray] = [
            *self.stored.values(),
            *self.finals.values(),
            self.actions,
            self.rewards,
            self.terminated,
            self.ended,
        ]
        checksum = 0
        for array in arrays:
            checksum = zlib.crc32(array.data, checksum)
        return checksum

    def describe(self) -> str:
        if not self.knows_episodes:
            return f"{len(self):,} steps"
        return f"{len(self):,} steps in {len(self.ends):,} episode{'s' * (len(self.ends) > 1)}"
