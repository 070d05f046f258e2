"""Stepping an environment by the clock."""

import time
from collections import deque
from typing import Any

import gymnasium

from rl_lightning.core.signals import Halted, StopRequest

LATE_SHARE = 0.1
"""A step is late if it begins more than this share of a period after its time."""
_LONGEST_SLEEP = 0.05  # between two looks at whether to stop
_MOST_UNREAD = 1_000_000


class RealTime(gymnasium.Wrapper):
    """Begins each step one period after the last. It never hurries to make up for a late one.

    With `waits` off, the env's owner keeps the time, and this only measures.
    """

    def __init__(self, env: gymnasium.Env, period: float, *, waits: bool = True) -> None:
        super().__init__(env)
        self._period, self._waits = period, waits
        self._due = 0.0
        self._is_first, self._has_halted = True, False
        self._lateness: deque[float] = deque(maxlen=_MOST_UNREAD)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._is_first = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> Any:
        self._wait()
        now = time.perf_counter()
        lateness = max(now - self._due, 0.0)
        if not self._is_first:  # a reset takes as long as it takes
            self._lateness.append(lateness)
        keeps_beat = self._waits and lateness <= LATE_SHARE * self._period
        self._due = (self._due if keeps_beat else now) + self._period
        self._is_first = False
        return self.env.step(action)

    def _wait(self) -> None:
        while True:
            # Only once, as the steps that hand the plant back come after it.
            if StopRequest.is_made and not self._has_halted:
                self._has_halted = True
                raise Halted
            if not self._waits or (left := self._due - time.perf_counter()) <= 0:
                return
            time.sleep(min(left, _LONGEST_SLEEP))

    def take_lateness(self) -> list[float]:
        """Return the seconds by which each step since the last call was late. It is thread-safe."""
        return [self._lateness.popleft() for _ in range(len(self._lateness))]
