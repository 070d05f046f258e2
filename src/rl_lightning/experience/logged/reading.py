"""Reading logs into memory for a policy, a chunk at a time, so that no array is held twice."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.log import (
    DONES,
    DURATIONS,
    FLAGS,
    MASKS,
    Chunk,
    Log,
    column_name,
)
from rl_lightning.experience.logged.steps import LoggedSteps, is_time_limit
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import Actions, Part
from rl_lightning.spaces.fields import MASK, Arrays, Field
from rl_lightning.spaces.values import UnfitValue, first_row, has_axes

_ROUNDING = 1e-5  # of a Box's range, by which an action may overshoot it
_LEAST_WEIGHT = 1e-4  # on a simplex, since a weight of 0 has no logarithm


def _refuse(values: np.ndarray, is_wrong: np.ndarray, why: str) -> None:
    if is_wrong.any():
        raise UnfitValue(f"{float(values[is_wrong][0]):g}, {why}", first_row(is_wrong))


def _finite(values: np.ndarray) -> np.ndarray:
    """Return finite values as float32, so that a copy of the data in float64 gives the same run."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if not (is_finite := np.isfinite(narrow)).all():
        raise UnfitValue("NaN or infinity", first_row(~is_finite))
    return narrow


class CheckedChunk:
    """Reads the columns of one chunk, and names the row and column of any fault."""

    def __init__(self, log: Log, chunk: Chunk) -> None:
        self._log, (self._first, self._columns) = log, chunk
        self.rows = len(next(iter(self._columns.values())))

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    @contextmanager
    def _column(self, name: str, shape: tuple[int, ...] | None = None) -> Iterator[np.ndarray]:
        """Yield a column, and name the row of any fault in it.

        With a `shape`, it is [rows, entries].
        """
        if name not in self._columns:
            raise self._log.error(f"it has no array {name}, only {', '.join(self._columns):.200}")
        values = np.asarray(self._columns[name])
        try:
            if shape is not None and not has_axes(values.shape[1:], shape):
                raise UnfitValue(f"rows of shape {values.shape[1:]} instead of {shape}")
            yield values if shape is None else values.reshape(self.rows, -1)
        except UnfitValue as error:
            row = None if error.row is None else self._first + error.row
            what = error.what.partition(" in the observation")[0].rstrip(",")
            raise self._log.error_at(name, row, what) from None

    def observations(self, array: str, fields: Sequence[Field]) -> Arrays:
        """Read these fields of the observations, or of the next ones."""
        arrays = {}
        for field in fields:
            with self._column(column_name(array, field.path)) as values:
                arrays[field.key] = dataclasses.replace(field, path=()).read_batch(values)
        return arrays

    def masks(self, column: str | None, actions: Actions, needed: np.ndarray | bool) -> Arrays:
        """Read the action masks. Without the column, or where none is `needed`, all are legal."""
        if column not in self._columns:
            return {MASK: np.ones((self.rows, actions.mask_size), bool)}
        assert column is not None
        with self._column(column, (actions.mask_size,)) as values:
            _refuse(values, (values != 0) & (values != 1), "which is neither 0 nor 1")
            masks = values.astype(bool)
            actions.check_legal(masks | ~np.reshape(needed, (-1, 1)))
            return {MASK: actions.lifted_where_stuck(masks)}

    def actions(
        self, actions: Actions, masks: np.ndarray | None, *, any_box: bool = False
    ) -> np.ndarray:
        """Read the actions as raw ones, [rows, width]: the inverse of `Actions.values`."""
        raw = np.empty((self.rows, actions.width), np.float32)
        offsets = np.cumsum((0, *actions.sizes))
        for part in actions.parts:
            place = actions.columns[part.key]
            with self._column(column_name("actions", part.path), part.shape) as given:
                values = _finite(given).astype(np.float64)
                values = values if any_box and not part.sizes else _within(values, part)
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
        """Read the rewards, and sum a vector reward."""
        with self._column("rewards", None if size is None else (size,)) as values:
            return _finite(values).reshape(self.rows, -1).sum(1)

    def durations(self) -> np.ndarray:
        """Read the length of each step."""
        with self._column(DURATIONS, (1,)) as values:
            _refuse(values, _finite(values) < 0, "which is a negative length")
            return values[:, 0]

    def end_flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Read terminated and truncated. `dones` stands for the ends that those leave open."""
        terminated, truncated, done = map(self._flags, (*FLAGS, DONES))
        if FLAGS[0] not in self._columns:
            return done & ~truncated, truncated
        return terminated, truncated | (done & ~terminated)

    def _flags(self, name: str) -> np.ndarray:
        if name not in self._columns:
            return np.zeros(self.rows, bool)
        with self._column(name, (1,)) as values:
            _refuse(values, (values != 0) & (values != 1), "which is neither 0 nor 1")
            return values[:, 0].astype(bool)


def _within(values: np.ndarray, part: Part) -> np.ndarray:
    low = np.array(part.low, np.float64)
    high = np.array(part.high, np.float64)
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


def read_steps(
    sources: Sequence[str | Log],
    policy: Policy,
    *,
    transitions: bool,
    fields: Sequence[Field] | None = None,
    to_estimate: bool = False,
) -> LoggedSteps:
    """Read and check logs for a policy. Only `transitions` need rewards and next observations.

    `fields` are the policy's unless they are given. Steps `to_estimate` a value from have rewards
    too, and may have continuous actions that the policy cannot take.
    """
    if policy.actions.max_change is not None:
        raise SettingError("env.max_action_change", "cannot be combined with logged steps")
    if policy.actions.controller is not None:
        raise SettingError("controller", "cannot be combined with logged steps")
    logs = [open_log(each) if isinstance(each, str) else each for each in sources]
    for log in logs:
        if log.ignored:
            notify(
                f"{log.source}: not read, as their names are unknown: {', '.join(log.ignored):.200}"
            )
        for names in (("rewards",), (FLAGS[0], DONES)):
            if (transitions or to_estimate) and not _has(log, *names):
                why = "learning from rewards needs; cloning needs only observations and actions"
                raise log.error(
                    f"{log.lacks(names[0])}, which {'an estimate needs' if to_estimate else why}"
                )
        if transitions or to_estimate or policy.memory_size:
            _check_no_ends_are_missed(log)
        if transitions and not _has(log, *FLAGS):
            _check_dones_are_terminations(log)
    if transitions:
        logs = [x if _has(x, "next_observations") else _WithNextObservations(x) for x in logs]
    reader = _Reader(logs, policy, fields or policy.fields, transitions, to_estimate)
    for log in logs:
        reader.read(log)
    steps = reader.finish(all(_has(log, "next_observations", *FLAGS, DONES) for log in logs))
    return steps


def _has(log: Log, *arrays: str) -> bool:
    return any(column.partition(".")[0] in arrays for column in log.columns)


def _end_flags(log: Log) -> np.ndarray:
    """Terminated and truncated, of all rows."""
    return np.concatenate([CheckedChunk(log, chunk).end_flags() for chunk in log.chunks()], 1)


def _check_no_ends_are_missed(log: Log) -> None:
    """Refuses an unknown array that looks like flags, labels or step counts of other episodes."""
    if _has(log, "next_observations", DONES) or all(_has(log, flag) for flag in FLAGS):
        return
    for name, values in log.unread_numbers():
        changes = np.diff(values.astype(float))
        if not changes.any() or (changes % 1).any():
            continue
        if np.isin(values, (0, 1)).all():
            readings = [values[:-1] == 1, values[1:] == 1, changes != 0]
        elif changes.min() == 0:
            readings = [changes > 0]
        else:
            readings = [(changes < 0) & (changes[changes >= 0] == 1).all()]
        ended = np.logical_or(*_end_flags(log))[:-1]
        if all((ends & ~ended).any() for ends in readings):
            raise log.error(
                f"{name} may mark where episodes end; give those ends as {' and '.join(FLAGS)}, "
                "or leave it out"
            )


def _check_dones_are_terminations(log: Log) -> None:
    """Refuse `dones` that may hide a time limit.

    They may be time limits if many come at one length, or if rows show no lengths.
    """
    done = _end_flags(log)[0]
    lengths = np.diff(np.flatnonzero(done), prepend=-1)
    if done.all() or not done.any():
        return
    first = next(log.chunks()).columns
    pairs = [
        (rows, first[f"next_{name}"]) for name, rows in first.items() if f"next_{name}" in first
    ]
    follows = [
        np.array_equal(now[row + 1], after[row])
        for now, after in pairs
        for row in np.flatnonzero(~done[: len(now) - 1])
    ]
    if is_time_limit(lengths) or len(lengths) == 1 or 2 * sum(follows) < len(follows):
        raise log.error(
            f"{DONES} alone does not tell a time limit from the task's end; name it {FLAGS[0]} if "
            f"there was no limit, or add {FLAGS[1]}"
        )


class _WithNextObservations(Log):
    """Episodes in order, so each row's next observation is the following row's.

    The last row of an episode that was cut has none, and is left out.
    """

    def __init__(self, log: Log) -> None:
        self._log, self.source, self.name = log, log.source, log.name
        seen = (name for name in log.columns if name.partition(".")[0] in ("observations", MASKS))
        self._following = {name: f"next_{name}" for name in seen}
        self.columns = [*log.columns, *self._following.values(), *FLAGS]
        self._terminated, truncated = _end_flags(log)
        truncated[-1] = True
        self._is_kept = np.append(self._terminated | ~truncated, False)
        self.steps = self.most_episodes = int(self._is_kept.sum())
        if not self.steps:
            raise log.error("it has no next_observations, and no two rows of one episode")

    def error_at(self, column: str, row: int | None, what: str) -> InputError:
        return self._log.error_at(column, row, what)

    def chunks(self) -> Iterator[Chunk]:
        chunks: Iterator[Any] = itertools.chain(self._log.chunks(), [None])
        for (first, columns), after in itertools.pairwise(chunks):
            for name, following in self._following.items():
                last = columns[name][-1:] if after is None else after.columns[name][:1]
                columns[following] = np.concatenate([columns[name][1:], last])
            rows = first + np.arange(len(columns[following]))
            columns |= {FLAGS[0]: self._terminated[rows], FLAGS[1]: ~self._is_kept[rows + 1]}
            if not len(kept := np.flatnonzero(self._is_kept[rows])):
                continue
            # In unbroken runs, so that a fault is named by its row in the file.
            for run in np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1):
                yield Chunk(first + run[0], {name: each[run] for name, each in columns.items()})


def _narrowest(field: Field) -> np.dtype:
    if field.kind == "discrete":
        last = max(start + size for start, size in zip(field.starts, field.sizes, strict=True))
        return np.result_type(np.min_scalar_type(min(field.starts)), np.min_scalar_type(last))
    if field.kind == "binary":
        return np.dtype(bool)
    choices = np.dtype(field.dtype), np.dtype(field.box_dtype or field.dtype)
    return min(choices, key=lambda dtype: dtype.itemsize)


class _Reader:
    def __init__(
        self,
        logs: Sequence[Log],
        policy: Policy,
        fields: Sequence[Field],
        transitions: bool,
        to_estimate: bool,
    ) -> None:
        self._policy, self._fields, self._to_estimate = policy, fields, to_estimate
        self._has_rewards = transitions or to_estimate
        steps, actions = sum(log.steps for log in logs), policy.actions
        layout = {field.key: (field.shape, _narrowest(field)) for field in fields}
        self._dtypes = {field.key: field.dtype for field in fields}
        if policy.masked:
            layout[MASK] = ((actions.mask_size,), np.dtype(bool))
            self._dtypes[MASK] = "bool"
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        check_memory("data.source", steps * (row_bytes + 4 * actions.width))
        self._stored = {key: np.empty((steps, *shape), t) for key, (shape, t) in layout.items()}
        self._actions = np.empty((steps, actions.width), np.float32)
        self._ended = np.empty(steps, bool)
        self._rewards = np.empty(steps if self._has_rewards else 0, np.float32)
        self._terminated = np.empty(steps if self._has_rewards else 0, bool)
        is_timed = self._has_rewards and DURATIONS in logs[0].columns
        self._durations = np.empty(steps if is_timed else 0, np.float32)
        # Pages that are never written take no memory, and `finish` gives them back.
        ends = sum(log.most_episodes for log in logs)
        self._ends = np.empty(ends, np.int32 if steps < 2**31 else np.int64)
        self._finals = {k: np.empty((ends, *s), t) for k, (s, t) in layout.items() if transitions}
        self._rows = self._episodes = 0

    def read(self, log: Log) -> None:
        """Read a log.

        A chunk's last row counts as an end until the next chunk is seen to carry on from it.
        """
        expected: Arrays | None = None
        first = self._rows
        for chunk in (CheckedChunk(log, each) for each in log.chunks()):
            if self._rows + chunk.rows > first + log.steps:
                raise log.error(f"it has more than the {log.steps} steps that it declares")
            expected = self._add(log, chunk, expected)
        if self._rows != first + log.steps:
            raise log.error(f"it has {self._rows - first} steps, but declares {log.steps}")

    def _add(self, log: Log, chunk: CheckedChunk, expected: Arrays | None) -> Arrays | None:
        """Returns the observation that would carry on the episode, or None if it has ended."""
        policy = self._policy
        rows = slice(self._rows, self._rows + chunk.rows)
        terminated, truncated = chunk.end_flags()
        observations = chunk.observations("observations", self._fields)
        following = {}
        if _has(log, "next_observations"):
            following = chunk.observations("next_observations", self._fields)
        if expected is not None and all(
            np.array_equal(value, observations[key][0]) for key, value in expected.items()
        ):
            self._ended[self._rows - 1], self._episodes = False, self._episodes - 1
        ended = terminated | truncated
        expected = None if ended[-1] else {key: array[-1] for key, array in following.items()}
        for key, array in following.items():
            ended[:-1] |= (array[:-1] != observations[key][1:]).any(tuple(range(1, array.ndim)))
        ended[-1] = True

        if policy.masked:
            now, after = log.mask_columns or (None, None)
            observations |= chunk.masks(now, policy.actions, True)
            following |= chunk.masks(after, policy.actions, ~terminated)
        masks = policy.actions.legal(observations[MASK] if policy.masked else None, observations)
        self._actions[rows] = chunk.actions(policy.actions, masks, any_box=self._to_estimate)
        self._ended[rows] = ended
        for key, array in self._stored.items():
            array[rows] = observations[key]
        if self._has_rewards:
            self._rewards[rows] = chunk.rewards(1)
            self._terminated[rows] = terminated
        elif "rewards" in chunk:
            chunk.rewards(None)
        if len(self._durations):
            self._durations[rows] = chunk.durations()

        last_rows = np.flatnonzero(ended)
        episodes = slice(self._episodes, self._episodes + len(last_rows))
        if episodes.stop > len(self._ends):  # a flag inside one of Minari's episodes
            self._resize_ends(2 * episodes.stop)
        self._ends[episodes] = self._rows + last_rows
        for key, array in self._finals.items():
            array[episodes] = following[key][last_rows]
        self._rows, self._episodes = rows.stop, episodes.stop
        return expected

    def _resize_ends(self, count: int) -> None:
        for array in (self._ends, *self._finals.values()):
            array.resize((count, *array.shape[1:]), refcheck=False)

    def finish(self, knows_episodes: bool) -> LoggedSteps:
        self._resize_ends(self._episodes)
        return LoggedSteps(
            self._stored,
            self._dtypes,
            self._actions,
            self._rewards,
            self._terminated,
            self._ended,
            self._ends,
            self._finals,
            knows_episodes,
            self._durations,
        )
