"""Keeps a run's last.ckpt, and its best.ckpt by evaluation, and never leaves half of either."""

import contextlib
import io
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.core.atomic import replacing
from rl_lightning.core.distributed import gather, notify, share_failure
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.evaluation.score import rank
from rl_lightning.runs.callbacks.run_record import RunRecord
from rl_lightning.runs.callbacks.stopping import StopOnSignal
from rl_lightning.runs.folder import BEST, LAST
from rl_lightning.runs.resuming import EVALUATION_KEY, Origin

EvalMetrics = dict[str, float]
"""The metrics of one evaluation, by their names under `eval/`."""
log = logging.getLogger(__name__)

_DEFAULT_SECONDS = 30.0
_SECONDS_FOR_OTHER_RANKS = 20.0
_TRAINING_PER_SAVING = 20  # by default, saves on the timer take at most a twentieth of the time


def evaluation_in(metrics: Mapping[str, float]) -> EvalMetrics:
    """Return an epoch's metrics under `eval/`, which are none if it had no evaluation."""
    names = [key.removeprefix("eval/") for key in metrics if key.startswith("eval/")]
    return {name: float(metrics[f"eval/{name}"]) for name in names}


def is_best(evaluation: EvalMetrics, best: EvalMetrics, metric: str) -> bool:
    """Return whether an evaluation beats the best so far. Of two that tie, the later one wins."""
    if math.isnan(evaluation.get(metric, math.nan)):
        return False
    return not best or rank(evaluation, metric) >= rank(best, metric)


class Ranking(Callback):
    """Notes whether each evaluation is the best so far, before a user's callback can fail."""

    def __init__(self, origin: Origin | None) -> None:
        self.latest: EvalMetrics = dict(origin.evaluation) if origin else {}
        self.best: EvalMetrics = {}
        """That of the policy in best.ckpt."""
        self.has_new_best = False

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        evaluation = evaluation_in(metrics)
        self.latest = evaluation or self.latest
        self.has_new_best = is_best(evaluation, self.best, algorithm.evaluation.metric)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[EVALUATION_KEY] = self.latest


def saved_best(path: Path) -> EvalMetrics:
    """Return the evaluation in a run's best.ckpt.

    A damaged one is moved aside, so that none uses it.
    """
    if not path.exists():
        return {}
    try:
        return Origin.of(path, read_checkpoint(path)).evaluation
    except InputError as error:
        with contextlib.suppress(OSError):
            path.replace(path.with_name(f"{path.name}.damaged"))
        log.warning(f"{error}. The best policy is chosen afresh from here on.")
        return {}


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves a checkpoint whole or not at all. Lightning's own save can fail without saying so."""

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Map a checkpoint from the disk, or a replay buffer would be in memory twice."""
        if "://" in str(path):
            return super().load_checkpoint(path, *args, **kwargs)
        return read_checkpoint(path, verify=False)  # the algorithm verifies it

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None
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


class RunCheckpoints(Checkpoint):
    """Saves last.ckpt and best.ckpt, only at an epoch's end, where a resume is exact.

    last.ckpt is saved after the first epoch, then every `seconds`, at the end, and after an error
    at which the run can still be resumed. best.ckpt is the latest policy with the best evaluation,
    without the replay buffer's contents, until `Judge` has the last word.
    """

    def __init__(self, record: RunRecord, stop: StopOnSignal, seconds: float | None) -> None:
        origin = record.plan.origin
        self.ranking = Ranking(origin)
        self._algorithm = record.plan.algorithm
        self._record, self._stop, self._seconds = record, stop, seconds
        self._due = 0.0
        self._is_saving_best = self._is_saving_last = False
        self._saved_step = origin.env_steps if origin else 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # From the file itself: after a crash it can be newer than the checkpoint being resumed.
        best = saved_best(self._record.path / BEST) if trainer.is_global_zero else None
        self.ranking.best = gather(best)[0] or {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due = gather(time.monotonic() >= self._due)[0]
        # best.ckpt first: after a kill between the two, the run comes by this step again.
        self._save_best(trainer)
        if is_due:
            self._save_last(trainer)

    def save_unsaved_work(self, trainer: Trainer) -> None:
        """Save last.ckpt, unless it has this step already."""
        if self._has_unsaved_work():
            self._save_last(trainer)

    def save_evaluation(self, trainer: Trainer) -> None:
        """Save both checkpoints, for an evaluation that was made after the last epoch."""
        self._save_best(trainer)
        self._save_last(trainer)

    def save_as_best(self, trainer: Trainer) -> None:
        """Save the present policy as best.ckpt, once it has won on other episodes."""
        self.ranking.has_new_best = True
        self._save_best(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        is_resumable = self._algorithm.rank_state.is_resumable and self._has_unsaved_work()
        if self._stop.quit_at_once or self._is_saving_last or not is_resumable:
            return
        try:
            if not share_failure(exception, _SECONDS_FOR_OTHER_RANKS):
                raise RunError("the other ranks did not reach the end of the epoch")
            # A rank that failed in an evaluation has not seen its result.
            saves_best = all(gather(self.ranking.has_new_best and not self._is_saving_best))
            try:
                if saves_best:
                    self._save_best(trainer)
            finally:
                self._save_last(trainer)
        except Exception as error:  # the first error is the one to report
            if not str(exception).startswith("cannot write") and str(error) != str(exception):
                log.warning(f"The state at the time of the error could not be saved: {error}")
        else:
            path = self._record.path / LAST
            notify(f"Training was sound, so {path} holds step {self._saved_step:,}.")

    def _has_unsaved_work(self) -> bool:
        return self._algorithm.env_steps != self._saved_step

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Refuse a callback's state that would keep the whole file from loading safely."""
        for name, state in checkpoint.get("callbacks", {}).items():
            file = io.BytesIO()
            torch.save(state, file)
            file.seek(0)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise RunError(
                    f"the state of the callback {name} could not be loaded safely, as it holds "
                    f"{', '.join(sorted(unsafe))}; keep it to tensors and Python's own types"
                )

    def _save_best(self, trainer: Trainer) -> None:
        if self.ranking.has_new_best:
            self._is_saving_best = True
            with self._algorithm.without_replay():
                trainer.save_checkpoint(self._record.path / BEST, weights_only=False)
            self.ranking.best = self.ranking.latest
            self.ranking.has_new_best = self._is_saving_best = False

    def _save_last(self, trainer: Trainer) -> None:
        start, self._is_saving_last = time.monotonic(), True
        # Here weights_only means leaving out the optimizer, not the safe way of loading.
        trainer.save_checkpoint(self._record.path / LAST, weights_only=False)
        end, self._is_saving_last = time.monotonic(), False
        default = max(_DEFAULT_SECONDS, _TRAINING_PER_SAVING * (end - start))
        self._due = end + (default if self._seconds is None else self._seconds)
        self._saved_step = self._algorithm.env_steps
