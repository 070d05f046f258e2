"""The Lightning logger of `fit`. Logging costs training one appended line."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import Logger

from rl_lightning.core.errors import RunError
from rl_lightning.core.validation import flatten
from rl_lightning.runs.folder import METRICS, ROOT
from rl_lightning.runs.resuming import Origin
from rl_lightning.runs.tracking.experiments import (
    active_run,
    chosen_experiment,
    describe_run,
    experiment_id,
    like_pattern,
    link_folder,
    search_runs,
)
from rl_lightning.runs.tracking.outages import PatientClient
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.tracking.tags import (
    BRANCHED_FROM_TAG,
    CHANGED_PREFIX,
    FOLDER_TAG,
    MAX_TEXT,
    NAME_TAG,
    REPLACES_TAG,
    VERDICT_TAG,
    timestamp,
    valid_name,
)
from rl_lightning.runs.tracking.uploader import MetricsLine, Spool, Uploader

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

log = logging.getLogger(__name__)

_IN_EVERY_REPORT = "time/elapsed"


def _as_texts(values: Mapping[str, object]) -> dict[str, str]:
    return {valid_name(key): str(value)[:MAX_TEXT] for key, value in values.items()}


class RunLogger(Logger):
    """Logs to one MLflow run, between `start` and `close`. Only rank 0 calls those.

    Like Lightning's `MLFlowLogger`, it has the client as `experiment`, and a `run_id`.
    """

    def __init__(self, env_steps: Callable[[], int]) -> None:
        super().__init__()
        self.folder = ROOT
        self.run_id: str | None = None
        self.other_ids: list[str] = []
        """Of this run in the stores that it was logged to before."""
        self.sweep_tags: Mapping[str, str] = {}
        """Those that make it a sweep's run. In its config, they would pass to every copy."""
        self._connected: MlflowClient | None = None
        self._env_steps = env_steps
        self._params: dict[str, str] = {}
        self._logged_params: set[str] = set()
        self._logged_until = -1
        self._needs_uploads, self._warned_of_spool = True, False
        self._uploader: Uploader | None = None

    # Lightning puts other callbacks' files in save_dir/name/version: the run's folder.
    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def experiment(self) -> "MlflowClient | None":
        """The `MlflowClient`, under the name that Lightning's loggers use."""
        return self._connected

    @property
    def _client(self) -> "MlflowClient":
        assert self._connected is not None, "connect comes first"
        return self._connected

    def connect(self) -> None:
        """Open the store, and create the local one if it is missing."""
        self._connected = open_store(create=True)

    def _newest_report(self, run_id: str) -> "Metric | None":
        """Return how far the store's curves of a run reach."""
        history = self._client.get_metric_history(run_id, _IN_EVERY_REPORT)
        return max(history, key=lambda metric: metric.timestamp, default=None)

    def _candidates(self, origin: Origin) -> Iterator["Run"]:
        """Yield the origin's run in this store, then those that resumes made in its place."""
        for run_id in origin.ids:
            if run := active_run(self._client, run_id):
                yield run
        for run_id in origin.ids:
            where = f"tags.`{REPLACES_TAG}` LIKE '{like_pattern(run_id)}'"
            yield from reversed(search_runs(self._client, where))

    def _is_this_folders(self, run: "Run", origin: Origin, spool: Spool) -> bool:
        """Return whether no other folder, here or on another machine, carries the run on."""
        if origin.is_also_in(run.data.tags.get(FOLDER_TAG), self.folder):
            return False
        if (newest := self._newest_report(run.info.run_id)) is None:
            return True
        times = [report.milliseconds for report, _ in spool.read()]
        is_older = all(newest.timestamp < each for each in times)
        return (is_older and newest.step <= origin.env_steps) or newest.timestamp in times

    def _run_to_continue(
        self, origin: Origin, experiment: str | None, spool: Spool
    ) -> "Run | None":
        wanted = experiment and experiment_id(self._client, experiment)
        self.other_ids = origin.ids
        for run in self._candidates(origin):
            self.other_ids = [each for each in self.other_ids if each != run.info.run_id]
            is_wanted = wanted in (None, run.info.experiment_id)
            if is_wanted and self._is_this_folders(run, origin, spool):
                return run
        return None

    def start(
        self,
        *,
        experiment: str | None,
        environment: str,
        name: str,
        tags: Mapping[str, object],
        continues: Origin | None,
        moves: bool,
        repeats: bool,
    ) -> None:
        """Carry on the run of `continues` if the store has it for this folder, or create one.

        MLflow cannot move a run, so one that `moves` to another `experiment` is created there.
        If training `repeats` steps that were logged before a crash, they are not logged twice.
        """
        client, spool = self._client, Spool(self.folder / METRICS)
        texts = _as_texts({**tags, **self.sweep_tags, FOLDER_TAG: self.folder.as_posix()})
        newest = None
        with store_errors():
            target = chosen_experiment(client, experiment) or environment
            run = continues and self._run_to_continue(continues, target if moves else None, spool)
            if run:
                newest = self._newest_report(run.info.run_id)
                self._reopen(run, texts)
            else:
                if continues and continues.run_id:
                    texts[REPLACES_TAG] = continues.run_id
                    if not moves and active_run(client, continues.run_id):  # another folder's
                        texts[BRANCHED_FROM_TAG] = continues.run_id
                name = texts.pop(NAME_TAG, name)
                run = client.create_run(experiment_id(client, target), None, texts, name)
            self.run_id = run.info.run_id
            self._logged_params = set(run.data.params)
        self._needs_uploads = not link_folder(run.info.run_id, self.folder)
        unsent = 0
        for report, end in spool.read():
            if newest and report.milliseconds < newest.timestamp:
                unsent = end
            if repeats and continues:
                self._logged_until = report.step
        log_params = self._take_new_params()
        # The uploader has its own way with outages.
        sender = client.impatient if isinstance(client, PatientClient) else client
        self._uploader = Uploader(sender, run.info.run_id, spool, unsent)
        try:
            log_params()  # at once, so that a run that is killed early still has them
        except Exception:
            self._uploader.submit(log_params)

    def _reopen(self, run: "Run", tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        # An earlier resume may have changed a setting, and died before it saved a checkpoint.
        for key, value in self._params.items():
            if (tag := f"{CHANGED_PREFIX}{key}") in run.data.tags and tag not in tags:
                if value == run.data.params.get(key):
                    self._client.delete_tag(run.info.run_id, tag)
                else:
                    tags[tag] = value
        if VERDICT_TAG in run.data.tags:  # it was of the policy that the run had then
            self._client.delete_tag(run.info.run_id, VERDICT_TAG)
        describe_run(self._client, run.info.run_id, "")
        self._client.update_run(run.info.run_id, status="RUNNING")
        self._client.log_batch(
            run.info.run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True
        )

    def _take_new_params(self) -> Callable[[], object]:
        """Return the call that logs them. MLflow refuses to change a parameter that a run has."""
        from mlflow.entities import Param

        assert self.run_id is not None
        new = [Param(*item) for item in self._params.items() if item[0] not in self._logged_params]
        self._logged_params.update(self._params)
        return functools.partial(self._client.log_batch, self.run_id, params=new, synchronous=True)

    def log_hyperparams(
        self, params: Mapping[str, Any] | Namespace, *args: object, **kwargs: object
    ) -> None:
        flat = flatten(vars(params) if isinstance(params, Namespace) else params)
        self._params |= _as_texts(flat)
        if self._uploader and self._params.keys() - self._logged_params:
            self._uploader.submit(self._take_new_params())

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning's own callbacks count optimizer steps, but all charts share one axis.
        step = self._env_steps()
        if self._uploader and step > self._logged_until:
            numbers = {valid_name(name): float(value) for name, value in metrics.items()}
            report = MetricsLine(step, timestamp(), numbers)
            try:
                Spool(self.folder / METRICS).append(report)
            except RunError as error:
                self._uploader.submit_report(report)
                if not self._warned_of_spool:
                    self._warned_of_spool = True
                    log.warning("%s; training carries on, and metrics go to MLflow alone", error)

    def upload(self, path: Path) -> None:
        """Log a file of the run's folder as an artifact. The local store shows it where it is."""
        if self._uploader and self._needs_uploads and path.is_file():
            self._uploader.submit_file(path)

    def log_ending(
        self, description: str, verdict: str | None = None, scores: Mapping[str, float] = {}
    ) -> None:
        """Log how the run ended. It stays out of the spool, which a branch would inherit."""
        if not (self._uploader and self.run_id):
            return
        submit, client = self._uploader.submit, self._client
        submit(functools.partial(describe_run, client, self.run_id, description))
        if verdict:
            submit(functools.partial(client.set_tag, self.run_id, VERDICT_TAG, verdict))
        if numbers := {valid_name(name): value for name, value in scores.items()}:
            self._uploader.submit_report(MetricsLine(self._env_steps(), timestamp(), numbers))

    def set_status(self, status: str) -> None:
        """Mark the MLflow run FINISHED, FAILED or KILLED."""
        if self._uploader and self.run_id:
            call = functools.partial(self._client.set_terminated, self.run_id, status, timestamp())
            self._uploader.submit(call)

    def close(self, patience: float, limit: float) -> bool:
        """Stop logging. The result and the arguments are those of `Uploader.close`."""
        uploader, self._uploader = self._uploader, None
        return uploader is None or uploader.close(patience, limit)
