"""The `runtime` group of settings, and what a Trainer may not be asked to do."""

import os
import warnings
from typing import Literal

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import Count, group

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


@group
class RuntimeConfig:
    """How the work is run. None of this changes what is learned, rounding aside."""

    epoch_steps: Count = 4096
    """Env steps in a Lightning epoch, the unit of logging, checkpoints and stopping."""
    threads: Count | None = None
    """Torch's CPU threads. Null: 1 for small networks, unless you have set a number elsewhere."""
    compile: bool = False
    """Put the loss under `torch.compile`."""
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    """Passed to `torch.set_float32_matmul_precision`; `high` allows TF32 on a GPU."""


def apply_runtime(config: RuntimeConfig, small_networks: bool) -> None:
    # Lightning's own use of torch, which a user can do nothing about.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    if config.matmul_precision is not None:
        torch.set_float32_matmul_precision(config.matmul_precision)
    # Both of torch's counts start equal, and `set_num_threads` changes only one.
    user_chose = torch.get_num_threads() != torch.get_num_interop_threads() or any(
        name in os.environ for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    )
    if config.threads is not None:
        torch.set_num_threads(config.threads)
    elif small_networks and not user_chose:
        torch.set_num_threads(1)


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
