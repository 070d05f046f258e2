import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.experience.replay.priorities import BlockSums, Priorities, SumTree
from rl_lightning.functional.by_device import sample_uniformly
from tests.devices import CPU, on_each_device, using
from tests.experience.replay.rollouts import rollout_of


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0.0, 0.5, 3.0]), min_size=1, max_size=20).filter(any))
def test_the_tree_inverts_the_cumulative_sum(priorities):
    tree, quantiles = SumTree(len(priorities)), np.random.default_rng(0).random(50)
    tree.set(torch.arange(len(priorities)), torch.tensor(priorities))
    expected = np.searchsorted(np.cumsum(priorities), quantiles * sum(priorities), "right")
    np.testing.assert_array_equal(tree.find(quantiles), expected)
    assert tree.leaves[tree.find(np.array([0.0, 1.0]))].all()


def add(buffer, steps):
    zeros, never = np.zeros((steps, 1)), np.zeros((steps, 1), bool)
    observations = np.zeros((steps + 1, 1), np.float32)
    return buffer.add(rollout_of(observations, zeros[..., None], zeros, never, never))


def buffer_and_rng(device):
    torch.manual_seed(0)
    buffer = ReplayBuffer(10, 1, {"x": ((), "float32")}, 1, device=device)
    return buffer, DeviceRng(np.random.default_rng(0), device)


@on_each_device
def test_uniform_sampling_leaves_out_the_waiting_observation(device):
    with using(device):
        buffer, rng = buffer_and_rng(device)
        add(buffer, 4)
        counts = np.bincount(sample_uniformly(buffer.index, 20_000, rng).tolist())
    assert counts / 20_000 == pytest.approx([0.25] * 4, abs=0.01)


@on_each_device
def test_priorities_set_frequencies_and_weights_undo_them(device):
    with using(device):
        buffer, rng = buffer_and_rng(device)
        priorities = Priorities(buffer, exponent=0.5)
        priorities.add(*add(buffer, 2))
        priorities.update(torch.arange(2, device=device), torch.tensor([-1.0, 16.0]).to(device))
        priorities.add(*add(buffer, 1))
        indices, weights = (each.tolist() for each in priorities.sample(9000, 1.0, rng))
    slack = 1 if device == CPU else 150  # within a block, a device draws independently
    assert np.bincount(indices) == pytest.approx([1000, 4000, 4000], abs=slack)
    assert np.bincount(indices, weights) == pytest.approx([1000] * 3, abs=slack)


def test_block_sums_draw_in_proportion_across_blocks_and_never_a_zero():
    table = BlockSums(5000, CPU)
    table.set(torch.tensor([3, 1023, 1024, 4999]), torch.tensor([1.0, 2.0, 3.0, 4.0]))
    drawn, counts = table.sample(10_000, DeviceRng(np.random.default_rng(0), CPU)).unique(
        return_counts=True
    )
    assert drawn.tolist() == [3, 1023, 1024, 4999]
    assert counts.tolist() == pytest.approx([1000, 2000, 3000, 4000], abs=80)
