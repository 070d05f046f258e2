"""Networks that a loss reads but must not move: frozen calls, and target copies."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def _weights(module: nn.Module) -> list[Tensor]:
    """Kept on the module, since walking a small network takes as long as running it."""
    if "_weights" not in vars(module):
        vars(module)["_weights"] = list(module.parameters())
    return vars(module)["_weights"]


def call_frozen(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Gradients reach the arguments, but not the module's own weights."""
    if torch.compiler.is_compiling():  # which cannot follow a change of `requires_grad`
        detached = {name: weight.detach() for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, detached, args, kwargs, tie_weights=False)
    trained = [weight for weight in _weights(module) if weight.requires_grad]
    for weight in trained:
        weight.requires_grad = False
    try:
        return module(*args, **kwargs)
    finally:
        for weight in trained:
            weight.requires_grad = True


def frozen_copy(module: Module) -> Module:
    """Batch statistics in a custom encoder follow the copy's own inputs."""
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, share: float) -> None:
    """target ← (1 − share) target + share source"""
    torch._foreach_lerp_(_weights(target), _weights(source), share)
