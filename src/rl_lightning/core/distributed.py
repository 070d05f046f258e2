"""Agreement between the processes of a DDP run. With one process, these do nothing."""

import contextlib
import functools
import logging
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed

from rl_lightning.core.errors import RunError
from rl_lightning.core.trees import map_leaves

T = TypeVar("T")

_LARGE_BYTES = 2**16


def is_distributed() -> bool:
    """Return whether this process is one rank of several."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def notify(message: str, level: int = logging.WARNING) -> None:
    """Tell the user, once for all ranks."""
    if not is_distributed() or torch.distributed.get_rank() == 0:
        logging.getLogger("rl_lightning").log(level, message)


class AnotherRankFailed(RunError):
    """Raised by `gather` on the ranks that a failing one has told."""


class _Failure(NamedTuple):
    message: str


_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _cpu_group() -> Any:
    """Return a process group that never meets DDP's gradients, and uses no GPU memory.

    Torch owns it. A strong reference here would keep its sockets open after it is destroyed.
    """
    world = torch.distributed.group.WORLD
    if world not in _GROUPS:
        _GROUPS[world] = weakref.ref(torch.distributed.new_group(backend="gloo"))
    return _GROUPS[world]()


def _all_gather(value: object) -> list[Any]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value, _cpu_group())
    return values


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order. All ranks must call this together."""
    if not is_distributed():
        return [value]
    values = _all_gather(value)
    if failure := next((each for each in values if isinstance(each, _Failure)), None):
        raise AnotherRankFailed(failure.message)
    return values


def share_failure(error: BaseException, seconds: float) -> bool:
    """Make the other ranks' next `gather` raise. True once they have, so that all are in step."""
    if not is_distributed() or isinstance(error, AnotherRankFailed):
        return True
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    failure = _Failure(f"rank {torch.distributed.get_rank()} failed with {cause}")
    done = []

    def tell() -> None:
        with contextlib.suppress(RuntimeError):  # one of them has gone
            done.append(_all_gather(failure))

    # In a thread, since they may be waiting for this rank's gradients, and never come.
    thread = threading.Thread(target=tell, daemon=True)
    thread.start()
    thread.join(seconds)
    return bool(done)


@dataclass(frozen=True)
class _Place:
    shape: torch.Size
    dtype: torch.dtype
    content: np.ndarray | None
    """The bytes of a small tensor. Torch cannot unpickle one of every type, such as uint32."""


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # an empty one may have any stride


def gather_on_first(state: object) -> list[Any]:
    """Gather every rank's nested state on rank 0. Any other rank gets only its own.

    Large tensors are sent as they are, since pickling a replay buffer would copy it many times.
    """
    if not is_distributed():
        return [state]
    rank, large = torch.distributed.get_rank(), []

    def set_aside(leaf: object) -> object:
        if not torch.is_tensor(leaf):
            return leaf
        if leaf.nbytes < _LARGE_BYTES:
            return _Place(leaf.shape, leaf.dtype, _bytes_of(leaf).numpy())
        large.append(leaf)
        return _Place(leaf.shape, leaf.dtype, None)

    def receive(source: int, leaf: object) -> object:
        if not isinstance(leaf, _Place):
            return leaf
        tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        if leaf.content is None:
            torch.distributed.recv(_bytes_of(tensor), source, _cpu_group())
        else:
            _bytes_of(tensor).numpy()[:] = leaf.content
        return tensor

    outlines = gather(map_leaves(set_aside, state, in_lists=True) if rank else None)
    if rank == 0:
        return [state] + [
            map_leaves(functools.partial(receive, source), outlines[source], in_lists=True)
            for source in range(1, len(outlines))
        ]
    for tensor in large:
        torch.distributed.send(_bytes_of(tensor), 0, _cpu_group())
    return [state]


def mean_over_ranks(value: float) -> float:
    """Return the mean of every rank's number. All ranks must call this together."""
    values = gather(value)
    return sum(values) / len(values)


def each_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Stack every rank's tensor, on its device. One process alone waits for nothing."""
    if not is_distributed():
        return tensor[None]
    return torch.from_numpy(np.array(gather(tensor.numpy(force=True)))).to(tensor.device)
