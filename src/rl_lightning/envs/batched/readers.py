"""Reading what a simulator returns: as checked arrays on the host, or as tensors on its device."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.batched.simulator import info_entry, is_per_env
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.nesting import pick
from rl_lightning.spaces.values import (
    Array,
    Rows,
    UnfitValue,
    as_numbers,
    read_reward_batch,
    rows_in,
)

ALL_ROWS = slice(None)


class ArrayReader:
    """Makes checked copies of what a simulator returns, since it reuses its own arrays."""

    library: ModuleType = np

    def __init__(self, size: int, actions: Actions) -> None:
        self.size, self.actions = size, actions

    def own(self, array: Array) -> Array:
        """Convert an array that this package made to the kind that this reader gives."""
        return as_numbers(array, "the state")

    def rows_of(self, flags: Array) -> Rows | None:
        """Return an index of the rows that may have this flag set, or None if none has."""
        return flags if np.count_nonzero(flags) else None

    def flags(self, flags: object) -> Array:
        """Read one end flag for each env."""
        if type(flags) is np.ndarray and flags.shape == (self.size,):
            return flags.astype(bool)
        array = as_numbers(flags, "terminated or truncated")
        if array.size != self.size:
            raise UnfitValue(f"end flags of shape {array.shape} for {self.size} environments")
        return array.astype(bool).reshape(self.size)

    def rewards(self, rewards: object) -> Array:
        """Read the rewards, as [envs, columns]."""
        return read_reward_batch(rewards, self.size)

    def field(self, field: Field, observations: object, rows: Rows = ALL_ROWS) -> Array:
        """Read one field of the observations, in these rows. The others may hold anything."""
        if rows is ALL_ROWS:
            return field.read_batch(observations, self.size)
        return field.read_batch(rows_in(observations, rows))

    def finals(
        self, field: Field, given: object, rows: Rows, is_needed: Array, others: Array
    ) -> Array:
        """Read the final observations in `rows`.

        Where one is bad but not needed, `others` stand in.
        """
        try:
            return self.field(field, given, rows)
        except UnfitValue:
            finals = others.copy()
        for row in np.flatnonzero(is_needed):
            try:
                finals[row] = field.read(rows_in(given, row))
            except UnfitValue as error:
                raise UnfitValue(error.what, int(row)) from None
        return finals[rows]

    def masks(self, masks: Any) -> Array:
        """Read an action mask for each env."""
        if is_per_env(masks):  # with None for an env that gave none
            masks = [np.zeros(self.actions.mask_size) if each is None else each for each in masks]
        return self.actions.read_masks(masks, self.size)

    def check_legal(self, masks: Array) -> Array:
        """Refuse masks that leave an env no legal action, and return them."""
        return self.actions.check_legal(masks)

    def numbers(self, value: Any, key: str, missing: float) -> Array:
        """Read a number for each env from an entry of `info`. One alone stands for all."""
        if value is None:
            return np.full(self.size, missing)
        if getattr(value, "dtype", None) == np.dtype(object):
            value = [missing if each is None else each for each in value]
        numbers = as_numbers(value, f"info[{key!r}]").astype(np.float64)
        if numbers.size not in (1, self.size):
            raise UnfitValue(
                f"shape {numbers.shape} in info[{key!r}], instead of a number for each env"
            )
        return np.broadcast_to(numbers.ravel(), self.size)

    def info(self, info: Mapping[str, Any], key: str, missing: float = np.nan) -> Array:
        """Read an entry of `info`, with `missing` for the envs that did not give it."""
        value, is_given = info_entry(info, key)
        numbers = self.numbers(value, key, missing)
        if value is None or is_given is None:
            return numbers
        return self.library.where(self.flags(is_given), numbers, missing)


class TensorReader(ArrayReader):
    """Makes unchecked copies on a device. What is no tensor of the right size goes by the host."""

    library = torch

    def __init__(self, size: int, actions: Actions, device: torch.device) -> None:
        super().__init__(size, actions)
        self._device = device
        self._filled = functools.cache(lambda value: torch.full((size,), value, device=device))

    def own(self, array: Array) -> Tensor:
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array.astype(np.float32) if array.dtype == float else array)
        return array.to(self._device)

    def rows_of(self, flags: Tensor) -> slice:
        return ALL_ROWS

    def _fits(self, value: Any, *shape: int) -> bool:
        is_batch = isinstance(value, Tensor) and value.shape[:1] == (self.size,)
        return is_batch and value.numel() == self.size * math.prod(shape)

    def _copy(self, value: object, dtype: torch.dtype, *shape: int) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value))
        copied = torch.empty(value.shape, dtype=dtype, device=self._device).copy_(value.detach())
        return copied if value.shape[1:] == shape else copied.view(self.size, *shape)

    def flags(self, flags: object) -> Tensor:
        return self._copy(flags if self._fits(flags) else super().flags(flags), torch.bool)

    def rewards(self, rewards: object) -> Tensor:
        is_batch = isinstance(rewards, Tensor) and rewards.shape[:1] == (self.size,)
        return self._copy(rewards if is_batch else super().rewards(rewards), torch.float32, -1)

    def field(self, field: Field, observations: object, rows: Rows = ALL_ROWS) -> Tensor:
        value, dtype = None, getattr(torch, field.dtype)
        with contextlib.suppress(LookupError, TypeError):
            value = pick(observations, field.path)
        has_shape = isinstance(value, Tensor) and value.shape[1:] == field.shape
        if not (has_shape and self._fits(value, *field.shape) and _holds(dtype, value)):
            value = super().field(field, observations)
        return self._copy(value, dtype, *field.shape)

    def finals(
        self, field: Field, given: object, rows: Rows, is_needed: Array, others: Array
    ) -> Tensor:
        return self.field(field, given)

    def masks(self, masks: object) -> Tensor:
        size = self.actions.mask_size
        return self._copy(
            masks if self._fits(masks, size) else super().masks(masks), torch.bool, size
        )

    def check_legal(self, masks: Tensor) -> Tensor:
        return masks

    def numbers(self, value: object, key: str, missing: float) -> Tensor:
        if value is None:
            return self._filled(missing)
        if isinstance(value, Tensor) and not value.ndim:
            value = value.expand(self.size)
        value = value if self._fits(value) else super().numbers(value, key, missing)
        return self._copy(value, torch.float32)


def _holds(dtype: torch.dtype, value: Any) -> bool:
    """Return whether a copy in this type needs no check."""
    return dtype in (torch.float32, value.dtype) or (
        dtype == torch.int64 and not value.is_floating_point()
    )


class TaskLog:
    """The numbers that a task logs in `info["log"]`. They stay on its device until asked for."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, ...], list[Any]] = {}

    def add(self, log: Mapping[str, Any]) -> None:
        """Keep one step's numbers."""
        tensors = {
            name: x.float().mean() if x.ndim else x for name, x in log.items() if torch.is_tensor(x)
        }
        numbers = {name: x for name, x in log.items() if isinstance(x, int | float | np.number)}
        for device in {each.device for each in tensors.values()}:
            there = {name: each for name, each in tensors.items() if each.device == device}
            self._rows.setdefault(tuple(there), []).append(torch.stack([*there.values()]).detach())
        if numbers:
            self._rows.setdefault(tuple(numbers), []).append([*numbers.values()])

    def take_means(self) -> dict[str, float]:
        """Return the mean of each number since the last call."""
        columns: dict[str, list[np.ndarray]] = {}
        for names, rows in self._rows.items():
            for name, column in zip(names, _as_array(rows).T, strict=True):
                columns.setdefault(name, []).append(column[np.isfinite(column)])
        self._rows = {}
        joined = {name: np.concatenate(parts) for name, parts in columns.items()}
        return {name: float(each.mean()) for name, each in joined.items() if len(each)}


def _as_array(rows: Sequence[Any]) -> np.ndarray:
    if all(map(torch.is_tensor, rows)):
        return torch.stack(list(rows)).float().numpy(force=True)
    return np.array([each.tolist() if torch.is_tensor(each) else each for each in rows], float)
