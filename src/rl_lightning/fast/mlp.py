"""A whole MLP as one autograd node, for one CPU thread in float32.

At these sizes torch spends more on dispatching its operations than on their arithmetic, and its
tanh is several times slower than a vectorised one. Tests hold outputs and gradients to torch's.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from rl_lightning.core.torch_internals import is_transformed
from rl_lightning.fast.kernels import ACTIVATIONS, LINEAR, add_bias_and_activate, through_activation
from rl_lightning.networks.customization import Fingerprint, is_plain_mlp
from rl_lightning.networks.network import Network

Join = Callable[[Sequence[Tensor]], Tensor | None]
"""Gives one flat tensor that the given ones are views of, in weights and gradients, if it can."""


class FastMLP:
    """Runs an MLP's forward and backward passes in NumPy and numba.

    It shares memory with the weights, so make it once they are in their final place.
    """

    def __init__(self, network: Network, join: Join) -> None:
        self.activation = ACTIVATIONS.index(network.hidden.activation)
        self.weights = [*network.hidden.parameters(), *network.output.parameters()]
        self._arrays = [weight.detach().numpy() for weight in self.weights]
        self._network = network
        self._fingerprint = Fingerprint(network.hidden, network.output)
        self._layers = network.hidden, network.output
        self._joined = join(self.weights)
        if self._joined is not None:
            first = self._joined.storage_offset()
            self._offsets = [weight.storage_offset() - first for weight in self.weights]

    def _applies(self, inputs: Tensor) -> bool:
        is_plain = type(inputs) is Tensor and inputs.dtype == torch.float32 and inputs.ndim == 2
        return (
            is_plain
            and not (is_transformed() or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
            and self._layers == (self._network.hidden, self._network.output)
            and self._fingerprint.holds()
        )

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and what the last layer read."""
        if not self._applies(inputs):
            features = self._network.hidden(inputs)
            return self._network.output(features), features
        if not torch.is_grad_enabled():
            return _results(self.forward(inputs))
        # Autograd's cost is by the tensor, so one gradient for all is cheaper than one each.
        if self._joined is not None and all(weight.requires_grad for weight in self.weights):
            return _Node.apply(self, inputs, self._joined)
        return _Node.apply(self, inputs, *self.weights)

    def forward(self, inputs: Tensor) -> list[ndarray]:
        """Return the input, then each layer's output."""
        layers, arrays = [inputs.detach().numpy()], self._arrays
        for index in range(0, len(arrays), 2):
            layers.append(np.dot(layers[-1], arrays[index].T))
            activation = LINEAR if index + 2 == len(arrays) else self.activation
            add_bias_and_activate(layers[-1], arrays[index + 1], activation)
        return layers

    def views_of(self, flat: Any) -> list[Any]:
        """Return each weight's part of an array or tensor that is laid out like the joined one."""
        places = zip(self._offsets, self._arrays, strict=True)
        return [flat[at : at + like.size].reshape(like.shape) for at, like in places]

    def blank_gradients(self, wanted: Sequence[bool]) -> tuple[list[Any], list[Any]]:
        """Allocate an array for each wanted gradient. Also returns the arrays that hold them."""
        if len(wanted) > 1:
            pairs = zip(self._arrays, wanted, strict=True)
            arrays = [np.empty_like(array) if is_wanted else None for array, is_wanted in pairs]
            return arrays, arrays
        assert self._joined is not None
        flat = np.zeros(self._joined.numel(), np.float32)
        return self.views_of(flat), [flat]

    def backward(
        self, layers: list[ndarray], gradient: ndarray, of_features: Tensor | None, out: list[Any]
    ) -> ndarray:
        """Fill `out` with the weights' gradients, and return that of the first layer's sums."""
        last = len(layers) - 2
        for layer in range(last, -1, -1):
            activation = LINEAR if layer == last else self.activation
            of_bias = through_activation(gradient, layers[layer + 1], activation)
            if out[2 * layer] is not None:
                np.dot(gradient.T, layers[layer], out[2 * layer])
            if out[2 * layer + 1] is not None:
                out[2 * layer + 1][:] = of_bias
            if layer > 0:
                gradient = np.dot(gradient, self._arrays[2 * layer])
            if layer == last and of_features is not None:
                gradient += of_features.numpy()
        return gradient

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the network gets None instead, as it would not share the copy's memory."""
        return type(None), ()


def _results(layers: list[ndarray]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(layers[-1]), torch.from_numpy(layers[-2])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: FastMLP, inputs: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.mlp, ctx.layers = mlp, mlp.forward(inputs)
        ctx.save_for_backward(inputs, *weights)
        return _results(ctx.layers)

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor | None, of_features: Tensor | None) -> Any:
        mlp, layers, (_, wants_inputs, *wanted) = ctx.mlp, ctx.layers, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, (of_outputs, of_features))
        gradient = np.zeros_like(layers[-1]) if of_outputs is None else of_outputs.numpy().copy()
        out, gradients = mlp.blank_gradients(wanted)
        gradient = mlp.backward(layers, gradient, of_features, out)
        of_inputs = np.dot(gradient, mlp.weights[0].detach().numpy()) if wants_inputs else None
        arrays = (None, of_inputs, *gradients)
        return tuple(None if array is None else torch.from_numpy(array) for array in arrays)


def _differentiable_gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Compute gradients for `create_graph=True`, through operations that torch can follow."""
    # Views, so that a weight which also shaped the inputs is credited for this use alone.
    inputs, *weights = sources = [each.view_as(each) for each in ctx.saved_tensors]
    if len(weights) == 1:
        weights = ctx.mlp.views_of(weights[0])
    features = inputs
    activate = getattr(functional, ACTIVATIONS[ctx.mlp.activation])
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        features = activate(functional.linear(features, weight, bias))
    results = functional.linear(features, *weights[-2:]), features
    used = [(x, given) for x, given in zip(results, incoming, strict=True) if given is not None]
    wanted = ctx.needs_input_grad[1:]
    found = torch.autograd.grad(
        [result for result, _ in used],
        list(itertools.compress(sources, wanted)),
        [given for _, given in used],
        create_graph=True,
        allow_unused=True,
    )
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def use_fast_mlps(module: nn.Module, on: bool, join: Join = lambda weights: None) -> None:
    """Turn `FastMLP` on or off for each plain MLP in a module."""
    for network in module.modules():
        if isinstance(network, Network):
            applies = on and is_plain_mlp(network) and len(network.hidden) > 0
            network.fast_mlp = FastMLP(network, join) if applies else None
