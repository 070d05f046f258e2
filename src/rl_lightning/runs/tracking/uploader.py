"""A run's metrics on disk, and the thread that feeds them to MLflow while training goes on."""

import collections
import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rl_lightning.core.atomic import write_failure
from rl_lightning.runs.tracking.experiments import upload_file
from rl_lightning.runs.tracking.outages import noticing_signals
from rl_lightning.runs.tracking.store import cause_of, server_answers, store_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_BATCHES = 3.0
_SECONDS_BETWEEN_LAST_TRIES = 0.5
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_BEFORE_NOTICE = 5.0
_BATCH_SIZE = 1000  # MLflow's limit
_MAX_REPORTS_IN_MEMORY = 10_000
_TRIES_FOR_A_FILE = 2


class MetricsLine(NamedTuple):
    """One report of metrics, as a line of metrics.jsonl."""

    step: int
    milliseconds: int
    """Since 1970."""
    metrics: dict[str, float]


class Spool:
    """A run's metrics.jsonl, where reports wait to be sent to MLflow."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def append(self, report: MetricsLine) -> None:
        """Add a report to the end."""
        try:
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                cut_short = file.read(1) not in (b"", b"\n")
                if cut_short:
                    file.write(b"\n")
                file.write(json.dumps(report._asdict()).encode() + b"\n")
        except OSError as error:
            raise write_failure(self.path, error) from error

    def read(self, offset: int = 0) -> Iterator[tuple[MetricsLine, int]]:
        """Yield each whole report from byte `offset` on, with the offset that follows it."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            if offset > os.fstat(file.fileno()).st_size:
                offset = 0  # the file was removed, and this is a new one
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # still being written
                offset += len(line)
                try:
                    yield MetricsLine(**json.loads(line)), offset
                except (ValueError, TypeError):
                    continue  # cut short by a crash or a full disk


class Uploader:
    """Sends the spool from byte `offset` on, then other calls, then files.

    It retries for as long as the store is out of reach. MLflow ignores a metric that it already
    has, so sending a batch twice does no harm. A call or a file that is refused fails alone.
    """

    def __init__(self, client: "MlflowClient", run_id: str, spool: Spool, offset: int) -> None:
        self._client, self._run_id, self._spool, self._offset = client, run_id, spool, offset
        self._reports: collections.deque[MetricsLine] = collections.deque()
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._files: collections.deque[Path] = collections.deque()
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._failing = self._warned_of_files = False
        self._uploading: Path | None = None
        self._thread = threading.Thread(target=self._run, name="mlflow-uploader", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], object]) -> None:
        """Queue a call to the store."""
        self._calls.append(call)

    def submit_report(self, report: MetricsLine) -> None:
        """Queue a report that could not be written to the spool."""
        if len(self._reports) < _MAX_REPORTS_IN_MEMORY:
            self._reports.append(report)

    def submit_file(self, path: Path) -> None:
        """Queue a file, to be logged as an artifact."""
        self._files.append(path.absolute())

    def close(self, patience: float, limit: float) -> bool:
        """Wait until all is sent, and return whether it was.

        It waits `patience` seconds on a failing store, and `limit` on any.

        A signal ends the wait.
        """
        self._closing.set()
        start = healthy = time.monotonic()
        announced = None
        try:
            with noticing_signals() as signals:
                while True:
                    self._thread.join(min(_SECONDS_BETWEEN_CHECKS, limit))
                    if not self._thread.is_alive():
                        return True
                    # An upload to a frozen server does not fail for minutes.
                    is_healthy = not self._failing and (not patience or server_answers())
                    now, path = time.monotonic(), self._uploading
                    healthy = now if is_healthy else healthy
                    if signals or now - healthy > patience or now - start > limit:
                        return False
                    if path and path != announced and now - start > _SECONDS_BEFORE_NOTICE:
                        log.info("Uploading %s to %s", path.name, store_name())
                        announced = path
        finally:
            self._abandoned.set()

    def _run(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_BATCHES):
            self._try_to_send()
        while not self._try_to_send() and not self._abandoned.wait(_SECONDS_BETWEEN_LAST_TRIES):
            pass

    def _try_to_send(self) -> bool:
        try:
            self._send_spool()
            if reports := self._reports.copy():
                self._send_reports(list(reports))
                for _ in reports:
                    self._reports.popleft()
            while self._calls:
                self._send_call(self._calls[0])
                self._calls.popleft()
            # Calls that came meanwhile go first, as a run's status should not wait for a file.
            while self._files and not self._calls:
                self._send_file(self._files[0])
                self._files.popleft()
        except Exception as error:  # each kind of store and of artifact storage has its own
            if not self._failing:
                log.warning(
                    "cannot log to %s (%s); metrics are kept on disk and sent when it is back",
                    store_name(),
                    cause_of(error),
                )
            self._failing = True
            return False
        self._failing = False
        return not self._calls

    def _send_spool(self) -> None:
        batch: list[MetricsLine] = []
        size, end = 0, self._offset
        for report, next_offset in self._spool.read(self._offset):
            if size + len(report.metrics) > _BATCH_SIZE:
                self._send_reports(batch)
                batch, size, self._offset = [], 0, end
            batch.append(report)
            size, end = size + len(report.metrics), next_offset
        self._send_reports(batch)
        self._offset = end

    def _send_reports(self, reports: Sequence[MetricsLine]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, report.milliseconds, report.step)
            for report in reports
            for name, value in report.metrics.items()
        ]
        if metrics:
            self._client.log_batch(self._run_id, metrics, synchronous=True)
            self._failing = False

    def _send_call(self, call: Callable[[], object]) -> None:
        from mlflow.exceptions import MlflowException

        try:
            call()
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            log.warning("%s refused a part of this run: %s", store_name(), cause_of(error))
        self._failing = False

    def _send_file(self, path: Path) -> None:
        for _ in range(_TRIES_FOR_A_FILE):
            try:
                self._uploading = path
                return upload_file(self._client, self._run_id, path)
            except Exception as error:
                cause = cause_of(error)
            finally:
                self._uploading = None
            self._client.get_run(self._run_id)  # this raises if the whole store is out of reach
        if not self._warned_of_files:
            self._warned_of_files = True
            log.warning(
                "cannot upload %s to %s (%s); metrics are still logged, and the files stay in %s",
                path.name,
                store_name(),
                cause,
                path.parent,
            )
