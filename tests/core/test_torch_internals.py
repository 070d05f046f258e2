"""If one of these fails, torch has changed a part that torch_internals.py relies on."""

import pytest
import torch
from torch import nn

from rl_lightning.core import torch_internals as internals


def nothing(*arguments):
    return None


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(nothing),
        lambda layer: layer.register_forward_pre_hook(nothing),
        lambda layer: layer.register_full_backward_hook(nothing),
        lambda layer: layer.register_full_backward_pre_hook(nothing),
        lambda layer: layer.weight.register_hook(nothing),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(nothing),
        lambda layer: nn.modules.module.register_module_forward_hook(nothing),
    ],
)
def test_every_kind_of_hook_is_seen(register):
    layer = nn.Linear(1, 1)
    with register(layer):
        assert internals.has_hooks([layer], [layer.weight])
    assert not internals.has_hooks([layer], [layer.weight])


def test_an_optimizers_hooks_are_seen():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    with optimizer.register_step_post_hook(nothing):
        assert internals.has_step_hooks(optimizer)
    assert not internals.has_step_hooks(optimizer)


def test_members_and_hooks_are_listed():
    outer = nn.Sequential(layer := nn.Linear(1, 1))
    layer.register_forward_pre_hook(nothing)
    found = internals.members([outer, layer])
    assert list(map(id, found)) == list(map(id, [layer, layer.weight, layer.bias]))
    assert internals.pre_forward_hooks(layer) == [nothing]


def test_transforms_are_seen():
    seen = [internals.is_transformed()]
    torch.func.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.is_transformed())
    assert seen == [False, True, True]


@pytest.mark.parametrize("weight", [0.25, torch.tensor(0.25)])
def test_lerp_all(weight):
    targets = [torch.zeros(2)]
    internals.lerp_all(targets, [torch.ones(2)], weight)
    assert targets[0].tolist() == [0.25, 0.25]
