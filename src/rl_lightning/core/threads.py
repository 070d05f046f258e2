"""A thread beside the caller's, and the queue by which its results and its failure come back."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any


def usable_cores() -> int:
    """Return the cores that this process may use, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """Runs a function in a thread of its own. The function `put`s items, for others to `take`."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.put, self.waiting = self._items.put, self._items.qsize
        # A daemon, so that a simulator which hangs cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, args=(work,), name=name, daemon=True)
        self.start, self.join = self._thread.start, self._thread.join

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self.put(error)

    def take(self) -> Any:
        """Wait for the next item. If the function has failed instead, raise its error."""
        if isinstance(item := self._items.get(), BaseException):
            self.put(item)  # so that nobody who asks again waits for ever
            raise item
        return item
