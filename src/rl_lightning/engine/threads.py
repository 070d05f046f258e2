"""How many CPU threads torch uses."""

import os
import sys

import torch

_AT_IMPORT = torch.get_num_threads()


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
