"""A fresh process for each run, forked from one that has already imported everything.

A crash, a leak or a changed global then ends with its run, and no run pays for the imports.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from rl_lightning.core.errors import RunError
from rl_lightning.sweep.executor import Ask, Executor, Stopped, outcome_of
from rl_lightning.sweep.job import GpuPool


def _stop_when_orphaned() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(connection: Connection, environment: dict[str, str], task: str, argument: Any) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C comes through the caller only, so that it arrives once
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()

    def ask(message: Any) -> Any:
        try:
            connection.send(("ask", message))
            return connection.recv()
        except (OSError, EOFError):
            return None  # orphaned, and about to be stopped

    outcome = outcome_of(task, argument, ask)
    with contextlib.suppress(OSError):
        connection.send(outcome)


def _start_fork_server(preload: str) -> None:
    """Its imports then overlap with the caller's."""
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
    """Runs each task in a fresh process on this machine."""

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

    def _run(self, task: str, argument: Any, answer: Ask, variables: Mapping[str, str]) -> Any:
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
