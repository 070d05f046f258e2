"""Copies of an environment, shared among worker processes and this one."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.env_worker import Channel, serve, start_shielded
from rl_lightning.envs.episode_metrics import Report
from rl_lightning.envs.observations import Arrays, concatenate
from rl_lightning.envs.shared_steps import SharedSteps
from rl_lightning.envs.vector import EnvBatch, Step

_SECONDS_TO_CLOSE = 2.0

BatchMaker = Callable[[range], EnvBatch]
"""Opens the copies with these numbers. Its snapshot has a dict for each copy."""


def with_workers(
    make: BatchMaker, layout: Layout, copies: range, workers: int, rows_per_copy: int = 1
) -> EnvBatch:
    return SubprocessEnvs(make, layout, copies, workers, rows_per_copy) if workers else make(copies)


class _Worker(NamedTuple):
    name: str
    process: BaseProcess
    channel: Channel


class SubprocessEnvs(EnvBatch):
    """This process takes the last share, if there is both a copy and a core left for it."""

    def __init__(
        self, make: BatchMaker, layout: Layout, copies: range, workers: int, rows_per_copy: int = 1
    ) -> None:
        takes_share = workers < min(len(copies), _cores())
        shares = np.array_split(np.arange(len(copies)), workers + takes_share)
        self._copies = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._rows = [slice(s.start * rows_per_copy, s.stop * rows_per_copy) for s in self._copies]
        self._shared = SharedSteps(layout, len(copies) * rows_per_copy, workers)
        self._workers: list[_Worker] = []
        self._own: list[EnvBatch] = []
        try:
            for number in range(workers):
                self._workers.append(self._start(number, make, copies[self._copies[number]]))
        finally:
            # Registered after multiprocessing's own exit hook, so that it runs before it.
            self._stop = weakref.finalize(self, _stop, self._workers, self._own)
        if takes_share:
            with self._closed_on_failure():
                self._own.append(make(copies[self._copies[-1]]))

    def _start(self, number: int, make: BatchMaker, copies: range) -> _Worker:
        try:
            job = cloudpickle.dumps(functools.partial(make, copies))
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            problem = f"cannot be sent the environment's factory or kwargs ({error}); set it to 0"
            raise SettingError("env.workers", problem) from None
        # A forked child would inherit locks held by other threads, and its siblings' pipes.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        arguments = theirs, job, self._shared, number, self._rows[number]
        process = context.Process(target=serve, args=arguments, daemon=True)
        start_shielded(process)
        theirs.close()
        name = f"env worker {number} (envs {copies[0]} to {copies[-1]})"
        return _Worker(name, process, Channel(ours, *self._shared.counters[number]))

    def reset(self, seeds: Sequence[int]) -> Arrays:
        with self._closed_on_failure():
            return concatenate(self._ask("reset", [(seeds[rows],) for rows in self._rows]))

    def step(self, values: np.ndarray) -> Step:
        shared, rows = self._shared, self._rows[-1]
        shared.values[:] = values
        try:
            for worker in self._workers:
                _send(worker, None)
            try:
                for envs in self._own:
                    shared.write(rows, envs.step(values[rows]))
            finally:  # as in one process, the error of the first env is the one to report
                for worker in self._workers:
                    _receive(worker)
        except BaseException:
            self.close()
            raise
        return shared.read()

    def take_reports(self) -> list[Report]:
        return self._joined("take_reports")

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._joined("call", [(name, args, kwargs)] * len(self._copies))

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        if self._own:
            return self._own[0].call_one(name, args)
        _send(self._workers[0], ("call_one", (name, args)))
        return _receive(self._workers[0])

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._ask("set_attr", [(name, values[copies]) for copies in self._copies])

    def snapshot(self) -> list[Any]:
        return self._joined("snapshot")

    def restore(self, snapshots: list[Any]) -> None:
        self._ask("restore", [(snapshots[copies],) for copies in self._copies])

    def close(self) -> None:
        self._stop()

    def _joined(self, method: str, arguments: list[Any] | None = None) -> list[Any]:
        shares = self._ask(method, arguments or [()] * len(self._copies))
        return [item for share in shares for item in share]

    def _ask(self, method: str, arguments: list[Any]) -> list[Any]:
        """Every reply is read before an error is raised, so that the workers stay usable."""
        for worker, its_arguments in zip(self._workers, arguments, strict=False):
            _send(worker, (method, its_arguments))
        calls = [functools.partial(_receive, worker) for worker in self._workers]
        calls += [functools.partial(getattr(envs, method), *arguments[-1]) for envs in self._own]
        results, errors = [], []
        for call in calls:
            try:
                results.append(call())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    @contextlib.contextmanager
    def _closed_on_failure(self) -> Any:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _send(worker: _Worker, request: Any) -> None:
    try:  # noqa: SIM105
        worker.channel.send(request)
    except OSError:
        pass  # a dead worker is reported on receiving


def _receive(worker: _Worker) -> Any:
    try:
        reply: tuple[str, Any] = worker.channel.receive() or ("done", None)
    except (EOFError, OSError):
        worker.process.join(_SECONDS_TO_CLOSE)
        raise RunError(f"{worker.name} died with exit code {worker.process.exitcode}") from None
    outcome, result = reply
    if outcome == "refused":
        raise result
    if outcome == "raised":
        raise RuntimeError(f"{worker.name} raised:\n{result}")
    return result


def _stop(workers: list[_Worker], own: list[EnvBatch]) -> None:
    for worker in workers:
        worker.channel.pipe.close()
    try:
        for envs in own:
            envs.close()
    finally:
        for worker in workers:
            worker.process.join(_SECONDS_TO_CLOSE)
            worker.process.kill()
            worker.process.join()
