"""Observations of any space as a flat dict of arrays, each of which is checked as it is read."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rl_lightning.spaces.nesting import KeyPath, pick
from rl_lightning.spaces.values import UnfitValue, as_numbers, changed_by_cast, first_row, is_finite

Arrays = dict[str, np.ndarray]

MASK = "action_mask"
"""Masks travel among the observations under this key, so whatever stores those stores them too."""
PREVIOUS = "previous_action"
"""With `env.max_action_change`: the key of the Box values that were sent last."""
CONTROLLER = "controller_action"
"""With `controller`: the key of the values that it asks for."""
_FEW_ENTRIES = 128
_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2


@dataclass(frozen=True)
class Field:
    """One array in an observation."""

    key: str
    path: KeyPath
    kind: Literal["vector", "binary", "discrete", "image", "entities"]
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    """Discrete: the number of values of each entry."""
    starts: tuple[int, ...] = ()
    """Discrete: the first value of each entry."""
    axes: tuple[int, ...] = ()
    """Image: the order of axes that puts height and width last."""
    brightest: float = 1.0
    """Image: the value that becomes 1."""
    box_dtype: str = dataclasses.field(default="", compare=False)
    """Box: the type that its space declares, which has to hold each value."""
    origin: Literal["observation", "agent", "state", "action"] = "observation"
    """It may also be an agent's identity, the global state of a game, or an action."""
    agents: tuple[str, ...] = ()
    """Identity: the agent that each value stands for."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape that an encoder receives."""
        if self.kind == "discrete":
            return (sum(self.sizes),)
        if self.kind == "image":
            *channels, height, width = (self.shape[axis] for axis in self.axes)
            return math.prod(channels), height, width
        return self.shape or (1,)

    def fits(self, other: "Field") -> bool:
        """Return whether this can read the other's values, even if it lays them out differently."""
        return (self.shape, self.sizes, self.agents) == (other.shape, other.sizes, other.agents)

    def read(self, observation: Any) -> np.ndarray:
        """Return a checked copy of this field, since an environment may reuse its arrays."""
        value = self._pick(observation) if self.path else observation
        # The usual cases come first, as this runs at every step of every environment.
        if type(value) is not np.ndarray:
            if type(value) in (int, np.int64) and not self.shape and self._in_ranges([int(value)]):
                return np.array(value, self._dtype)
            value = as_numbers(value, self._where)
        if value.shape == self.shape and self._is_plain(value):
            return value.astype(self._dtype, "C")
        try:
            return self._checked(as_numbers(value, self._where)[None])[0, ...]
        except UnfitValue as error:
            raise UnfitValue(error.what) from None

    def read_batch(self, observations: object, rows: int | None = None) -> np.ndarray:
        """Read a batch of observations, which has to have `rows` rows if that is given."""
        array = as_numbers(self._pick(observations), self._where)
        if not array.ndim or rows not in (None, len(array)):
            expected = (rows or "batch", *self.shape)
            raise UnfitValue(f"shape {array.shape} instead of {expected} in {self._where}")
        if (
            array.shape[1:] == self.shape
            and self.kind in ("vector", "image")
            and self._is_plain(array)
        ):
            return array.astype(self._dtype, "C")
        return self._checked(array)

    def nearest(self, batch: np.ndarray) -> np.ndarray:
        """Return what this field can hold of a batch from another with as many entries."""
        batch = batch.reshape(len(batch), *self.shape)
        if self.kind == "discrete":
            batch = batch.round().clip(self._bounds[0], self._bounds[1] - 1)
        return batch.astype(self._dtype)

    def _is_plain(self, array: np.ndarray) -> bool:
        """Make a quick test that most sound values pass. The rest get the thorough one."""
        if array.dtype not in self._trusted_dtypes:
            return False
        if self._ranges:
            return self._in_ranges(array.ravel().tolist())
        # The sum of squares shows NaN, infinity and values too large for float32.
        return array.dtype.kind != "f" or float(np.vdot(array, array)) < _LARGEST_SQUARE

    def identify(self, agent: object) -> np.ndarray:
        """Return the value of an identity field for an agent."""
        if str(agent) not in self.agents:
            raise UnfitValue(f"the agent {agent!r} instead of one of {', '.join(self.agents)}")
        return np.array(self.agents.index(str(agent)), self._dtype)

    def _in_ranges(self, values: list[int]) -> bool:
        return bool(self._ranges) and all(map(operator.contains, self._ranges, values))

    def _pick(self, observation: object) -> Any:
        try:
            return pick(observation, self.path)
        except (LookupError, TypeError):
            kind = type(observation).__name__
            raise UnfitValue(f"an observation ({kind}) without the key {self.key!r}") from None

    def _checked(self, batch: np.ndarray) -> np.ndarray:
        if (shape := batch.shape[1:]) != self.shape:
            if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
                raise UnfitValue(f"shape {shape} instead of {self.shape} in {self._where}")
            batch = batch.reshape(len(batch), *self.shape)
        if batch.dtype.kind == "f" and not is_finite(batch):
            raise UnfitValue(f"NaN or infinity in {self._where}", first_row(~np.isfinite(batch)))
        for dtype in self._holding_dtypes:
            if not np.can_cast(batch.dtype, dtype):
                self._refuse(batch, changed_by_cast(batch, dtype), f"which {dtype} cannot hold")
        if self.kind == "discrete":
            low, high = self._bounds
            self._refuse(batch, (batch < low) | (batch >= high), "which is outside its space")
        elif self.kind == "binary":
            self._refuse(batch, (batch != 0) & (batch != 1), "which is neither 0 nor 1")
        return batch.astype(self._dtype, "C")

    def _refuse(self, batch: np.ndarray, is_wrong: np.ndarray, why: str) -> None:
        if is_wrong.any():
            raise UnfitValue(
                f"{batch[is_wrong][0]:g}, {why}, in {self._where}", first_row(is_wrong)
            )

    @functools.cached_property
    def _where(self) -> str:
        return f"the observation, key {self.key!r}"

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @functools.cached_property
    def _holding_dtypes(self) -> list[np.dtype]:
        return [np.dtype(name) for name in dict.fromkeys((self.box_dtype, self.dtype)) if name]

    @functools.cached_property
    def _trusted_dtypes(self) -> frozenset[np.dtype]:
        """The types of array for which the quick test is enough."""
        if self.kind in ("discrete", "binary"):
            codes = np.typecodes["AllInteger"] + "?" if self._ranges else ""
        elif self._holding_dtypes[0] in (np.float32, np.float64):
            codes = np.typecodes["AllInteger"] + "?fd"
        else:
            codes = self._holding_dtypes[0].char
        return frozenset(map(np.dtype, codes))

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.reshape(self.starts, self.shape)
        return starts, starts + np.reshape(self.sizes, self.shape)

    @functools.cached_property
    def _ranges(self) -> list[range]:
        """The values of each entry, where entries are few enough for Python to beat NumPy."""
        if (entries := math.prod(self.shape)) > _FEW_ENTRIES:
            return []
        if self.kind == "binary":
            return [range(2)] * entries
        return [range(a, a + size) for a, size in zip(self.starts, self.sizes, strict=True)]


def stack(observations: Sequence[Arrays]) -> Arrays:
    """Stack single observations into a batch."""
    return {key: np.array([each[key] for each in observations]) for key in observations[0]}


def concatenate(batches: Sequence[Arrays]) -> Arrays:
    """Join batches of observations."""
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def select(batch: Mapping[str, Any], index: object) -> dict[str, Any]:
    """Return some rows of a batch of observations."""
    return {key: array[index] for key, array in batch.items()}


def given_fields(fields: Iterable[Field]) -> tuple[Field, ...]:
    """Return the fields that an env gives, without the actions that a `Gate` adds."""
    return tuple(field for field in fields if field.origin != "action")
