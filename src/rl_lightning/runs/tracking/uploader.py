"""The background thread that feeds MLflow, so that training never waits for it."""

import collections
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rl_lightning.runs.tracking.spool import Spool
from rl_lightning.runs.tracking.store import cause_of, store_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_BATCHES = 3.0
_SECONDS_BETWEEN_LAST_TRIES = 0.5
_BATCH_SIZE = 1000  # MLflow's limit


class Uploader:
    """Sends the spool from byte `offset` on, then any other calls, retrying until they succeed.

    MLflow ignores a metric that it already has, so sending a batch twice does no harm.
    """

    def __init__(self, client: "MlflowClient", run_id: str, spool: Spool, offset: int) -> None:
        self._client, self._run_id, self._spool, self._offset = client, run_id, spool, offset
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._run, name="mlflow-uploader", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def close(self, patience: float, limit: float) -> bool:
        """Whether all was sent, waiting `patience` seconds on a failing store, `limit` on any."""
        self._closing.set()
        start = time.monotonic()
        try:
            while self._thread.is_alive():
                if time.monotonic() - start > (patience if self._failing else limit):
                    return False
                self._thread.join(0.1)
            return True
        finally:
            self._abandoned.set()

    def _run(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_BATCHES):
            self._try_to_send()
        while not self._try_to_send() and not self._abandoned.wait(_SECONDS_BETWEEN_LAST_TRIES):
            pass

    def _try_to_send(self) -> bool:
        try:
            self._send_metrics()
            while self._calls:
                self._calls[0]()
                self._calls.popleft()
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
        return True

    def _send_metrics(self) -> None:
        from mlflow.entities import Metric

        batch: list[Metric] = []
        end = self._offset
        for report, next_offset in self._spool.read(self._offset):
            if len(batch) + len(report.metrics) > _BATCH_SIZE:
                self._client.log_batch(self._run_id, batch, synchronous=True)
                batch, self._offset, self._failing = [], end, False
            for name, value in report.metrics.items():
                batch.append(Metric(name, value, report.milliseconds, report.step))
            end = next_offset
        if batch:
            self._client.log_batch(self._run_id, batch, synchronous=True)
        self._offset = end
