"""Agreement between the processes of a DDP run. With one process, these do nothing."""

import functools
import logging
from typing import Any, TypeVar

import torch.distributed

T = TypeVar("T")


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def notify(message: str, level: int = logging.WARNING) -> None:
    """Tell the user, once for all ranks."""
    if not _is_distributed() or torch.distributed.get_rank() == 0:
        logging.getLogger("rl_lightning").log(level, message)


@functools.cache
def _cpu_group(world: Any) -> Any:
    """NCCL would send each object, a whole replay buffer at a save, through the GPU's memory."""
    if torch.distributed.get_backend(world) == "gloo":
        return world
    return torch.distributed.new_group(backend="gloo")


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order. All ranks must call this together."""
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value, _cpu_group(torch.distributed.group.WORLD))
    return values


def mean_over_ranks(value: float) -> float:
    values = gather(value)
    return sum(values) / len(values)
