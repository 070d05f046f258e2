"""An env worker's own side: how it waits for a request, and how it serves one."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import tolerating_lost_output
from rl_lightning.envs.shared_steps import SharedSteps
from rl_lightning.envs.vector import EnvBatch

_SECONDS_TO_SPIN = 0.002
_let_others_run = getattr(os, "sched_yield", lambda: time.sleep(0))
# They reach the whole process group, and the trainer needs its workers to finish its epoch.
_GROUP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
]


def _mask_signals(how: str, signals: Any) -> Any:
    """Returns those that were blocked before. Windows blocks none."""
    if hasattr(signal, "pthread_sigmask"):
        return signal.pthread_sigmask(getattr(signal, how), signals)
    return None


def start_shielded(process: BaseProcess) -> None:
    """A new process inherits blocked signals, so none can end it while it is still importing."""
    blocked = _mask_signals("SIG_BLOCK", _GROUP_SIGNALS)
    try:
        if blocked is not None:  # starting this helper unblocks some of them
            resource_tracker.ensure_running()
            _mask_signals("SIG_BLOCK", _GROUP_SIGNALS)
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

    def send(self, message: Any = None) -> None:
        self.pipe.send_bytes(b"" if message is None else cloudpickle.dumps(message))
        self._sent[0] += 1

    def receive(self) -> Any:
        arrived, received = self._arrived, self._received
        deadline = time.perf_counter() + _SECONDS_TO_SPIN
        while arrived[0] == received and time.perf_counter() < deadline:
            _let_others_run()
        data = self.pipe.recv_bytes()
        self._received += 1
        return pickle.loads(data) if data else None


def serve(pipe: Connection, job: bytes, shared: SharedSteps, number: int, rows: slice) -> None:
    """An empty request asks for a step, whose arrays are in `shared`; any other names a method."""
    for number_of_signal in _GROUP_SIGNALS:
        signal.signal(number_of_signal, signal.SIG_IGN)
    _mask_signals("SIG_UNBLOCK", _GROUP_SIGNALS)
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
                is_lookup = request is not None and type(error) is AttributeError
                lacks = is_lookup and request[0] == "call"
                channel.send(
                    ("refused", AttributeError(str(error)))
                    if lacks
                    else ("raised", traceback.format_exc())
                )
    if envs is not None:
        envs.close()


def _run(envs: EnvBatch, method: str, arguments: tuple[Any, ...]) -> Any:
    """Also seeds and saves the worker's global generators, which an environment may draw from."""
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
    """Even when the environment is stuck in a step and never reads the closed pipe."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
