"""What passes between a sweep and the process of one run."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class Job:
    config: dict[str, Any]
    metric: str
    episodes: int
    threads: int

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
    environment: str
    metric: str
    """What scores every run."""
    gpus: list[str]
    """The visible ones, as CUDA_VISIBLE_DEVICES names them."""
