"""A varying number of entities as a table of fixed size, which is stored like any other array.

A row is 1 if it holds an entity, then its features. In a graph it goes on, for each other row, with
the number of edges from there and the sum of their features.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.nesting import KeyPath, choices, leaves, pick
from rl_lightning.spaces.values import Array, UnfitValue, as_numbers, is_finite

DEFAULT_CAPACITY = 32

Features = tuple[tuple[KeyPath, int, tuple[int, ...], tuple[int, ...]], ...]
"""Of each array of an entity: its path, its entries, and if discrete their sizes and starts."""


def _width(features: Features) -> int:
    return sum(sum(sizes) or entries for _, entries, sizes, _ in features)


@dataclass(frozen=True)
class EntityField(Field):
    """An observation key that holds a varying number of entities, as a padded table."""

    form: Literal["sequence", "stacked", "graph", "table"] = "sequence"
    features: Features = ()
    edge_features: Features = ()

    @property
    def capacity(self) -> int:
        """The most entities that it holds."""
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of features of an entity."""
        return _width(self.features)

    @property
    def edge_width(self) -> int:
        """The columns for each edge: its count and its features. It is 0 outside a graph."""
        return 1 + _width(self.edge_features) if self.form == "graph" else 0

    def with_capacity(self, capacity: int) -> "EntityField":
        """Return the same field with another capacity."""
        return replace(self, shape=(capacity, 1 + self.width + capacity * self.edge_width))

    def split(self, tables: Array) -> tuple[Any, Any, Any]:
        """Split tables of any capacity into flags, features, and edges as [to, from, columns]."""
        edges = tables[..., 1 + self.width :]
        if self.edge_width:
            edges = edges.reshape(*tables.shape[:-1], tables.shape[-2], self.edge_width)
        return tables[..., 0], tables[..., 1 : 1 + self.width], edges

    def fits(self, other: Field) -> bool:
        """Compare the features alone, as no weight depends on the capacity."""
        theirs = (other.width, other.edge_width) if isinstance(other, EntityField) else None
        return (self.width, self.edge_width) == theirs

    def capacity_for(self, observation: object, is_batch: bool) -> int:
        """Return the capacity that an observation, or a batch of them, needs."""
        values = self._pick(observation)
        if self._is_packed(values):
            return values.shape[1]
        return max([1, *(len(self._rows(each)) for each in (values if is_batch else [values]))])

    def read(self, observation: object) -> np.ndarray:
        return self._table(self._pick(observation))

    def read_batch(self, observations: object, rows: int | None = None) -> np.ndarray:
        """Read a value for each row, as a vector env gives them, or tables of any capacity."""
        values = self._pick(observations)
        if rows not in (None, len(values)):
            raise UnfitValue(f"{len(values)} rows instead of {rows} in {self._where}")
        tables = np.zeros((len(values), *self.shape), np.float32)
        if self._is_packed(values):
            capacity = min(self.capacity, values.shape[1])
            self._check_count(np.flatnonzero(values[..., 0].any(0)).max(initial=0) + 1)
            for ours, theirs in zip(self.split(tables), self.split(values), strict=True):
                places = (slice(None), *[slice(capacity)] * (1 + (ours.ndim == 4)))
                ours[places] = self._finite(theirs[places])
            return tables
        for row, value in enumerate(values):
            try:
                tables[row] = self._table(value)
            except UnfitValue as error:
                raise UnfitValue(error.what, row) from None
        return tables

    def _is_packed(self, values: Any) -> bool:
        is_tables = self.form != "table" and isinstance(values, np.ndarray) and values.ndim == 3
        return is_tables and values.shape[1:] == self.with_capacity(values.shape[1]).shape

    def _check_count(self, count: int) -> None:
        if count > self.capacity:
            cap = "env.max_entities, or with network.choose_from the size of the action,"
            cap = "its space" if self.form == "table" else cap
            raise UnfitValue(
                f"{count} entities in {self._where}, where {cap} allows {self.capacity}"
            )

    def _finite(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            if not is_finite(values := values.astype(np.float32)):
                raise UnfitValue(f"NaN or infinity in {self._where}")
        return values

    def _table(self, value: Any) -> np.ndarray:
        rows, table = self._rows(value), np.zeros(self.shape, np.float32)
        self._check_count(len(rows))
        flags, features, edges = self.split(table)
        flags[: len(rows)], features[: len(rows)] = self.form != "table" or rows.any(1), rows
        if self.form == "graph" and value.edge_links is not None:
            links = as_numbers(value.edge_links, self._where).astype(np.int64)
            if links.size and links.shape[1:] != (2,):
                shape = f"shape {links.shape} instead of [edges, 2]"
                raise UnfitValue(f"edge_links of {shape} in {self._where}")
            links = links.reshape(-1, 2)
            if ((links < 0) | (links >= len(rows))).any():
                raise UnfitValue(f"an edge to a node that is not there in {self._where}")
            columns = [np.ones((len(links), 1), np.float32)]
            if self.edge_features and len(links):
                columns.append(self._columns(value.edges, self.edge_features, True, len(links)))
            if len(links):
                np.add.at(edges, (links[:, 1], links[:, 0]), np.hstack(columns))
        return table

    def _rows(self, value: Any) -> np.ndarray:
        if self.form == "graph":
            if not hasattr(value, "edge_links"):
                raise UnfitValue(f"{type(value).__name__}, and no GraphInstance, in {self._where}")
            value = value.nodes
        if hasattr(value, "cpu"):  # a simulator's tensor
            value = as_numbers(value, self._where)
        is_stacked = self.form != "sequence" or isinstance(value, Mapping)
        return self._columns(value, self.features, is_stacked)

    def _columns(
        self, value: Any, features: Features, is_stacked: bool, count: int | None = None
    ) -> np.ndarray:
        blocks = []
        for path, entries, sizes, starts in features:
            try:
                given = pick(value, path) if is_stacked else [pick(each, path) for each in value]
                count = len(given) if count is None else count
                block = as_numbers(given, self._where).reshape(len(given), entries)
                if len(block) != count:
                    raise ValueError
            except (LookupError, TypeError, ValueError):
                raise UnfitValue(f"entities that do not fit their space in {self._where}") from None
            if not sizes:
                blocks.append(block)
            for column, size, start in zip(block.T, sizes, starts, strict=False):
                blocks.append(column[:, None] == np.arange(start, start + size))
                if not blocks[-1].any(1).all():
                    raise UnfitValue(f"a category outside its space in {self._where}")
        return self._finite(blocks[0] if len(blocks) == 1 else np.hstack(blocks))


def _features(space: spaces.Space[Any] | None) -> Features | None:
    """Describe an entity's features, or return None if a part of it cannot be read."""
    found = []
    parts = [] if space is None else leaves(space)
    for path, leaf in parts:
        categories = (
            ((), ()) if isinstance(leaf, spaces.Box | spaces.MultiBinary) else choices(leaf)
        )
        if categories is None:
            return None
        found.append((path, math.prod(leaf.shape or ()), *categories))
    return tuple(found)


def entity_field(
    key: str, path: KeyPath, space: Any, capacity: int, *, is_table: bool
) -> EntityField | None:
    """Return the field for a space of entities, or None. In a table, zeros are padding."""
    form: Any
    edges: Features | None = ()
    if is_table:
        capacity, columns = map(int, space.shape)
        form, features = "table", _features(spaces.Box(0, 1, (columns,)))
    elif isinstance(space, spaces.Sequence):
        form = "stacked" if space.stack else "sequence"
        features = _features(space.feature_space)
    elif isinstance(space, spaces.Graph):
        form = "graph"
        features = _features(space.node_space)
        edges = _features(space.edge_space)
    else:
        return None
    if not features or edges is None:
        return None
    field = EntityField(
        key, path, "entities", (), "float32", form=form, features=features, edge_features=edges
    )
    return field.with_capacity(capacity)
