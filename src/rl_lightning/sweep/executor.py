"""Where a sweep's runs take place: in this process, in others here, or on a cluster."""

import contextlib
import os
import signal
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.signals import handling

Ask = Callable[[Any], Any]
"""Sends a message from a task to its caller, and returns the reply."""


class Stopped(Exception):
    """A signal stopped the sweep before it was done. Running it again carries on."""

    def __init__(self, by: signal.Signals = signal.SIGTERM) -> None:
        super().__init__(by)
        self.by = by


class Lost(RunError):
    """The machine of a task has gone, so it may be tried on another."""


def outcome_of(task: str, *arguments: Any) -> tuple[str, Any]:
    """Run a task, and give "return" and its result, or "raise" and an error fit to pickle."""
    try:
        return "return", import_object(task)(*arguments)
    except Stopped as error:
        return "raise", error
    except InputError as error:
        return "raise", InputError(str(error))
    except RunError as error:
        return "raise", RunError(str(error))
    except Exception:
        return "raise", RunError(traceback.format_exc().rstrip())


class Executor(ABC):
    """Runs tasks, from any number of threads, until `stop` is called."""

    capacity = 1
    """How many runs it takes at once, unless the user asks for more."""

    def __init__(self) -> None:
        self.stopping = threading.Event()

    @abstractmethod
    def run(self, task: str, argument: Any, answer: Ask = lambda message: None) -> Any:
        """Call `task(argument, ask)`. Only the process that runs it imports the task."""

    def threads(self, workers: int) -> int:
        """Return the threads for each run.

        A scheduler may allow fewer cores than the machine has.
        """
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return max((cores or 1) // workers, 1)

    def stop(self, *, kill: bool = False) -> None:
        """Ask the running tasks to save their work and end, or kill them."""
        self.stopping.set()

    @contextlib.contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """Make Ctrl-C or SIGTERM stop the tasks, and a second Ctrl-C kill them."""
        received: list[signal.Signals] = []

        def handle(number: int, frame: FrameType | None) -> None:
            self.stop(kill=number == signal.SIGINT and number in received)
            if not received:
                with contextlib.suppress(OSError):  # `print` is not safe in a signal handler
                    os.write(
                        2, b"\nStopping after this epoch; press Ctrl-C again to quit at once.\n"
                    )
            received.append(signal.Signals(number))

        try:
            with handling((signal.SIGINT, signal.SIGTERM), handle):
                yield
        except Stopped as stopped:
            stopped.by = received[0] if received else stopped.by
            raise


class InThisProcess(Executor):
    """Runs one task at a time, for a caller whose settings may hold anything, such as a lambda."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        """Each task is also given these."""
        super().__init__()
        self._arguments = arguments

    def run(self, task: str, argument: Any, answer: Ask = lambda message: None) -> Any:
        return import_object(task)(argument, answer, *self._arguments)
