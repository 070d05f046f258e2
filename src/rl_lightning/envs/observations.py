"""Observations of any supported space, as a flat dict of arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError
from rl_lightning.envs.spaces import Path, choices, key_of, leaves, pick

Arrays = dict[str, np.ndarray]

MASK = "action_mask"
"""Masks travel among the observations under this key, so whatever stores those stores them too."""


@dataclass(frozen=True)
class Field:
    """One array in an observation."""

    key: str
    path: Path
    kind: Literal["vector", "binary", "discrete", "image"]
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    """Discrete: the number of values of each entry."""
    starts: tuple[int, ...] = ()
    """Discrete: the first value of each entry."""
    axes: tuple[int, ...] = ()
    """Image: the order of axes that puts height and width last."""
    brightest: float = 1.0
    """Image: the value that becomes 1."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape that an encoder receives."""
        if self.kind == "discrete":
            return (sum(self.sizes),)
        if self.kind == "image":
            *channels, height, width = (self.shape[axis] for axis in self.axes)
            return math.prod(channels), height, width
        return self.shape or (1,)

    def read(self, observation: Any) -> np.ndarray:
        """A copy of this field, since an environment may reuse its arrays."""
        try:
            array = np.array(pick(observation, self.path), self.dtype, order="C")
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {self.key} from the observation: {error!r}") from None
        if array.shape == self.shape:
            return array
        if array.squeeze().shape != tuple(size for size in self.shape if size != 1):
            raise InputError(f"{self.key} has shape {array.shape}, but its space has {self.shape}")
        return array.reshape(self.shape)


def describe_observations(space: spaces.Space[Any]) -> tuple[tuple[Field, ...], dict[str, str]]:
    """The fields of a space, and by key the leaves that no network can read."""
    fields, unsupported = [], {}
    for path, leaf in leaves(space):
        key, shape = key_of(path, "observation"), tuple(map(int, leaf.shape or ()))
        if isinstance(leaf, spaces.MultiBinary):
            fields.append(Field(key, path, "binary", shape, "float32"))
        elif discrete := choices(leaf):
            fields.append(Field(key, path, "discrete", shape, "int64", *discrete))
        elif not isinstance(leaf, spaces.Box):
            unsupported[key] = type(leaf).__name__
        elif axes := _image_axes(leaf):
            dtype = "uint8" if leaf.dtype in (np.uint8, np.bool_) else "float32"
            high = float(leaf.high.max())
            brightest = high if 1 < high < 2**16 else 1.0
            fields.append(Field(key, path, "image", shape, dtype, axes=axes, brightest=brightest))
        else:
            fields.append(Field(key, path, "vector", shape, "float32"))
    return tuple(fields), unsupported


def _image_axes(box: spaces.Box) -> tuple[int, ...]:
    """The shorter of the first and last axes holds the channels; a fourth axis stacks frames."""
    shape, is_bytes = box.shape, box.dtype == np.uint8
    if len(shape) == 2:
        return (0, 1) if is_bytes and min(shape) >= 16 else ()
    if len(shape) not in (3, 4):
        return ()
    *stack, first, middle, last = range(len(shape))
    axes = (last, first, middle) if shape[last] <= shape[first] else (first, middle, last)
    is_image = is_bytes or min(shape[axis] for axis in axes[1:]) >= 5
    return (*stack, *axes) if is_image else ()


def is_finite(array: np.ndarray) -> bool:
    # The sum of squares is several times quicker, but can overflow.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def stack(observations: Sequence[Arrays]) -> Arrays:
    return {key: np.array([each[key] for each in observations]) for key in observations[0]}


def concatenate(batches: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def select(batch: Arrays, index: Any) -> Arrays:
    return {key: array[index] for key, array in batch.items()}
