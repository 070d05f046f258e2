"""Reading logs into memory for a policy, a chunk at a time, so that no array is held twice."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.core.memory_limit import check_memory
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.logs import FLAGS, Log
from rl_lightning.experience.logged.row_checks import CheckedChunk
from rl_lightning.experience.logged.steps import LoggedSteps
from rl_lightning.networks.policy import Policy


def read_steps(
    sources: Sequence[str | Log],
    policy: Policy[Any],
    *,
    transitions: bool,
    fields: Sequence[Field] | None = None,
    reward_clip: float | None = None,
) -> LoggedSteps:
    """Every array is checked. Only with `transitions` are rewards and next observations needed.

    `fields` are the policy's unless they are given.
    """
    logs = [open_log(each) if isinstance(each, str) else each for each in sources]
    for log in logs if transitions else ():
        for array in ("rewards", "next_observations", *FLAGS):
            if not _has(log, array):
                raise log.error(
                    f"it has no array {array}, which learning from rewards needs; "
                    "cloning needs only observations and actions"
                )
    reader = _Reader(logs, policy, fields or policy.fields, transitions)
    for log in logs:
        reader.read(log)
    steps = reader.finish(all(_has(log, "next_observations", *FLAGS) for log in logs))
    if reward_clip is not None:
        steps.rewards.clip(-reward_clip, reward_clip, out=steps.rewards)
    return steps


def _has(log: Log, *arrays: str) -> bool:
    return any(column.partition(".")[0] in arrays for column in log.columns)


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
        self, logs: Sequence[Log], policy: Policy[Any], fields: Sequence[Field], transitions: bool
    ) -> None:
        self._policy, self._fields, self._transitions = policy, fields, transitions
        steps, actions = sum(log.steps for log in logs), policy.actions
        layout = {field.key: (field.shape, _narrowest(field)) for field in fields}
        self._dtypes = {field.key: field.dtype for field in fields}
        if policy.masked:
            layout[MASK], self._dtypes[MASK] = ((actions.mask_size,), np.dtype(bool)), "bool"
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        check_memory("data.source", steps * (row_bytes + 4 * actions.width))
        self._stored = {key: np.empty((steps, *shape), t) for key, (shape, t) in layout.items()}
        self._actions = np.empty((steps, actions.width), np.float32)
        self._ended = np.empty(steps, bool)
        self._rewards = np.empty(steps * transitions, np.float32)
        self._terminated = np.empty(steps * transitions, bool)
        # Pages that are never written take no memory, and `finish` gives them back.
        ends = sum(log.most_episodes for log in logs)
        self._ends = np.empty(ends, np.int32 if steps < 2**31 else np.int64)
        self._finals = {k: np.empty((ends, *s), t) for k, (s, t) in layout.items() if transitions}
        self._rows = self._episodes = 0

    def read(self, log: Log) -> None:
        """A chunk's last row counts as an end until the next chunk is seen to carry on from it."""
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
        policy, rows = self._policy, slice(self._rows, self._rows + chunk.rows)
        terminated, truncated = map(chunk.flags, FLAGS)
        observations, following = chunk.observations("observations", self._fields), {}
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
        masks = observations[MASK] if policy.masked else None
        self._actions[rows], self._ended[rows] = chunk.actions(policy.actions, masks), ended
        for key, array in self._stored.items():
            array[rows] = observations[key]
        if self._transitions:
            self._rewards[rows], self._terminated[rows] = chunk.rewards(1), terminated
        elif "rewards" in chunk:
            chunk.rewards(None)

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
        )
