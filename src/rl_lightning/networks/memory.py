"""A recurrent layer whose state is one tensor, cleared where an episode starts."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.memory_limit import check_memory
from rl_lightning.networks.layers import BYTES_PER_WEIGHT


class Context(NamedTuple):
    """Makes a flat batch of `steps × sequences` samples, in that order, into sequences."""

    state: Tensor
    """[sequences, state size], before the first step."""
    starts: Tensor | None = None
    """[steps, sequences], true at an episode's first step. None for a single step."""
    resumed: Tensor | None = None
    """[steps, sequences, state size]: where `starts` is true, the state to go on from, if not 0."""


class Memory(nn.Module):
    """The output is the first `width` entries of the state."""

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, width: int) -> None:
        super().__init__()
        check_memory("network.memory_size", BYTES_PER_WEIGHT * 3 * width * (inputs + width))
        self.cell = nn.LSTMCell(inputs, width) if kind == "lstm" else nn.GRUCell(inputs, width)
        self.width, self.state_size = width, 2 * width if kind == "lstm" else width

    def forward(self, features: Tensor, context: Context) -> Tensor:
        """The state after each sample."""
        if context.starts is None:
            return self._step(features, context.state)
        state, states = context.state, []
        steps = features.unflatten(0, context.starts.shape)
        continuing = ~context.starts[..., None]
        for step, (inputs, continues) in enumerate(zip(steps, continuing, strict=True)):
            if context.resumed is None:
                state = state * continues
            else:
                state = torch.where(continues, state, context.resumed[step])
            state = self._step(inputs, state)
            states.append(state)
        return torch.cat(states)

    def _step(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(inputs.float(), state).float()
        hidden, cell = state[:, : self.width], state[:, self.width :]
        return torch.cat(self.cell(inputs.float(), (hidden, cell)), 1).float()
