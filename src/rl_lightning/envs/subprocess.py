"""Environments shared among worker processes."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
import traceback
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.observations import Arrays, concatenate
from rl_lightning.envs.vector import LocalEnvs, Step

_SECONDS_TO_CLOSE = 2.0


class _Worker(NamedTuple):
    name: str
    process: BaseProcess
    pipe: Connection
    rows: slice


class SubprocessEnvs:
    def __init__(
        self, make: EnvMaker, layout: Layout, indices: Sequence[int], workers: int
    ) -> None:
        # A forked child would inherit locks held by other threads, and its siblings' pipes.
        context = multiprocessing.get_context("spawn")
        self._workers: list[_Worker] = []
        for number, share in enumerate(np.array_split(np.arange(len(indices)), workers)):
            rows = slice(share[0], share[-1] + 1)
            ours, theirs = context.Pipe()
            job = cloudpickle.dumps((make, layout, indices[rows]))
            process = context.Process(target=_serve, args=(theirs, job), daemon=True)
            process.start()
            theirs.close()
            name = f"env worker {number} (envs {indices[rows][0]} to {indices[rows][-1]})"
            self._workers.append(_Worker(name, process, ours, rows))
        # Registered after multiprocessing's own exit hook, so that it runs before it.
        self.close = weakref.finalize(self, _stop, self._workers)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return concatenate(self._call("reset", seeds))

    def step(self, values: np.ndarray) -> Step:
        observations, *arrays, finals = zip(*self._call("step", values), strict=True)
        rewards, terminated, truncated = map(np.concatenate, arrays)
        ended = [observation for share in finals for observation in share]
        return Step(concatenate(observations), rewards, terminated, truncated, ended)

    def snapshot(self) -> list[Any]:
        return [snapshot for share in self._call("snapshot") for snapshot in share]

    def restore(self, snapshots: list[Any]) -> None:
        self._call("restore", snapshots)

    def _call(self, method: str, *per_env: Any) -> list[Any]:
        try:
            for worker in self._workers:
                with contextlib.suppress(OSError):  # a dead worker is reported on receiving
                    worker.pipe.send((method, [argument[worker.rows] for argument in per_env]))
            return [_receive(worker) for worker in self._workers]
        except BaseException:
            self.close()
            raise


def _receive(worker: _Worker) -> Any:
    try:
        outcome, result = worker.pipe.recv()
    except (EOFError, OSError):
        worker.process.join(_SECONDS_TO_CLOSE)
        raise RunError(f"{worker.name} died with exit code {worker.process.exitcode}") from None
    if outcome == "refused":
        raise result
    if outcome == "raised":
        raise RuntimeError(f"{worker.name} raised:\n{result}")
    return result


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    for worker in workers:
        worker.process.join(_SECONDS_TO_CLOSE)
        worker.process.kill()
        worker.process.join()


class _WorkerEnvs(LocalEnvs):
    """Also seeds and saves the worker's global generators, which an environment may draw from."""

    def reset(self, seeds: Sequence[int]) -> Arrays:
        random.seed(seeds[0])
        np.random.seed(seeds[0])
        return super().reset(seeds)

    def snapshot(self) -> list[Any]:
        first, *rest = super().snapshot()
        return [first | {"generators": (random.getstate(), np.random.get_state())}, *rest]

    def restore(self, snapshots: list[Any]) -> None:
        super().restore(snapshots)
        if generators := snapshots[0].get("generators"):
            random.setstate(generators[0])
            np.random.set_state(generators[1])


def _exit_with_parent() -> None:
    """Even when the environment is stuck in a step and never reads the closed pipe."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _serve(pipe: Connection, job: bytes) -> None:
    # Signals reach the whole process group, and the trainer needs us to finish its epoch.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    envs = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                envs = envs or _WorkerEnvs(*cloudpickle.loads(job))
                reply = "done", getattr(envs, method)(*arguments)
            except (InputError, RunError) as error:
                reply = "refused", error
            except Exception:
                reply = "raised", traceback.format_exc()
            pipe.send(reply)
    if envs is not None:
        envs.close()
