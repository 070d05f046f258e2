"""Minari's datasets, and which format a source is in. Nothing is downloaded."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.core.validation import SettingError
from rl_lightning.experience.logged.array_files import open_file
from rl_lightning.experience.logged.config import ColumnsConfig, SourceConfig
from rl_lightning.experience.logged.log import (
    DURATIONS,
    FLAGS,
    MASKS,
    NEXT_MASKS,
    TABLE_SUFFIXES,
    Chunk,
    Log,
    flatten_columns,
)
from rl_lightning.spaces.fields import MASK

METADATA = "metadata.json"


def minari_root() -> Path:
    """Return where Minari keeps datasets. Its own function would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def minari_storage() -> Any:
    """Import Minari's storage class, or name the extra that has it."""
    return import_extra("minari.dataset.minari_storage", "minari").MinariStorage


class MinariLog(Log):
    """A Minari dataset on this machine."""

    def __init__(self, source: str, folder: Path, duration: str | None = None) -> None:
        """`folder` holds the metadata."""
        self.source, self._duration = source, duration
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
        if not self.most_episodes:
            return
        with self._reading():
            for episode in self._storage.get_episodes(range(self.most_episodes)):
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
        if isinstance(lengths := (episode["infos"] or {}).get(self._duration), np.ndarray):
            columns[DURATIONS] = lengths[-steps:]  # a first info is the reset's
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
    """Return whether a text looks like `namespace/name-v0`."""
    return re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", text) is not None


def open_logs(config: SourceConfig, duration: str | None = None) -> list[Log]:
    """Open each source. `duration` names the array, column or `info` key of a step's length."""
    if config.columns and not any(map(is_table, config.sources)):
        raise SettingError("data.columns", "is for a CSV or Parquet file")
    logs = [open_log(source, config.columns, duration) for source in config.sources]
    for log in logs:
        if duration is not None and DURATIONS not in log.columns:
            raise log.error(f"it has no {duration}, which env.duration names")
    return logs


def is_table(source: str) -> bool:
    """Return whether a source is a CSV or Parquet file, by its suffix."""
    return Path(source).suffix.lower() in TABLE_SUFFIXES


def open_log(source: str, columns: ColumnsConfig | None = None, duration: str | None = None) -> Log:
    """Open one source, in whichever format it is."""
    path = Path(source).expanduser()
    if is_table(source) and path.exists():
        from rl_lightning.experience.logged.table_files import TableLog  # it imports pandas

        if columns is None:
            example = "{observations: [A, B], actions: [C], reward: D}"
            raise SettingError("data.columns", f"is required for {source}, as in {example}")
        return TableLog(source, path, columns, duration)
    log: Log | None = open_file(source, path, duration) if path.is_file() else None
    stored = [minari_root() / source / "data"] if is_minari_id(source) else []
    for folder in (path / "data", path, *stored):
        if log is None and (folder / METADATA).is_file():
            log = MinariLog(source, folder, duration)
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
