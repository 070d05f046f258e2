"""A sweep's record: its parent run in MLflow, the nested runs, and the locks on its folder."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from rl_lightning.analysis.logged_run import (
    BEST_MARK,
    PRUNED_MARK,
    PRUNED_TAG,
    SHORT_NAME_TAG,
    STAGE_TAG,
    SWEEP_TAG,
    unmarked,
)
from rl_lightning.analysis.publishing import attach_folder
from rl_lightning.config.command_line import packaged_configs
from rl_lightning.config.sections import RunConfig
from rl_lightning.core.atomic import write_failure
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.runs.folder import TRACEBACK, folder_name, save_traceback
from rl_lightning.runs.tracking.experiments import (
    chosen_experiment,
    describe_run,
    experiment_id,
    search_runs,
)
from rl_lightning.runs.tracking.outages import stop_waiting
from rl_lightning.runs.tracking.store import store_errors
from rl_lightning.runs.tracking.tags import KEY_TAG, MAX_TEXT, PARENT_TAG, valid_name
from rl_lightning.sweep.definition import Sweep, digest
from rl_lightning.sweep.executor import Stopped

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

FINGERPRINT_TAG = "sweep.fingerprint"
_ERROR_TAG, _DEFAULTS_TAG = "sweep.error", "sweep.defaults"
_SPACE_PREFIX, _SOURCE_PREFIX = "sweep.space.", "sweep.source."


@functools.cache
def _defaults() -> str:
    texts = [path.read_text("utf-8") for path in packaged_configs().values()]
    return digest([version("rl-lightning"), texts])


def has_other_defaults(parent: "Run") -> bool:
    """Return whether it began under another release, or other packaged configs."""
    return parent.data.tags.get(_DEFAULTS_TAG) != _defaults()


def _space_tags(sweep: Sweep) -> dict[str, str]:
    space = (sweep.grid | sweep.search).items()
    return {_SPACE_PREFIX + folder_name(key): str(values)[:MAX_TEXT] for key, values in space}


def has_space_of(parent: "Run", sweep: Sweep) -> bool:
    """Return whether a parent run has the same grid or search as this sweep."""
    tags = parent.data.tags.items()
    return {key: x for key, x in tags if key.startswith(_SPACE_PREFIX)} == _space_tags(sweep)


class SweepLocation:
    """Where in MLflow a sweep of some name is, if it exists."""

    def __init__(
        self, client: "MlflowClient", sweep: Sweep, name: str, scope: str | None = None
    ) -> None:
        """Within a `scope`, such as an environment, a name is apart from those elsewhere."""
        self.client, self.name = client, name
        self.experiment = chosen_experiment(client, RunConfig.of(sweep.config).experiment)
        self.full_name = "/".join(filter(None, [self.experiment, scope, name]))
        """Sweeps in different experiments may have one name."""
        self._experiment_ids = [experiment_id(client, self.experiment)] if self.experiment else None

    def find(self, key: str) -> "Run | None":
        """Return the newest run with this key, in any experiment that the sweep may use."""
        runs = search_runs(self.client, f"tags.`{KEY_TAG}` = '{key}'", self._experiment_ids)
        return runs[-1] if runs else None

    def parent(self) -> "Run | None":
        """Return the sweep's parent run, or None if it has none yet."""
        return self.find(digest(self.full_name))

    def parents_named_like(self, pattern: str) -> list["Run"]:
        """Return the parent runs whose names match a pattern, newest first."""
        where = f"tags.`{SWEEP_TAG}` LIKE '{pattern}' AND tags.`{FINGERPRINT_TAG}` LIKE '%'"
        return search_runs(self.client, where, self._experiment_ids)[::-1]

    def children_of(self, run_id: str) -> list["Run"]:
        """Return the runs that are nested under one."""
        return search_runs(self.client, f"tags.`{PARENT_TAG}` = '{run_id}'")

    def changed_sources(self, sources: Mapping[str, str]) -> list[str]:
        """Return the names of the code and data that have changed since this sweep's scores."""
        if (parent := self.parent()) is None:
            return []
        tags = parent.data.tags
        changed = [k for k, x in sources.items() if tags.get(_source_tag(k), x) != x]
        children = self.children_of(parent.info.run_id) if changed else []
        has_scores = any(key.startswith("final/") for run in children for key in run.data.metrics)
        return sorted(changed) if has_scores else []


def _source_tag(name: str) -> str:
    return valid_name(_SOURCE_PREFIX + name)


def status_of_parent(client: "MlflowClient", sweep: Sweep, name: str, scope: str) -> str | None:
    """Return the status: None if the name is free, and empty if other settings have it."""
    if (parent := SweepLocation(client, sweep, name, scope).parent()) is None:
        return None
    return parent.info.status if parent.data.tags[FINGERPRINT_TAG] == sweep.fingerprint else ""


