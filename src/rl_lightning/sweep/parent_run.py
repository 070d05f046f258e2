"""A sweep's record: its parent run in MLflow, the nested runs, and the locks on its folder."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from rl_lightning.analysis.logged_run import PARENT_TAG, PRUNED_TAG, STAGE_TAG, SWEEP_TAG
from rl_lightning.analysis.publishing import attach_folder
from rl_lightning.config.sections import RunConfig
from rl_lightning.core.atomic import write_failure
from rl_lightning.core.errors import InputError
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.runs.folder import folder_name
from rl_lightning.runs.tracking.experiments import (
    chosen_experiment,
    describe_run,
    experiment_id,
    search_runs,
)
from rl_lightning.runs.tracking.tags import MAX_TEXT
from rl_lightning.sweep.definition import Sweep, digest
from rl_lightning.sweep.executor import Stopped

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_KEY_TAG = "sweep.key"
_ERROR_TAG = "sweep.error"
_FINGERPRINT_TAG = "sweep.fingerprint"


def as_begun_sweep(sweep: Sweep) -> Sweep:
    return sweep


class _Place:
    """Where in MLflow a sweep of some name is, if it exists."""

    def __init__(self, client: "MlflowClient", sweep: Sweep, name: str, scope: str | None) -> None:
        """Within a `scope`, such as an environment, a name is apart from those elsewhere."""
        self.client, self.name = client, name
        self.experiment = chosen_experiment(client, RunConfig.of(sweep.config).experiment)
        self.full_name = "/".join(filter(None, [self.experiment, scope, name]))
        """Sweeps in different experiments may have one name."""
        self._experiment_ids = [experiment_id(client, self.experiment)] if self.experiment else None

    def find(self, key: str) -> "Run | None":
        """The newest run with this key. A grid over environments has runs in many experiments."""
        runs = search_runs(self.client, f"tags.`{_KEY_TAG}` = '{key}'", self._experiment_ids)
        return runs[-1] if runs else None


def status_of_parent(client: "MlflowClient", sweep: Sweep, name: str, scope: str) -> str | None:
    """None if the name is free, and empty if a sweep with other settings has it."""
    place = _Place(client, sweep, name, scope)
    parent = place.find(digest(place.full_name))
    if parent is None:
        return None
    return parent.info.status * (parent.data.tags[_FINGERPRINT_TAG] == sweep.fingerprint)


class ParentRun(_Place):
    """Opens the parent run of this name, or creates it."""

    def __init__(
        self, client: "MlflowClient", sweep: Sweep, name: str, env: str, scope: str | None = None
    ) -> None:
        super().__init__(client, sweep, name, scope)
        own_key = digest(self.full_name)
        parent = self.find(own_key)
        if parent is None:
            tags = {_KEY_TAG: own_key, _FINGERPRINT_TAG: sweep.fingerprint, SWEEP_TAG: name}
            for key, values in (sweep.grid | sweep.search).items():
                tags[f"sweep.space.{folder_name(key)}"] = str(values)[:MAX_TEXT]
            experiment = experiment_id(client, self.experiment or env)
            parent = client.create_run(experiment, tags=tags, run_name=name)
        elif parent.data.tags[_FINGERPRINT_TAG] != sweep.fingerprint:
            raise InputError(f"the sweep {name!r} exists with other settings; choose another name")
        self.run_id: str = parent.info.run_id
        client.update_run(self.run_id, status="RUNNING")

    def steps_of_children(self) -> int:
        """As far as they have logged."""
        children = search_runs(self.client, f"tags.`{PARENT_TAG}` = '{self.run_id}'")
        curves = (self.client.get_metric_history(x.info.run_id, "time/elapsed") for x in children)
        return sum(max((point.step for point in curve), default=0) for curve in curves)

    def tags_of_child(self, key: str, stage: str) -> dict[str, str]:
        parent = {PARENT_TAG: self.run_id, SWEEP_TAG: self.name}
        return parent | {_KEY_TAG: key, STAGE_TAG: stage}

    def mark_abandoned(self, run: "Run") -> None:
        """A run that was killed could not say so itself."""
        if run.info.status == "RUNNING":
            self.client.set_terminated(run.info.run_id, "KILLED")

    def mark_pruned(self, key: str) -> None:
        self._mark(key, "KILLED", PRUNED_TAG, "true")

    def mark_failed(self, key: str, error: str) -> None:
        """The last line of a traceback is its cause, so that comes first too."""
        text = (
            f"{error.splitlines()[-1]:.1000}\n\n{error[1002 - MAX_TEXT :]}"
            if "\n" in error
            else error
        )
        self._mark(key, "FAILED", _ERROR_TAG, text[:MAX_TEXT])

    def clear_failure(self, run: "Run") -> None:
        if _ERROR_TAG in run.data.tags:
            self.client.delete_tag(run.info.run_id, _ERROR_TAG)

    def _mark(self, key: str, status: str, tag: str, value: str) -> None:
        if run := self.find(key):
            self.client.set_tag(run.info.run_id, tag, value)
            self.client.set_terminated(run.info.run_id, status)

    def log_result(self, metrics: Mapping[str, float], best_config: Path | None) -> None:
        for name, value in metrics.items():
            self.client.log_metric(self.run_id, name, value)
        if best_config:
            attach_folder(self.client, self.run_id, best_config.parent, [best_config.name])

    @contextlib.contextmanager
    def recording_status(self) -> Iterator[None]:
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (Stopped, KeyboardInterrupt):
            status = "KILLED"
            raise
        except Exception as error:
            describe_run(
                self.client, self.run_id, markdown_paragraphs({"Failed": f"{error!s:.1000}"})
            )
            raise
        finally:
            self.client.set_terminated(self.run_id, status)


def folder_lock(folder: Path, purpose: str) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_name(f".{folder.name}.{purpose}.lock"))


@contextlib.contextmanager
def holding(folder: Path, *, shared: bool) -> Iterator[None]:
    """Create the folder. Unless it is `shared`, no other command may work in it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder_lock(folder, "running")
        held = contextlib.nullcontext() if shared else lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is still running the sweep in {folder}") from None
    except OSError as error:
        raise write_failure(folder, error) from error
    with held:
        yield
