"""A run's folder works wherever it is moved or copied, and no clean-up of another run takes it."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.cli import gc

from rl_lightning.runs.tracking.store import open_store, sqlite_uri
from rl_lightning.runs.training import train
from tests.fitting import FOLDER, saved_step, steps, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")
ALL_STEPS = [64, 128, 192, 256, 320, 384]


def resume(folder, total_steps=384, **changes):
    given = {"ckpt_path": Path(folder, "last.ckpt"), "model.total_steps": total_steps}
    return train(given | changes, quiet=True)


def delete_and_collect(root, *run_ids):
    """With MLflow's own tools alone."""
    uri = sqlite_uri(Path(root, "mlflow.db"))
    for run_id in run_ids:
        MlflowClient(uri).delete_run(run_id)
    gc.main(["--backend-store-uri", uri, "--tracking-uri", uri], standalone_mode=False)


@pytest.fixture(autouse=True)
def own_tracking_uri(monkeypatch):
    """MLflow's command sets it for the whole process."""
    monkeypatch.setattr("mlflow.cli.set_tracking_uri", lambda uri: None)
    monkeypatch.setattr("mlflow.cli.is_tracking_uri_set", lambda: True)


@pytest.mark.parametrize("how", ["another experiment", "after deletion", "no logger"])
def test_collecting_an_old_run_leaves_the_folder_that_another_carries_on(how):
    old = train(tiny(), quiet=True)
    if how == "after deletion":
        open_store().delete_run(old.run_id)
    changes = {
        "another experiment": {"run.experiment": "b"},
        "no logger": {"trainer.logger": False},
    }
    resume(FOLDER, **changes.get(how, {}))
    delete_and_collect("mlruns", *[old.run_id] * (how != "after deletion"))
    assert saved_step(FOLDER / "last.ckpt") == 384


def test_collecting_in_a_copy_of_the_store_touches_only_the_copy():
    run = train(tiny(), quiet=True)
    copy = shutil.copytree("mlruns", "back up #1 at 100%")
    delete_and_collect(copy, run.run_id)
    assert (FOLDER / "last.ckpt").is_file()
    assert not Path(copy, *FOLDER.parts[1:]).exists()


def test_a_folder_from_elsewhere_brings_its_best_policy_and_its_curves(tmp_path, monkeypatch):
    train(tiny(), quiet=True)
    volume = shutil.copytree(FOLDER, tmp_path / "volume")
    ruinous = {"model.optimizer.lr": 5}
    at_home = resume(FOLDER, **ruinous)
    best_step = saved_step(at_home.best_checkpoint)
    monkeypatch.chdir(shutil.copytree("mlruns", "other/mlruns", ignore=lambda *_: ["CartPole-v1"]))
    monkeypatch.chdir("..")
    moved = resume(volume, **ruinous)
    assert (moved.best_score, saved_step(moved.best_checkpoint)) == (at_home.best_score, best_step)
    assert steps(moved.run_id) == ALL_STEPS
    assert saved_step(volume / "last.ckpt") == 256


@pytest.mark.parametrize("place", ["mlruns/CartPole-v1/copy", "outside"])
def test_a_copied_folder_is_a_run_of_its_own(place):
    first = train(tiny(), quiet=True)
    tried = resume(shutil.copytree(FOLDER, place), 320, **{"model.optimizer.lr": 0.05})
    again, kept = resume(tried.folder), resume(FOLDER)
    assert kept.run_id == first.run_id != tried.run_id == again.run_id
    assert steps(kept.run_id) == steps(tried.run_id) == ALL_STEPS


def test_a_renamed_folder_is_the_same_run():
    first = train(tiny(), quiet=True)
    renamed = FOLDER.rename(FOLDER.with_name("renamed"))
    assert resume(renamed).run_id == first.run_id
    assert "last.ckpt" in [each.path for each in open_store().list_artifacts(first.run_id)]


def test_a_resume_in_another_store_does_not_split_the_run(monkeypatch):
    team = sqlite_uri(Path(shutil.copy("mlruns/mlflow.db", "team.db")))
    with monkeypatch.context() as online:
        online.setenv("MLFLOW_TRACKING_URI", team)
        train(tiny(), quiet=True)
    resume(FOLDER, 320)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", team)
    resume(FOLDER)
    [run] = stored_runs()
    assert steps(run.info.run_id) == ALL_STEPS
