"""Real `rl_lightning` processes, each in a group of its own so that none outlives its test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

PATIENCE = 300
ENDLESS = "--model.total_steps=1e9"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Job(contextlib.AbstractContextManager):
    def __init__(self, *arguments, module="rl_lightning", prefix=(), env=None):
        self._streams = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", module, *arguments],
            stdout=self._streams[0],
            stderr=self._streams[1],
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            start_new_session=True,
            # A shell's background job ignores Ctrl-C, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __exit__(self, *exception):
        if self.process.poll() is None:
            for child in self.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            self.signal_group(signal.SIGKILL)
        self.process.wait()
        for stream in self._streams:
            stream.close()

    @property
    def output(self):
        return os.pread(self._streams[0].fileno(), 10**7, 0).decode()

    @property
    def errors(self):
        return os.pread(self._streams[1].fileno(), 10**7, 0).decode()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_group(self, number):
        """As a terminal or a scheduler does."""
        os.killpg(self.process.pid, number)

    def until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, "the job")
        assert condition(), self.errors

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.errors


def fit(*options, **how):
    return Job("fit", *options, **how)
