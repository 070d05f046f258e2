"""Which device a simulator is built on: that of the run."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DEVICE = "device"
"""The name of the argument."""

_run_device: ContextVar[str | None] = ContextVar("run_device", default=None)


@contextmanager
def simulators_on(device: object | None) -> Iterator[None]:
    """Build simulators on this device, in here. None leaves the device to be guessed."""
    before = _run_device.get()
    _run_device.set(None if device is None else str(device))
    try:
        yield
    finally:
        _run_device.set(before)


def local_rank() -> int | None:
    """Return this process's rank on its machine, if a launcher has set one."""
    rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID")
    return None if rank is None else int(rank)


def names_a_device(value: object) -> bool:
    """Return whether it is a torch device, and not a serial port or the number of a camera."""
    return bool(re.fullmatch(r"(cpu|cuda|mps)(:\d+)?", str(value)))


def device_for(asked: object | None) -> str:
    """Return the device to build a simulator on: the run's, unless it asks for the CPU."""
    kind, _, index = str(asked).partition(":")
    torch, run = sys.modules["torch"], _run_device.get()  # an env worker never asks
    if kind == "cpu":
        return "cpu"
    if kind == "mps":  # few simulators run there, so none is moved there unasked
        is_there = torch.backends.mps.is_available() if run is None else run.startswith(kind)
        if is_there:
            return run or str(asked)
    if run is not None:
        return run if run.startswith("cuda") else "cpu"
    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        return "cpu"
    present = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return f"cuda:{(int(index or present) if (rank := local_rank()) is None else rank) % count}"


def placed(function: Callable[..., Any] | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Add the run's device to the kwargs, if `function` takes a torch device."""
    given = kwargs.get(DEVICE)
    current = _default_device(function) if given is None else given
    if not names_a_device(current) or "torch" not in sys.modules:
        return dict(kwargs)
    kind: Any = type(current)  # text, or a `torch.device`
    return {**kwargs, DEVICE: kind(device_for(given))}


def _default_device(function: Callable[..., Any] | None) -> object:
    try:
        return inspect.signature(function).parameters[DEVICE].default  # type: ignore[arg-type]
    except (KeyError, TypeError, ValueError):
        return None
