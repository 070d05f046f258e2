"""Fully connected layers and their initialisation."""

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_lightning.core.validation import check_memory
from rl_lightning.networks.config import NetworkConfig

BYTES_PER_WEIGHT = 32  # the weight, its gradient and Adam's two moments, in actor and critic


def initialize(module: nn.Module, config: NetworkConfig, gain: float = math.sqrt(2)) -> None:
    """Give a module orthogonal weights and zero biases, if the settings ask for them."""
    if config.initialization == "orthogonal":
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, gain)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class OutputLayer(nn.Linear):
    """A last layer that stays in float32, as three digits are too few for a value."""

    def __init__(self, inputs: int, outputs: int, config: NetworkConfig, gain: float) -> None:
        super().__init__(inputs, outputs)
        initialize(self, config, gain)

    def forward(self, features: Tensor) -> Tensor:
        device = features.device.type
        if not torch.is_autocast_enabled(device):
            return super().forward(features)
        with full_precision(device):
            return super().forward(features.float())


class NormalizedLinear(nn.Linear):
    """A linear layer, then LayerNorm (Ba et al., 2016) or BatchNorm (Ioffe and Szegedy, 2015)."""

    def __init__(self, inputs: int, outputs: int, by_batch: bool = False) -> None:
        super().__init__(inputs, outputs, bias=not by_batch)
        self.norm = nn.BatchNorm1d(outputs) if by_batch else nn.LayerNorm(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(super().forward(features))


@torch.no_grad()
def normalize_weights(*modules: nn.Module) -> None:
    """Scale each unit's weights to length 1, in the layers that a norm follows.

    Such weights can grow with no effect but a lower learning rate (Lyle et al., 2024).
    """
    for module in modules:
        for layer in module.modules():
            if isinstance(layer, NormalizedLinear) and layer.weight.requires_grad:
                layer.weight.div_(torch.linalg.vector_norm(layer.weight, dim=1, keepdim=True))


class HiddenLayers(nn.ModuleList):
    """Linear layers, each followed by the activation."""

    def __init__(self, inputs: int, config: NetworkConfig) -> None:
        widths = (inputs, *config.hidden_sizes)
        shapes = list(itertools.pairwise(widths))
        check_memory("network.hidden_sizes", BYTES_PER_WEIGHT * sum(map(math.prod, shapes)))
        if config.batch_norm or config.layer_norm is True:
            super().__init__(NormalizedLinear(*shape, config.batch_norm) for shape in shapes)
        else:
            super().__init__(itertools.starmap(nn.Linear, shapes))
        self.activation, self.width = config.activation, widths[-1]
        initialize(self, config)
        if config.weight_norm:
            normalize_weights(self)

    def forward(self, features: Tensor) -> Tensor:
        activate = getattr(functional, self.activation)
        for layer in self:
            features = activate(layer(features))
        return features


class ResidualLayers(nn.ModuleList):
    """A linear layer, residual blocks of two layers each, and LayerNorm (Lee et al., 2025)."""

    def __init__(self, inputs: int, config: NetworkConfig) -> None:
        width, *inner = config.hidden_sizes
        blocks = [HiddenLayers(width, replace(config, hidden_sizes=(x, width))) for x in inner]
        initialize(first := nn.Linear(inputs, width), config, gain=1.0)
        super().__init__([first, *blocks])
        self.activation, self.width = config.activation, width

    def forward(self, features: Tensor) -> Tensor:
        first, *blocks = self
        features = first(features)
        for block in blocks:
            features = features + block(features)
        return functional.layer_norm(features, (self.width,))


def full_precision(device: str) -> AbstractContextManager[Any]:
    """Return a context that computes in float32, also within a run in mixed precision."""
    is_mixed = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_mixed else nullcontext()
