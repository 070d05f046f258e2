"""The body that every policy and critic has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.envs.observations import Field
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.encoders import Encoder
from rl_lightning.networks.layers import HiddenLayers, OutputLayer
from rl_lightning.networks.memory import Context, Memory
from rl_lightning.networks.normalization import Tensors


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
