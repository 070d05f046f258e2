import copy

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from rl_lightning.core.errors import RunError
from rl_lightning.export.graph import to_onnx
from rl_lightning.export.verification import verify
from tests.export.policies import make_policy


@pytest.fixture(scope="module")
def exported():
    policy = make_policy(Box(-1, 1, (3,)), Tuple([Discrete(3), Box(-1, 1, (1,))]), memory="gru")
    return policy, to_onnx(policy).SerializeToString()


@pytest.mark.parametrize(
    ("parameter", "index", "change"),
    [
        ("network.output.bias", 0, 1.0),  # a discrete choice
        ("network.output.bias", 3, 2e-4),  # a continuous action
        ("network.memory.cell.weight_hh", 16, 0.01),  # seen only from the second step
        ("network.output.bias", 3, float("nan")),
    ],
)
def test_a_model_that_differs_is_refused(exported, parameter, index, change):
    policy, model = exported
    other = copy.deepcopy(policy)
    with torch.no_grad():
        other.get_parameter(parameter)[index] += change
    with pytest.raises(RunError, match="differs from the policy"):
        verify(other, model)


def test_a_near_tie_may_go_either_way():
    policy = make_policy(Box(-1, 1, (3,)), Discrete(2))
    torch.nn.init.zeros_(policy.network.output.weight)
    model = to_onnx(policy).SerializeToString()
    with torch.no_grad():
        policy.network.output.bias[1] = 1e-6
    assert verify(policy, model) == pytest.approx(1e-6)


def test_differences_are_relative_to_wide_bounds():
    """Float32 itself is coarser than 1e-4 out there."""
    policy = make_policy(Box(-1, 1, (3,)), Box(-5e4, 1e5, (2, 2)))
    assert verify(policy, to_onnx(policy).SerializeToString()) < 1e-5
