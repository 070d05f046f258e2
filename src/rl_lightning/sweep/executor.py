"""Where a sweep's runs take place, and what passes between the sweep and each of them."""

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.signals import announce_stop, handling
from rl_lightning.core.threads import usable_cores

_VISIBLE = "CUDA_VISIBLE_DEVICES"
Ask = Callable[[Any], Any]
"""Sends a message from a task to its caller, and returns the reply."""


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


class Stopped(Exception):
    """A signal stopped the sweep before it was done. Running it again carries on."""

    def __init__(self, by: signal.Signals = signal.SIGTERM) -> None:
        super().__init__(by)
        self.by = by


class Lost(RunError):
    """The machine of a task has gone, so it may be tried on another."""


def outcome_of(task: str, *arguments: object) -> tuple[str, Any]:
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
        """Return the threads for each run."""
        return max(usable_cores() // workers, 1)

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
                announce_stop(can_quit=True)
            received.append(signal.Signals(number))

        try:
            with handling((signal.SIGINT, signal.SIGTERM), handle):
                yield
        except Stopped as stopped:
            stopped.by = received[0] if received else stopped.by
            raise


class InThisProcess(Executor):
    """Runs one task at a time, for a caller whose settings may hold anything, such as a lambda."""

    def __init__(self, arguments: Sequence[object]) -> None:
        """Each task is also given these."""
        super().__init__()
        self._arguments = arguments

    def run(self, task: str, argument: Any, answer: Ask = lambda message: None) -> Any:
        return import_object(task)(argument, answer, *self._arguments)


def _stop_when_orphaned() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(
    connection: Connection, environment: dict[str, str], task: str, argument: object
) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C comes through the caller only, so that it arrives once
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()

    def ask(message: object) -> object:
        try:
            connection.send(("ask", message))
            return connection.recv()
        except (OSError, EOFError):
            return None  # orphaned, and about to be stopped

    outcome = outcome_of(task, argument, ask)
    with contextlib.suppress(OSError):
        connection.send(outcome)


def _start_fork_server(preload: str) -> None:
    """Start it early, so that its imports overlap with the caller's."""
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload([preload])
    resource_tracker.ensure_running()  # first, as it unblocks signals
    # The server inherits the mask, or Ctrl-C during its imports would print a traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Processes(Executor):
    """Runs each task in a fresh process, forked from one that has already imported everything.

    A crash, a leak or a changed global then ends with its run, and no run pays for the imports.
    """

    def __init__(self, preload: str) -> None:
        super().__init__()
        self.gpus = GpuPool(())
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        if can_fork:
            _start_fork_server(preload)
        self._running: set[BaseProcess] = set()

    def run(self, task: str, argument: Any, answer: Ask = lambda message: None) -> Any:
        with self.gpus.borrowed() as variables:
            return self._run(task, argument, answer, variables)

    def _run(self, task: str, argument: object, answer: Ask, variables: Mapping[str, str]) -> Any:
        if self.stopping.is_set():
            raise Stopped
        ours, theirs = self._context.Pipe()
        process = self._context.Process(
            target=_serve, args=(theirs, {**os.environ, **variables}, task, argument)
        )
        process.start()
        theirs.close()
        self._running.add(process)
        try:
            if self.stopping.is_set():  # while it was starting
                process.terminate()
            return self._await_result(process, ours, answer)
        except BaseException:
            process.terminate()
            raise
        finally:
            ours.close()
            process.join()
            self._running.discard(process)

    def _await_result(self, process: BaseProcess, connection: Connection, answer: Ask) -> Any:
        # Env workers may hold the pipe open after a crash, so the process is watched as well.
        while connection in wait([connection, process.sentinel]):
            try:
                kind, content = connection.recv()
            except (EOFError, OSError):
                break
            if kind != "ask":
                process.join()
                if kind == "raise":
                    raise content
                return content
            reply = answer(content)
            with contextlib.suppress(OSError):
                connection.send(reply)
        process.join()
        if self.stopping.is_set():
            raise Stopped
        raise RunError(f"its process died with exit code {process.exitcode}")

    def stop(self, *, kill: bool = False) -> None:
        super().stop()
        for process in list(self._running):
            (process.kill if kill else process.terminate)()
