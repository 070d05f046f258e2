"""Noticing what a user has done to a network, so that a fast path can stand aside."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rl_lightning.core.torch_internals import has_hooks, members, pre_forward_hooks
from rl_lightning.networks.layers import HiddenLayers, OutputLayer
from rl_lightning.networks.network import Network

_COMPUTING_HOOKS = (prune.BasePruningMethod, SpectralNorm, WeightNorm)
_block_without_user_code: ContextVar[object | None] = ContextVar("block", default=None)


def is_stock(module: nn.Module) -> bool:
    """Return whether all of it is of our classes or torch's, with no method replaced."""
    return all(
        type(part).__module__.startswith(("rl_lightning.", "torch.nn.modules."))
        and not type(part).__module__.startswith("rl_lightning.examples.")
        and "forward" not in vars(part)
        and not parametrize.is_parametrized(part)
        for part in module.modules()
    )


def is_plain_mlp(network: Network, *, with_layer_norm: bool = False) -> bool:
    """Return whether all after its encoder is linear layers, with tanh or ReLU."""
    hidden, output = network.hidden, network.output
    if type(hidden) is not HiddenLayers or type(output) is not OutputLayer or network.memory:
        return False
    if network.choose_from:
        return False
    plain = ["weight", "bias"]
    in_hidden = [*plain, "norm.weight", "norm.bias"] if with_layer_norm else plain
    layers = {**dict.fromkeys(hidden.children(), in_hidden), output: plain}
    return (
        hidden.activation in ("tanh", "relu")
        and is_stock(hidden)
        and is_stock(output)
        and all(isinstance(layer, nn.Linear) for layer in layers)
        and all(list(dict(layer.named_parameters())) == names for layer, names in layers.items())
    )


class Fingerprint:
    """A record of some modules' parts and weights, to notice when a user changes them."""

    def __init__(self, *roots: nn.Module) -> None:
        self._modules = [module for root in roots for module in root.modules()]
        self._weights = [weight for root in roots for weight in root.parameters()]
        self._parts = members(self._modules)  # kept, so that no other object takes their ids
        self._identity = self._identify()
        self._holds = False
        self._checked_in: object | None = None

    def _identify(self) -> tuple[list[int], ...]:
        return (
            list(map(id, members(self._modules))),
            ["forward" in vars(module) for module in self._modules],
            [weight.data_ptr() for weight in self._weights],
        )

    def holds(self) -> bool:
        """Return whether the modules have no hooks, and are still made of the same parts."""
        block = _block_without_user_code.get()
        if block is None or block is not self._checked_in:
            is_hooked = has_hooks(self._modules, self._weights)
            self._holds = not is_hooked and self._identify() == self._identity
            self._checked_in = block
        return self._holds


@contextmanager
def no_user_code() -> Iterator[None]:
    """Mark a block in which no network can change, so each fingerprint is checked only once."""
    token = _block_without_user_code.set(object())
    try:
        yield
    finally:
        _block_without_user_code.reset(token)


def computed_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the present value of each pruned or parametrised weight, under its plain name."""
    weights: dict[str, Tensor] = {}
    for prefix, part in module.named_modules():
        names = list(getattr(part, "parametrizations", ()))
        hooks = [hook for hook in pre_forward_hooks(part) if isinstance(hook, _COMPUTING_HOOKS)]
        if not (names or hooks):
            continue
        was_training = part.training
        part.eval()  # or a spectral norm would advance its estimate
        for hook in hooks:
            hook(part, ())
        if hooks:
            names += [name for name, value in vars(part).items() if isinstance(value, Tensor)]
        weights |= {f"{prefix}.{name}": getattr(part, name).detach().clone() for name in names}
        part.train(was_training)
    return weights
