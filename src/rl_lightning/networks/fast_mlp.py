"""A whole MLP as one autograd node, for one CPU thread in float32.

At these sizes torch spends more on dispatching its operations than on their arithmetic, and its
tanh is several times slower than a vectorised one. Tests hold outputs and gradients to torch's.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from rl_lightning.networks.kernels import (
    ACTIVATIONS,
    LINEAR,
    add_bias_and_activate,
    through_activation,
)
from rl_lightning.networks.network import Network


class FastMLP:
    """Shares memory with the weights, so make it once they are in their final place."""

    def __init__(self, network: Network) -> None:
        self._activation = ACTIVATIONS.index(network.hidden.activation)
        self._weights = [*network.hidden.parameters(), *network.output.parameters()]
        self._arrays = [weight.detach().numpy() for weight in self._weights]

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and what the last layer read."""
        if torch.is_grad_enabled():
            return _MLP.apply(inputs, self._activation, self._arrays, *self._weights)
        *_, features, outputs = _forward(inputs, self._activation, self._arrays)
        return torch.from_numpy(outputs), torch.from_numpy(features)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the network gets None instead, as it would not share the copy's memory."""
        return type(None), ()


def use_fast_mlps(module: nn.Module, on: bool) -> None:
    for network in module.modules():
        if isinstance(network, Network):
            hidden = network.hidden
            applies = len(hidden) > 0 and hidden.activation in ACTIVATIONS and not network.memory
            network.fast_mlp = FastMLP(network) if on and applies else None


def _forward(inputs: Tensor, activation: int, parameters: list[ndarray]) -> list[ndarray]:
    layers = [inputs.numpy()]
    for index in range(0, len(parameters), 2):
        layers.append(np.dot(layers[-1], parameters[index].T))
        is_last = index + 2 == len(parameters)
        add_bias_and_activate(layers[-1], parameters[index + 1], LINEAR if is_last else activation)
    return layers


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, activation: int, arrays: list[ndarray], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.parameters = activation, arrays
        ctx.layers = _forward(inputs, activation, ctx.parameters)
        return torch.from_numpy(ctx.layers[-1]), torch.from_numpy(ctx.layers[-2])

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor | None, of_features: Tensor | None) -> Any:
        layers, (wants_inputs, _, _, *learns) = ctx.layers, ctx.needs_input_grad
        gradient = np.zeros_like(layers[-1]) if of_outputs is None else of_outputs.numpy().copy()
        gradients: list[Tensor | None] = [None] * len(ctx.parameters)
        last = len(layers) - 2
        for layer in range(last, -1, -1):
            activation = LINEAR if layer == last else ctx.activation
            of_bias = through_activation(gradient, layers[layer + 1], activation)
            if learns[2 * layer]:
                gradients[2 * layer] = torch.from_numpy(np.dot(gradient.T, layers[layer]))
            if learns[2 * layer + 1]:
                gradients[2 * layer + 1] = torch.from_numpy(of_bias)
            if layer > 0 or wants_inputs:
                gradient = np.dot(gradient, ctx.parameters[2 * layer])
            if layer == last and of_features is not None:
                gradient += of_features.numpy()
        return torch.from_numpy(gradient) if wants_inputs else None, None, None, *gradients
