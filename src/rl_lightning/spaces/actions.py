"""From a policy's raw actions to actions that the environment accepts.

A raw action is one float vector: an index for each discrete choice, then the continuous values,
for which [−1, 1] spans the bounds.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.fields import CONTROLLER, PREVIOUS
from rl_lightning.spaces.nesting import (
    KeyPath,
    assemble,
    choices,
    is_empty,
    named_leaves,
    numbered_dicts,
    pick,
)
from rl_lightning.spaces.values import (
    Array,
    UnfitValue,
    as_numbers,
    constant,
    first_row,
    has_axes,
    library_of,
)

_UNBOUNDED = 1e18  # environments write "no bound" as infinity or as their type's largest number


class ActionOutsideSpace(InputError):
    """An action that the action space does not hold."""

    def __str__(self) -> str:
        return f"the policy gave {self.args[0]!r:.80}, which is outside the action space"


class MaskLayout:
    """The flags of several discrete choices, side by side. `paths` find them in a nested mask."""

    def __init__(self, sizes: tuple[int, ...], paths: Sequence[KeyPath]) -> None:
        self.sizes = sizes
        self.mask_size = sum(sizes)
        self._paths = paths
        self._choice_starts = np.cumsum((0, *sizes[:-1]))

    def read_mask(self, mask: object) -> np.ndarray:
        """Read a flat or nested mask as one flag for each value of each discrete choice."""
        if type(mask) is np.ndarray and mask.shape == (self.mask_size,):
            return _flags(mask)
        return self._joined([_flags(piece).ravel() for piece in self._pieces(mask)])

    def read_masks(self, masks: object, rows: int) -> np.ndarray:
        """Read a list or a batch of masks as [rows, mask_size]."""
        if isinstance(masks, list) or (isinstance(masks, np.ndarray) and masks.dtype == object):
            pieces = [np.array([self.read_mask(mask) for mask in masks])]
        else:
            pieces = [_flags(piece) for piece in self._pieces(masks)]
        for piece in pieces:
            if piece.shape[:1] != (rows,):
                raise UnfitValue(f"action masks of shape {piece.shape} for a batch of {rows}")
        return self._joined([piece.reshape(rows, -1) for piece in pieces])

    def _pieces(self, mask: object) -> list[Any]:
        if isinstance(mask, Mapping):
            try:
                mask = [pick(mask, path) for path in self._paths]
            except (LookupError, TypeError) as error:
                raise UnfitValue(f"an action mask without the key {error}") from None
        if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
            return [piece for each in mask if each is not None for piece in self._pieces(each)]
        return [mask]

    def _joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        flags = np.concatenate(pieces, -1) if pieces else np.zeros(0, bool)
        if (size := flags.shape[-1]) != self.mask_size:
            raise UnfitValue(f"an action mask of {size} entries instead of {self.mask_size}")
        return flags

    def by_choice(self, flags: Array) -> list[Any]:
        """Split masks or scores along their last axis, into one part for each choice."""
        if len(self.sizes) == 1:  # of any number of entities
            return [flags]
        starts = zip(self._choice_starts.tolist(), self.sizes, strict=False)
        return [flags[..., start : start + size] for start, size in starts]

    def legal_rows(self, masks: Array) -> Array:
        """Return, for each mask of a batch, whether every choice has a legal value."""
        if isinstance(masks, np.ndarray):
            return np.asarray(np.logical_or.reduceat(masks, self._choice_starts, -1).all(-1))
        choices = (choice.any(-1) for choice in self.by_choice(masks))
        return functools.reduce(operator.and_, choices)

    def check_legal(self, masks: np.ndarray) -> np.ndarray:
        """Refuse a mask, or the first in a batch, that leaves nothing to choose."""
        if not self.has_legal_action(masks):
            row = None if masks.ndim == 1 else first_row(~self.legal_rows(masks))
            raise UnfitValue("an action mask with no legal action", row)
        return masks

    def lifted_where_stuck(self, masks: Array) -> Array:
        """Make all actions legal where none is, for observations that nobody acts on."""
        return masks | ~self.legal_rows(masks)[:, None]

    def has_legal_action(self, mask: np.ndarray) -> bool:
        """Return whether one mask, or every mask of a batch, leaves a legal action."""
        if mask.ndim == len(self.sizes) == 1:
            return bool(np.count_nonzero(mask))
        return bool(self.legal_rows(mask).all())


def _flags(mask: object) -> np.ndarray:
    array = as_numbers(mask, "the action mask")
    # A mask that is added to the logits, 0 or −inf, would be read the wrong way round.
    if array.dtype.kind == "f" and not (array >= 0).all():
        raise UnfitValue(f"{array.min()} in the action mask, where 1 means legal and 0 illegal")
    return array.astype(bool)


@dataclass(frozen=True)
class Part:
    """One array in an action."""

    key: str
    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    sizes: tuple[int, ...] = ()
    """The number of values of each entry; empty for a Box."""
    numbered_dicts: tuple[int, ...] = field(default=(), compare=False)
    """The places in `path` where an integer is the key of a Dict."""
    max_change: tuple[float, ...] = field(default=(), compare=False)
    """The most that each entry may move in a step; empty for any amount."""
    choose_from: str = field(default="", compare=False)
    """The observation key whose entities its values stand for, if any."""
    controller: ControllerConfig | None = field(default=None, compare=False)
    """What a policy's values are a correction to, if anything."""

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether its type holds whole numbers."""
        return np.dtype(self.dtype).kind != "f"

    def cast(self, entries: Array) -> Array:
        """Copy a batch of this part's columns into its own type and shape."""
        if self.is_integer and not self.sizes:  # a choice is whole already
            entries = entries.round()
        if isinstance(entries, np.ndarray):
            return entries.astype(self.dtype).reshape(len(entries), *self.shape)
        torch = library_of(entries)
        dtype = getattr(torch, self.dtype)
        return entries.to(dtype, copy=True).reshape(len(entries), *self.shape)

    def affine(self) -> list[tuple[float, float]]:
        """Return the scale and shift of each entry."""
        if self.sizes:
            return [(1.0, low) for low in self.low]
        return [_box_affine(low, high) for low, high in zip(self.low, self.high, strict=True)]


