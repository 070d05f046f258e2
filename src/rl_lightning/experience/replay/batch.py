"""A batch of replayed transitions, and running a network on it, with or without memory."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rl_lightning.networks.network import Context, Network
from rl_lightning.networks.normalization import Tensors


@dataclass(frozen=True)
class ReplayBatch:
    """A batch of transitions from the replay buffer, as an off-policy loss receives it."""

    inputs: Tensors
    """Normalised observations."""
    actions: Tensor
    rewards: Tensor
    """Discounted and summed over up to n steps."""
    discounts: Tensor
    """γⁿ, or 0 after termination."""
    next_inputs: Tensors
    weights: Tensor
    """Importance weights; 1 without priorities."""
    sequences: Tensors = field(default_factory=dict)
    """With memory: the inputs of the sequences that hold the transitions, `steps × sequences`."""
    places: Tensors = field(default_factory=dict)
    """With memory: the sequences' `starts`, and each transition's `rows` and `next_rows`."""
    memory: Tensor | None = None
    """With memory: the state that the policy had at the start of each sequence, when it acted."""
    burn_in: int = 0
    """The steps of each sequence that only set the memory. `rows` count from after them."""
    costs: Tensor | None = None
    """Under limits: [batch, costs], summed as the rewards are, and in their units."""
    multipliers: Tensor | None = None
    """Under limits: today's weight of each cost."""

    def through(self, network: Network) -> "Outputs":
        """Run a network on this batch. Ask the result for `now()` or `next()`."""
        return Outputs(self, network)


class Outputs:
    """A network's outputs for a batch. A recurrent one has seen the steps before each."""

    def __init__(self, batch: ReplayBatch, network: Network) -> None:
        self._batch, self._network = batch, network
        self._unrolled = _unroll(batch, network) if network.memory_size else None

    def now(self) -> Tensor:
        """Return the outputs at the observations that were acted on."""
        if self._unrolled is None:
            return self._network(self._batch.inputs).outputs
        return self._unrolled.index_select(0, self._batch.places["rows"])

    @torch.no_grad()
    def next(self) -> Tensor:
        """Return the outputs at the observations that were reached, without gradients."""
        if self._unrolled is None:
            return self._network(self._batch.next_inputs).outputs
        return self._unrolled.index_select(0, self._batch.places["next_rows"])


def _unroll(batch: ReplayBatch, network: Network) -> Tensor:
    """Run a network from the stored state, with no gradient in the burn-in (Kapturowski, 2019).

    From blank states, a network would never be trained on those that a long episode leads to.
    """
    starts = batch.places["starts"]
    burn_in = batch.burn_in
    state = batch.memory
    count = starts.shape[1]
    if state is None or state.shape[1] != network.memory_size:  # a subclass's own network
        state = batch.rewards.new_zeros(count, network.memory_size)
    if burn_in:
        with torch.no_grad():
            early = {key: rows[: burn_in * count] for key, rows in batch.sequences.items()}
            state = network(early, Context(state, starts[:burn_in])).states[-count:]
    late = {key: rows[burn_in * count :] for key, rows in batch.sequences.items()}
    return network(late, Context(state, starts[burn_in:])).outputs
