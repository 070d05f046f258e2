"""Writing episodes as an `.npz` file or a Minari dataset, which appears only once it is whole."""

import itertools
import os
import re
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.atomic import replacing, write_failure
from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.experience.logged.formats import is_minari_id, minari_root, minari_storage
from rl_lightning.experience.logged.log import MASKS, NEXT_MASKS, flatten_columns
from rl_lightning.spaces.fields import MASK


@dataclass(frozen=True)
class RecordedEpisode:
    """One played episode. Its observations and masks have one more row than it has steps."""

    seed: int
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    masks: np.ndarray | None
    durations: dict[str, np.ndarray]
    """Empty, or the length of each step under the key of `env.duration`."""

    def flags(self) -> dict[str, np.ndarray]:
        """Return the terminations and truncations, with a row for each step."""
        is_last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        return {"terminations": is_last & self.terminated, "truncations": is_last & self.truncated}


@dataclass(frozen=True)
class Destination:
    """The file or Minari dataset that a recording goes to."""

    source: str
    path: Path

    def write(self, episodes: Iterable[RecordedEpisode], env: gymnasium.Env) -> None:
        """Write the episodes. Nothing appears until all are written."""
        if self.path.suffix == ".npz":
            _write_npz(episodes, self.path)
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(".partial", ".", self.path.parent)).absolute()
            try:
                name = self.source if is_minari_id(self.source) else f"{_slug(self.path.name)}-v0"
                _write_minari(episodes, env, partial / "whole" / "data", name)
                (partial / "whole").rename(self.path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise write_failure(self.path, error) from error


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]", "-", re.sub(r"-v\d+$", "", name)).lower().ljust(2, "_")


def destination_for(output: str | os.PathLike[str] | None, env_name: str) -> Destination:
    """Choose where to record, and refuse a place that could not be written."""
    if output is None:
        ids = (f"{_slug(env_name)}/recorded-v{number}" for number in itertools.count())
        output = next(each for each in ids if not (minari_root() / each).exists())
    is_id = isinstance(output, str) and is_minari_id(output)
    path = minari_root() / output if is_id else Path(output).expanduser()
    if path.exists() and not (path.suffix != ".npz" and path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists already; remove it, or choose another output")
    if path.suffix != ".npz":
        try:
            minari_storage()
        except InputError as error:
            raise InputError(f"{error}, or write an .npz file, which needs nothing") from None
    return Destination(str(output), path)


def _write_npz(episodes: Iterable[RecordedEpisode], path: Path) -> None:
    with replacing(path) as file:
        columns: dict[str, list[np.ndarray]] = defaultdict(list)
        for episode in episodes:
            arrays = flatten_columns("actions", episode.actions) | {"rewards": episode.rewards}
            for name, rows in flatten_columns("observations", episode.observations).items():
                arrays |= {name: rows[:-1], f"next_{name}": rows[1:]}
            if episode.masks is not None:
                arrays |= {MASKS: episode.masks[:-1], NEXT_MASKS: episode.masks[1:]}
            for name, rows in (arrays | episode.flags() | episode.durations).items():
                if isinstance(rows, np.ndarray):
                    columns[name].append(rows)
        joined: dict[str, Any] = {name: np.concatenate(rows) for name, rows in columns.items()}
        np.savez(file, **joined)


def _write_minari(
    episodes: Iterable[RecordedEpisode], env: gymnasium.Env, folder: Path, name: str
) -> None:
    buffer = import_extra("minari.data_collector", "minari").EpisodeBuffer
    folder.mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "env_spec is not serializable")
        try:
            spec = env.spec if env.spec and isinstance(env.spec.entry_point, str) else None
            # JPEG, Minari's default, would change the pixels that the policy acted on.
            storage = minari_storage().new(
                folder, env.observation_space, env.action_space, spec, jpeg_encoding=False
            )
        except (NotImplementedError, TypeError) as error:
            raise InputError(f"Minari cannot hold these spaces ({error}); write an .npz") from None
    storage.update_metadata({"dataset_id": name, "minari_version": version("minari")})
    # One call, since Minari measures the whole dataset after each.
    storage.update_episodes(
        buffer(
            seed=episode.seed,
            observations=episode.observations,
            actions=episode.actions,
            rewards=episode.rewards,
            infos={key: np.r_[0.0, lengths] for key, lengths in episode.durations.items()}
            | ({} if episode.masks is None else {MASK: episode.masks.astype(np.int8)}),
            **episode.flags(),
        )
        for episode in episodes
    )
