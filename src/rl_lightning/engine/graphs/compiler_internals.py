"""Every use of torch's compiler, whose interfaces are not yet public. Parity tests cover them.

Where one of these fails, updates run eagerly.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Run = Callable[[list[Tensor]], list[Tensor]]


def trace_operations(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Trace a function on tensors without values, so reading a value is an error."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels count as random, even with no dropout
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def stored(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Make the compiler keep a tensor in memory, and not work it out again at each use."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, strides)


def build_package(module: nn.Module, inputs: Sequence[Tensor], path: Path, threads: int) -> None:
    """Compile a module ahead of time, into a package at `path`."""
    from torch._inductor import aoti_compile_and_package, list_options

    options: dict[str, Any] = {
        "cpp.threads": threads,
        "cpp.vec_isa_ok": True,  # or it would first build a test program for each kind of vector
        "cpp.enable_floating_point_contract_flag": "fast",
        "pattern_matcher": False,  # which would join the bias to the product again
        "aot_inductor.enable_line_tables": False,
        "compile_threads": 1,
        "aot_inductor.precompile_headers": False,
    }
    options = {key: options[key] for key in options.keys() & list_options()}  # they vary by version
    program = torch.export.export(module, tuple(inputs))
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def load_package(path: Path) -> Run:
    """Load a built package, without torch's own loader, which would import the whole compiler.

    This one unpacks into TMPDIR, and a run seldom ends in a way that lets it tidy up.
    """
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, TMPDIR=folder),
    ):
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).run
