"""The state that each rank carries between fits, and what `load_from_checkpoint` reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch.serialization import MAP_LOCATION

from rl_lightning.checkpoints.format import from_plain, read_checkpoint, read_stream, to_plain
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.checkpoints.saved_settings import StoredValues, saved_init_args
from rl_lightning.core.distributed import gather_on_first, notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import global_states, seed_globals, set_global_states
from rl_lightning.experience.iterations import IterationDataset
from rl_lightning.settings.arguments import parameters_of
from rl_lightning.settings.encoding import decode
from rl_lightning.settings.merge import as_env_keys


class RankState:
    """One rank's place in a run: live in a dataset during a fit, and plain data between fits."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.elapsed = 0.0
        self.evaluation_costs: list[float] = []
        """The env steps of each evaluation so far, over all ranks."""
        self.is_resumable = False
        """Whether an epoch has ended with finite weights, and the next has not begun."""
        self.compiles: bool | None = None
        """Whether the update is compiled, once that is decided. A resume keeps the choice."""
        self.frozen_parts: tuple[str, ...] = ()
        self._saves_replay = True
        self.dataset: IterationDataset[Any] | None = None
        self._saved: dict[str, Any] | None = None

    @property
    def env_steps(self) -> int:
        """The env steps so far, over all envs and ranks."""
        if self.dataset is not None:
            return self.dataset.clock.env_steps
        return 0 if self._saved is None else self._saved["env_steps"]

    def load(self, ranks: list[Any], rank: int, world_size: int) -> None:
        """Take this rank's part of a checkpoint."""
        if len(ranks) != world_size:
            raise InputError(
                f"trainer.devices and trainer.num_nodes cannot change on resume: the checkpoint "
                f"is of {len(ranks)} processes, and this run has {world_size}"
            )
        self._saved = saved = from_plain(ranks[rank])
        self.seed, self.elapsed = saved["seed"], saved["elapsed"]
        self.compiles = saved["compiles"]
        self.evaluation_costs = saved["evaluation_costs"]

    def begin(self, rank: int, world_size: int) -> None:
        """Give each rank its own global random stream, as `seed_everything` gives all the same."""
        if world_size > 1:
            seed_globals(int(np.random.SeedSequence([self.seed, rank, 1]).generate_state(1)[0]))

    def attach(self, dataset: IterationDataset[Any]) -> None:
        """Follow a fit's dataset, and restore any saved state into it."""
        self.dataset, saved, self._saved = dataset, self._saved, None
        if saved is None:
            return
        dataset.clock.env_steps = saved["env_steps"]
        if reason := dataset.clock.restore(saved["collector"]):
            notify(f"Episodes restart, and all else is kept: {reason}.")
        dataset.restore(saved["dataset"], episodes_continue=reason is None)
        set_global_states(saved["generators"])

    def _capture(self, with_replay: bool) -> dict[str, Any] | None:
        if self.dataset is None:
            return self._saved
        return {
            "seed": self.seed,
            "elapsed": self.elapsed,
            "evaluation_costs": self.evaluation_costs,
            "compiles": self.compiles,
            "env_steps": self.env_steps,
            "collector": self.dataset.clock.snapshot(),
            "dataset": self.dataset.snapshot(with_replay),
            "generators": global_states(),
        }

    @contextmanager
    def without_replay(self) -> Iterator[None]:
        """Leave the replay buffer's contents out of the snapshots that are taken in here."""
        self._saves_replay = False
        try:
            yield
        finally:
            self._saves_replay = True

    def snapshots(self) -> list[Any]:
        """Gather every rank's state on rank 0, which writes. All ranks must call this together."""
        return gather_on_first(to_plain(self._capture(self._saves_replay)))

    def capture(self) -> None:
        """Keep the state, so that a checkpoint can be saved once the environments are closed."""
        self._saved = self._capture(with_replay=True)


def read_anywhere(source: Any, map_location: MAP_LOCATION) -> tuple[dict[str, Any], object]:
    """Read a checkpoint from a path, a URL or an open file. Also returns a name for messages."""
    if map_location is None and not torch.cuda.is_available():
        map_location = "cpu"
    if hasattr(source, "read"):
        return read_stream(source, "the checkpoint", map_location), "the checkpoint"
    if "://" in str(source):
        with fsspec.open(str(source), "rb") as file:
            return read_stream(file, source, map_location), source
    return read_checkpoint(source, map_location=map_location), source


def restored_init_args(
    cls: type, file: SettingsFile, hparams_file: str | Path | None, given: dict[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's constructor arguments, with the given ones laid over them."""
    if hparams_file is not None:
        is_csv = str(hparams_file).lower().endswith(".csv")
        read = load_hparams_from_tags_csv if is_csv else load_hparams_from_yaml
        given = decode(read(hparams_file), StoredValues(file.checkpoint)) | given
    saved = saved_init_args(file.checkpoint, parameters_of(cls))
    if isinstance(saved.get("env"), dict) and "env" in given:
        given = given | {"env": as_env_keys(given["env"])}
    return overlay(saved, given, file, as_values=True)
