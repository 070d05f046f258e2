"""Choosing which slots of the ring to learn from."""

from typing import Any

import numpy as np

from rl_lightning.experience.replay.ring import Ring
from rl_lightning.experience.replay.sum_tree import SumTree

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
