"""Operations in other terms, from which the compiler makes quicker code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_lightning.engine.graphs.compiler_internals import stored
from rl_lightning.functional.tanh import DENOMINATOR, LIMIT, NUMERATOR

aten = torch.ops.aten

_THIN = 8
_LANES, _WIDEST, _CHUNK = 16, 256, 128
_ROWS_AT_ONCE = (8, 10)
_MOST_IN_REGISTERS = 16  # each lengthens the build, and a recurrent network has hundreds


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x
    for coefficient in coefficients[1:]:
        value = (value + coefficient) * x
    return value + 1


def _tanh(x: Tensor) -> Tensor:
    x = torch.where(x > LIMIT, LIMIT, torch.where(x < -LIMIT, -LIMIT, x))  # NaN stays NaN
    square = x * x
    return x * _polynomial(NUMERATOR, square) / _polynomial(DENOMINATOR, square)


def blas_leaves_lanes_idle() -> bool:
    """Return whether this is AMD's AVX-512, of whose width torch's BLAS uses only half."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _fits_registers(a: Tensor, b: Tensor) -> bool:
    (height, depth), width = a.shape, b.shape[1]
    return (
        min(height, depth, width) >= _LANES
        and any(height % rows == 0 for rows in _ROWS_AT_ONCE)
        and width <= _WIDEST
        and (depth <= _WIDEST or (height <= _WIDEST and depth % _CHUNK == 0))
    )


def _in_registers(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two matrices as a sum for each of several rows.

    The compiler joins them in one loop, which loads `b` once.
    """
    (height, depth), width = a.shape, b.shape[1]
    rows = next(rows for rows in _ROWS_AT_ONCE if height % rows == 0)
    chunk = depth if depth <= _WIDEST else _CHUNK  # that stays in the first cache
    a = stored(a, a.stride()).view(-1, rows, depth // chunk, chunk).permute(1, 2, 0, 3)
    b = stored(b, (width, 1)).view(-1, 1, chunk, width)
    sums = [(row[..., None] * b).sum(2) for row in a]
    return torch.stack(sums, 2).view(-1, height, width).sum(0)


class Rewrites(TorchFunctionMode):
    """Replaces matrix products and tanh by forms from which the compiler makes quicker code."""

    def __init__(self, *, replaces_blas: bool) -> None:
        super().__init__()
        self._left_in_registers = _MOST_IN_REGISTERS * replaces_blas
        self._rewrites: dict[Any, Callable[..., Tensor]] = {
            aten.tanh.default: _tanh,
            aten.mm.default: self._product,
            aten.addmm.default: self._linear,
        }

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if self._left_in_registers and _fits_registers(a, b):
            self._left_in_registers -= 1
            return _in_registers(a, b)
        # BLAS is several times slower with a thin result that is tall than with one that is wide.
        if b.shape[1] <= _THIN < len(a) and b.stride(1) == 1:
            return (b.T @ a.T).T.contiguous()
        return a @ b

    def _linear(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Added afterwards, the bias shares the activation's loop."""
        return self._product(a, b) + bias

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in self._rewrites and not kwargs and args[0].dtype == torch.float32:
            return self._rewrites[function](*args)
        return function(*args, **kwargs or {})
