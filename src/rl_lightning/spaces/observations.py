"""How each part of an observation space is read: as a vector, an image, categories or entities."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rl_lightning.core.output import counted
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.spaces.entities import DEFAULT_CAPACITY, EntityField, entity_field
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.nesting import KeyPath, choices, is_empty, named_leaves

Reading = Literal["vector", "image", "channels_first", "channels_last", "entities"]

_SETTING = "env.read_as"
_SMALLEST_SIDE, _SMALLEST_GREY_SIDE = 5, 16


def describe_observations(
    space: spaces.Space[Any],
    read_as: Mapping[str, Reading] | None = None,
    capacity: int = DEFAULT_CAPACITY,
) -> tuple[tuple[Field, ...], dict[str, str]]:
    """Return the fields of a space, and by key the leaves that no network can read.

    `capacity` is for the entities of a Sequence or a Graph.
    """
    fields = []
    unsupported = {}
    read_as = read_as or {}
    leaves = named_leaves(space, "observation")
    for key in read_as:
        if key not in leaves:
            raise SettingError(_SETTING, f"no key {key}; {suggestion(key, leaves)}")
        if not isinstance(leaves[key][1], spaces.Box | spaces.MultiBinary):
            raise SettingError(f"{_SETTING}.{key}", "applies only to a Box or MultiBinary space")
    for key, (path, leaf) in leaves.items():
        shape = tuple(map(int, leaf.shape or ()))
        if is_empty(leaf):
            continue  # there is nothing in it to observe
        if read_as.get(key) == "entities" and len(shape) != 2:
            raise SettingError(f"{_SETTING}.{key}", f"entities needs rows and columns, not {shape}")
        if isinstance(leaf, spaces.Box | spaces.MultiBinary) and read_as.get(key) != "entities":
            fields.append(_array_field(key, path, shape, leaf, read_as.get(key)))
        elif entities := entity_field(key, path, leaf, capacity, is_table=key in read_as):
            fields.append(entities)
        elif discrete := choices(leaf):
            fields.append(Field(key, path, "discrete", shape, "int64", *discrete))
        else:
            unsupported[key] = type(leaf).__name__
    return tuple(fields), unsupported


def _array_field(
    key: str,
    path: KeyPath,
    shape: tuple[int, ...],
    leaf: spaces.Box | spaces.MultiBinary,
    reading: Reading | None,
) -> Field:
    if isinstance(leaf, spaces.MultiBinary):
        if reading in (None, "vector"):
            return Field(key, path, "binary", shape, "float32")
        leaf = spaces.Box(0, 1, shape, np.bool_)  # type: ignore[arg-type]
    reading, declared = reading or _guess(leaf), str(leaf.dtype)
    if reading == "vector":
        return Field(key, path, "vector", shape, "float32", box_dtype=declared)
    if len(shape) not in ((2, 3, 4) if reading == "image" else (3, 4)):
        raise SettingError(f"{_SETTING}.{key}", f"{reading} does not fit the shape {shape}")
    dtype = "uint8" if leaf.dtype in (np.uint8, np.bool_) else "float32"
    high = float(leaf.high.max())
    brightest = high if 1 < high < 2**16 else 1.0
    axes = _image_axes(shape, reading)
    return Field(
        key, path, "image", shape, dtype, axes=axes, brightest=brightest, box_dtype=declared
    )


def _guess(box: spaces.Box) -> Reading:
    shape, is_bytes = box.shape, box.dtype == np.uint8
    if len(shape) == 2:
        return "image" if is_bytes and min(shape) >= _SMALLEST_GREY_SIDE else "vector"
    if len(shape) not in (3, 4):
        return "vector"
    # Images are scaled by their upper bound and never standardised, which suits pixels alone.
    limit = 255 if np.issubdtype(box.dtype, np.floating) else 2**16 - 1
    has_pixel_range = -limit <= float(box.low.min()) and float(box.high.max()) <= limit
    smallest_side = min(shape[axis] for axis in _image_axes(shape, "image")[-2:])
    is_image = is_bytes or (has_pixel_range and smallest_side >= _SMALLEST_SIDE)
    return "image" if is_image else "vector"


def _image_axes(shape: tuple[int, ...], reading: Reading) -> tuple[int, ...]:
    """Return the order that puts height and width last. A fourth axis, in front, stacks frames."""
    if len(shape) == 2:
        return 0, 1
    *stack, first, middle, last = range(len(shape))
    is_last = _has_channels_last(*shape[-3:]) if reading == "image" else reading == "channels_last"
    return (*stack, last, first, middle) if is_last else (*stack, first, middle, last)


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Guess whether channels come last.

    A board may have more planes than rows, so a square counts before the shorter axis.
    """
    leading, trailing = _skew(first, middle), _skew(middle, last)
    return last <= first if leading == trailing else leading < trailing


def _skew(height: int, width: int) -> float:
    """1 for a square, a little more for a board such as 6 by 7, and infinite for the rest."""
    short, long = sorted((height, width))
    is_board = short >= (3 if short == long else _SMALLEST_SIDE) and long <= 1.25 * short
    return long / short if is_board else math.inf


def describe_reading(field: Field) -> str:
    """Say in words how a field is read."""
    if isinstance(field, EntityField):
        edges = ", with edges" if field.form == "graph" else ""
        return f"up to {field.capacity} entities of {field.width} features{edges}"
    if field.kind == "image":
        channels, height, width = field.input_shape
        return f"a {height}×{width} image with {counted(channels, 'channel')}"
    size = math.prod(field.input_shape)
    if field.kind == "discrete":
        return f"a one-hot vector of {size:,}"
    return f"a vector of {size:,}" + (f" from shape {field.shape}" if len(field.shape) > 1 else "")


def describe_readings(fields: Sequence[Field]) -> str:
    """Say in one line how each key is read, and name the setting where there was a choice."""
    line = ", ".join(f"{field.key} as {describe_reading(field)}" for field in fields)
    had_choice = any(
        len(field.shape) > 1 and field.kind in ("vector", "binary", "image") for field in fields
    )
    return f"Reading {line}" + (f" ({_SETTING} changes that)." if had_choice else ".")
