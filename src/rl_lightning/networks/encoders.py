"""From the keys of an observation to one vector of features."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, check_memory, suggestion
from rl_lightning.networks.attention import EntityEncoder
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.layers import initialize
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import Field

ENCODED = "(encoded)"
"""The input that holds a shared encoder's output. Critics train it, and the actor only reads it."""
_SMALLEST_ATARI_SIDE = 36
# A whole rollout of images, as floats, may not fit in memory.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE_ON_A_DEVICE = 512, 2**27


def image_encoder(shape: tuple[int, ...], features: int) -> nn.Sequential:
    """Build the CNN of Mnih et al. (2015), or a lighter one for small images."""
    channels, *sides = shape
    if min(sides) >= _SMALLEST_ATARI_SIDE:
        convolutions = [
            nn.Conv2d(channels, 32, 8, 4),
            nn.Conv2d(32, 64, 4, 2),
            nn.Conv2d(64, 64, 3),
        ]
    else:
        stride = 2 if max(sides) > 12 else 1
        convolutions = [nn.Conv2d(channels, 16, 3, stride, 1), nn.Conv2d(16, 32, 3, 2, 1)]
    layers = nn.Sequential(*(m for layer in convolutions for m in (layer, nn.ReLU())), nn.Flatten())
    width = layers(torch.zeros(1, *shape)).shape[1]
    check_memory("network.image_features", 16 * width * features)
    return layers.extend([nn.Linear(width, features), nn.ReLU()])


class Preparation(nn.Module):
    """Turns a field into floats: one-hot if discrete, channels first in [0, 1] if an image."""

    offsets: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field = field
        firsts = itertools.accumulate(field.sizes, initial=0)
        offsets = [first - start for first, start in zip(firsts, field.starts, strict=False)]
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.int64), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        field = self.field
        if field.kind == "discrete":
            positions = values.reshape(-1, len(field.sizes)) + self.offsets
            blank = values.new_zeros((values.shape[0], *field.input_shape), dtype=torch.float32)
            return blank.scatter(1, positions, 1.0)
        if field.kind == "image":
            values = values.permute(0, *(axis + 1 for axis in field.axes))
            values = values.reshape(-1, *field.input_shape).contiguous()
            return values.float() / field.brightest
        if not values.is_floating_point():  # a teacher's vector may be its student's image
            values = values.float()
        return values if field.shape else values[:, None]


class FieldEncoder(nn.Module):
    """The user's module, a CNN for an image, or else the prepared values as they are."""

    def __init__(self, field: Field, config: NetworkConfig) -> None:
        super().__init__()
        self.field, self.prepare = field, Preparation(field)
        self.module: nn.Module | None = None
        self.shape = field.input_shape
        """Of one sample's output."""
        if own := config.encoders.get(field.key, config.encoder):
            self.module = own.build(nn.Module, self.shape)
            self.shape = (output_width(self.module, own.name, torch.zeros(2, *self.shape)),)
        elif field.kind == "image" and config.joint_encoder is None:
            self.module = image_encoder(self.shape, config.image_features)
            self.shape = (config.image_features,)
            initialize(self.module, config)

    @property
    def width(self) -> int:
        """The number of features that it gives."""
        return math.prod(self.shape)

    def forward(self, values: Tensor) -> Tensor:
        return self.prepare(values) if self.module is None else self.module(self.prepare(values))


def output_width(module: nn.Module, name: str, *batch_of_two: object) -> int:
    """Return how many features a user's module gives, by running it on a batch of two."""
    with torch.no_grad(), in_eval_mode(module):
        features = module(*batch_of_two)
    if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
        got = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"{name} should return [batch, features], but a batch of 2 gave {got}")
    return features.shape[1]


def _has_own_encoder(field: Field, config: NetworkConfig) -> bool:
    return bool(config.encoders.get(field.key, config.encoder) or config.joint_encoder)


class Encoder(nn.ModuleList):
    """An encoder for each key. Their outputs lie side by side, or go to a joint encoder."""

    def __init__(self, fields: Sequence[Field], config: NetworkConfig) -> None:
        self.keys = [field.key for field in fields]
        if unknown := config.encoders.keys() - self.keys:
            key = min(unknown)
            raise SettingError("network.encoders", f"no key {key}; {suggestion(key, self.keys)}")
        sets = [f for f in fields if isinstance(f, EntityField) and not _has_own_encoder(f, config)]
        plain = {field.key: FieldEncoder(field, config) for field in fields if field not in sets}
        context = sum(each.width for each in plain.values())
        built: dict[str, Any] = {
            field.key: EntityEncoder(field, context, config) for field in sets
        } | plain
        encoders = [built[key] for key in self.keys]
        self.set_keys = [field.key for field in sets]
        self.width, joint = sum(each.width for each in encoders), []
        if own := config.joint_encoder:
            joint = [own.build(nn.Module, {each.field.key: each.shape for each in encoders})]
            example = {each.field.key: torch.zeros(2, *each.shape) for each in encoders}
            self.width = output_width(joint[0], own.name, example)
        super().__init__([*encoders, *joint])
        self._has_layers = bool(joint or sets) or any(
            each.module is not None for each in plain.values()
        )
        numbers = sum(math.prod(each.input_shape) for each in fields)
        self._rows_on_a_device = max(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE_ON_A_DEVICE // numbers)
        is_vector = [(each.kind, each.shape) for each in fields] == [("vector", (self.width,))]
        self._passes_through = is_vector and not self._has_layers

    def forward(self, inputs: Tensors) -> Tensor:
        if ENCODED in inputs and ENCODED not in self.keys:
            return inputs[ENCODED].detach()
        first = inputs[self.keys[0]]
        if self._passes_through:
            return first
        rows = first.shape[0]  # not an int while exporting
        most = _ROWS_AT_ONCE if first.is_cpu else self._rows_on_a_device
        is_large = self._has_layers and isinstance(rows, int) and rows > most
        if is_large and not torch.is_grad_enabled():
            pieces = zip(*(inputs[key].split(most) for key in self.keys), strict=True)
            return torch.cat([self(dict(zip(self.keys, each, strict=True))) for each in pieces])
        if self.set_keys:
            return self.with_entities(inputs)[0]
        by_key = {key: encoder(inputs[key]) for key, encoder in zip(self.keys, self, strict=False)}
        if len(self) > len(self.keys):
            return self[-1](by_key)
        features = [each.flatten(1) for each in by_key.values()]
        return features[0] if len(features) == 1 else torch.cat(features, 1)

    def with_entities(self, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """Return the features, and by key those of each entity. Other keys are their context."""
        first = inputs[self.keys[0]]
        encoders = dict(zip(self.keys, self, strict=True))
        plain = [
            x(inputs[key]).flatten(1) for key, x in encoders.items() if key not in self.set_keys
        ]
        context = torch.cat(plain, 1) if plain else first.new_zeros(first.shape[0], 0)
        read = {key: encoders[key](inputs[key], context) for key in self.set_keys}
        whole = torch.cat([*plain, *(each for each, _ in read.values())], 1)
        return whole, {key: entities for key, (_, entities) in read.items()}


@contextmanager
def in_eval_mode(*modules: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, which a user's modules may have."""
    modes = {part: part.training for module in modules for part in module.modules()}
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
