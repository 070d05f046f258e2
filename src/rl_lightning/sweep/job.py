"""What passes between a sweep and the process of one run."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class Job:
    config: dict[str, Any]
    episodes: int
    threads: int

    @property
    def first_episode_seed(self) -> int:
        """Each run is scored on episodes of its own, so that intervals cover their luck too."""
        return int(1_000_000 + self.config["seed_everything"] * self.episodes)


class Report(NamedTuple):
    """Sent after each epoch. A true reply prunes the run."""

    progress: float
    """The share of the budget that is spent."""
    latest_return: float | None
