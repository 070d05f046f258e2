"""Numba compilation with an on-disk cache wherever one can be written."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Reordered sums vectorise. The other fast-math flags would let NaN and infinity go unnoticed.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


def _compile(function: Function, **options: Any) -> Function:
    try:
        return numba.njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # no writable cache folder, as in a read-only container
        return numba.njit(error_model="numpy", **options)(function)


def kernel(function: Function) -> Function:
    """Compile on first call.

    The cache misses edits to a callee in another file, so kernels call only their own file's
    kernels, and take any others as arguments.
    """
    return _compile(function)


def vector_kernel(function: Function) -> Function:
    """A `kernel` whose floating-point operations may be reordered."""
    return _compile(function, fastmath=_REORDER)
