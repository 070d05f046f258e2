"""Choosing which slots of the ring to learn from."""

from typing import Any

import numpy as np

from rl_lightning.core.jit import kernel
from rl_lightning.experience.replay.ring import Ring

_SMALLEST_ERROR = 1e-6


def uniform_slots(ring: Ring, count: int, rng: np.random.Generator) -> np.ndarray:
    slots = rng.integers(ring.filled, size=count)
    while len(redraw := np.flatnonzero(~ring.is_transition[slots])):
        slots[redraw] = rng.integers(ring.filled, size=len(redraw))
    return slots


class Priorities:
    """Proportional prioritised replay (Schaul et al., 2016): P(i) ∝ |δᵢ|^α."""

    def __init__(self, ring: Ring, exponent: float) -> None:
        self._ring, self._exponent = ring, exponent
        self._tree = SumTree(ring.size)
        self._highest = 1.0

    def add(self, written: np.ndarray) -> None:
        """A new transition gets the highest priority so far, so that it is soon replayed."""
        self._tree.set(written, self._highest * self._ring.is_transition[written])

    def sample(
        self, count: int, importance_exponent: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots, one from each equal share of the total, and weights P^−β with the largest at 1."""
        slots = self._tree.find((np.arange(count) + rng.random(count)) / count)
        priorities = self._tree.leaves[slots]
        return slots, ((priorities.min() / priorities) ** importance_exponent).astype(np.float32)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        if np.isfinite(errors).all():  # otherwise the epoch's end reports the loss
            priorities = (np.abs(errors) + _SMALLEST_ERROR) ** self._exponent
            self._tree.set(slots, priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def snapshot(self) -> dict[str, Any]:
        return {"leaves": self._tree.leaves[: self._ring.filled], "highest": self._highest}

    def restore(self, state: dict[str, Any]) -> None:
        self._tree.set(np.arange(len(state["leaves"])), state["leaves"])
        self._highest = state["highest"]


class SumTree:
    """Node i is the sum of nodes 2i and 2i + 1; the leaves are the second half."""

    def __init__(self, size: int) -> None:
        self._first_leaf = 1 << max(size - 1, 1).bit_length()
        self._nodes = np.zeros(2 * self._first_leaf)
        self.leaves = self._nodes[self._first_leaf : self._first_leaf + size]

    def set(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        _set(self._nodes, indices + self._first_leaf, priorities.astype(np.float64))

    def find(self, quantiles: np.ndarray) -> np.ndarray:
        """The leaf at each share of the total. A leaf of zero priority is never found."""
        return _find(self._nodes, quantiles * self._nodes[1]) - self._first_leaf


@kernel
def _set(nodes: np.ndarray, leaves: np.ndarray, priorities: np.ndarray) -> None:
    for i in range(len(leaves)):
        node = leaves[i]
        nodes[node] = priorities[i]
        while node > 1:
            node //= 2
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]  # adding a difference would drift


@kernel
def _find(nodes: np.ndarray, masses: np.ndarray) -> np.ndarray:
    found = np.empty(len(masses), np.int64)
    for i in range(len(masses)):
        node, mass = 1, masses[i]
        while node < len(nodes) // 2:
            node *= 2
            if mass >= nodes[node] and nodes[node + 1] > 0:
                mass -= nodes[node]
                node += 1
        found[i] = node
    return found
