"""Runs a test on the CPU, where kernels do the work, and on the pretend accelerator."""

import contextlib

import pytest
import torch

from tests.pretend_accelerator import DEVICE, PretendAccelerator

CPU = torch.device("cpu")
on_each_device = pytest.mark.parametrize("device", [CPU, DEVICE], ids=["host", "device"])


@contextlib.contextmanager
def using(device):
    with PretendAccelerator() if device != CPU else contextlib.nullcontext() as pretend:
        yield pretend
    assert not (pretend and pretend.faults)
