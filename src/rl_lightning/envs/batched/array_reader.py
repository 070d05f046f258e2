"""Reading what a batch returns as arrays on the host, each checked at once."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from rl_lightning.envs.batched.simulator import info_entry, is_per_env
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Field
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
