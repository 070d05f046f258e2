"""The formats of logged steps, each read a few rows at a time. Nothing is downloaded."""

import math
import os
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import gymnasium
import numpy as np
from numpy.lib import format as npy

from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.core.validation import SettingError
from rl_lightning.spaces.fields import MASK, Arrays
from rl_lightning.spaces.nesting import KeyPath

MASKS, NEXT_MASKS = "action_masks", "next_action_masks"
FLAGS = ("terminations", "truncations")
_ARRAYS = ("observations", "actions", "rewards", "next_observations", *FLAGS, MASKS, NEXT_MASKS)
_OTHER_NAMES = {"terminals": "terminations", "timeouts": "truncations", "action_mask": MASKS}
_CHUNK_BYTES = 2**17
METADATA = "metadata.json"


class Chunk(NamedTuple):
    first: int
    """The number of its first row."""
    columns: Arrays


def column_name(array: str, path: KeyPath) -> str:
    """A key of a Dict or Tuple space has a column of its own, as in `observations.position`."""
    return ".".join([array, *map(str, path)])


def flatten_columns(name: str, tree: Any) -> dict[str, Any]:
    if isinstance(tree, Mapping | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {
            k: v for key, sub in items for k, v in flatten_columns(f"{name}.{key}", sub).items()
        }
    return {name: tree}


class Log(ABC):
    source: str
    """As the user gave it."""
    name: str
    steps: int
    most_episodes: int
    columns: list[str]

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Every column, in order and unchecked."""

    def spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]] | None:
        """Of observations and of actions, if the format stores them."""
        return None

    def place(self, row: int) -> str:
        return f"row {row}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.source}: {problem}")

    def error_at(self, column: str, row: int | None, what: str) -> InputError:
        place = "" if row is None else f", {self.place(row)}"
        return self.error(f"{column}{place}: {what}")

    @property
    def mask_columns(self) -> tuple[str, str] | None:
        """The masks of the observations, and where those of the next ones would be."""
        if MASKS in self.columns:
            return MASKS, NEXT_MASKS
        inside = "observations.action_mask"
        return (inside, f"next_{inside}") if inside in self.columns else None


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


def minari_root() -> Path:
    """Where Minari keeps datasets by id. Its own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def minari_storage() -> Any:
    return import_extra("minari.dataset.minari_storage", "minari").MinariStorage


class MinariLog(Log):
    def __init__(self, source: str, folder: Path) -> None:
        """`folder` holds the metadata."""
        self.source = source
        self.name = (folder.resolve().parent if folder.resolve().name == "data" else folder).name
        with self._reading():
            metadata = minari_storage().read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= metadata.keys():
                # Minari would import and run whatever environment the file names.
                raise self.error(f"its {METADATA} does not give the spaces")
            self._storage = minari_storage().read(folder)
            self.most_episodes = int(metadata["total_episodes"])
            self.steps = int(metadata["total_steps"])
        self._firsts: list[int] = []
        self.columns = list(next(self.chunks(), Chunk(0, {})).columns)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except ImportError as error:
            raise self.error(f"its format needs another package: {error}") from None
        except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
            raise self.error(f"it is damaged, or no Minari dataset ({error!r:.200})") from None

    def spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        return self._storage.observation_space, self._storage.action_space

    def place(self, row: int) -> str:
        episode = int(np.searchsorted(self._firsts, row, "right")) - 1
        return f"episode {episode}, row {row - self._firsts[episode]}"

    def chunks(self) -> Iterator[Chunk]:
        self._firsts, first = [], 0
        with self._reading():
            episodes = self._storage.get_episodes(range(self.most_episodes))
            for episode in episodes if self.most_episodes else ():
                self._firsts.append(first)
                if steps := len(episode["rewards"]):
                    yield Chunk(first, self._columns(episode, steps))
                first += steps

    def _columns(self, episode: Mapping[str, Any], steps: int) -> dict[str, np.ndarray]:
        """Minari has one more observation, and one more info, than it has steps."""
        longer = flatten_columns("observations", episode["observations"])
        if isinstance(masks := (episode["infos"] or {}).get(MASK), np.ndarray):
            longer[MASKS] = masks
        columns = flatten_columns("actions", episode["actions"])
        columns |= {name: episode[name] for name in ("rewards", *FLAGS)}
        for name, rows in (longer | columns).items():
            if len(rows) != steps + (name in longer):
                raise self.error(
                    f"{name} has {len(rows)} rows in episode {len(self._firsts) - 1}, "
                    f"where {steps} rewards need {steps + (name in longer)}"
                )
        for name, rows in longer.items():
            columns[name] = np.asarray(rows[:-1])
            columns[NEXT_MASKS if name == MASKS else f"next_{name}"] = np.asarray(rows[1:])
        columns["truncations"] = np.array(columns["truncations"])
        columns["truncations"][-1] = True  # also where the recording just stopped
        return columns


def is_minari_id(text: str) -> bool:
    return re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", text) is not None


def open_log(source: str) -> Log:
    path = Path(source).expanduser()
    log: Log | None = NpzLog(source, path) if path.is_file() else None
    stored = [minari_root() / source / "data"] if is_minari_id(source) else []
    for folder in (path / "data", path, *stored):
        if log is None and (folder / METADATA).is_file():
            log = MinariLog(source, folder)
    if log is None:
        problem = f"there is no file or folder {source}"
        if path.is_dir():
            problem = f"{source} is no Minari dataset, as it has no data/{METADATA}"
        elif stored:
            problem = (
                f"there is no Minari dataset {source} in {minari_root()}, and nothing is "
                f"downloaded unasked; for a published one, run: minari download {source}"
            )
        raise SettingError("data.source", problem)
    if not log.steps:
        raise log.error("it has no steps")
    return log
