"""Switching a fit to the MLPs that run on numpy and numba."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning import LightningModule
from threadpoolctl import threadpool_limits

from rl_lightning.networks.fast_mlp import Join, use_fast_mlps

_LARGE_BLOCK = 24 * 2**20


@contextmanager
def fast_cpu_path(module: LightningModule, join: Join) -> Iterator[None]:
    """Run MLPs through `FastMLP` where it applies, with numpy on one thread as torch is."""
    is_plain = module.trainer.precision == "32-true"
    if not (is_plain and module.device.type == "cpu" and torch.get_num_threads() == 1):
        yield
        return
    # Once glibc has seen a block this large freed, it stops handing smaller ones back to the
    # system, which would have to fault their pages in again for every rollout.
    np.empty(_LARGE_BLOCK, np.uint8)
    use_fast_mlps(module, True, join)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        use_fast_mlps(module, False)
