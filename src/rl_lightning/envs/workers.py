"""Copies of an environment in worker processes, which share the arrays of a step with this one."""

import contextlib
import functools
import math
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import tolerating_lost_output
from rl_lightning.core.signals import STOP_SIGNALS
from rl_lightning.core.threads import usable_cores
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.env_batch import EnvBatch, Step
from rl_lightning.envs.episode_metrics import Report
from rl_lightning.spaces.fields import MASK, Arrays, concatenate
from rl_lightning.spaces.layout import Layout

_SECONDS_TO_SPIN = 0.002
_let_others_run = getattr(os, "sched_yield", lambda: time.sleep(0))
_SECONDS_TO_CLOSE = 2.0

BatchMaker = Callable[[range], EnvBatch]
"""Opens the copies with these numbers. Its snapshot has a dict for each copy."""


class SharedSteps:
    """The arrays of a step, in shared memory. Only a process that is starting can be given it."""

    def __init__(self, layout: Layout, rows: int, workers: int) -> None:
        entries = {field.key: (field.shape, field.dtype) for field in layout.fields}
        if layout.mask_source is not None:
            entries[MASK] = ((layout.actions.mask_size,), "bool")
        self._keys = list(entries)
        self._shapes = [
            ((workers, 2, 8), "int64"),  # each counter has a cache line to itself
            ((rows, layout.actions.width), "float64"),
            ((rows, layout.reward_columns), "float64"),
            ((3, rows), "bool"),
            *(((2, rows, *shape), dtype) for shape, dtype in entries.values()),
        ]
        context = multiprocessing.get_context("spawn")
        self._blocks = [
            context.RawArray("b", max(1, math.prod(shape)) * np.dtype(dtype).itemsize)
            for shape, dtype in self._shapes
        ]
        self._make_views()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._keys, self._shapes, self._blocks

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._keys, self._shapes, self._blocks = state
        self._make_views()

    def _make_views(self) -> None:
        self.counters, self.values, self._rewards, self._flags, *observed = (
            np.frombuffer(block, dtype, math.prod(shape)).reshape(shape)
            for block, (shape, dtype) in zip(self._blocks, self._shapes, strict=True)
        )
        self._terminated, self._truncated, self._valid = self._flags
        self._observations = {key: pair[0] for key, pair in zip(self._keys, observed, strict=True)}
        self._finals = {key: pair[1] for key, pair in zip(self._keys, observed, strict=True)}

    def write(self, rows: slice, step: Step) -> None:
        """Write some rows of a step."""
        for key, array in step.observations.items():
            self._observations[key][rows] = array
        self._rewards[rows] = step.rewards
        self._terminated[rows], self._truncated[rows] = step.terminated, step.truncated
        self._valid[rows] = True if step.valid is None else step.valid
        if step.final_observations is not None:
            for key, array in step.final_observations.items():
                self._finals[key][rows][step.terminated | step.truncated] = array

    def read(self) -> Step:
        """Return a copy of the whole step."""
        terminated, truncated, valid = self._flags.copy()
        ended, finals = terminated | truncated, None
        if np.count_nonzero(ended):
            finals = {key: array[ended] for key, array in self._finals.items()}
        return Step(
            {key: array.copy() for key, array in self._observations.items()},
            self._rewards.copy(),
            terminated,
            truncated,
            finals,
            None if np.count_nonzero(valid) == len(valid) else valid,
        )


def _mask_signals(how: str, signals: Any) -> Any:
    """Change the signal mask, and return the one before. Windows has none."""
    if hasattr(signal, "pthread_sigmask"):
        return signal.pthread_sigmask(getattr(signal, how), signals)
    return None


def start_shielded(process: BaseProcess) -> None:
    """Start a process with the stop signals blocked, so that none ends it while it imports."""
    blocked = _mask_signals("SIG_BLOCK", STOP_SIGNALS)
    try:
        if blocked is not None:  # starting this helper unblocks some of them
            resource_tracker.ensure_running()
            _mask_signals("SIG_BLOCK", STOP_SIGNALS)
        process.start()
    finally:
        _mask_signals("SIG_SETMASK", blocked)


