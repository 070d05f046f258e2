"""The process that builds graphs, so that the compiler's memory is not the trainer's.

It reads one job a line, and answers each with a line that is empty if the build succeeded.
"""

import gc
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_lightning.engine.graphs.compiler_internals import build_package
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


def _build(code: str, inputs: list[Any], threads: int, path: str) -> None:
    scope: dict[str, Any] = {
        "torch": torch,
        "device": torch.device,
        "inf": math.inf,
        "nan": math.nan,
    }
    exec(code, scope)  # written by torch.fx in the process that started this one

    class Update(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            with Rewrites():
                return scope["forward"](self, *tensors)

    examples = [torch.zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in inputs]
    build_package(Update(), examples, Path(path), threads)


def _read_jobs(jobs: SimpleQueue[str]) -> None:
    """Input ends when the trainer does, however it ends. The compilers must not outlive it."""
    for line in sys.stdin:
        jobs.put(line)
    if hasattr(os, "killpg") and os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    jobs: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    gc.disable()  # the compiler makes millions of objects, and this process is short-lived
    while True:
        job, answer = json.loads(jobs.get()), ""
        try:
            _build(**job)
        except Exception as error:  # the compiler has many kinds
            answer = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        print(answer, file=answers, flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
