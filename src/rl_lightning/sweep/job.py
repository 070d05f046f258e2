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
    return "final/" if until is None else f"paused/{until}/"


@dataclass(frozen=True, kw_only=True)
class Job:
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
        """Each run is scored on episodes of its own, so that intervals cover their luck too."""
        return int(1_000_000 + self.config["seed_everything"] * self.episodes)


class EpochReport(NamedTuple):
    """Sent after each epoch. A true reply prunes the run."""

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
    """Their numbers or UUIDs. `count` is asked only if the user or a scheduler chose none."""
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
        """The variables that hide all other GPUs from a run, its simulator included."""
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
