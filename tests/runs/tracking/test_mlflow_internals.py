"""When one of these fails, a new MLflow has changed a part that mlflow_internals.py relies on."""

import importlib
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
    tags = {internals.FOLDER_TAG: "mlruns/Env-v0/run"}
    earlier, later = (client.create_run(experiment, time, tags).info.run_id for time in (1, 2))
    assert internals.link_folders(DATABASE, by=later)
    folder = folder_with_store / "mlruns/Env-v0/run"
    assert client.get_run(later).info.artifact_uri == folder.as_uri()
    assert client.get_run(earlier).info.artifact_uri != folder.as_uri()


def test_with_other_tables_artifacts_are_copied(folder_with_store, monkeypatch):
    monkeypatch.setattr(internals, "_RELINK", internals._RELINK.replace("runs", "renamed"))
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
            "viewStateShareKey",
            "mlflow.sharedViewState.",
            "selectedColumns",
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
