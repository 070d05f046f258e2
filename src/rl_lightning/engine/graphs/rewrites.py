"""Forms of some operations that build into faster code for small networks on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_lightning.functional.tanh import DENOMINATOR, LIMIT, NUMERATOR

aten = torch.ops.aten

_THIN = 8


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x
    for coefficient in coefficients[1:]:
        value = (value + coefficient) * x
    return value + 1


def _tanh(x: Tensor) -> Tensor:
    x = torch.where(x > LIMIT, LIMIT, torch.where(x < -LIMIT, -LIMIT, x))  # NaN stays NaN
    square = x * x
    return x * _polynomial(NUMERATOR, square) / _polynomial(DENOMINATOR, square)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """BLAS is several times slower with a thin result that is tall than with one that is wide."""
    if b.shape[1] <= _THIN < len(a) and b.stride(1) == 1:
        return (b.T @ a.T).T.contiguous()
    return a @ b


def _linear(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Added afterwards, the bias shares the activation's loop."""
    return _product(a, b) + bias


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.tanh.default: _tanh,
    aten.mm.default: _product,
    aten.addmm.default: _linear,
}


class Rewrites(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _REWRITES and not kwargs and args[0].dtype == torch.float32:
            return _REWRITES[function](*args)
        return function(*args, **kwargs or {})
