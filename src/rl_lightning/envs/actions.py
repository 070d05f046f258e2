"""From a policy's raw actions to actions that the environment accepts.

A raw action is one float vector: an index for each discrete choice, then the continuous values,
for which [−1, 1] spans the bounds.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.masks import MaskLayout
from rl_lightning.envs.spaces import (
    Path,
    assemble,
    choices,
    is_empty,
    named_leaves,
    numbered_dicts,
)
from rl_lightning.envs.values import UnfitValue

_UNBOUNDED = 1e18  # environments write "no bound" as infinity or as their type's largest number


@dataclass(frozen=True)
class Part:
    """One array in an action."""

    key: str
    path: Path
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    sizes: tuple[int, ...] = ()
    """The number of values of each entry; empty for a Box."""
    numbered_dicts: tuple[int, ...] = field(default=(), compare=False)
    """The places in `path` where an integer is the key of a Dict."""

    @functools.cached_property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    def cast(self, entries: np.ndarray) -> np.ndarray:
        """A batch of this part's columns, in its own type and shape."""
        if self.is_integer and not self.sizes:  # a choice is whole already
            entries = entries.round()
        return entries.astype(self.dtype).reshape(len(entries), *self.shape)

    def affine(self) -> list[tuple[float, float]]:
        """The scale and shift of each entry."""
        if self.sizes:
            return [(1.0, low) for low in self.low]
        return [_box_affine(low, high) for low, high in zip(self.low, self.high, strict=True)]


def _box_affine(low: float, high: float) -> tuple[float, float]:
    if low > -_UNBOUNDED:
        return ((high - low) / 2, (high + low) / 2) if high < _UNBOUNDED else (1.0, low + 1)
    return (1.0, high - 1) if high < _UNBOUNDED else (1.0, 0.0)


def describe_actions(space: spaces.Space[Any]) -> tuple[Part, ...]:
    parts = []
    for key, (path, leaf) in named_leaves(space, "action").items():
        if is_empty(leaf):
            raise InputError(f"the action space has nothing to choose in {key}; remove that entry")
        common = key, path, tuple(map(int, leaf.shape or ())), str(leaf.dtype)
        if discrete := choices(leaf):
            sizes, starts = discrete
            lasts = tuple(start + size - 1 for size, start in zip(sizes, starts, strict=True))
            parts.append(Part(*common, starts, lasts, sizes, numbered_dicts(space, path)))
        elif isinstance(leaf, spaces.Box):
            low, high = (tuple(map(float, bound.ravel())) for bound in (leaf.low, leaf.high))
            parts.append(Part(*common, low, high, (), numbered_dicts(space, path)))
        else:
            raise InputError(
                f"no algorithm can act in a {type(leaf).__name__} space; use Discrete, "
                "MultiDiscrete, MultiBinary, Box, or a Tuple or Dict of them"
            )
    return tuple(parts)


def allows_simplex(parts: Sequence[Part]) -> bool:
    boxes = [part for part in parts if not part.sizes]
    fits = (not box.is_integer and max(box.low) <= 0 and min(box.high) >= 1 for box in boxes)
    return bool(boxes) and all(fits)


class Actions(MaskLayout):
    """The layout of raw actions. With `simplex`, each Box gets the softmax of its raw values."""

    def __init__(self, parts: Sequence[Part], simplex: bool = False) -> None:
        self.parts, self.simplex = tuple(parts), simplex
        if simplex and not allows_simplex(parts):
            raise SettingError("network.head", "simplex needs float Box actions that allow 0 to 1")
        ordered = sorted(parts, key=lambda part: not part.sizes)
        sizes = tuple(size for part in ordered for size in part.sizes)
        super().__init__(sizes, [part.path for part in parts if part.sizes])
        self.columns: dict[str, slice] = {}
        self.width = 0
        for part in ordered:
            self.columns[part.key] = slice(self.width, self.width + math.prod(part.shape))
            self.width += math.prod(part.shape)
        self.continuous_size = self.width - len(self.sizes)
        self.noise_size = self.mask_size + self.continuous_size
        self.transform = np.concatenate([self._transform_of(part) for part in ordered], axis=1)
        """Four rows: the scale, shift, low and high of each column."""
        self._transform_rows = tuple(self.transform)
        self._is_one_choice = [(p.path, p.shape, len(p.sizes)) for p in parts] == [((), (), 1)]
        self._is_one_box = [(p.path, p.is_integer) for p in parts] == [((), False)]
        self._dicts = {part.path[:depth] for part in parts for depth in part.numbered_dicts}

    def _transform_of(self, part: Part) -> np.ndarray:
        affine = [(1.0, 0.0)] * len(part.low) if self.on_simplex(part) else part.affine()
        return np.array([*zip(*affine, strict=True), part.low, part.high], np.float64)

    def on_simplex(self, part: Part) -> bool:
        return self.simplex and not part.sizes

    @property
    def is_bounded(self) -> bool:
        return bool((np.abs(self.transform[2:]) < _UNBOUNDED).all())

    def values(self, raw: Any, transform: Any = None, library: Any = np) -> Any:
        """The environment's values, [batch, width]. Export passes `transform` and torch."""
        if self.simplex:
            blocks = []
            for part in sorted(self.parts, key=lambda part: self.columns[part.key].start):
                block = raw[:, self.columns[part.key]]
                if self.on_simplex(part):
                    block = library.exp(block - library.amax(block, 1)[:, None])
                    block = block / block.sum(1)[:, None]
                blocks.append(block)
            raw = library.concatenate(blocks, 1)
        scale, shift, low, high = self._transform_rows if transform is None else transform
        return library.minimum(library.maximum(raw * scale + shift, low), high)

    def random_values(
        self, rng: np.random.Generator, masks: np.ndarray | None = None, rows: int = 1
    ) -> np.ndarray:
        """`values` that are uniform over the legal choices and the bounds."""
        raw = rng.uniform(-1, 1, (rows, self.width))
        if self.sizes:
            if masks is not None and not self.has_legal_action(masks):
                raise UnfitValue("an action mask with no legal action")
            draws = (1 + rng.random((rows, self.mask_size))) * (1 if masks is None else masks)
            for column, first in enumerate(self._choice_starts):
                raw[:, column] = draws[:, first : first + self.sizes[column]].argmax(1)
        return self.values(raw)

    def unpack(self, values: np.ndarray) -> Any:
        """One row of `values` as an element of the action space."""
        if self._is_one_choice:
            return int(values[0])
        if self._is_one_box:
            (box,) = self.parts
            entries = values.astype(box.dtype)
            return entries if len(box.shape) == 1 else entries.reshape(box.shape)
        action: dict[Path, Any] = {}
        for part in self.parts:
            entries = values[self.columns[part.key]]
            if part.sizes and not part.shape:
                action[part.path] = int(entries[0])
            else:
                entries = entries.round() if part.is_integer else entries
                action[part.path] = entries.astype(part.dtype).reshape(part.shape)
        return assemble(action, self._dicts)

    def unpack_batch(self, values: np.ndarray) -> Any:
        """`values` in the action space's nesting, with a leading batch axis on each array."""
        if not self.parts[0].path:
            return self.parts[0].cast(values)
        actions = {part.path: part.cast(values[:, self.columns[part.key]]) for part in self.parts}
        return assemble(actions, self._dicts)
