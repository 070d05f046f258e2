"""Networks that a loss reads but must not move: frozen calls, and target copies."""

import copy
import operator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rl_lightning.core.torch_internals import lerp_all

Module = TypeVar("Module", bound=nn.Module)
_FOLLOWS = "_target_of"


def call_frozen(module: nn.Module, *args: object, **kwargs: object) -> Any:
    """Call a module so that gradients reach its arguments, but not its own weights."""
    if torch.compiler.is_compiling():  # which cannot follow a change of `requires_grad`
        detached = {name: weight.detach() for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, detached, args, kwargs, tie_weights=False)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad = False
    try:
        return module(*args, **kwargs)
    finally:
        for weight in trained:
            weight.requires_grad = True


def frozen_copy(module: Module) -> Module:
    """Make a target network of `module`. Its batch statistics follow its own inputs."""
    target = copy.deepcopy(module).requires_grad_(False)
    vars(target)[_FOLLOWS] = module  # not as a submodule, or its weights would be saved twice
    return target


def targets_in(algorithm: nn.Module) -> dict[str, nn.Module]:
    """Return the source of each target network in an algorithm, by the target's name."""
    parts = dict(algorithm.named_modules())
    followed = {name: vars(part).get(_FOLLOWS) for name, part in parts.items()}
    return {name: source for name, source in followed.items() if source in parts.values()}


def reset_targets(algorithm: nn.Module) -> None:
    """Make each target equal to its source, once that has been given other weights."""
    for name, source in targets_in(algorithm).items():
        algorithm.get_submodule(name).load_state_dict(source.state_dict())


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, share: float) -> None:
    """Make the Polyak update: target ← (1 − share) target + share source."""
    targets = dict(target.named_parameters())
    sources = dict(source.named_parameters())
    if targets.keys() == sources.keys():
        followed: list[Tensor] = [sources[name] for name in targets]
    else:
        try:  # a pruned or parametrised weight is computed, and stored under another name
            followed = [operator.attrgetter(name)(source) for name in targets]
        except AttributeError:
            followed = list(sources.values())
    lerp_all(list(targets.values()), followed, share)


polyak_update = move_towards
