"""`network.memory: attention`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import DQN, PPO, SAC, InputError
from rl_lightning.export.graph import to_onnx
from rl_lightning.export.verification import verify
from rl_lightning.networks.attention import AttentionMemory
from rl_lightning.networks.config import NetworkConfig
from tests.algorithms.running import ATTENTION, SEQUENCES, fit, small


def memory_and_inputs(steps):
    torch.manual_seed(0)
    return AttentionMemory(2, NetworkConfig(**ATTENTION)), torch.randn(steps, 2, 2)


@settings(max_examples=10, deadline=None)
@given(st.sets(st.integers(0, 139), max_size=20))
def test_a_sequence_gives_what_its_steps_give_one_by_one(firsts):
    memory, inputs = memory_and_inputs(70)
    starts = torch.isin(torch.arange(140), torch.tensor([*firsts])).view(70, 2)
    state = memory(inputs[0], torch.zeros(2, memory.state_size), None)[1]
    outputs, states = memory(inputs.flatten(0, 1), state, starts)
    for step in range(70):
        own, state = memory(inputs[step], state * ~starts[step, :, None], None)
        rows = slice(2 * step, 2 * step + 2)
        torch.testing.assert_close(own, outputs[rows])
        torch.testing.assert_close(*(memory(inputs[0], x, None)[0] for x in (state, states[rows])))


def test_it_sees_its_window_and_no_further():
    memory, inputs = memory_and_inputs(6)
    inputs.requires_grad_()
    outputs, _ = memory(
        inputs.flatten(0, 1), torch.zeros(2, memory.state_size), torch.zeros(6, 2).bool()
    )
    outputs[-1].sum().backward()
    assert inputs.grad.any(2).T.tolist() == [[False] * 6, [False, False, True, True, True, True]]


@pytest.mark.parametrize("window", [3, 8])
def test_on_policy_the_first_ratio_is_one_and_a_step_stores_one_slot(window):
    rollout = {"epochs": 1, "minibatch_size": None}
    model = small(PPO, network=ATTENTION | {"memory_window": window}, rollout=rollout)
    watch = fit(model, keep_batches=True)
    assert max(watch.curve("policy/kl")) < 1e-10
    assert watch.batches[-1].columns["policy_past"].shape == (16, 9)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_replay_stores_no_state_and_burns_in_the_whole_window(algorithm):
    model = small(algorithm, network=ATTENTION, replay=SEQUENCES)
    assert fit(model, keep_batches=True).batches[0].burn_in == 3
    assert not model.dataset.buffer.memories.numel()


def test_it_exports():
    policy = small(PPO, network=ATTENTION).policy
    assert verify(policy, to_onnx(policy).SerializeToString()) <= 1e-4


def test_a_window_that_does_not_divide_the_rollout_is_refused():
    with pytest.raises(InputError, match=r"memory_window: should divide rollout\.steps, 8"):
        small(PPO, network=ATTENTION | {"memory_window": 5})
