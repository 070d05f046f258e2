"""Ending a DDP run that stops badly with the right message and exit code, and no orphans."""

import atexit
import os
import re
import signal
import time

import torch.distributed
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

_SECONDS_TO_LINGER = 90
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
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if not isinstance(environment, LightningEnvironment) or trainer.strategy.launcher is None:
        return
    if trainer.local_rank == 0:
        atexit.register(trainer.strategy.launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))
    else:
        atexit.register(_outlive, os.getppid())


def _outlive(parent: int) -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()  # so that no rank goes on waiting for this one
    deadline = time.monotonic() + _SECONDS_TO_LINGER
    while os.getppid() == parent != 1 and time.monotonic() < deadline:
        time.sleep(0.1)
