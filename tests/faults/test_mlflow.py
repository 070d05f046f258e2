import contextlib
import json
import signal
import socket
import threading
import time
from pathlib import Path

import lightning
import pytest
import requests

from rl_lightning import load_config
from rl_lightning.__main__ import main
from rl_lightning.auto import dispatch
from rl_lightning.runs.tracking.store import configure_mlflow, open_store
from rl_lightning.runs.training import train
from tests.faults.processes import Job, fit, free_port, wait_until
from tests.fitting import EPOCH, FOLDER, TINY, steps, stored_runs, tiny


def test_a_server_that_is_down_fails_before_the_slow_imports(empty_folder):
    settings = {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}",
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    with fit(*TINY, env=settings) as job:
        job.finish(1)
        assert "does not answer" in job.errors.splitlines()[-1]
        assert "torch" not in job.errors
    assert not list(empty_folder.iterdir())


@pytest.mark.slow
def test_eight_fits_share_a_new_store(empty_folder):
    with contextlib.ExitStack() as stack:
        for job in [stack.enter_context(fit(*TINY)) for _ in range(8)]:
            job.finish()
            assert job.errors == ""
    runs = stored_runs()
    assert len({run.info.run_name for run in runs}) == 8
    assert len({run.info.experiment_id for run in runs}) == 1
    for run in runs:
        assert (run.info.status, steps(run.info.run_id)) == ("FINISHED", [64, 128, 192, 256])


class Server(contextlib.ExitStack):
    """It keeps the artifacts itself, so clients reach them only through it."""

    def __init__(self, folder, *options, **settings):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.options, self.settings = options, settings

    def listens(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        configure_mlflow()
        options = (
            f"--backend-store-uri=sqlite:///{self.folder}/server.db",
            f"--artifacts-destination={self.folder}/artifacts",
            f"--port={self.port}",
            "--workers=1",
            *self.options,
        )
        settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **self.settings}
        self.job = self.enter_context(Job("server", *options, module="mlflow", env=settings))
        self.job.until(self.listens)

    def crash(self):
        self.close()
        wait_until(lambda: not self.listens(), "the server to end")


@pytest.fixture
def server(empty_folder, tmp_path_factory, monkeypatch):
    with Server(tmp_path_factory.mktemp("server")) as server:
        server.start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.port}")
        yield server


