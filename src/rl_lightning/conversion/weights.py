"""Stable-Baselines3's layers, copied into ours. The weights make up for any difference."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.checkpoints.transfer import free_std_for
from rl_lightning.conversion.archive import Agent
from rl_lightning.conversion.matching import has_channels_last, is_picture, kind_of
from rl_lightning.core.errors import InputError
from rl_lightning.networks.config import LOG_STD_BOUNDS
from rl_lightning.networks.network import Network
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import Field

_KNOWN_WEIGHTS = re.compile(
    r"log_std|(.*features_extractor\.(extractors\..+\.)?(cnn\.[024]|linear\.0)"
    r"|mlp_extractor\.(shared|policy|value)_net\.\d*[02468]|(action|value)_net"
    r"|q_net(_target)?\.q_net\.\d*[02468]|critic(_target)?\.qf\d+\.\d*[02468]"
    r"|actor(_target)?\.(latent_pi\.\d*[02468]|mu(\.\d*[02468])?|log_std))\.(weight|bias)"
)


class Layer(NamedTuple):
    """The weight and bias of a linear layer or a convolution."""

    weight: Tensor
    bias: Tensor

    def mapped(self, scale: Tensor | float, shift: Tensor | float = 0.0) -> "Layer":
        """Return the layer whose outputs are scale × these + shift."""
        return Layer((self.weight.T * scale).T, self.bias * scale + shift)


class Tower(NamedTuple):
    """One of the agent's networks."""

    extractor: str
    """The prefix of its feature extractor's weights."""
    layers: list[Layer]
    """The hidden layers, then the output."""

    @property
    def hidden_sizes(self) -> list[int]:
        """The width of each hidden layer."""
        return [len(layer.bias) for layer in self.layers[:-1]]


def _layers(agent: Agent, *prefixes: str) -> list[Layer]:
    """Return the layers at or numbered under each prefix, in order."""
    names = [
        key.removesuffix(".weight")
        for prefix in prefixes
        for key in agent.weights
        if re.fullmatch(rf"{re.escape(prefix)}(\.\d+)?\.weight", key)
    ]
    return [Layer(agent.weights[f"{name}.weight"], agent.weights[f"{name}.bias"]) for name in names]


def towers(agent: Agent) -> tuple[Tower, list[Tower]]:
    """Return the actor, and the critics."""
    for key in agent.weights:
        if not _KNOWN_WEIGHTS.fullmatch(key):
            raise agent.refusal(f"a layer that its standard policies do not have, {key:.80}")
        if key.endswith(".weight") and f"{key.removesuffix('weight')}bias" not in agent.weights:
            raise agent.refusal(f"a layer without a bias, {key:.80}")
    if agent.is_on_policy:

        def tower(short: str, name: str, output: str) -> Tower:
            own = f"{short}_features_extractor"
            has_own = any(key.startswith(own) for key in agent.weights)
            hidden = ("mlp_extractor.shared_net", f"mlp_extractor.{name}_net")
            return Tower(own if has_own else "features_extractor", _layers(agent, *hidden, output))

        return tower("pi", "policy", "action_net"), [tower("vf", "value", "value_net")]
    if agent.algorithm == "DQN":
        return Tower("q_net.features_extractor", _layers(agent, "q_net.q_net")), []
    actor = Tower("actor.features_extractor", _layers(agent, "actor.latent_pi", "actor.mu"))
    critics = [_layers(agent, f"critic.qf{index}") for index in range(2)]
    return actor, [Tower("critic.features_extractor", each or critics[0]) for each in critics]


def cnn_of(agent: Agent, tower: Tower, field: Field) -> list[Layer]:
    """Return the layers of a field's CNN, or none where the field is only flattened."""
    prefix = f"{tower.extractor}.extractors.{field.key}" if field.path else tower.extractor
    return _layers(agent, f"{prefix}.cnn", f"{prefix}.linear")


def action_layer(agent: Agent, layer: Layer, policy: Policy) -> Layer:
    """Convert an actor's last layer to the outputs that our head reads."""
    if kind_of(agent.data["action_space"]) == "MultiBinary":  # one logit becomes those of 0 and 1
        return Layer(*(torch.stack([torch.zeros_like(x), x], 1).flatten(0, 1) for x in layer))
    if agent.is_on_policy and policy.actions.continuous_size:  # here ±1 spans the bounds
        scale, shift = policy.transform[:2]
        return layer.mapped(1 / scale, -shift / scale)
    if agent.algorithm == "SAC":
        # Theirs is clamped and ours a sigmoid. They agree in value and slope at its middle.
        low, high = LOG_STD_BOUNDS
        slope = 4 / (high - low)
        log_std = _layers(agent, "actor.log_std")[0].mapped(
            slope, -slope * (low + high) / 2 - math.log(-low / high)
        )
        return Layer(*map(torch.cat, zip(layer, log_std, strict=True)))
    return layer


def action_std_parameter(agent: Agent, policy: Policy) -> Tensor:
    """Convert an actor's `log_std` to our head's free parameter."""
    log_std = agent.weights["log_std"] - policy.transform[0].log()
    return free_std_for(log_std, policy.config.initial_std)


def _copy(agent: Agent, ours: Sequence[nn.Module], theirs: Sequence[Layer]) -> None:
    for module, layer in zip(ours, theirs, strict=True):
        weight = module.get_parameter("weight")
        if weight.shape != layer.weight.shape:
            raise InputError(
                f"{agent.path} does not fit this environment: it has a layer of shape "
                f"{list(layer.weight.shape)} where the environment needs {list(weight.shape)}"
            )
        weight.copy_(layer.weight)
        module.get_parameter("bias").copy_(layer.bias)


@torch.no_grad()
def fill(agent: Agent, network: Network, tower: Tower, as_guessed: Sequence[Field]) -> None:
    """Copy a tower into a network. `as_guessed` are the fields as they are read by default."""
    linear = [*network.hidden, network.output]
    _copy(agent, linear, tower.layers)
    divides = agent.policy_kwargs.get("normalize_images", True)
    column = 0
    encoders: list[Any] = list(network.encoder)
    for encoder, field in zip(encoders, as_guessed, strict=True):
        scale = 1 / 255 if divides and is_picture(field) else 1.0
        columns = linear[0].weight[:, column : (column := column + encoder.width)]
        if encoder.module is not None:
            layers = [each for each in encoder.module if isinstance(each, nn.Conv2d | nn.Linear)]
            _copy(agent, layers, cnn_of(agent, tower, field))
            layers[0].weight.mul_(scale * encoder.field.brightest)
        elif has_channels_last(field):  # it was flattened with its channels first
            height, width, channels = field.shape[-3:]
            planes = columns.unflatten(1, (-1, channels, height, width))
            columns.copy_(planes.permute(0, 1, 3, 4, 2).flatten(1) * scale)
        else:
            columns.mul_(scale)
