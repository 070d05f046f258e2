"""Ending a DDP run that stops badly with the right message and exit code, and no orphans."""

import atexit
import contextlib
import os
import re
import signal
import subprocess
import sys
import time

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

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


def lost_a_rank(trainer: Trainer, error: BaseException) -> bool:
    """Whether `error` is only torch's report that another rank has gone."""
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
