"""When one of these fails, a new MLflow has changed a part that mlflow_internals.py relies on."""

import importlib
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rl_lightning.runs.tracking import mlflow_internals as internals
from rl_lightning.runs.tracking.experiments import experiment_id
from rl_lightning.runs.tracking.store import DATABASE, open_store
from rl_lightning.runs.training import train
from tests.fitting import FOLDER, tiny

MLFLOW = Path(importlib.util.find_spec("mlflow").origin).parent


def test_artifact_folders_can_be_set(folder_with_store):
    client = open_store()
    experiment = experiment_id(client, "Env-v0")
    run_id = client.create_run(experiment).info.run_id
    run, other = folder_with_store / "run", folder_with_store / "other"
    assert internals.set_artifact_folders(DATABASE, {run_id: run}, {experiment: other})
    assert client.get_run(run_id).info.artifact_uri == run.as_uri()
    assert client.get_experiment(experiment).artifact_location == other.as_uri()


def test_with_other_tables_artifacts_are_copied(folder_with_store, monkeypatch):
    with closing(sqlite3.connect("other.db")) as database:
        database.execute("CREATE TABLE runs (id)")
    monkeypatch.setattr("rl_lightning.runs.tracking.experiments.DATABASE", Path("other.db"))
    run_id = train(tiny()).run_id
    assert open_store().get_run(run_id).info.artifact_uri != FOLDER.resolve().as_uri()
    files = {file.path for file in open_store().list_artifacts(run_id)}
    assert files == {"config.yaml", "best.ckpt", "last.ckpt"}


@pytest.mark.parametrize("module", [internals.DATABASE_LOGGER, internals.DATABASE_STORE_MODULE])
def test_the_modules_exist(module):
    assert (MLFLOW.parent / f"{module.replace('.', '/')}.py").is_file()


def test_the_server_still_prints_what_ui_hides():
    files = ("cli/__init__.py", "utils/server_cli_utils.py", "exceptions.py")
    source = "".join((MLFLOW / name).read_text("utf-8") for name in files)
    assert [line for line in internals.SERVER_CHATTER if line not in source] == []


def test_the_web_app_knows_the_names_that_it_is_given():
    build = MLFLOW / "server/js/build"
    assert "<head>" in (build / "index.html").read_text("utf-8")
    missing = {
        *(f'key:"{key}",version:1' for key in internals.UI_PREFERENCES),
        *(
            "machine_learning",
            "compareRunsMode",
            "orderByKey",
            "Model training",
            '"/runs/:runUuid"',
        ),
        *internals.TRAINING_EXPERIMENT_TAGS.keys(),
        *internals.TRAINING_EXPERIMENT_TAGS.values(),
    }
    for script in build.glob("static/js/*.js"):
        content = script.read_bytes()
        missing = {name for name in missing if name.encode() not in content}
    assert missing == set()
