"""Gives a run its folder and its MLflow run, new or carried on."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.checkpoints.saved_settings import Changes
from rl_lightning.core.atomic import write_file
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.ending import describe_failure
from rl_lightning.runs.folder import (
    BEST,
    CONFIG,
    LAST,
    METRICS,
    ROOT,
    TRACEBACK,
    RunFolder,
    run_folder_of,
    save_traceback,
)
from rl_lightning.runs.plan import Plan
from rl_lightning.runs.resuming import RUN_KEY, Origin
from rl_lightning.runs.tracking.experiments import link_folder
from rl_lightning.runs.tracking.logger import RunLogger
from rl_lightning.runs.tracking.outages import outage_seconds
from rl_lightning.runs.tracking.store import store_name
from rl_lightning.runs.tracking.tags import (
    BRANCHED_FROM_TAG,
    CHANGED_PREFIX,
    ENVIRONMENT_TAG,
    NAME_TAG,
    NON_DEFAULT_TAG,
    RESUME_TIME_TAG,
    RESUMED_PREFIX,
    describe_resume,
    fine_tuning_tags,
    own_tags,
    provenance,
    timestamp,
)
from rl_lightning.runs.tracking.uploader import Spool
from rl_lightning.settings.encoding import concealed

log = logging.getLogger(__name__)

# Seconds to wait at the end for a store that fails, and for one that is only slow.
_WAITS: dict[str, tuple[float, float]] = {
    "FINISHED": (20, math.inf),
    "FAILED": (3, 60),
    "KILLED": (3, 20),
}
_WAITS_IN_A_HURRY = (0.0, 1.0)


@contextlib.contextmanager
def _as_warning() -> Iterator[None]:
    """Turn a failed write into a warning, for a file that training can do without."""
    try:
        yield
    except RunError as error:
        log.warning("%s; training carries on", error)


class RunRecord(Callback):
    """Gives a run its folder and its MLflow run.

    A run's newest checkpoint carries that run on, and an older one starts a branch of it.

    Nothing is recorded before training starts, so a setting refused at set-up leaves no run.
    """

    def __init__(self, plan: Plan, logger: RunLogger | None) -> None:
        self.plan, self.logger = plan, logger
        self.path = ROOT
        self.started = False
        self.score = plan.origin.score if plan.origin else None
        self._folder: RunFolder | None = None  # held by rank 0
        self._continues: Origin | None = None
        self._source: Path | None = None  # the folder whose curves and best policy a new one takes
        self._resumes: dict[str, str] = {}  # their tags, which travel with the checkpoint

    @property
    def run_id(self) -> str | None:
        """Its id in MLflow, once it has one."""
        return self.logger.run_id if self.logger else None

    @property
    def _other_ids(self) -> list[str]:
        if self.logger:
            return self.logger.other_ids
        return self._continues.ids if self._continues else []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        origin = self.plan.origin
        if len(set(gather(origin and origin.env_steps))) > 1:
            raise InputError("the ranks found different checkpoints; all must read the same file")
        if trainer.is_global_zero:
            if self.logger:
                self.logger.connect()
            self._folder = self._take_folder()
        self.path = gather(self._folder.path if self._folder else ROOT)[0]
        with _as_warning():
            self._take_earlier_work()
        if self.logger:
            self.logger.folder = self.path

    def _take_folder(self) -> RunFolder:
        origin = self.plan.origin
        newest = origin.newest_of_its_run() if origin else None
        # Without its folder, the run may be on a server that we share.
        self._continues = origin if origin and (newest or origin.ids) else None
        if origin and newest:
            # best.ckpt has no replay, so even at the same step it must not replace last.ckpt.
            is_newest = origin.env_steps >= newest.env_steps and origin.path.name != BEST
            logged = Spool(newest.path.parent / METRICS)
            # Other values for steps that are logged already would draw both attempts as one line.
            rewrites = self.plan.learns_otherwise and any(
                x.step > origin.env_steps for x, _ in logged.read()
            )
            if not is_newest or rewrites:
                self._continues = None
            elif folder := run_folder_of(newest.path):
                return RunFolder(folder)
            self._source = newest.path.parent
        return RunFolder.create(self.plan.algorithm.env.name, self.plan.name)

    def _take_earlier_work(self) -> None:
        """Copy the curves up to the checkpoint, and from last.ckpt also the best policy."""
        if (source := self._source) is None or (origin := self.plan.origin) is None:
            return
        for report, _ in Spool(source / METRICS).read():
            # The run carries on as it would in place, where steps are not charted twice.
            if report.step <= origin.env_steps or self._continues:
                Spool(self.path / METRICS).append(report)
        with contextlib.suppress(InputError):  # it has none, or a damaged one
            best = Origin.read(source / BEST)
            is_earlier = self._continues or best.env_steps <= origin.env_steps
            if origin.path.name == LAST and is_earlier:
                write_file(self.path / BEST, best.path.read_bytes())

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumes = dict(checkpoint.get(RUN_KEY, {}).get("resumes", {}))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.plan.algorithm.env_steps < self.plan.algorithm.total_steps:
            self._start(self.plan.changes)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # There was nothing to train, so no setting took effect. There may be metrics to send.
        if self._folder and not self._folder.is_new:
            changes = self.plan.changes.items()
            self._start({key: change for key, change in changes if key.startswith("run.")})

    def _start(self, changes: Changes) -> None:
        if self.started or self._folder is None:
            return
        with contextlib.suppress(OSError):
            (self.path / TRACEBACK).unlink()
        if origin := self.plan.origin:
            tag = f"{RESUMED_PREFIX}{origin.env_steps}"
            if changes or tag not in self._resumes:
                self._resumes[tag] = describe_resume(origin.path, changes)
            self._resumes[RESUME_TIME_TAG] = str(timestamp())
        if changes == self.plan.changes or not (self.path / CONFIG).exists():
            with _as_warning():
                write_file(self.path / CONFIG, self.plan.yaml)
        if self.logger:
            self.logger.log_hyperparams(self.plan.params)
            self.logger.start(
                experiment=self.plan.run.experiment,
                environment=self.plan.algorithm.env.name,
                name=self.plan.run.name or self.path.name,
                tags=self._tags(changes),
                continues=self._continues,
                moves="run.experiment" in changes and self.plan.run.experiment is not None,
                repeats=not self.plan.learns_otherwise,
            )
            self.logger.upload(self.path / CONFIG)
        else:
            link_folder(None, self.path)
        self.started = True

    def _tags(self, changes: Changes) -> dict[str, object]:
        tags: dict[str, object] = {**provenance(), **self._resumes}
        if parent := self.plan.parent:
            tags |= fine_tuning_tags(parent.path, parent.env_steps, parent.run_id)
        tags |= concealed(own_tags(self.plan.run.tags))
        tags[ENVIRONMENT_TAG] = self.plan.algorithm.env.name
        always_logged = {"algorithm", "seed", "trainer", *self.plan.algorithm.settings}
        given = [key for key in self.plan.params if key not in always_logged]  # such as init_from
        tags[NON_DEFAULT_TAG] = " ".join([*self.plan.non_default_keys, *given])
        if self._continues:
            tags |= {f"{CHANGED_PREFIX}{key}": new for key, (_, new) in changes.items()}
            if "run.name" in changes:
                tags[NAME_TAG] = self.plan.name
        elif self.plan.origin and self.plan.origin.run_id:
            tags[BRANCHED_FROM_TAG] = self.plan.origin.run_id
        return tags

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        self.score = metrics.get("eval/mean_return", self.score)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[RUN_KEY] = {
            "id": self.run_id,
            "other_ids": self._other_ids,
            "folder": self.path.as_posix(),
            "config": self.plan.config,
            "score": self.score,
            "resumes": self._resumes,
        }

    def note_failure(self, error: BaseException) -> None:
        """Save the traceback, and put the cause into the run's description."""
        if not self.started:
            return
        save_traceback(error, self.path)
        if self.logger:
            self.logger.log_ending(
                describe_failure(error, self.plan.algorithm.env_steps, self.path)
            )
            self.logger.upload(self.path / TRACEBACK)

    def close(self, status: str, *, in_a_hurry: bool = False) -> None:
        """Mark the MLflow run FINISHED, FAILED or KILLED, and let go of the folder."""
        try:
            if self.logger:
                self.logger.set_status(status)
                if not in_a_hurry:
                    self.logger.upload(self.path / BEST)
                    self.logger.upload(self.path / LAST)
                patience, limit = _WAITS_IN_A_HURRY if in_a_hurry else _WAITS[status]
                if status == "FINISHED":
                    patience = max(patience, outage_seconds())
                if not self.logger.close(patience, limit):
                    log.warning(
                        "%s does not have all of this run yet; resuming from %s sends the rest",
                        store_name(),
                        self.path / LAST,
                    )
        finally:
            if self._folder:
                self._folder.release(used=self.started)
