"""What both kinds of dataset share: an epoch is a whole number of collect-and-update cycles."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import IterableDataset

from rl_lightning.experience.collect.collector import Collector

Batch = TypeVar("Batch")


class CycleDataset(IterableDataset[Batch], ABC, Generic[Batch]):
    """Lightning prefetches from an iterable with no length, which would make rollouts stale.

    So this has one, as an upper bound. Nothing may be left to do after a cycle's last batch, since
    Lightning stops reading there.
    """

    def __init__(self, collector: Collector, steps_per_env: int, total_steps: int) -> None:
        self.collector, self.total_steps = collector, total_steps
        self.cycle_steps = steps_per_env * collector.stride
        self.cycles_per_epoch = 1
        self.on_cycle_start: Callable[[bool], None] = lambda is_first_of_epoch: None

    @property
    @abstractmethod
    def updates_per_cycle(self) -> int:
        """At most."""

    @abstractmethod
    def cycle(self) -> Iterator[Batch]: ...

    @abstractmethod
    def snapshot(self, with_replay: bool) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None: ...

    def take_feedback(self, feedback: dict[str, Any]) -> None:
        """What the loss found out about the last batch."""

    def keep_on_device(self) -> None:
        """Hold what batches are drawn from on the policy's device, if it is not there already."""

    def recurs(self, batch: Batch) -> bool:
        """Whether batches of this shape come so often that a graph should be built for them."""
        return True

    @property
    def planned_updates(self) -> int:
        return math.ceil(self.total_steps / self.cycle_steps) * self.updates_per_cycle

    @property
    def epochs_left(self) -> int:
        steps = self.total_steps - self.collector.env_steps
        return math.ceil(steps / (self.cycle_steps * self.cycles_per_epoch))

    def size_epochs(self, steps: int, accumulate: int) -> None:
        """About `steps` env steps an epoch, and a whole number of accumulated updates."""
        multiple = accumulate // math.gcd(accumulate, self.updates_per_cycle)
        self.cycles_per_epoch = max(1, steps // self.cycle_steps // multiple) * multiple

    def __len__(self) -> int:
        return self.cycles_per_epoch * self.updates_per_cycle

    def __iter__(self) -> Iterator[Batch]:
        for index in range(self.cycles_per_epoch):
            if self.collector.env_steps >= self.total_steps:
                return
            self.on_cycle_start(index == 0)
            yield from self.cycle()


class WholeEpochs(IterableDataset[Iterator[Batch]]):
    """One Lightning batch an epoch: an iterator over the dataset's own batches."""

    def __init__(self, dataset: CycleDataset[Batch]) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Iterator[Batch]]:
        yield iter(self._dataset)
