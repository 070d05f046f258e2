"""Checksums of the pandas tables among an env's settings, which no checkpoint holds."""

import dataclasses
import functools
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST, _MOST_ITEMS = 6, 2_000


def table_checksums(value: Any, key: str, depth: int = _DEEPEST) -> Iterator[tuple[str, int]]:
    """Yield a checksum of each table in a value, with its dotted key and its type."""
    if (pandas := sys.modules.get("pandas")) is None or not depth:
        return
    if isinstance(value, pandas.DataFrame | pandas.Series):
        table = pandas.DataFrame(value)
        try:
            rows = pandas.util.hash_pandas_object(table)
        except TypeError:  # cells such as lists
            rows = pandas.util.hash_pandas_object(table.astype(str))
        names = zlib.crc32(repr([*map(str, table.columns)]).encode())
        yield f"{key} ({type(value).__name__})", zlib.crc32(rows.to_numpy().tobytes(), names)
        return
    if isinstance(value, functools.partial):
        value = dict(enumerate(value.args)) | value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from table_checksums(item, f"{key}.{name}", depth - 1)
