"""What a log of steps offers in any format, and the names of its columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.nesting import KeyPath

MASKS, NEXT_MASKS = "action_masks", "next_action_masks"
FLAGS = ("terminations", "truncations")
DONES, DURATIONS = "dones", "durations"
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)


class Chunk(NamedTuple):
    """Some consecutive rows of a log."""

    first: int
    """The number of its first row."""
    columns: Arrays


def column_name(array: str, path: KeyPath) -> str:
    """Name the column for a key of a Dict or Tuple space, as in `observations.position`."""
    return ".".join([array, *map(str, path)])


def flatten_columns(name: str, tree: object) -> dict[str, Any]:
    """Turn nested arrays into columns with dotted names."""
    if isinstance(tree, Mapping | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {
            k: v for key, sub in items for k, v in flatten_columns(f"{name}.{key}", sub).items()
        }
    return {name: tree}


class Log(ABC):
    """A source of logged steps, which is read a chunk at a time."""

    source: str
    """As the user gave it."""
    name: str
    steps: int
    most_episodes: int
    columns: list[str]
    ignored: tuple[str, ...] = ()
    """The arrays whose names mean nothing here."""

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield all rows in order, with every column, unchecked."""

    def spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]] | None:
        """Return the observation and action spaces, if the format stores them."""
        return None

    def unread_numbers(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the ignored arrays that have one number for each step, with their names."""
        return iter(())

    def place(self, row: int) -> str:
        """Name a row as the user would look it up."""
        return f"row {row}"

    def lacks(self, array: str) -> str:
        """Say that an array is missing, in the format's own terms."""
        return f"it has no array {array}"

    def error(self, problem: str) -> InputError:
        """Make an error that names this source."""
        return InputError(f"{self.source}: {problem}")

    def error_at(self, column: str, row: int | None, what: str) -> InputError:
        """Make an error that names this source, a column and a row."""
        place = "" if row is None else f", {self.place(row)}"
        return self.error(f"{column}{place}: {what}")

    @property
    def mask_columns(self) -> tuple[str, str] | None:
        """The masks of the observations, and where those of the next ones would be."""
        if MASKS in self.columns:
            return MASKS, NEXT_MASKS
        inside = "observations.action_mask"
        return (inside, f"next_{inside}") if inside in self.columns else None
