"""From a log's rows to the arrays that a policy reads. A fault is named by its array and row."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rl_lightning.envs.actions import Actions, Part
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.values import UnfitValue, first_row
from rl_lightning.experience.logged.logs import Chunk, Log, column_name

_ROUNDING = 1e-5  # of a Box's range, by which an action may overshoot it
_LEAST_WEIGHT = 1e-4  # on a simplex, since a weight of 0 has no logarithm


def _refuse(values: np.ndarray, is_wrong: np.ndarray, why: str) -> None:
    if is_wrong.any():
        raise UnfitValue(f"{float(values[is_wrong][0]):g}, {why}", first_row(is_wrong))


def _finite(values: np.ndarray) -> np.ndarray:
    """As float32, so that a copy of the data in float64 gives the same run."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if not (is_finite := np.isfinite(narrow)).all():
        raise UnfitValue("NaN or infinity", first_row(~is_finite))
    return narrow


class CheckedChunk:
    def __init__(self, log: Log, chunk: Chunk) -> None:
        self._log, (self._first, self._columns) = log, chunk
        self.rows = len(next(iter(self._columns.values())))

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    @contextmanager
    def _column(self, name: str, size: int | None = None) -> Iterator[np.ndarray]:
        """With a `size`, as [rows, size]."""
        if name not in self._columns:
            raise self._log.error(f"it has no array {name}, only {', '.join(self._columns):.200}")
        values = np.asarray(self._columns[name])
        try:
            if size is not None and math.prod(values.shape[1:]) != size:
                raise UnfitValue(f"rows of shape {values.shape[1:]} instead of {size} in all")
            yield values if size is None else values.reshape(self.rows, size)
        except UnfitValue as error:
            row = None if error.row is None else self._first + error.row
            what = error.what.partition(" in the observation")[0].rstrip(",")
            raise self._log.error_at(name, row, what) from None

    def observations(self, array: str, fields: Sequence[Field]) -> Arrays:
        arrays = {}
        for field in fields:
            with self._column(column_name(array, field.path)) as values:
                arrays[field.key] = dataclasses.replace(field, path=()).read_batch(values)
        return arrays

    def masks(self, column: str | None, actions: Actions, needed: np.ndarray | bool) -> Arrays:
        """Without the column, and in rows where no action is `needed`, every choice is legal."""
        if column not in self._columns:
            return {MASK: np.ones((self.rows, actions.mask_size), bool)}
        assert column is not None
        with self._column(column, actions.mask_size) as values:
            _refuse(values, (values != 0) & (values != 1), "which is neither 0 nor 1")
            masks = values.astype(bool)
            is_stuck = ~actions.legal_rows(masks)
            if (is_stuck & needed).any():
                raise UnfitValue("no legal action", first_row(is_stuck & needed))
            return {MASK: masks | is_stuck[:, None]}

    def actions(self, actions: Actions, masks: np.ndarray | None) -> np.ndarray:
        """Raw actions, [rows, width]: the inverse of `Actions.values`."""
        raw = np.empty((self.rows, actions.width), np.float32)
        offsets = np.cumsum((0, *actions.sizes))
        for part in actions.parts:
            place = actions.columns[part.key]
            with self._column(column_name("actions", part.path), len(part.low)) as given:
                values = _within(_finite(given).astype(np.float64), part)
                scale, shift = actions.transform[:2, place]
                raw[:, place] = (values - shift) / np.where(scale == 0, 1, scale)
                if actions.on_simplex(part):
                    totals = values.sum(1)
                    _refuse(totals, abs(totals - 1) > 1e-3, "not 1, is the sum of a simplex action")
                    logs = np.log(np.maximum(values, _LEAST_WEIGHT))
                    raw[:, place] = logs - logs.mean(1, keepdims=True)
                if part.sizes and masks is not None:
                    entries = raw[:, place].astype(np.int64) + offsets[place]
                    is_legal = np.take_along_axis(masks, entries, 1)
                    _refuse(values, ~is_legal, "which the action mask of that row forbids")
        return raw

    def rewards(self, size: int | None) -> np.ndarray:
        with self._column("rewards", size) as values:
            return _finite(values).reshape(self.rows, -1).sum(1)

    def flags(self, name: str) -> np.ndarray:
        if name not in self._columns:
            return np.zeros(self.rows, bool)
        with self._column(name, 1) as values:
            _refuse(values, (values != 0) & (values != 1), "which is neither 0 nor 1")
            return values[:, 0].astype(bool)


def _within(values: np.ndarray, part: Part) -> np.ndarray:
    low, high = np.array(part.low, np.float64), np.array(part.high, np.float64)
    slack = 0.0
    if part.is_integer:
        _refuse(values, values % 1 != 0, "which is no whole number")
    else:
        slack = _ROUNDING * np.maximum(np.abs(values), 1)
    is_outside = (values < low - slack) | (values > high + slack)
    if is_outside.any():
        entry = np.nonzero(is_outside)[1][0]
        why = f"which is outside the action space, from {low[entry]:g} to {high[entry]:g}"
        _refuse(values, is_outside, why)
    return values.clip(low, high)
