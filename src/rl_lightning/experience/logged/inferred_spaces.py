"""The spaces of logged steps, for a run that has no environment to ask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.experience.logged.array_files import ArrayLog
from rl_lightning.experience.logged.log import Log
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.description import describe_bounds
from rl_lightning.spaces.nesting import assemble

_FEW_CATEGORIES, _MOST_CATEGORIES = 10, 10_000


def spaces_of(logs: Sequence[Log]) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """Return the spaces that a log stores, or else the smallest that hold the data."""
    for log in logs:
        if stored := log.spaces():
            return stored
    files = [log for log in logs if isinstance(log, ArrayLog)]
    return _nested(files, "observations", _observations), _nested(files, "actions", _actions)


class _Column:
    """What one column holds, over all the files. Faults are left to the checks that follow."""

    def __init__(self, logs: Sequence[ArrayLog], name: str) -> None:
        self.logs, self.name = logs, name
        (_, *shape), _, self.dtype = logs[0].headers[name]
        self.shape = tuple(shape[:-1] if shape[-1:] == [1] and len(shape) < 3 else shape)

    def ranges(self, also: str = "") -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the least and greatest of each entry, and whether all are whole numbers."""
        low = np.full(self.shape, np.inf)
        high = np.full(self.shape, -np.inf)
        is_whole = True
        for log in self.logs:
            names = [name for name in (self.name, also) if name in log.columns]
            for chunk in log.chunks(names):
                for rows in (chunk.columns[name] for name in names):
                    if rows[0].size == low.size:
                        rows = rows.reshape(len(rows), *self.shape).astype(np.float32)
                        rows = np.where(np.isfinite(rows), rows, np.nan)
                        low = np.fmin(low, np.fmin.reduce(rows))
                        high = np.fmax(high, np.fmax.reduce(rows))
                        is_whole = is_whole and not (rows % 1 > 0).any()
        return np.nan_to_num(low, posinf=0), np.nan_to_num(high, neginf=0), is_whole


def _nested(logs: Sequence[ArrayLog], array: str, space_of: Any) -> spaces.Space[Any]:
    leaves = {}
    for column in logs[0].columns:
        first, *path = column.split(".")
        if first == array:
            leaves[tuple(int(key) if key.isdecimal() else key for key in path)] = space_of(
                _Column(logs, column)
            )

    def as_space(tree: object) -> Any:
        if isinstance(tree, dict):
            return spaces.Dict({key: as_space(each) for key, each in tree.items()})
        return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree

    return as_space(assemble(dict(sorted(leaves.items(), key=_numbers_in_order))))


def _numbers_in_order(item: Any) -> list[str]:
    return [f"{key:>20}" if isinstance(key, int) else key for key in item[0]]


def _observations(column: _Column) -> spaces.Space[Any]:
    if column.dtype == np.uint8 and column.shape:
        return spaces.Box(0, 255, column.shape, np.uint8)
    if column.dtype == bool:
        return spaces.MultiBinary(column.shape or 1)
    if column.dtype.kind in "iu" and not column.shape:
        low, high, _ = column.ranges(also=f"next_{column.name}")
        if low >= 0 and high < _MOST_CATEGORIES:
            return spaces.Discrete(int(high) + 1)
    return spaces.Box(-np.inf, np.inf, column.shape or (1,))


def _actions(column: _Column) -> spaces.Space[Any]:
    """Whole numbers are choices, from the least that was logged to the greatest.

    So are floats, as a table has them, if they count from 0 or 1, or are few and not negative.
    """
    low, high, is_choice = column.ranges()
    masks = [log.headers[log.mask_columns[0]] for log in column.logs if log.mask_columns]
    if masks:  # which count from 0, and may list a choice that was never made
        low = np.minimum(low, 0)
    if column.dtype.kind == "f":
        is_choice &= bool(np.all((low >= 0) & ((low <= 1) | (high - low < _FEW_CATEGORIES))))
    if is_choice and (high - low).max() < _MOST_CATEGORIES:
        starts = low.astype(np.int64)
        sizes = (high - low + 1).astype(np.int64)
        if column.shape:
            return spaces.MultiDiscrete(np.maximum(sizes, 1 + bool(masks)), start=starts)
        if masks and column.name == "actions":
            sizes = np.prod(masks[-1].shape[1:])
        return spaces.Discrete(int(sizes), start=int(starts))
    # An entry that never varies keeps a narrow range, since raw actions are scaled by it.
    margin = (low == high) * 1e-3 * np.maximum(np.abs(low), 1)
    low, high = (np.atleast_1d(each).astype(np.float32) for each in (low - margin, high + margin))
    return spaces.Box(low, high)


def describe_action_ranges(actions: Actions) -> str:
    """Say in words what the action space was taken to be."""
    return "; ".join(
        f"{part.key} is {'a choice' if part.sizes else 'continuous'} {describe_bounds(part)}"
        for part in actions.parts
    )
