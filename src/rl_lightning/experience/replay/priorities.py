"""Proportional prioritised replay (Schaul et al., 2016): P(i) ∝ |δᵢ|^α."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.devices import widest_float
from rl_lightning.core.jit import kernel
from rl_lightning.core.randomness import DeviceRng
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.functional.by_device import unsampleable_indices

_SMALLEST_ERROR = 1e-6
_BLOCK = 1024


class Priorities:
    """A priority for each index of a replay buffer, on the buffer's device."""

    def __init__(self, buffer: ReplayBuffer, exponent: float) -> None:
        self._buffer, self._exponent, device = buffer, exponent, buffer.device
        self._table = (SumTree if device.type == "cpu" else BlockSums)(buffer.size + 1, device)
        self._highest = torch.ones((), dtype=widest_float(device), device=device)

    def add(self, acted: Tensor, finals: Tensor) -> None:
        """Give new transitions the highest priority so far, so that they are soon replayed."""
        buffer = self._buffer
        written = torch.cat([acted, finals, unsampleable_indices(buffer.index, buffer.frame_stack)])
        self._table.set(written, self._highest * buffer.is_transition[written])

    def sample(
        self, count: int, importance_exponent: float, rng: DeviceRng
    ) -> tuple[Tensor, Tensor]:
        """Sample indices, stratified, with importance weights P^−β scaled to at most 1."""
        indices = self._table.sample(count, rng)
        priorities = self._table.leaves[indices]
        return indices, ((priorities.min() / priorities) ** importance_exponent).float()

    def update(self, indices: Tensor, errors: Tensor) -> None:
        """Set priorities from TD errors. One that is not finite changes nothing."""
        new = (errors.abs().to(self._highest.dtype) + _SMALLEST_ERROR) ** self._exponent
        new = new.where(new.isfinite(), self._table.leaves[indices])
        self._table.set(indices, new)
        self._highest = self._highest.maximum(new.max())

    def state_dict(self) -> dict[str, Any]:
        """Return the priorities, for a checkpoint."""
        leaves = self._table.leaves[: int(self._buffer.index.filled)]
        return {"leaves": leaves.numpy(force=True), "highest": float(self._highest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the priorities that `state_dict` gave."""
        leaves = torch.tensor(state["leaves"]).to(self._highest.dtype).to(self._highest.device)
        self._table.set(torch.arange(len(leaves), device=leaves.device), leaves)
        self._highest.fill_(state["highest"])


class BlockSums:
    """Priorities on a GPU, which samples a block by its sum and then an index within it.

    One running sum over millions of float32 would never draw a fifth of them.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.leaves = torch.zeros(-(-size // _BLOCK) * _BLOCK, device=device)

    def set(self, indices: Tensor, priorities: Tensor) -> None:
        """Set the priorities at these indices."""
        self.leaves.index_copy_(0, indices, priorities.float())

    def sample(self, count: int, rng: DeviceRng) -> Tensor:
        """Sample indices in proportion to their priorities, stratified."""
        blocks = self.leaves.view(-1, _BLOCK)
        quantiles = (torch.arange(count, device=blocks.device) + rng.uniform(count)) / count
        chosen = _at_quantiles(blocks.sum(1)[None], quantiles[None])[0]
        return chosen * _BLOCK + _at_quantiles(blocks[chosen], rng.uniform(count, 1))[:, 0]


def _at_quantiles(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Return, for each row, the columns at these shares of its sum.

    A weight of 0 is never found.
    """
    sums = weights.cumsum(1)
    found = torch.searchsorted(sums, quantiles * sums[:, -1:]).clamp(max=weights.shape[1] - 1)
    # A device adds in any order, so rounding may lead to a neighbour that has no weight.
    return found.where(weights.gather(1, found) > 0, weights.argmax(1, keepdim=True))


class SumTree:
    """Priorities on a CPU. Node i is the sum of nodes 2i and 2i + 1, and the leaves come last."""

    def __init__(self, size: int, device: torch.device | None = None) -> None:
        self._first_leaf = 1 << max(size - 1, 1).bit_length()
        self._nodes = np.zeros(2 * self._first_leaf)
        self.leaves = torch.from_numpy(self._nodes[self._first_leaf : self._first_leaf + size])

    def set(self, indices: Tensor, priorities: Tensor) -> None:
        """Set the priorities at these indices."""
        _set(self._nodes, indices.numpy() + self._first_leaf, priorities.double().numpy())

    def sample(self, count: int, rng: DeviceRng) -> Tensor:
        """Sample indices in proportion to their priorities, stratified."""
        return self.find((np.arange(count) + rng.host.random(count)) / count)

    def find(self, quantiles: np.ndarray) -> Tensor:
        """Return the leaf at each share of the total. A leaf of zero priority is never found."""
        return torch.from_numpy(_find(self._nodes, quantiles * self._nodes[1]) - self._first_leaf)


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
