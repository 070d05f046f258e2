"""Keeps a run's last.ckpt and best.ckpt, and never leaves half of either."""

import io
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.core.atomic import replacing
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import RunError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.callbacks.epochs import BetweenEpochs
from rl_lightning.runs.callbacks.run_record import RunRecord
from rl_lightning.runs.folder import BEST, LAST
from rl_lightning.runs.origin import Origin

_DEFAULT_SECONDS = 30.0
_TRAINING_PER_SAVING = 20  # by default, saves on the timer take at most a twentieth of the time


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through the temp folder, and can fail without saying so."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):  # a callback of the user's saves to object storage
            return super().save_checkpoint(checkpoint, path, storage_options)
        with replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


class RunCheckpoints(BetweenEpochs, Checkpoint):
    """Saves only at an epoch's end, where a resume is exact, and never after an error.

    last.ckpt is saved after the first epoch, then every `seconds`, and at the end. best.ckpt is
    the latest policy with the highest evaluation return, without the replay buffer's contents.
    """

    def __init__(self, record: RunRecord, seconds: float | None) -> None:
        self.best_score = -math.inf
        self._record, self._seconds = record, seconds
        self._due = 0.0
        self._is_best = self._is_saved = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # From the file itself: after a crash it can be newer than the checkpoint being resumed.
        best = self._record.path / BEST
        score = Origin.read(best).score if trainer.is_global_zero and best.exists() else None
        self.best_score = gather(-math.inf if score is None else score)[0]
        self._is_saved = True

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        score = metrics.get("eval/mean_return", math.nan)
        self._is_best = score >= self.best_score
        if self._is_best:
            self.best_score = score

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_saved = False
        if gather(time.monotonic() >= self._due)[0]:
            self._save_last(trainer)
        if self._is_best:
            with cast(Algorithm, pl_module).without_replay():
                trainer.save_checkpoint(self._record.path / BEST, weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_saved:
            self._save_last(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """One callback that keeps a numpy number would make the whole file refuse to load."""
        for name, state in checkpoint.get("callbacks", {}).items():
            file = io.BytesIO()
            torch.save(state, file)
            file.seek(0)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise RunError(
                    f"the state of the callback {name} could not be loaded safely, as it holds "
                    f"{', '.join(sorted(unsafe))}; keep it to tensors and Python's own types"
                )

    def _save_last(self, trainer: Trainer) -> None:
        start = time.monotonic()
        # Here weights_only means leaving out the optimizer, not the safe way of loading.
        trainer.save_checkpoint(self._record.path / LAST, weights_only=False)
        end = time.monotonic()
        default = max(_DEFAULT_SECONDS, _TRAINING_PER_SAVING * (end - start))
        self._due = end + (default if self._seconds is None else self._seconds)
        self._is_saved = True