class ParentRun(SweepLocation):
    """A sweep's parent run in MLflow, which is opened by its name or else created."""

    def __init__(
        self,
        client: "MlflowClient",
        sweep: Sweep,
        name: str,
        env: str,
        scope: str | None = None,
        *,
        fingerprint: str | None = None,
    ) -> None:
        """`fingerprint` is the one that the sweep began with, if that is not its present one."""
        super().__init__(client, sweep, name, scope)
        self.fingerprint = fingerprint or sweep.fingerprint
        if (parent := self.parent()) is None:
            tags = {KEY_TAG: digest(self.full_name), SWEEP_TAG: name} | _space_tags(sweep)
            tags |= {FINGERPRINT_TAG: self.fingerprint, _DEFAULTS_TAG: _defaults()}
            experiment = experiment_id(client, self.experiment or env)
            parent = client.create_run(experiment, tags=tags, run_name=name)
        elif parent.data.tags[FINGERPRINT_TAG] != self.fingerprint:
            raise InputError(f"the sweep {name!r} exists with other settings; choose another name")
        self.run_id: str = parent.info.run_id
        self.has_other_defaults = has_other_defaults(parent)
        client.update_run(self.run_id, status="RUNNING")

    def note_sources(self, sources: Mapping[str, str]) -> None:
        """Store the digests of the code and data that the scores depend on."""
        for name, value in sources.items():
            self.client.set_tag(self.run_id, _source_tag(name), value)

    def steps_of_children(self) -> int:
        """Return the env steps of all nested runs, as far as they have logged."""
        children = self.children_of(self.run_id)
        curves = (self.client.get_metric_history(x.info.run_id, "time/elapsed") for x in children)
        return sum(max((point.step for point in curve), default=0) for curve in curves)

    def tags_of_child(self, key: str, stage: str) -> dict[str, str]:
        """Return the tags that nest a run under this one."""
        parent = {PARENT_TAG: self.run_id, SWEEP_TAG: self.name}
        return parent | {KEY_TAG: key, STAGE_TAG: stage}

    def mark_abandoned(self, run: "Run") -> None:
        """Mark a run as killed, which it could not do itself."""
        if run.info.status == "RUNNING":
            self.client.set_terminated(run.info.run_id, "KILLED")

    def mark_pruned(self, key: str) -> None:
        """Mark a run as pruned, in its tags and its name."""
        if run := self._mark(key, "FINISHED", PRUNED_TAG, "true"):
            self._rename(run, PRUNED_MARK)
            describe_run(self.client, run.info.run_id, "**Pruned:** others were doing better.")

    def mark_best(self, keys: Collection[str]) -> None:
        """Mark these runs as the best, in place of any that were before."""
        for run in self.children_of(self.run_id):
            is_best = run.data.tags.get(KEY_TAG) in keys
            if is_best != run.info.run_name.startswith(BEST_MARK):
                self._rename(run, BEST_MARK if is_best else "")

    def _rename(self, run: "Run", mark: str) -> None:
        name = unmarked(run.info.run_name)
        if SHORT_NAME_TAG not in run.data.tags:
            self.client.set_tag(run.info.run_id, SHORT_NAME_TAG, name)
        self.client.update_run(run.info.run_id, name=mark + name[:240])

    def mark_failed(self, key: str, error: str) -> None:
        """Mark a run as failed, with its cause and its traceback."""
        if "\n" in error:  # a traceback, whose last line says most
            error = f"{error.splitlines()[-1]:.1000}\n\n{error[1002 - MAX_TEXT :]}"
        self._mark(key, "FAILED", _ERROR_TAG, error[:MAX_TEXT])

    def clear_failure(self, run: "Run") -> None:
        """Remove the record of a failure, from a run that is tried again."""
        if _ERROR_TAG in run.data.tags:
            self.client.delete_tag(run.info.run_id, _ERROR_TAG)

    def _mark(self, key: str, status: str, tag: str, value: str) -> "Run | None":
        if run := self.find(key):
            self.client.set_tag(run.info.run_id, tag, value)
            self.client.set_terminated(run.info.run_id, status)
        return run

    def log_result(self, metrics: Mapping[str, float], best_config: Path | None) -> None:
        """Log the sweep's scores, and attach its best config."""
        for name, value in metrics.items():
            self.client.log_metric(self.run_id, name, value)
        if best_config:
            attach_folder(self.client, self.run_id, best_config.parent, [best_config.name])

    @contextlib.contextmanager
    def recording_status(self, folder: Path, resume: str) -> Iterator[None]:
        """Record how the sweep ends. A failure gets its traceback and the command to `resume`."""
        with contextlib.suppress(OSError):
            (folder / TRACEBACK).unlink()
        try:
            with store_errors(os_errors=False):
                yield
                self.client.set_terminated(self.run_id, "FINISHED")
        except BaseException as error:
            stop_waiting()
            has_failed = isinstance(error, Exception) and not isinstance(error, Stopped)
            with contextlib.suppress(RunError), store_errors():  # the store may be the cause
                if has_failed:
                    self._note_failure(error, folder, resume)
                self.client.set_terminated(self.run_id, "FAILED" if has_failed else "KILLED")
            raise

    def _note_failure(self, error: BaseException, folder: Path, resume: str) -> None:
        from rl_lightning.runs.ending import describe_failure  # it imports torch

        save_traceback(error, folder)
        text = describe_failure(error, self.steps_of_children(), folder, resume)
        describe_run(self.client, self.run_id, text)
        attach_folder(self.client, self.run_id, folder, [TRACEBACK])


def folder_lock(folder: Path, purpose: str) -> filelock.BaseFileLock:
    """Return a lock beside a sweep's folder, for one purpose."""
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
