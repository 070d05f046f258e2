"""Values that change with the number of environment steps."""

import math
from typing import Literal

from rl_lightning.core.validation import Count, NonNegative, Positive, SettingError, group


@group
class Schedule:
    """A value that moves from `start` to `end`."""

    kind: Literal["constant", "linear", "cosine", "exponential"] = "linear"
    """`linear` and `cosine` reach `end` after the duration. For `exponential` it is the time
    constant."""
    start: NonNegative
    """The value at step 0."""
    end: NonNegative = 0.0
    """The final value."""
    steps: Count | None = None
    """The duration in env steps. Without it or `fraction`, the whole budget."""
    fraction: Positive | None = None
    """The duration as a share of `total_steps`."""

    def __post_init__(self) -> None:
        if self.steps is not None and self.fraction is not None:
            raise SettingError("steps", "contradicts fraction; set one of them to null")


def value_at(schedule: float | Schedule, step: int, total_steps: int) -> float:
    """Return a schedule's value at an env step. A plain number is constant."""
    if not isinstance(schedule, Schedule):
        return schedule
    progress = step / (schedule.steps or (schedule.fraction or 1.0) * total_steps)
    match schedule.kind:
        case "constant":
            remaining = 1.0
        case "linear":
            remaining = max(0.0, 1.0 - progress)
        case "cosine":
            remaining = (1.0 + math.cos(math.pi * min(progress, 1.0))) / 2
        case "exponential":
            remaining = math.exp(-progress)
    return schedule.end + (schedule.start - schedule.end) * remaining


def crossings(before: int, after: int, interval: int) -> int:
    """Return how many multiples of `interval` lie in (before, after]."""
    return after // interval - before // interval