def _box_affine(low: float, high: float) -> tuple[float, float]:
    if low > -_UNBOUNDED:
        return ((high - low) / 2, (high + low) / 2) if high < _UNBOUNDED else (1.0, low + 1)
    return (1.0, high - 1) if high < _UNBOUNDED else (1.0, 0.0)


def describe_actions(space: spaces.Space[Any]) -> tuple[Part, ...]:
    """Split an action space into its parts, or refuse one that no algorithm can serve."""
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


def within_bounds(parts: Sequence[Part], bounds: float | Sequence[float] | None) -> Sequence[Part]:
    """Return each Box narrowed to `env.action_bounds`."""
    if bounds is None:
        return parts
    low, high = bounds if isinstance(bounds, Sequence) else (-bounds, bounds)

    def narrowed(part: Part) -> Part:
        if low >= min(high, *part.high) or high <= max(part.low):
            raise SettingError("env.action_bounds", f"leaves no range for {part.key}")
        lows, highs = np.maximum(part.low, low), np.minimum(part.high, high)
        return replace(part, low=tuple(lows.tolist()), high=tuple(highs.tolist()))

    if all(part.sizes for part in parts):
        raise SettingError("env.action_bounds", "is for Box actions, and these are discrete")
    return [part if part.sizes else narrowed(part) for part in parts]


def with_max_change(parts: Sequence[Part], most: float | Sequence[float] | None) -> Sequence[Part]:
    """Return each Box with its share of `env.max_action_change`."""
    if most is None:
        return parts
    key = "env.max_action_change"
    boxes = [part for part in parts if not part.sizes]
    count = sum(len(box.low) for box in boxes)
    if not boxes or any(box.is_integer for box in boxes):
        raise SettingError(key, "is for Box actions of floats, and these are discrete")
    if isinstance(most, Sequence) and len(most) != count:
        raise SettingError(key, f"has {len(most)} entries, for {count} Box entries")
    each = iter(np.broadcast_to(most, count).astype(float).tolist())
    return [
        part if part.sizes else replace(part, max_change=tuple(next(each) for _ in part.low))
        for part in parts
    ]


def with_controller(parts: Sequence[Part], controller: ControllerConfig | None) -> Sequence[Part]:
    """Return each part as a correction to this controller's."""
    if controller is None:
        return parts
    if any(part.is_integer for part in parts):
        raise SettingError("controller", "is for Box actions of floats, and these are discrete")
    if not Actions(parts).is_bounded:
        raise SettingError("controller", "needs actions with finite bounds; set env.action_bounds")
    return [replace(part, controller=controller) for part in parts]


