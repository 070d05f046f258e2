"""Logged steps in memory, each observation held once, and which of them are held out."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rl_lightning.core.output import counted
from rl_lightning.experience.transitions import Transitions
from rl_lightning.functional.by_device import n_step_returns
from rl_lightning.networks.policy import to_tensors
from rl_lightning.spaces.fields import MASK, Arrays

_MOST_MEASURED = 8192
_BLOCKS = 100
_CPU = torch.device("cpu")


def is_time_limit(lengths: np.ndarray) -> bool:
    """Return whether so many episodes have the greatest length that a limit may have ended them."""
    return bool((lengths == lengths.max()).sum() >= max(2, 0.05 * len(lengths)))


@dataclass(frozen=True)
class LoggedSteps:
    """Logged steps in memory.

    A step's next observation is in the next row, or in `finals` if the step is an end.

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
    durations: np.ndarray
    """The length of each step, or empty."""

    def __len__(self) -> int:
        return len(self.actions)

    def __deepcopy__(self, memo: object) -> "LoggedSteps":
        """A copy of an algorithm, as for weight averaging, shares its data."""
        return self

    @property
    def bytes_per_observation(self) -> int:
        """The size of one observation, as a policy reads it."""
        return sum(array.nbytes for array in self.observations(np.zeros(1, int)).values())

    def _widened(self, arrays: Arrays) -> Arrays:
        return {key: rows.astype(self.dtypes[key], copy=False) for key, rows in arrays.items()}

    def observations(self, rows: np.ndarray) -> Arrays:
        """Return the observations in these rows."""
        return self._widened({key: array.take(rows, 0) for key, array in self.stored.items()})

    def clip_rewards(self, limit: float | None) -> None:
        """Clip the rewards to ±`limit`, in place."""
        if limit is not None:
            self.rewards.clip(-limit, limit, out=self.rewards)

    def first_rows(self, episodes: np.ndarray) -> np.ndarray:
        """Return the first row of each of these episodes."""
        return np.where(episodes > 0, self.ends[episodes - 1].astype(np.int64) + 1, 0)

    def transitions(self, rows: np.ndarray, gamma: float, n_steps: int = 1) -> Transitions:
        """Return the n-step transitions that start in these rows."""
        rewards, discounts, reached = n_step_returns(
            torch.from_numpy(rows),
            torch.from_numpy(self.rewards[:, None]),
            torch.from_numpy(self.terminated),
            torch.from_numpy(self._continues),
            torch.from_numpy(self.durations),
            stride=1,
            gamma=gamma,
            n_steps=n_steps,
        )
        last = (reached.numpy() - 1) % len(self)
        is_end = self.ended[last]
        following = {key: array.take(last + ~is_end, 0) for key, array in self.stored.items()}
        episodes = self.ends.searchsorted(last[is_end].astype(self.ends.dtype))
        for key, array in following.items():
            array[is_end] = self.finals[key][episodes]
        return Transitions(
            to_tensors(self.observations(rows), _CPU),
            torch.from_numpy(self.actions[rows]),
            rewards,
            discounts,
            to_tensors(self._widened(following), _CPU),
        )

    @functools.cached_property
    def _continues(self) -> np.ndarray:
        """Whether each row is of the same episode as the one before."""
        return ~np.roll(self.ended, 1)

    def checksum(self, *, with_masks: bool = True) -> int:
        """Return a checksum of the data, by which a resume notices a change."""
        arrays: Sequence[np.ndarray] = [
            *(
                x
                for each in (self.stored, self.finals)
                for k, x in each.items()
                if with_masks or k != MASK
            ),
            self.actions,
            self.rewards,
            self.terminated,
            self.ended,
            self.durations,
        ]
        checksum = 0
        for array in arrays:
            checksum = zlib.crc32(array.data, checksum)
        return checksum

    def describe(self) -> str:
        """Say how many steps and episodes there are."""
        if not self.knows_episodes:
            return f"{len(self):,} steps"
        return f"{len(self):,} steps in {counted(len(self.ends), 'episode')}"


class Split:
    """Which steps are held out: whole episodes, or else stretches of rows, as neighbours are alike.

    The choice does not depend on a run's seed, so that runs on the same data can be compared.
    """

    def __init__(self, steps: LoggedSteps, share: float, needs_episodes: bool) -> None:
        self._steps, rng = steps, np.random.default_rng(0)
        episodes = len(steps.ends)
        self.is_held_out = np.zeros(len(steps), bool)
        if needs_episodes or 1 <= episodes * share <= len(steps) * share / 2:
            ends = steps.ends
        else:
            ends = np.unique(np.linspace(0, len(steps), _BLOCKS + 1).round()[1:]).astype(int) - 1
            ends = ends[ends >= 0]
        count = min(max(round(share * len(ends)), int(share > 0)), len(ends) - 1)
        chosen = rng.choice(len(ends), count, replace=False)
        for index in chosen:
            self.is_held_out[ends[index - 1] + 1 if index else 0 : ends[index] + 1] = True
        self.held_out_episodes = chosen if ends is steps.ends else chosen[:0]
        rows = np.flatnonzero(self.is_held_out)
        self.held_out_steps = len(rows)
        self.measured_rows = rows[:: max(1, -(-len(rows) // _MOST_MEASURED))].copy()
        """Enough of the held-out rows to measure a loss at each epoch."""

    def training_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample rows that are not held out."""
        rows = rng.integers(len(self._steps), size=count)
        while len(redraw := np.flatnonzero(self.is_held_out[rows])):
            rows[redraw] = rng.integers(len(self._steps), size=len(redraw))
        return rows

    def training_episodes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample episodes that are not held out."""
        ends = self._steps.ends
        episodes = rng.integers(len(ends), size=count)
        while len(redraw := np.flatnonzero(self.is_held_out[ends[episodes]])):
            episodes[redraw] = rng.integers(len(ends), size=len(redraw))
        return episodes
