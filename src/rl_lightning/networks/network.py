"""The body that every policy and critic has: encoders, hidden layers, memory and an output."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import check_memory
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.encoders import Encoder
from rl_lightning.networks.layers import BYTES_PER_WEIGHT, HiddenLayers, OutputLayer
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import Field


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


class Activations(NamedTuple):
    outputs: Tensor
    features: Tensor
    """What the last layer read."""
    states: Tensor | None
    """The memory after each sample."""


class Network(nn.Module):
    """Encoders, hidden layers, optional memory and a linear output."""

    def __init__(
        self,
        fields: Sequence[Field],
        config: NetworkConfig,
        outputs: int,
        *,
        output_gain: float = 1.0,
        action_inputs: int = 0,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(fields, config)
        self.hidden = HiddenLayers(self.encoder.width + action_inputs, config)
        self.memory: Memory | None = None
        self.feature_size, self.memory_size = self.hidden.width, 0
        if config.memory is not None:
            self.memory = Memory(config.memory, self.hidden.width, config.memory_size)
            self.feature_size, self.memory_size = self.memory.width, self.memory.state_size
        self.output = OutputLayer(self.feature_size, outputs, config, output_gain)
        self.fast_mlp: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
        """Stands in for the hidden and output layers during a fit, where one applies."""

    def forward(
        self, inputs: Tensors, context: Context | None = None, actions: Tensor | None = None
    ) -> Activations:
        encoded = self.encoder(inputs)
        if actions is not None:
            encoded = torch.cat([encoded, actions], 1)
        if self.fast_mlp is not None:
            return Activations(*self.fast_mlp(encoded), None)
        features, states = self.hidden(encoded), None
        if self.memory is not None:
            if context is None:
                raise InputError(
                    "network.memory: the loss runs a network without the steps before; use "
                    "batch.through(network) off-policy, and self.predict(batch) on-policy"
                )
            states = self.memory(features, context)
            features = states[:, : self.feature_size]
        return Activations(self.output(features), features, states)