class AtEpochs(lightning.Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_train_epoch_end(self, trainer, algorithm):
        if action := self.actions.get(trainer.current_epoch):
            action()


def assert_server_has_all(run_id, epochs):
    client = open_store()
    assert client.get_run(run_id).info.status == "FINISHED"
    assert steps(run_id) == [EPOCH * (epoch + 1) for epoch in range(epochs)]
    for name in ("config.yaml", "last.ckpt", "best.ckpt"):
        fetched = client.download_artifacts(run_id, name, "mlruns")
        assert Path(fetched).read_bytes() == (FOLDER / name).read_bytes()
    assert not Path("mlruns/mlflow.db").exists()


@pytest.mark.slow
def test_an_outage_in_mid_run_costs_one_warning(server, caplog):
    def restart_once_missed():
        wait_until(lambda: "cannot log" in caplog.text, "the warning")
        server.start()

    outage = AtEpochs({2: server.crash, 60: restart_once_missed})
    outcome = train(tiny(f"--model.total_steps={64 * EPOCH}"), callbacks=[outage])
    assert caplog.text.count("cannot log") == 1
    assert_server_has_all(outcome.run_id, 64)


@pytest.mark.slow
def test_training_does_not_wait_for_a_frozen_server(server):
    freeze, thaw = (
        lambda number=number: server.job.signal_group(number)
        for number in (signal.SIGSTOP, signal.SIGCONT)
    )
    frozen = AtEpochs({0: freeze, 299: thaw})
    outcome = train(tiny(f"--model.total_steps={300 * EPOCH}"), callbacks=[frozen])
    assert_server_has_all(outcome.run_id, 300)


@pytest.mark.slow
def test_a_server_that_is_down_at_the_end_gets_the_rest_from_a_resume(server, caplog):
    outcome = train(tiny(), callbacks=[AtEpochs({1: server.crash})])
    assert f"resuming from {outcome.checkpoint} sends the rest" in caplog.text
    server.start()
    train(tiny(f"--ckpt_path={outcome.checkpoint}"))
    assert_server_has_all(outcome.run_id, 4)


@pytest.mark.slow
def test_a_race_waits_for_the_server(server, caplog):
    def restart_once_missed():
        wait_until(lambda: "cannot log" in caplog.text, "the warning")
        time.sleep(25)  # longer than a plain fit waits
        server.start()

    restart = threading.Thread(target=restart_once_missed)
    config = load_config(["--config=auto.yaml", "--model.total_steps=1000"])
    outage = AtEpochs({0: lambda: (server.crash(), restart.start())})
    outcome = dispatch.train(config, callbacks=[outage], quiet=True)
    restart.join()
    assert [run.info.status for run in stored_runs()] == ["FINISHED"] * 2
    assert stored_runs()[0].data.tags["verdict"] == outcome.verdict


@pytest.mark.slow
def test_runs_are_found_among_over_a_thousand_experiments(server, capsys):
    train(tiny())
    client = open_store()
    for number in range(1100):
        client.create_experiment(f"someone else's {number}")
    train(tiny("--seed_everything=1", "--run.experiment=team"))
    capsys.readouterr()
    assert main(["compare", "--json", "--env=CartPole-v1"]) == 0
    assert [group["seeds"] for group in json.loads(capsys.readouterr().out)[0]["groups"]] == [2]
    experiment = client.get_experiment_by_name("CartPole-v1 comparisons")
    [logged] = client.search_runs([experiment.experiment_id])
    assert logged.info.artifact_uri.startswith("mlflow-artifacts:")
    assert "curves.png" in {file.path for file in client.list_artifacts(logged.info.run_id)}


@pytest.mark.slow
def test_a_server_with_logins(empty_folder, tmp_path_factory, monkeypatch, capsys):
    folder, admin = tmp_path_factory.mktemp("server"), ("admin", "a password for this test")
    (folder / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///{folder}/auth.db\n"
        f"admin_username = {admin[0]}\nadmin_password = {admin[1]}\n"
        "authorization_function = mlflow.server.auth:authenticate_request_basic_auth\n"
    )
    settings = {
        "MLFLOW_AUTH_CONFIG_PATH": f"{folder}/auth.ini",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "k",
    }

    def log_in(user, password="the password of a user"):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        return {"username": user, "password": password}

    with Server(folder, "--app-name=basic-auth", **settings) as server:
        server.start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address := f"http://127.0.0.1:{server.port}")
        for user in ("trainer", "reader"):
            url = f"{address}/api/2.0/mlflow/users/create"
            requests.post(url, json=log_in(user), auth=admin, timeout=60).raise_for_status()

        log_in("trainer", "a wrong password")
        assert main(["fit", *TINY]) == 1
        [error] = capsys.readouterr().err.splitlines()
        assert "MLFLOW_TRACKING_PASSWORD" in error
        assert "wrong password" not in error
        assert not FOLDER.exists()

        log_in("trainer")
        first = train(tiny("--trainer.max_epochs=2"))
        assert train(tiny("--ckpt_path=last")).run_id == first.run_id
        assert_server_has_all(first.run_id, 4)
        assert main(["sweep", *TINY, "--seeds=1", "--first_seed=1", "--episodes=2"]) == 0
        assert main(["compare"]) == 0
        assert capsys.readouterr().err == ""

        log_in("reader")
        assert main(["fit", *TINY]) == 1
        assert "run.experiment" in capsys.readouterr().err
        assert main(["fit", *TINY, "--run.experiment=mine"]) == 0
        assert main(["compare", "--experiment=CartPole-v1"]) == 0
        assert "the comparison is not logged" in capsys.readouterr().err
