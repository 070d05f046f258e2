"""The values that a sweep may give a setting, as written on the command line."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.settings.syntax import parse_value

Point = dict[str, Any]
"""Values by dotted key, such as `{"model.gamma": 0.98}`."""

_SCALES = ("uniform", "log", "int")


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, on the scale `uniform`, `log` or `int`."""

    scale: str
    low: float
    high: float

    def __post_init__(self) -> None:
        ends = (self.low, self.high)
        kinds = (int,) if self.scale == "int" else (int, float)
        if self.scale not in _SCALES:
            raise InputError(f"a range is one of {', '.join(_SCALES)}, not {self.scale}")
        if not all(type(end) in kinds and math.isfinite(end) for end in ends):
            raise InputError(f"the ends of the range should be {kinds[-1].__name__}s")
        if self.low >= self.high:
            raise InputError("the low end of the range should be below the high end")
        if self.scale == "log" and self.low <= 0:
            raise InputError("a log range should start above 0")


Space = Mapping[str, Range | Sequence[Any]]


def _parse_values(text: str, option: str) -> Range | list[Any]:
    scale, is_range, ends = text.partition(":")
    if not (is_range and scale in _SCALES):
        return list(parse_value(f"[{text}]", option))
    if ends.count(":") != 1:
        raise InputError(f"{option}: write the range as {scale}:LOW:HIGH")
    low, high = (parse_value(end, option) for end in ends.split(":"))
    try:
        return Range(scale, low, high)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def parse_space(option: str, arguments: Iterable[str]) -> Space:
    """Read arguments such as `model.gamma=0.98,0.99` and `model.optimizer.lr=log:1e-5:1e-2`."""
    space: dict[str, Range | list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not text.strip():
            raise InputError(f"{option} {argument}: write KEY=VALUES, as in model.gamma=0.98,0.99")
        if key in space:
            raise InputError(f"{option} {key} is given twice")
        space[key] = _parse_values(text, f"{option} {key}")
    return space


def grid_points(grid: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Every combination. An empty grid has one point, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def corners(space: Space) -> list[Point]:
    """Two points: every setting at its first value, and every setting at its last."""
    ends = {k: (v.low, v.high) if isinstance(v, Range) else v for k, v in space.items()}
    return [{key: values[end] for key, values in ends.items()} for end in (0, -1)]


def describe_point(point: Point) -> str:
    def short(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value).replace(" ", "")

    return " ".join(f"{key.removeprefix('model.')}={short(value)}" for key, value in point.items())
