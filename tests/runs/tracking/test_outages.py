import os
import signal
import threading
import time
from unittest.mock import Mock

import pytest
import requests

from rl_lightning.runs.tracking import outages, uploader
from rl_lightning.runs.tracking.outages import PatientClient, waiting_out_outages
from rl_lightning.runs.tracking.uploader import Spool, Uploader


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(outages, "_SECONDS_BETWEEN_TRIES", 0.01)
    monkeypatch.setattr(uploader, "_SECONDS_BETWEEN_CHECKS", 0.01)


def test_a_call_waits_for_an_outage_but_not_for_a_refusal(caplog):
    away = [requests.ConnectionError()] * 3
    client = PatientClient(Mock(**{"get_run.side_effect": [*away, "run", PermissionError()]}))
    with waiting_out_outages():
        assert client.get_run("id") == "run"
        with pytest.raises(PermissionError):
            client.get_run("id")
    assert len(caplog.messages) == 1


def test_a_stop_ends_the_wait():
    client = PatientClient(Mock(**{"get_run.side_effect": requests.ConnectionError()}))
    threading.Timer(0.05, (stopping := threading.Event()).set).start()
    with waiting_out_outages(stopping), pytest.raises(requests.ConnectionError):
        client.get_run("id")


@pytest.mark.parametrize("cause", ["frozen server", "signal"])
def test_an_upload_that_never_ends_is_given_up(cause, tmp_path, monkeypatch):
    thawed, noted = threading.Event(), []

    def upload(*arguments):
        if cause == "signal":
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGTERM)
        thawed.wait(30)

    monkeypatch.setattr(uploader, "upload_file", upload)
    monkeypatch.setattr(uploader, "server_answers", lambda: cause == "signal")
    sender = Uploader(Mock(), "run", Spool(tmp_path / "metrics.jsonl"), 0)
    sender.submit_file(tmp_path)
    previous = signal.signal(signal.SIGTERM, lambda number, frame: noted.append(number))
    try:
        assert not sender.close(patience=0.2, limit=60)
    finally:
        signal.signal(signal.SIGTERM, previous)
        thawed.set()
    assert noted == [signal.SIGTERM] * (cause == "signal")
