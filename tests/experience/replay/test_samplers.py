import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning.experience.replay.ring import Ring
from rl_lightning.experience.replay.samplers import Priorities, SumTree, uniform_slots


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0.0, 0.5, 3.0]), min_size=1, max_size=20).filter(any))
def test_the_tree_inverts_the_cumulative_sum(priorities):
    tree, quantiles = SumTree(len(priorities)), np.random.default_rng(0).random(50)
    tree.set(np.arange(len(priorities)), np.array(priorities))
    expected = np.searchsorted(np.cumsum(priorities), quantiles * sum(priorities), "right")
    np.testing.assert_array_equal(tree.find(quantiles), expected)
    assert tree.leaves[tree.find(np.array([0.0, 1.0]))].all()


def add(ring, steps):
    zeros, never = np.zeros((steps, 1)), np.zeros((steps, 1), bool)
    return ring.add({"x": np.zeros((steps + 1, 1))}, zeros[..., None], zeros, never, never, {})


@pytest.fixture
def ring():
    return Ring(10, 1, {"x": ((), "float32")}, 1)


def test_uniform_sampling_leaves_out_the_waiting_observation(ring):
    add(ring, 4)
    counts = np.bincount(uniform_slots(ring, 20_000, np.random.default_rng(0)))
    assert counts / 20_000 == pytest.approx([0.25] * 4, abs=0.01)


def test_priorities_set_frequencies_and_weights_undo_them(ring):
    priorities = Priorities(ring, exponent=0.5)
    priorities.add(add(ring, 2))
    priorities.update(np.arange(2), np.array([-1.0, 16.0]))
    priorities.add(add(ring, 1))
    slots, weights = priorities.sample(900, 1.0, np.random.default_rng(0))
    assert np.bincount(slots) == pytest.approx([100, 400, 400], abs=1)
    assert np.bincount(slots, weights) == pytest.approx([100] * 3, abs=1)
