"""Reading an `.npz` file a few rows at a time. `numpy.load` would hold a whole array more."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from rl_lightning.core.errors import InputError
from rl_lightning.experience.logged.logs import FLAGS, MASKS, NEXT_MASKS, Chunk, Log

_ARRAYS = ("observations", "actions", "rewards", "next_observations", *FLAGS, MASKS, NEXT_MASKS)
_OTHER_NAMES = {"terminals": "terminations", "timeouts": "truncations", "action_mask": MASKS}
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


class NpzLog(Log):
    def __init__(self, source: str, path: Path) -> None:
        self.source, self.name, self._path = source, path.stem, path
        self._members: dict[str, str] = {}
        self.headers: dict[str, _Header] = {}
        with self._opened() as archive:
            self.arrays = [member.removesuffix(".npy") for member in archive.namelist()]
            for member, given in zip(archive.namelist(), self.arrays, strict=True):
                column = given.replace("/", ".")
                if _OTHER_NAMES.get(column) not in self.arrays:
                    column = _OTHER_NAMES.get(column, column)
                if column.partition(".")[0] in _ARRAYS:
                    self._members[column] = member
                    with archive.open(member) as file:
                        self.headers[column] = _read_header(file)
        self.columns = sorted(self._members, key=lambda c: (_ARRAYS.index(c.partition(".")[0]), c))
        self.steps = self.most_episodes = self._common_length()

    def _common_length(self) -> int:
        for needed in ("observations", "actions"):
            if not any(column.partition(".")[0] == needed for column in self.columns):
                raise self.error(f"it has no array {needed}, only {', '.join(self.arrays):.200}")
        first = self.columns[0]
        for column in self.columns:
            shape, _, dtype = self.headers[column]
            if dtype.kind not in "biuf":
                fix = f"; save each key of a dict as {column}.KEY" * dtype.hasobject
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
        return self._members.get(column, column).removesuffix(".npy")

    def error_at(self, column: str, row: int | None, what: str) -> InputError:
        return super().error_at(self._given(column), row, what)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except OSError as error:
            raise self.error(f"it cannot be read: {error.strerror or error}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise self.error(f"it is damaged, or no .npz file ({error!s:.100})") from None

    def chunks(self, columns: list[str] | None = None) -> Iterator[Chunk]:
        columns = columns or self.columns
        size = max(1, _CHUNK_BYTES // max(1, sum(self.headers[c].row_bytes for c in columns)))
        with self._opened() as archive, ExitStack() as stack:
            files = [stack.enter_context(archive.open(self._members[c])) for c in columns]
            pieces = zip(*(self._pieces(file, size) for file in files), strict=True)
            for index, arrays in enumerate(pieces):
                yield Chunk(index * size, dict(zip(columns, arrays, strict=True)))

    def _pieces(self, file: IO[bytes], size: int) -> Iterator[np.ndarray]:
        header = _read_header(file)
        whole = None
        if header.is_fortran:  # as from pandas: a row's entries lie far apart
            file.seek(0)
            whole = npy.read_array(file, allow_pickle=False)
        for first in range(0, self.steps, size):
            rows = min(size, self.steps - first)
            if whole is not None:
                yield whole[first : first + rows]
            else:
                entries = np.frombuffer(file.read(rows * header.row_bytes), header.dtype)
                yield entries.reshape(rows, *header.shape[1:])