class Channel:
    """One end of a pipe. Waking a sleeping process costs more than many a step does.

    So a receiver first watches a shared count of the messages that were sent to it.
    """

    def __init__(self, pipe: Connection, sent: np.ndarray, arrived: np.ndarray) -> None:
        self.pipe, self._sent, self._arrived = pipe, sent.data, arrived.data
        self._received = 0

    def send(self, message: object = None) -> None:
        """Send a message, or an empty one."""
        self.pipe.send_bytes(b"" if message is None else cloudpickle.dumps(message))
        self._sent[0] += 1

    def receive(self) -> Any:
        """Wait for the next message, and spin briefly before sleeping."""
        arrived, received = self._arrived, self._received
        deadline = time.perf_counter() + _SECONDS_TO_SPIN
        while arrived[0] == received and time.perf_counter() < deadline:
            _let_others_run()
        data = self.pipe.recv_bytes()
        self._received += 1
        return pickle.loads(data) if data else None


def serve(pipe: Connection, job: bytes, shared: SharedSteps, number: int, rows: slice) -> None:
    """Run a worker. An empty request asks for a step, and any other names a method."""
    # They reach the whole process group, and the trainer needs its workers to finish its epoch.
    for number_of_signal in STOP_SIGNALS:
        signal.signal(number_of_signal, signal.SIG_IGN)
    _mask_signals("SIG_UNBLOCK", STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel, envs = Channel(pipe, *shared.counters[number, ::-1]), None
    with tolerating_lost_output(), contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = channel.receive()
            try:
                if envs is None:
                    envs = pickle.loads(job)()
                if request is None:
                    shared.write(rows, envs.step(shared.values[rows]))
                    channel.send()
                else:
                    channel.send(("done", _run(envs, *request)))
            except (InputError, RunError) as error:
                channel.send(("refused", error))
            except Exception as error:
                if request is not None and request[0] == "call" and type(error) is AttributeError:
                    channel.send(("refused", AttributeError(str(error))))
                else:
                    channel.send(("raised", traceback.format_exc()))
    if envs is not None:
        envs.close()


def _run(envs: EnvBatch, method: str, arguments: tuple[Any, ...]) -> Any:
    """Call a method of the envs, and seed or save the global generators that they draw from."""
    if method == "reset":
        random.seed(arguments[0][0])
        np.random.seed(arguments[0][0])
    result = getattr(envs, method)(*arguments)
    if method == "snapshot":
        result[0] = result[0] | {"generators": (random.getstate(), np.random.get_state())}
    if method == "restore" and (generators := arguments[0][0].get("generators")):
        random.setstate(generators[0])
        np.random.set_state(generators[1])
    return result


def _exit_with_parent() -> None:
    """Exit when the parent does, even if the env is stuck in a step and never reads the pipe."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def with_workers(
    make: BatchMaker, layout: Layout, copies: range, workers: int, rows_per_copy: int = 1
) -> EnvBatch:
    """Open the copies in so many worker processes, or in this one if that is 0."""
    return SubprocessEnvs(make, layout, copies, workers, rows_per_copy) if workers else make(copies)


class _Worker(NamedTuple):
    name: str
    process: BaseProcess
    channel: Channel


class SubprocessEnvs(EnvBatch):
    """Envs in worker processes. This process takes the last share, if a core is left for it."""

    def __init__(
        self, make: BatchMaker, layout: Layout, copies: range, workers: int, rows_per_copy: int = 1
    ) -> None:
        takes_share = workers < min(len(copies), usable_cores())
        shares = np.array_split(np.arange(len(copies)), workers + 1 if takes_share else workers)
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
        """Call a method on every share of the envs.

        Every reply is read before an error is raised, so that the workers stay usable.
        """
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
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _send(worker: _Worker, request: object) -> None:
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
