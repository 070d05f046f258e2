"""What an on-policy loss works with: samples, minibatches, predictions and further loss terms.

A sequence is `length` consecutive steps of one env; without memory it is a single step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.network import Context
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import split_rows
from rl_lightning.spaces.fields import Field


@dataclass(frozen=True)
class Samples:
    """A rollout's steps with their advantages and targets, as flat tensors."""

    inputs: Tensors
    """Normalised observations."""
    columns: Tensors

    def __len__(self) -> int:
        return len(self.columns["actions"])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Samples":
        """Apply a function to each of its tensors."""
        return Samples(
            {key: change(rows) for key, rows in self.inputs.items()},
            {key: change(rows) for key, rows in self.columns.items()},
        )

    def by_sequence(self, envs: int, length: int) -> "Samples":
        """Reorder from `steps × envs` to one sequence after another, the oldest first."""
        if length == 1:
            return self
        return self.map(lambda x: x.unflatten(0, (-1, length, envs)).transpose(1, 2).flatten(0, 2))

    def packed(self, rows: Tensor, envs: int, length: int) -> "Samples":
        """Keep only these rows of `steps × envs`, and lay them out as one sequence after another.

        A sequence runs on from one env's rows to the next's, and the last is filled with the first
        rows. `joins` marks the rows that do not follow the one before them.
        """
        if "starts" in self.columns:
            rows = repeated(
                rows[(rows % envs).argsort(stable=True)], -(-len(rows) // length) * length
            )
        samples = self.map(lambda each: each.index_select(0, rows))
        if "starts" in self.columns:
            samples.columns["joins"] = rows.diff(prepend=rows[:1]) != envs
        return samples

    def followed_by(self, newer: "Samples", keep: int) -> "Samples":
        """Append newer samples, and keep the last `keep`."""

        def join(old: Tensors, new: Tensors) -> Tensors:
            return {key: torch.cat([old[key], rows])[-keep:] for key, rows in new.items()}

        return Samples(join(self.inputs, newer.inputs), join(self.columns, newer.columns))


@dataclass(frozen=True)
class RolloutBatch:
    """A minibatch of fresh samples, as an on-policy loss receives it."""

    inputs: Tensors
    """The observations by key, already normalised. A plain space has the key `observation`."""
    columns: Tensors
    """The properties below, and whatever the objectives stored."""
    length: int
    ends_pass: bool
    ends_iteration: bool
    team: str = ""
    """With a policy for each team, whose samples these are."""

    @property
    def actions(self) -> Tensor:
        """The raw actions that were taken."""
        return self.columns["actions"]

    @property
    def log_probs(self) -> Tensor:
        """The actions' log-probabilities under the policy that collected them."""
        return self.columns["log_probs"]

    @property
    def advantages(self) -> Tensor:
        """The advantages, summed over the streams by their weights at collection."""
        return self.columns["advantages"]

    @property
    def stream_advantages(self) -> Tensor:
        """The advantages of each stream, [batch, streams], not yet weighted or standardised."""
        return self.targets - self.values

    @property
    def values(self) -> Tensor:
        """The critic's values at collection, [batch, streams], in its own units."""
        return self.columns["values"]

    @property
    def targets(self) -> Tensor:
        """The returns that the critic is to learn, [batch, streams], in its own units."""
        return self.columns["targets"]

    def context(self, network: str) -> Context | None:
        """Return each sequence's stored first hidden state, for the "policy" or the "critic"."""
        if (past := self.columns.get(f"{network}_past")) is not None:
            state = past.unflatten(0, (self.length, -1)).transpose(0, 1).flatten(1)
            return Context(state, self.columns["starts"].view(self.length, -1))
        if (states := self.columns.get(f"{network}_memory")) is None:
            return None
        starts = self.columns["starts"].view(self.length, -1)
        if (joins := self.columns.get("joins")) is None:
            return Context(states[: starts.shape[1]], starts)
        resumed = states.view(*starts.shape, -1) * ~starts[..., None]
        return Context(resumed[0], starts | joins.view_as(starts), resumed)


def repeated(indices: Tensor, size: int) -> Tensor:
    """Return the first `size` indices, starting again from the first if there are too few."""
    return indices.repeat(-(-size // len(indices)))[:size]


def minibatches(
    samples: Samples,
    sequences: Tensor,
    counts: list[int],
    length: int,
    is_last_pass: bool,
    team: str = "",
) -> list[RolloutBatch]:
    """Cut these sequences into batches of `counts` each, in the order `steps × sequences`."""
    if length == len(counts) == 1 and counts[0] == len(samples):  # any order will do
        return [RolloutBatch(samples.inputs, samples.columns, length, True, is_last_pass, team)]
    order, sizes = sequences, [count * length for count in counts]
    if length > 1:
        steps = torch.arange(length, device=sequences.device)[:, None]
        order = torch.cat([(share * length + steps).flatten() for share in sequences.split(counts)])

    def cut(tensors: Tensors) -> list[Tensors]:
        return split_rows(
            {key: each.index_select(0, order) for key, each in tensors.items()}, sizes
        )

    ends = [False] * (len(counts) - 1) + [True]
    return [
        RolloutBatch(inputs, columns, length, ends_pass, ends_pass and is_last_pass, team)
        for inputs, columns, ends_pass in zip(
            cut(samples.inputs), cut(samples.columns), ends, strict=True
        )
    ]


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
