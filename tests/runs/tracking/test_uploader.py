import math
import threading
from unittest.mock import Mock

import pytest
from mlflow.exceptions import MlflowException

from rl_lightning.runs.tracking.store import configure_mlflow
from rl_lightning.runs.tracking.uploader import MetricsLine, Spool, Uploader


class FlakyClient:
    def __init__(self, failures):
        self.failures, self.batches = failures, []

    def log_batch(self, run_id, metrics, synchronous):
        assert threading.current_thread() is not threading.main_thread()
        if self.batches and self.failures:
            self.failures -= 1
            raise ConnectionError("no route")
        self.batches.append(metrics)


@pytest.fixture
def spool(tmp_path, monkeypatch):
    configure_mlflow()
    monkeypatch.setattr("rl_lightning.runs.tracking.uploader._SECONDS_BETWEEN_LAST_TRIES", 0.01)
    spool = Spool(tmp_path / "metrics.jsonl")
    for step in range(900):
        spool.append(MetricsLine(step, step, {"a": 1.0, "b": 2.0, "c": math.nan}))
    return spool


def test_an_outage_costs_one_warning_and_no_metric(spool, caplog):
    client, sent_before_the_call = FlakyClient(failures=3), []
    uploader = Uploader(client, "run", spool, 0)
    uploader.submit(lambda: sent_before_the_call.append(len(client.batches)))
    assert uploader.close(patience=60, limit=60)
    sent = [(metric.step, metric.key) for batch in client.batches for metric in batch]
    assert sent == [(step, key) for step in range(900) for key in "abc"]
    assert max(map(len, client.batches)) <= 1000
    assert sent_before_the_call == [3]
    assert ["no route" in message for message in caplog.messages] == [True]


def test_a_store_that_stays_down_is_given_up_on(spool):
    assert not Uploader(FlakyClient(failures=math.inf), "run", spool, 0).close(0.1, math.inf)


def test_a_call_that_is_refused_fails_alone(spool, caplog):
    uploader, later = Uploader(FlakyClient(failures=0), "run", spool, 0), Mock()
    uploader.submit(Mock(side_effect=MlflowException.invalid_parameter_value("too long")))
    uploader.submit(later)
    assert uploader.close(patience=60, limit=60)
    assert (later.call_count, caplog.text.count("too long")) == (1, 1)


def test_a_file_waits_out_an_outage(spool, caplog):
    outage = [ConnectionError("no route")] * 3
    client = Mock(**{"log_artifact.side_effect": [*outage, None], "get_run.side_effect": outage})
    uploader = Uploader(client, "run", spool, 0)
    uploader.submit_file(spool.path)
    assert uploader.close(patience=60, limit=60)
    assert (client.log_artifact.call_count, len(caplog.messages)) == (4, 1)


def test_a_spool_that_was_removed_is_read_from_its_new_start(spool):
    *_, (_, offset) = spool.read()
    spool.path.unlink()
    spool.append(MetricsLine(900, 0, {"a": 1.0}))
    assert [report.step for report, _ in spool.read(offset)] == [900]


def test_a_line_cut_short_by_a_crash_costs_only_itself(tmp_path):
    spool = Spool(tmp_path / "metrics.jsonl")
    spool.append(MetricsLine(1, 0, {"a": 1.0}))
    with spool.path.open("a") as file:
        file.write('{"step": 2, "mill')
    ((first, offset),) = spool.read()
    spool.append(MetricsLine(3, 0, {"a": 3.0}))
    assert [first.step, *(report.step for report, _ in spool.read(offset))] == [1, 3]
