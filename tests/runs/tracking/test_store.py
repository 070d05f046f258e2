import os
import socket
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.runs.tracking.experiments import (
    experiment_id,
    link_folder,
    upload_file,
)
from rl_lightning.runs.tracking.store import DATABASE, check_server, open_store, store_errors
from rl_lightning.runs.tracking.tags import FOLDER_TAG


def test_a_store_is_made_over_a_killed_attempt_in_an_awkward_folder(empty_folder, monkeypatch):
    awkward = empty_folder / "é 100%41?x#y"
    (awkward / "mlruns").mkdir(parents=True)
    monkeypatch.chdir(awkward)
    Path("mlruns/.mlflow.db.new-killed").mkdir()
    Path("mlruns/.mlflow.db.new-killed/mlflow.db").write_text("half a database")
    client = open_store(create=True)
    run = client.create_run(experiment_id(client, "Env-v0"))
    client.log_text(run.info.run_id, "text", "note.txt")
    assert list(empty_folder.iterdir()) == [awkward]
    assert list(awkward.iterdir()) == [awkward / "mlruns"]
    assert run.info.run_id.encode() in DATABASE.read_bytes()
    assert not list(awkward.glob("mlruns/*new*"))
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_reading_creates_no_store(empty_folder):
    with pytest.raises(InputError, match="no runs here"):
        open_store()
    assert not list(empty_folder.iterdir())


def test_a_damaged_store_is_a_short_error(folder_with_store):
    DATABASE.write_text("not a database" * 100)
    with pytest.raises(RunError, match=r"mlruns/mlflow\.db: file is not a database"):
        open_store()


def test_a_failed_write_is_one_line_and_prints_no_traceback(folder_with_store, capsys):
    client = open_store()
    run_id = client.create_run("0").info.run_id
    with closing(sqlite3.connect(DATABASE)) as database:
        database.execute("DROP TABLE metrics")
    with pytest.raises(RunError, match=r"no such table: metrics$"), store_errors():
        client.log_metric(run_id, "a", 1.0)
    assert capsys.readouterr().err == ""


def test_a_deleted_experiment_stays_deleted_and_gets_a_successor(folder_with_store):
    client = open_store()
    first = experiment_id(client, "Env-v0")
    assert experiment_id(client, "Env-v0") == first
    client.delete_experiment(first)
    second = experiment_id(client, "Env-v0")
    assert client.get_experiment(second).name == "Env-v0 (2)"
    assert client.get_experiment(first).lifecycle_stage == "deleted"


def test_artifacts_follow_a_moved_store(folder_with_store, monkeypatch):
    client = open_store()
    tags = {FOLDER_TAG: "mlruns/Env-v0/a"}
    run_id = client.create_run(experiment_id(client, "Env-v0"), tags=tags).info.run_id
    assert not link_folder(run_id, Path("mlruns"))
    assert link_folder(run_id, Path(tags[FOLDER_TAG]))
    client.log_text(run_id, "text", "config.yaml")
    assert Path("mlruns/Env-v0/a/config.yaml").read_text() == "text"
    Path("moved").mkdir()
    Path("mlruns").rename("moved/mlruns")
    monkeypatch.chdir("moved")
    assert [file.path for file in open_store().list_artifacts(run_id)] == ["config.yaml"]


def test_an_upload_may_take_longer_than_other_requests(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    timeouts = []
    client = Mock(log_artifact=lambda *_: timeouts.append(MLFLOW_HTTP_REQUEST_TIMEOUT.get()))
    upload_file(client, "run", Path(__file__))
    assert [*timeouts, MLFLOW_HTTP_REQUEST_TIMEOUT.get()] == [600, 30]


@pytest.mark.parametrize("uri", ["./runs", "/data/runs", "file:///data/runs", "runs", "a:5000"])
def test_what_is_neither_server_nor_database_is_refused(empty_folder, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        open_store(create=True)
    assert not list(empty_folder.iterdir())


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_refuses_or_hangs_is_named_without_its_password(monkeypatch, hangs):
    monkeypatch.setattr("rl_lightning.runs.tracking.store._SECONDS_TO_ANSWER", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@{address}")
        with pytest.raises(RunError, match=f"at http://{address} does not answer"):
            check_server()
