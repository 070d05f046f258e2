"""What a contender's module provides: `train(workload, seed, until=None) -> Trained`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Act = Callable[[Any, bool], Any]
"""From one raw observation, and whether to be greedy, to an action."""

Until = Callable[[Act], bool]
"""Asked every CHECK_EVERY env steps whether training may stop."""

CHECK_EVERY = 8192


@dataclass(frozen=True, kw_only=True)
class Trained:
    act: Act
    seconds: float  # from the first env step to the end of the last update
    steps: int
    updates: int
    parameters: int  # trainable ones, or 0 if the library does not say
    seconds_preparing: float = 0.0  # on graphs: tracing, and building or loading
