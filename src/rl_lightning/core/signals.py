"""The signals that ask a run to stop, and handling them for the length of a `with` block."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

# SLURM warns of a time limit with SIGUSR1, on which Lightning would save in mid-epoch.
STOP_SIGNALS = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
]


class Halted(BaseException):
    """Ends acting at once, on request. It is no `Exception`, which would count as a failure."""


class StopRequest:
    """Whether a signal has asked this process to stop. A plain flag, as a handler sets it."""

    is_made = False


def announce_stop(*, can_quit: bool) -> None:
    """Say from a signal handler, where `print` is not safe, that the run is about to stop."""
    hint = "; press Ctrl-C again to quit at once" if can_quit else ""
    with contextlib.suppress(OSError):
        os.write(2, f"\nStopping after this epoch{hint}.\n".encode())


@contextlib.contextmanager
def handling(
    numbers: Iterable[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[dict[signal.Signals, Any]]:
    """Install `handler`, and yield those that it replaces. Only the main thread can, or does."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield previous
    finally:
        for number, replaced in previous.items():
            signal.signal(number, replaced)
