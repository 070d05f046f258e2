"""Sampling in proportion to priority, in logarithmic time."""

import numpy as np

from rl_lightning.core.jit import kernel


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
