"""The interface of a loss term that stores columns of its own beside a rollout's samples."""

from dataclasses import dataclass

from torch import Tensor, nn

from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.network import Context
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import Field


@dataclass(frozen=True)
class Experience:
    """A fresh rollout, as `steps × envs` samples."""

    observations: Tensors
    """Raw, with every key that was collected."""
    distribution: Distribution
    starts: Tensor
    """[steps, envs], true at an episode's first step."""
    memories: Tensors
    """States that networks carry from one rollout to the next, by name. Checkpointed."""

    def context(self, name: str, memory_size: int) -> Context | None:
        """Return the hidden state that this network carried over, with the episode starts."""
        return carried_context(self.memories, name, memory_size, self.starts)


def carried_context(memories: Tensors, name: str, size: int, starts: Tensor) -> Context | None:
    """Return a network's carried hidden state with the episode starts, or None without one."""
    if not size:
        return None
    blank = starts.new_zeros((starts.shape[1], size)).float()
    return Context(memories.get(name, blank), starts)


@dataclass(frozen=True)
class Prediction:
    """What the current networks make of a minibatch."""

    inputs: Tensors
    """The batch's normalised observations, by key."""
    features: Tensor
    """What the actor's output layer reads, [batch, features]."""
    distribution: Distribution
    """The policy's distribution over raw actions."""
    values: Tensor
    """The critic's values, [batch, streams], in the units of the batch's `targets`."""


class Objective(nn.Module):
    """A term of an on-policy loss, with any networks and state of its own."""

    fields: tuple[Field, ...] = ()
    """What it needs collected, beyond what the policy sees."""
    uses_host = False
    """Set where `annotate` draws or reads on the host, which no graph can hold."""
    data_checksum: int | None = None
    """Of the demonstrations that it reads."""

    def annotate(self, experience: Experience) -> Tensors:
        """Return extra columns to store, with a row for each sample. `forward` gets them back."""
        return {}

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        """Return the weighted term of the loss, and metrics to log."""
        raise NotImplementedError


class Novelty(Objective):
    """An objective that also gives the rewards of the curiosity stream."""

    def rewards(self, next_inputs: Tensors) -> Tensor:
        """Return an intrinsic reward for each next observation."""
        raise NotImplementedError


class Imitation(Objective):
    """An objective that also gives the rewards of the imitation stream."""

    def rewards(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """Return a reward for each normalised observation and raw action."""
        raise NotImplementedError
