"""What all datasets share: a clock, and epochs that are a whole number of iterations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from rl_lightning.core.errors import InputError
from rl_lightning.core.signals import Halted
from rl_lightning.envs.env_batch import TrainingEnvs

Batch = TypeVar("Batch")


Graphed = Callable[[Callable[..., Any], str], Callable[..., Any]]
"""Takes a function of tensors and its name, and gives one that runs it as a graph."""


class Mean(NamedTuple):
    """A mean, with the number of values behind it."""

    value: float
    weight: float


class Clock:
    """One rank's place in a run. Alone it counts updates, and a `Collector` counts env steps."""

    def __init__(self, seed: int, rank: int, stride: int = 1) -> None:
        self.stride = stride
        """The steps, over all ranks, that one step here stands for if every row is valid."""
        self.env_steps = 0
        self.seconds = 0.0
        """Spent on making batches."""
        self.rng = np.random.default_rng([seed, rank])
        self.is_halted = False
        """Whether acting was stopped on request, which ends the epoch and the run."""

    @property
    def is_behind(self) -> bool:
        """Whether acting in real time is so far ahead that this iteration's updates must go."""
        return False

    def stop_acting(self) -> None:
        """Hand a plant that runs in real time back to its controller, until the next iteration."""

    @property
    def envs(self) -> TrainingEnvs:
        """The training envs, for callbacks."""
        raise InputError("there are no training envs, as this algorithm learns from data alone")

    def take_metrics(self) -> dict[str, Mean]:
        """Return what to log for the time since the last call."""
        return {}

    def follow_metrics(self, metrics: Mapping[str, float]) -> None:
        """Take an epoch's metrics, which are the same on every rank, for a curriculum."""

    def snapshot(self) -> dict[str, Any]:
        """Return its state, for a checkpoint."""
        return {"rng": self.rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Restore a snapshot. Returns the reason if episodes had to start afresh."""
        self.rng.bit_generator.state = state["rng"]
        return None

    def can_make_room(self, longest_episode: int) -> bool:
        """Return whether episodes have had their chance to end, where making room restarts them."""
        return True

    def make_room(self) -> None:
        """Close any environments until they are next needed, if `env.max_open` allows no other."""

    def close(self) -> None:
        """Close any environments."""


class IterationDataset(IterableDataset[Batch], ABC, Generic[Batch]):
    """The training loop, as a dataset whose epochs are a whole number of iterations.

    Lightning prefetches from an iterable with no length, which would make rollouts stale.

    Its length is an upper bound. Nothing may be left to do after an iteration's last batch,
    since Lightning stops reading there.
    """

    def __init__(self, clock: Clock, steps_per_env: int, total_steps: int) -> None:
        self.clock, self.total_steps = clock, total_steps
        self.iteration_steps = steps_per_env * clock.stride
        self.iterations_per_epoch = 1
        self.on_iteration_start: Callable[[bool], None] = lambda is_first_of_epoch: None

    @property
    @abstractmethod
    def updates_per_iteration(self) -> int:
        """The most updates that one iteration makes."""

    @abstractmethod
    def iteration(self) -> Iterator[Batch]:
        """Collect any new experience, and yield a batch for each update."""

    @abstractmethod
    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        """Return its state for a checkpoint, with or without the replay buffer's contents."""

    @abstractmethod
    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        """Restore a snapshot. `episodes_continue` says whether the envs were restored too."""

    def take_feedback(self, feedback: dict[str, Any]) -> None:
        """Take what the loss found out about the last batch, such as its TD errors."""

    def use_graphs(self, graphed: Graphed) -> None:
        """Run as graphs whatever else than the update repeats on a device with fixed shapes."""

    def recurs(self, batch: Batch) -> bool:
        """Return whether batches of this shape come often enough to earn a graph."""
        return True

    @property
    def planned_updates(self) -> int:
        """The most updates that the whole run makes."""
        return math.ceil(self.total_steps / self.iteration_steps) * self.updates_per_iteration

    @property
    def epochs_left(self) -> int:
        """The epochs until the budget is spent."""
        steps = self.total_steps - self.clock.env_steps
        return math.ceil(steps / (self.iteration_steps * self.iterations_per_epoch))

    def size_epochs(self, steps: int, accumulate: int) -> None:
        """Make an epoch about `steps` env steps, and a whole number of accumulated updates."""
        multiple = accumulate // math.gcd(accumulate, self.updates_per_iteration)
        self.iterations_per_epoch = max(1, steps // self.iteration_steps // multiple) * multiple

    def __len__(self) -> int:
        return self.iterations_per_epoch * self.updates_per_iteration

    def __iter__(self) -> Iterator[Batch]:
        for index in range(self.iterations_per_epoch):
            if self.clock.env_steps >= self.total_steps:
                return
            self.on_iteration_start(index == 0)
            try:
                yield from self.iteration()
            except Halted:
                self.clock.is_halted = True
                return


class WholeEpochs(IterableDataset[Iterator[Batch]]):
    """One Lightning batch an epoch: an iterator over the dataset's own batches."""

    def __init__(self, dataset: IterationDataset[Batch]) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Iterator[Batch]]:
        yield iter(self._dataset)
