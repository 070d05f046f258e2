"""How a run stops early: on a signal at the end of its epoch, and under DDP with no orphans."""

import atexit
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from types import FrameType
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from rl_lightning.core.distributed import gather
from rl_lightning.core.signals import STOP_SIGNALS, StopRequest, announce_stop, handling
from rl_lightning.engine.lightning_internals import drop_minimum_duration

_SECONDS_TO_EXIT = 10  # under NCCL, tearing down can wait for ever on a rank that has gone
_SECONDS_TO_REPORT = 1.0
_WAIT = """
import os, signal, sys, time
os.closerange(3, 65536)
signal.signal(signal.SIGINT, signal.SIG_DFL)
deadline = time.monotonic() + float(sys.argv[2])
while os.getppid() == int(sys.argv[1]) and time.monotonic() < deadline:
    time.sleep(0.1)
sys.exit(1)
"""
_LOST_PEER = re.compile(r"\bgloo\b.*(by peer|Broken pipe)|NCCL.*remote process exited", re.DOTALL)


class StopOnSignal(Callback):
    """Handles the signals inside a `with` block. One that reaches any rank stops them all.

    Before training starts there is nothing to save, so a signal quits at once.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self.received: signal.Signals | None = None
        self.quit_at_once = False
        self._quiet = quiet
        self._training = self._interrupted = False
        self._previous: dict[signal.Signals, Any] = {}
        self._installed = contextlib.ExitStack()

    def __enter__(self) -> Self:
        under_nohup = [
            each
            for each in STOP_SIGNALS
            if each.name == "SIGHUP" and signal.getsignal(each) == signal.SIG_IGN
        ]
        numbers = set(STOP_SIGNALS) - set(under_nohup)
        self._previous = self._installed.enter_context(handling(numbers, self._handle))
        return self

    def __exit__(self, *exception: object) -> None:
        self._installed.close()
        if self.received is not None:
            StopRequest.is_made = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = True
        # Lightning has just installed its own handler, which quits without saving.
        for number in self._previous:
            signal.signal(number, self._handle)
        self._quiet |= not trainer.is_global_zero

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._training or (number == signal.SIGINT and self._interrupted):
            self.quit_at_once = True
            # Not KeyboardInterrupt, which Lightning turns into exit code 1.
            raise SystemExit(128 + number)
        self._interrupted |= number == signal.SIGINT
        if self.received is None:
            self.received, StopRequest.is_made = signal.Signals(number), True
            if not self._quiet:
                announce_stop(can_quit=self._interrupted)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if first := next(filter(None, gather(self.received)), None):
            self.received = first
            trainer.should_stop = True
            drop_minimum_duration(trainer)


def lost_a_rank(trainer: Trainer, error: BaseException) -> bool:
    """Return whether `error` is only torch's report that another rank has gone."""
    is_torchs = trainer.world_size > 1 and isinstance(error, RuntimeError)
    return is_torchs and _LOST_PEER.search(str(error)) is not None


def leave_in_order(trainer: Trainer) -> None:
    """Let the first rank on this machine end first, and take the others with it.

    Lightning kills it as soon as a rank that it started exits with any code but 0, which would
    cut short its last metrics and replace its exit code.
    """
    if trainer.world_size == 1 or os.name != "posix":
        return
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if not isinstance(environment, LightningEnvironment) or trainer.strategy.launcher is None:
        # Another program started the ranks, and ends them all when one exits.
        atexit.register(signal.alarm, _SECONDS_TO_EXIT)
    elif trainer.local_rank == 0:
        watched = getattr(trainer.strategy.launcher, "procs", [])
        atexit.register(_end_others, list(watched))
        watched.clear()
    else:
        atexit.register(_outlive, os.getppid())


def _end_others(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_REPORT
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()


def _outlive(parent: int) -> None:
    """Become a process that only waits. That drops every connection, which the others notice.

    Destroying the process group would not: it can block, and any reference keeps it alive. A first
    rank that notices nothing, as in a GPU's collective, is killed by Lightning when the wait ends.
    """
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    arguments = [str(parent), str(_SECONDS_TO_EXIT)]
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT, *arguments])
