"""What an environment returns, as arrays, without a cast that would change a value."""

import functools
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.core.trees import map_leaves

Array: TypeAlias = Any
"""A NumPy array, or a tensor from a simulator on a device. Code that takes one works for both.

A union would not do, as it cannot say that two operands are of the same kind.
"""
Rows: TypeAlias = np.ndarray | slice
"""Some rows of a batch: their indices, their flags or a slice."""


class UnfitValue(InputError):
    """A value that its space cannot hold. `what` can follow "the environment returned"."""

    def __init__(self, what: str, row: int | None = None) -> None:
        super().__init__(what, row)
        self.what, self.row = what, row

    def __str__(self) -> str:
        who = "the environment" if self.row is None else f"env {self.row}"
        return f"{who} returned {self.what}"


def library_of(values: Array) -> ModuleType:
    """Return NumPy or torch. Env workers never import torch, and never hold a tensor."""
    return np if isinstance(values, np.ndarray | np.generic) else sys.modules["torch"]


def constant(array: np.ndarray, beside: Array) -> Array:
    """Return a small array as the same kind as `beside`. It goes to a device only once."""
    if isinstance(beside, np.ndarray):
        return array
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    if type(beside) is not sys.modules["torch"].Tensor:  # a trace holds its own constants
        return sys.modules["torch"].tensor(array.tolist(), device=beside.device)
    return _on_device(array.tobytes(), array.dtype, array.shape, beside.device)


@functools.lru_cache(256)
def _on_device(content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: object) -> Array:
    array = np.frombuffer(content, dtype).reshape(shape).copy()
    return sys.modules["torch"].from_numpy(array).to(device)


def as_numbers(value: object, where: str) -> np.ndarray:
    """Return an array of the value's own numeric type. It may share the value's memory."""
    try:
        array = np.asarray(_from_tensor(value) if hasattr(value, "detach") else value)
        if array.dtype == object:  # such as a row of a DataFrame with columns of several types
            array = np.array(array.tolist())
        if array.dtype == object and not any(item is None for item in array.flat):
            array = array.astype(np.float64)  # decimals, fractions and huge integers
    except (TypeError, ValueError, RuntimeError, OverflowError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise UnfitValue(f"{' '.join(repr(value).split()):.60} instead of numbers in {where}")
    return array


def _from_tensor(tensor: Array) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()


def is_finite(array: np.ndarray) -> bool:
    """Return whether an array has no NaN or infinity."""
    # The sum of squares is several times quicker, but can overflow.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def changed_by_cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return which of these finite entries the type cannot hold.

    Rounding to a float type is no change.
    """
    if dtype.kind == "f":
        return np.abs(array) > np.finfo(dtype).max
    with np.errstate(invalid="ignore"):
        return array.astype(dtype) != array


def has_axes(shape: Sequence[int], expected: Sequence[int]) -> bool:
    """Return whether a reshape only flattens, unflattens, or adds or drops axes of length 1."""
    one, other = ([size for size in each if size != 1] for each in (shape, expected))
    return math.prod(one) == math.prod(other) and (one == other or 1 in (len(one), len(other)))


def first_row(flags: np.ndarray) -> int:
    """Return the first row of a batch in which any flag is set."""
    return int(flags.reshape(len(flags), -1).any(1).argmax())


def read_reward_batch(rewards: object, rows: int) -> np.ndarray:
    """Return a checked copy of a batch of rewards, [rows, columns]."""
    array = as_numbers(rewards, "the reward").astype(np.float64)
    if array.shape[:1] != (rows,):
        raise UnfitValue(f"rewards of shape {array.shape} for {rows} environments")
    if not is_finite(array):
        raise UnfitValue("NaN or infinity in the reward", first_row(~np.isfinite(array)))
    return array.reshape(rows, -1)


def rows_in(nested: object, rows: Rows | int | np.integer) -> Any:
    """Return some rows of a batch of observations, in the same nesting."""
    return map_leaves(lambda leaf: as_numbers(leaf, "the observation")[rows], nested)