def allows_simplex(parts: Sequence[Part]) -> bool:
    """Return whether every Box could hold weights that sum to 1."""
    boxes = [part for part in parts if not part.sizes]
    fits = (not box.is_integer and max(box.low) <= 0 and min(box.high) >= 1 for box in boxes)
    return bool(boxes) and all(fits)


class Actions(MaskLayout):
    """The layout of raw actions. With `simplex`, each Box gets the softmax of its raw values."""

    def __init__(self, parts: Sequence[Part], simplex: bool = False) -> None:
        self.parts, self.simplex = tuple(parts), simplex
        if simplex and not allows_simplex(parts):
            raise SettingError("network.head", "simplex needs float Box actions that allow 0 to 1")
        self.choose_from = parts[0].choose_from
        changes = [most for part in parts for most in part.max_change]
        self.max_change = tuple(changes) or None
        """For each continuous column."""
        if simplex and changes:
            raise SettingError("env.max_action_change", "cannot be combined with a simplex head")
        self.controller = parts[0].controller
        if simplex and self.controller:
            raise SettingError("controller", "cannot be combined with a simplex head")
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
        self.at_rest = np.clip(0.0, *self.transform[2:])
        """The values nearest to zero, from which an episode's first action moves."""
        self._is_one_choice = [(p.path, p.shape, len(p.sizes)) for p in parts] == [((), (), 1)]
        self._is_one_box = [(p.path, p.is_integer) for p in parts] == [((), False)]
        self._dicts = {part.path[:depth] for part in parts for depth in part.numbered_dicts}

    def _transform_of(self, part: Part) -> np.ndarray:
        affine = [(1.0, 0.0)] * len(part.low) if self.on_simplex(part) else part.affine()
        return np.array([*zip(*affine, strict=True), part.low, part.high], np.float64)

    def on_simplex(self, part: Part) -> bool:
        """Return whether this part's values sum to 1."""
        return self.simplex and not part.sizes

    @property
    def is_bounded(self) -> bool:
        """Whether every entry has finite bounds."""
        return bool((np.abs(self.transform[2:]) < _UNBOUNDED).all())

    def values(self, raw: Array, transform: Array = None) -> Array:
        """Turn raw actions into the env's values, [batch, width], as arrays or tensors."""
        library = library_of(raw)
        if transform is None:
            transform = self._transform_rows if library is np else constant(self.transform, raw)
        if self.simplex:
            blocks = []
            for part in sorted(self.parts, key=lambda part: self.columns[part.key].start):
                block = raw[:, self.columns[part.key]]
                if self.on_simplex(part):
                    block = library.exp(block - library.amax(block, 1)[:, None])
                    block = block / block.sum(1)[:, None]
                blocks.append(block)
            raw = library.concatenate(blocks, 1)
        scale, shift, low, high = transform
        return library.minimum(library.maximum(raw * scale + shift, low), high)

    def legal(self, mask: Array, observations: Mapping[str, Any]) -> Array:
        """Return the mask, or None, less the empty entity rows, unless none would be left."""
        if not self.choose_from:
            return mask
        legal = observations[self.choose_from][:, :, 0] > 0
        legal = legal if mask is None else legal & mask
        is_stuck = ~legal.any(1)[:, None]
        return legal | (is_stuck if mask is None else is_stuck & mask)

    def rest(self, rows: int) -> np.ndarray:
        """Return the `previous` of each row at an episode's start."""
        return np.tile(self.at_rest[len(self.sizes) :].astype(np.float32), (rows, 1))

    def limited(self, values: Array, previous: Array) -> Array:
        """Clip values to within `max_change` of the `previous` ones."""
        library, first = library_of(values), len(self.sizes)
        most = constant(np.array(self.max_change), values)
        moved = library.minimum(
            library.maximum(values[:, first:], previous - most), previous + most
        )
        return library.concatenate([values[:, :first], moved], 1) if first else moved

    def gated(self, values: Array, shown: Mapping[str, Any], *, corrects: bool) -> Array:
        """Clip values to the controller's band, then to the bounds, and then to the rate limit.

        If an actor `corrects`, the whole range of its values spans the band.
        """
        if self.controller is not None:
            library, base = library_of(values), shown[CONTROLLER]
            half_range, middle, low, high = constant(self.transform, values)
            share = 2 * self.controller.authority
            correction = share * (values - middle) if corrects else values - base
            reach = share * half_range
            values = base + library.minimum(library.maximum(correction, -reach), reach)
            values = library.minimum(library.maximum(values, low), high)
        return values if self.max_change is None else self.limited(values, shown[PREVIOUS])

    def also_limited_like(self, other: "Actions") -> "Actions":
        """Return these actions with the other's `max_change`, wherever that is less."""
        if other.max_change is None:
            return self
        theirs = {part.key: part.max_change for part in other.parts}
        least = (
            map(min, part.max_change or theirs[part.key], theirs[part.key]) for part in self.parts
        )
        return Actions(
            [replace(p, max_change=tuple(x)) for p, x in zip(self.parts, least, strict=True)],
            self.simplex,
        )

    def uniform(self, draws: Array, masks: Array) -> Array:
        """Turn `width + mask_size` draws into raw actions, uniform over all that is legal."""
        raw = 2 * draws[:, : self.width] - 1
        scores = (1 + draws[:, self.width :]) * (1 if masks is None else masks)
        for column, of_choice in enumerate(self.by_choice(scores)):
            raw[:, column] = of_choice.argmax(1)
        return raw

    def resting(self, masks: Array, rows: int = 1) -> Array:
        """Return the legal values that are nearest to zero, for each row.

        On a simplex, those are equal weights. With masks as tensors, so is the result.
        """
        first, rest = len(self.sizes), self.at_rest[None].copy()
        if self.simplex:
            rest[:, first:] = self.values(np.zeros_like(rest))[:, first:]
        if masks is None:
            return rest.repeat(rows, 0)
        values = library_of(masks).tile(constant(rest, masks), (rows, 1))
        for column, legal in enumerate(self.by_choice(masks)):
            low = self.transform[2, column]
            nearness = 1 / (1 + np.abs(low + np.arange(legal.shape[1])))
            values[:, column] = low + (legal * constant(nearness, masks)).argmax(1)
        return values

    def pack(self, action: object, *, clip: bool = False) -> np.ndarray:
        """Flatten an action into values.

        A float will do for an array of one, or a bool for a choice.

        With `clip`, a Box's entries beyond the bounds are not refused.
        """
        values = np.empty(self.width)
        for part in self.parts:
            try:
                given = as_numbers(pick(action, part.path), "the action")
            except (ValueError, TypeError, LookupError):
                raise ActionOutsideSpace(action) from None
            if not has_axes(given.shape, part.shape):
                raise ActionOutsideSpace(action)
            given = given.ravel()
            entries = given if part.is_integer else given.astype(part.dtype)
            if clip and not part.sizes:
                entries = entries.clip(part.low, part.high)
            is_inside = (entries >= np.array(part.low)) & (entries <= np.array(part.high))
            if not is_inside.all() or (part.is_integer and (entries % 1 != 0).any()):
                raise ActionOutsideSpace(action)
            values[self.columns[part.key]] = entries
        return values

    def unpack(self, values: np.ndarray) -> Any:
        """Turn one row of values into an element of the action space."""
        if self._is_one_choice:
            return int(values[0])
        if self._is_one_box:
            (box,) = self.parts
            entries = values.astype(box.dtype)
            return entries if len(box.shape) == 1 else entries.reshape(box.shape)
        action: dict[KeyPath, Any] = {}
        for part in self.parts:
            entries = values[self.columns[part.key]]
            if part.sizes and not part.shape:
                action[part.path] = int(entries[0])
            else:
                entries = entries.round() if part.is_integer else entries
                action[part.path] = entries.astype(part.dtype).reshape(part.shape)
        return self.nest(action)

    def unpack_batch(self, values: Array) -> Any:
        """Return `values` in the action space's nesting, each array with a batch axis first."""
        if not self.parts[0].path:
            return self.parts[0].cast(values)
        actions = {part.path: part.cast(values[:, self.columns[part.key]]) for part in self.parts}
        return self.nest(actions)

    def nest(self, by_path: dict[KeyPath, Any]) -> Any:
        """Put the parts of an action into the action space's tuples and dicts."""
        return assemble(by_path, self._dicts)
