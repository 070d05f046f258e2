"""Where a tensor is, and what that place can do."""

import numpy as np
import torch
from torch import Tensor


def is_on_host(tensor: Tensor) -> bool:
    """Return whether a tensor can be read without waiting: on the CPU, and not in a trace."""
    return tensor.is_cpu and type(tensor) is Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that has none."""
    return torch.float32 if device.type == "mps" else torch.float64


def to_tensor(rows: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return an array or a tensor as a tensor on this device."""
    return (torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows).to(device)
