"""Logs that are one file of named arrays: `.npz`, and HDF5."""

import math
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.experience.logged.log import (
    DONES,
    DURATIONS,
    FLAGS,
    MASKS,
    NEXT_MASKS,
    Chunk,
    Log,
)

_ARRAYS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    *FLAGS,
    DONES,
    MASKS,
    NEXT_MASKS,
)
_OTHER_NAMES = {
    other: name
    for name, others in {
        "observations": "obs",
        "next_observations": "next_obs",
        "actions": "acts",
        "rewards": "rews",
        FLAGS[0]: "terminals terminal terminated terminateds termination is_terminal",
        FLAGS[1]: "timeouts timeout time_outs truncated truncateds truncation",
        DONES: "done",
        MASKS: "action_mask",
    }.items()
    for other in others.split()
}
_CHUNK_BYTES = 2**17


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _read_header(file: IO[bytes]) -> _Header:
    is_first_version = npy.read_magic(file) == (1, 0)
    return _Header(
        *(npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    )


class ArrayLog(Log):
    """A file of named arrays with a row for each step."""

    def __init__(self, source: str, path: Path, duration: str | None = None) -> None:
        self.source, self.name, self._path = source, path.stem, path
        self.arrays = self._list_arrays()
        self._members: dict[str, str] = {}
        roots = {given.replace("/", ".").partition(".")[0] for given in self.arrays}
        for given in self.arrays:
            root, dot, key = given.replace("/", ".").partition(".")
            if (usual := _OTHER_NAMES.get(root.lower(), root.lower())) not in roots:
                root = usual
            if root in _ARRAYS:
                self._members.setdefault(root + dot + key, given)
        if duration and (named := [x for x in (duration, DURATIONS) if x in self.arrays]):
            self._members[DURATIONS] = named[0]
        read = set(self._members.values())
        self.ignored = tuple({x.partition("/")[0]: None for x in self.arrays if x not in read})
        self.headers = {column: self._header(given) for column, given in self._members.items()}
        order = (*_ARRAYS, DURATIONS)
        self.columns = sorted(self._members, key=lambda c: (order.index(c.partition(".")[0]), c))
        self.steps = self.most_episodes = self._common_length()

    @abstractmethod
    def _list_arrays(self) -> list[str]: ...

    @abstractmethod
    def _header(self, array: str) -> _Header: ...

    @abstractmethod
    def _pieces(self, array: str, size: int) -> Iterator[np.ndarray]:
        """Yield an array, `size` rows at a time."""

    def chunks(self, columns: list[str] | None = None) -> Iterator[Chunk]:
        columns = columns or self.columns
        size = max(1, _CHUNK_BYTES // max(1, sum(self.headers[c].row_bytes for c in columns)))
        pieces = zip(*(self._pieces(self._members[c], size) for c in columns), strict=True)
        for index, arrays in enumerate(pieces):
            yield Chunk(index * size, dict(zip(columns, arrays, strict=True)))

    def unread_numbers(self) -> Iterator[tuple[str, np.ndarray]]:
        for array in self.arrays:
            if array not in self._members.values():
                with suppress(InputError):  # a file may hold anything beside its arrays
                    shape, _, dtype = self._header(array)
                    if shape in ((self.steps,), (self.steps, 1)) and dtype.kind in "biuf":
                        yield array, next(self._pieces(array, self.steps)).ravel()

    def _common_length(self) -> int:
        for needed in ("observations", "actions"):
            if not any(column.partition(".")[0] == needed for column in self.columns):
                raise self.error(f"it has no array {needed}, only {', '.join(self.arrays):.200}")
        first = self.columns[0]
        for column in self.columns:
            shape, _, dtype = self.headers[column]
            if dtype.kind not in "biuf":
                fix = f"; save each key of a dict as {column}.KEY" if dtype.hasobject else ""
                raise self.error_at(column, None, f"it holds {dtype}, not numbers{fix}")
            if not shape:
                raise self.error_at(column, None, "it is one number, not a row for each step")
            if shape[0] != (steps := self.headers[first].shape[0]):
                raise self.error(
                    f"{self._given(column)} has {shape[0]} rows, but {first} has {steps}; "
                    "every array should have one row a step"
                )
        return steps

    def _given(self, column: str) -> str:
        return self._members.get(column, column)

    def error_at(self, column: str, row: int | None, what: str) -> InputError:
        return super().error_at(self._given(column), row, what)


class NpzLog(ArrayLog):
    """An `.npz` file, whose arrays are read a chunk at a time."""

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except OSError as error:
            raise self.error(f"it cannot be read: {error.strerror or error}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise self.error(f"it is damaged, or no .npz file ({error!s:.100})") from None

    def _list_arrays(self) -> list[str]:
        with self._opened() as archive:
            self._files = {name.removesuffix(".npy"): name for name in archive.namelist()}
        return list(self._files)

    def _header(self, array: str) -> _Header:
        with self._opened() as archive, archive.open(self._files[array]) as file:
            return _read_header(file)

    def _pieces(self, array: str, size: int) -> Iterator[np.ndarray]:
        with self._opened() as archive, archive.open(self._files[array]) as file:
            header, whole = _read_header(file), None
            if header.is_fortran:  # as from pandas: a row's entries lie far apart
                file.seek(0)
                whole = npy.read_array(file, allow_pickle=False)
            for first in range(0, header.shape[0], size):
                rows = min(size, header.shape[0] - first)
                if whole is not None:
                    yield whole[first : first + rows]
                else:
                    entries = np.frombuffer(file.read(rows * header.row_bytes), header.dtype)
                    yield entries.reshape(rows, *header.shape[1:])


class LoadedLog(ArrayLog):
    """A log whose arrays are worked out from the file, and so are all in memory."""

    _loaded: dict[str, np.ndarray]

    def _list_arrays(self) -> list[str]:
        return list(self._loaded)

    def _header(self, array: str) -> _Header:
        return _Header(self._loaded[array].shape, False, self._loaded[array].dtype)

    def _pieces(self, array: str, size: int) -> Iterator[np.ndarray]:
        return _in_pieces(self._loaded[array], size)


class TrajectoriesLog(LoadedLog, NpzLog):
    """Episodes as the `imitation` library saves them, with one more observation than steps."""

    NAMES = frozenset({"obs", "acts", "indices", "terminal"})

    def _list_arrays(self) -> list[str]:
        others = [name for name in NpzLog._list_arrays(self) if name == "infos"]
        with self._opened(), np.load(self._path) as saved:
            ends = np.append(saved["indices"], len(saved["acts"]))
            seen = np.split(saved["obs"], (ends + np.arange(1, len(ends) + 1))[:-1])
            flags = np.zeros((2, ends[-1]), bool)
            flags[0, ends - 1], flags[1, ends - 1] = saved["terminal"], True
            self._loaded = {name: saved[name] for name in ("acts", "rews") if name in saved}
        self._loaded |= dict(zip(FLAGS, flags, strict=True))
        self._loaded["obs"] = np.concatenate([rows[:-1] for rows in seen])
        self._loaded["next_obs"] = np.concatenate([rows[1:] for rows in seen])
        return [*self._loaded, *others]


def _in_pieces(rows: Any, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, len(rows), size))


class Hdf5Log(ArrayLog):
    """An HDF5 file of arrays, as D4RL's are."""

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        h5py = import_extra("h5py", "minari")
        try:
            with h5py.File(self._path) as file:
                yield file
        except OSError as error:
            raise self.error(f"it is damaged, or no HDF5 file ({error!s:.100})") from None

    def _list_arrays(self) -> list[str]:
        with self._opened() as file:
            names: list[str] = []
            file.visit(names.append)
            return [name for name in names if hasattr(file[name], "shape")]

    def _header(self, array: str) -> _Header:
        with self._opened() as file:
            return _Header(file[array].shape, False, file[array].dtype)

    def _pieces(self, array: str, size: int) -> Iterator[np.ndarray]:
        with self._opened() as file:
            yield from _in_pieces(file[array], size)


def open_file(source: str, path: Path, duration: str | None = None) -> ArrayLog:
    """Open a file of arrays, in the format that its suffix and contents show."""
    if path.suffix.lower() in (".hdf5", ".h5"):
        return Hdf5Log(source, path, duration)
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if {name.removesuffix(".npy") for name in archive.namelist()} >= TrajectoriesLog.NAMES:
            return TrajectoriesLog(source, path, duration)
    return NpzLog(source, path, duration)
