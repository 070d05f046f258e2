"""What a fit asks of the Trainer, and of torch's threads."""

import os
import sys
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from rl_lightning.core.errors import InputError

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_REFUSED_CALLBACKS = {
    LearningRateFinder: "lr_find cannot work, as a lower loss is no better policy; "
    "search model.optimizer.lr with sweep",
    BatchSizeFinder: "scale_batch_size cannot work, as the batch size changes what is learned; "
    "set rollout.minibatch_size or replay.batch_size",
}
_AT_IMPORT = torch.get_num_threads()


def check_callbacks(trainer: Any, module: LightningModule) -> None:
    for callback in trainer.callbacks:
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise InputError(f"{kind.__name__}: {reason}")
        if isinstance(callback, BackboneFinetuning) and not hasattr(module, "backbone"):
            raise InputError("BackboneFinetuning needs a subclass with a `backbone` property")


def check_epochs(trainer: Any, epochs: int) -> None:
    averages = any(isinstance(each, StochasticWeightAveraging) for each in trainer.callbacks)
    if averages and (trainer.max_epochs or 0) > epochs:
        raise InputError(
            f"StochasticWeightAveraging ends at trainer.max_epochs, but total_steps ends the run "
            f"after {epochs} epochs; set max_epochs to at most that"
        )


def check_trainer(trainer: Trainer) -> None:
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"trainer.precision {trainer.precision} cannot work, as weights and running statistics "
            f"must stay float32; choose from {', '.join(_PRECISIONS)}"
        )
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise InputError(
            f"trainer.strategy {type(trainer.strategy).__name__} cannot work, as every process "
            "needs the whole policy to act; use ddp"
        )
    if trainer.min_steps:
        raise InputError("trainer.min_steps contradicts total_steps, which ends the run")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError("trainer.overfit_batches cannot work, as no batch is ever read twice")


def _user_chose() -> bool:
    """Torch does not say whether `set_num_threads` was called, so this looks for its effects."""
    threads = torch.get_num_threads()
    if threads != _AT_IMPORT or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return True
    if sys.platform != "linux":  # where the default may count the fast cores alone
        return False
    cores = os.cpu_count() or 1, len(os.sched_getaffinity(0))
    return threads not in (torch.get_num_interop_threads(), *cores, *(n // 2 for n in cores))


def set_threads(threads: int | None, small_networks: bool) -> None:
    """More threads only slow a small network down."""
    if threads is not None:
        torch.set_num_threads(threads)
    elif small_networks and not _user_chose():
        torch.set_num_threads(1)
