"""What passes between a sweep and the process of one run, its GPU included."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def metrics_prefix(until: int | None) -> str:
    """Return the prefix of a run's scores: `final/`, or that of a pause."""
    return "final/" if until is None else f"paused/{until}/"


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run to train and score, as it is sent to a worker."""

    config: dict[str, Any]
    metric: str
    episodes: int
    threads: int
    until: int | None = None
    """The step from which the run pauses, to be scored before it is done."""
    seconds: float = math.inf
    """After which it pauses in any case."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """That make it the sweep's run."""

    @property
    def first_episode_seed(self) -> int:
        """The seed of its first scoring episode.

        Each run has its own, so intervals cover their luck.
        """
        return int(1_000_000 + self.config["seed_everything"] * self.episodes)


class EpochReport(NamedTuple):
    """What a run sends after each epoch. A true reply prunes it."""

    progress: float
    """The share of the budget that is spent."""
    latest_score: float | None


class Overview(NamedTuple):
    """What a sweep learns of its runs by checking their configs."""

    algorithm: str
    environments: list[str]
    """Of each point."""
    metric: str
    """What scores every run."""
    gpus: list[str]
    """The visible ones, as CUDA_VISIBLE_DEVICES names them."""
    sources: dict[str, str]
    """A digest of each package and file that the scores depend on."""


def visible_gpus(count: Callable[[], int]) -> list[str]:
    """Return their numbers or UUIDs. `count` is asked only if no one has chosen any."""
    if _VISIBLE not in os.environ:
        return [str(number) for number in range(count())]
    names = (name.strip() for name in os.environ[_VISIBLE].split(","))
    # CUDA reads the list up to its first invalid entry, such as -1.
    return list(
        itertools.takewhile(lambda name: name.isdecimal() or name[:4] in ("GPU-", "MIG-"), names)
    )


class GpuPool:
    """Lends each run the GPU that has the fewest runs on it."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._runs = dict.fromkeys(gpus, 0)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[dict[str, str]]:
        """Lend a GPU, and yield the variables that hide all others from a run and its simulator."""
        if len(self._runs) < 2:
            yield {}
            return
        with self._lock:
            gpu = min(self._runs, key=self._runs.__getitem__)
            self._runs[gpu] += 1
        try:
            yield {_VISIBLE: gpu}
        finally:
            with self._lock:
                self._runs[gpu] -= 1
