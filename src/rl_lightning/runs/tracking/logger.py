"""The Lightning logger of `fit`. Logging costs training one appended line."""

import functools
import re
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import Logger

from rl_lightning.core.settings import flatten
from rl_lightning.runs.folder import METRICS, ROOT
from rl_lightning.runs.tracking.spool import Report, Spool
from rl_lightning.runs.tracking.store import (
    FOLDER_TAG,
    chosen_uri,
    experiment_id,
    link_artifacts,
    open_store,
    store_errors,
)
from rl_lightning.runs.tracking.uploader import Uploader

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

_IN_EVERY_REPORT = "time/elapsed"
_MAX_TEXT = 6000


def _valid_name(name: str) -> str:
    """A name that MLflow accepts. One that it refuses would hold up its whole batch."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") and part[:2] != ".." else "_" for part in parts)


class RunLogger(Logger):
    """Logs to one MLflow run, between `start` and `close`. Only rank 0 calls those.

    Like Lightning's `MLFlowLogger`, it has the client as `experiment`, and a `run_id`.
    """

    def __init__(self, env_steps: Callable[[], int]) -> None:
        super().__init__()
        self.folder = ROOT
        self.run_id: str | None = None
        self._client: MlflowClient | None = None
        self._env_steps = env_steps
        self._params: dict[str, str] = {}
        self._logged_params: set[str] = set()
        self._logged_until = -1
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
        return self._client

    def connect(self) -> None:
        self._client = open_store(create=True)

    def newest_report(self, run_id: str) -> "Metric | None":
        """How far the store's curves of a run reach. None if it does not have that run."""
        from mlflow.entities import Metric
        from mlflow.exceptions import MlflowException

        assert self._client is not None
        with store_errors():
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return None
            if run.info.lifecycle_stage != "active":
                return None
            history = self._client.get_metric_history(run_id, _IN_EVERY_REPORT)
        nothing = Metric(_IN_EVERY_REPORT, 0, timestamp=0, step=-1)
        return max(history, key=lambda metric: metric.timestamp, default=nothing)

    def start(
        self,
        *,
        experiment: str,
        name: str,
        tags: Mapping[str, object],
        continues: str | None,
        repeats: bool,
    ) -> None:
        """Carry on the run with the id `continues` if the store has it, or else create one.

        If training `repeats` steps that were logged before a crash, they are not logged twice.
        """
        from mlflow.entities import RunTag

        assert self._client is not None
        client, spool = self._client, Spool(self.folder / METRICS)
        newest = self.newest_report(continues) if continues else None
        tags = {**tags, FOLDER_TAG: self.folder.as_posix()}
        texts = {_valid_name(key): str(value)[:_MAX_TEXT] for key, value in tags.items()}
        with store_errors():
            if continues and newest:
                run = client.get_run(continues)
                client.update_run(continues, status="RUNNING")
                client.log_batch(continues, tags=[RunTag(*tag) for tag in texts.items()])
            else:
                run = client.create_run(experiment_id(client, experiment), None, texts, name)
            self.run_id, self._logged_params = run.info.run_id, set(run.data.params)
            if chosen_uri() is None:
                link_artifacts(self.run_id)
            self._take_new_params()()
        unsent = 0
        for report, end in spool.read():
            if newest and report.milliseconds < newest.timestamp:
                unsent = end
            if repeats and newest:
                self._logged_until = report.step
        self._uploader = Uploader(client, run.info.run_id, spool, unsent)

    def _take_new_params(self) -> Callable[[], object]:
        """The call that logs them. MLflow refuses to change a parameter that a run has."""
        from mlflow.entities import Param

        assert self._client is not None
        assert self.run_id is not None
        new = [Param(*item) for item in self._params.items() if item[0] not in self._logged_params]
        self._logged_params.update(self._params)
        return functools.partial(self._client.log_batch, self.run_id, params=new, synchronous=True)

    def log_hyperparams(
        self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any
    ) -> None:
        flat = flatten(vars(params) if isinstance(params, Namespace) else params)
        self._params |= {_valid_name(key): str(value)[:_MAX_TEXT] for key, value in flat.items()}
        if self._uploader and self._params.keys() - self._logged_params:
            self._uploader.submit(self._take_new_params())

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning's own callbacks count optimizer steps, but all charts share one axis.
        step = self._env_steps()
        if self._uploader and step > self._logged_until:
            numbers = {_valid_name(name): float(value) for name, value in metrics.items()}
            Spool(self.folder / METRICS).append(Report(step, time.time_ns() // 10**6, numbers))

    def upload(self, path: Path) -> None:
        """Log a file of the run's folder as an artifact. The local store shows it where it is."""
        if self._uploader and self._client and self.run_id and chosen_uri() and path.exists():
            call = functools.partial(self._client.log_artifact, self.run_id, str(path.absolute()))
            self._uploader.submit(call)

    def set_status(self, status: str) -> None:
        if self._uploader and self._client and self.run_id:
            now = time.time_ns() // 10**6
            call = functools.partial(self._client.set_terminated, self.run_id, status, now)
            self._uploader.submit(call)

    def close(self, patience: float, limit: float) -> bool:
        """Stop logging. The result and the arguments are those of `Uploader.close`."""
        uploader, self._uploader = self._uploader, None
        return uploader is None or uploader.close(patience, limit)
