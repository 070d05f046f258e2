import re
import signal
import socket

import pytest
import requests

from rl_lightning.__main__ import main
from rl_lightning.runs.training import train
from tests.faults.processes import Job, is_running, wait_until
from tests.fitting import FOLDER, tiny


def test_a_folder_without_runs_is_refused(empty_folder, capsys):
    assert main(["ui"]) == 2
    assert "no runs here" in capsys.readouterr().err
    assert not list(empty_folder.iterdir())


def test_a_taken_port_is_refused(folder_with_store, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["ui", "--port", str(port)]) == 2
    assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ui_serves_runs_and_their_files_on_loopback_only(folder_with_store):
    run_id = train(tiny()).run_id
    assert main(["compare"]) == 0
    with Job("ui") as job:
        job.until(lambda: "MLflow is at" in job.output)
        address = re.search(r"(http://\S+)/#/experiments/1/runs", job.output)[1]

        def get(route, **query):
            return requests.get(address + route, query, timeout=60)

        assert "<title>MLflow</title>" in get("/").text
        assert ("Model training" in job.output) != ("machine_learning" in get("/").text)
        experiment = get("/api/2.0/mlflow/experiments/get", experiment_id=1)
        assert "tags.`verdict`" in experiment.text
        files = get("/api/2.0/mlflow/artifacts/list", run_id=run_id).json()["files"]
        assert not [file for file in files if file["path"].startswith(".")]
        preview = {"run_id": run_id, "path": "config.yaml"}  # the UI asks this first
        route = "/ajax-api/2.0/mlflow/artifacts/presigned-download-url"
        assert "Presigned" in requests.post(address + route, json=preview, timeout=60).text
        run = get("/api/2.0/mlflow/runs/get", run_id=run_id).json()["run"]
        assert run["info"]["run_name"] == "ppo-seed0"
        config = get("/get-artifact", run_id=run_id, path="config.yaml")
        assert config.content == (FOLDER / "config.yaml").read_bytes()
        children = job.children()
        sockets = [each for child in children for each in child.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        job.process.send_signal(signal.SIGTERM)
        job.finish(143)
        wait_until(lambda: not any(map(is_running, children)), "the server to end")
        assert job.errors == ""
    assert [path.name for path in folder_with_store.iterdir()] == ["mlruns"]
