"""Every use of a part of torch that is not public, apart from its compiler's.

A test fails when one of them changes. Where one is missing, the fast paths stand aside.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_own_hooks = operator.attrgetter(*(f"_{kind}" for kind in _KINDS))
_global_hooks = operator.attrgetter(*(f"_global_{kind}" for kind in _KINDS))


def has_hooks(modules: Sequence[nn.Module], weights: Sequence[Tensor] = ()) -> bool:
    """Return whether anyone listens to these modules' calls, or to these weights' gradients."""
    try:
        return (
            any(_global_hooks(torch_module))
            or any(map(any, map(_own_hooks, modules)))
            or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in weights)
        )
    except AttributeError:
        return True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether anyone listens to an optimizer's steps."""
    return any(
        getattr(optimizer, f"_optimizer_step_{when}_hooks", True)
        or getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{when}_hooks", True)
        for when in ("pre", "post")
    )


def members(modules: Sequence[nn.Module]) -> list[Any]:
    """Return the modules' own children and parameters. Public iterators take ten times as long."""
    return [
        x for each in modules for held in (each._modules, each._parameters) for x in held.values()
    ]


def pre_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before a module's `forward`."""
    return list(getattr(module, "_forward_pre_hooks", {}).values())


def is_transformed() -> bool:
    """Return whether `torch.func` or forward-mode differentiation is at work."""
    try:
        in_dual_level = torch.autograd.forward_ad._current_level >= 0
        return in_dual_level or torch._C._are_functorch_transforms_active()
    except AttributeError:
        return True


def lerp_all(targets: list[Tensor], sources: list[Tensor], weight: float | Tensor) -> None:
    """Move each target towards its source by `weight`, in place."""
    is_real = all(type(each) in (Tensor, nn.Parameter) for each in targets[:1])  # not in a trace
    if is_real and isinstance(weight, float) and hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(targets, sources, weight)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.lerp_(source, weight)
