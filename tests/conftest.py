import dataclasses
import os
import tempfile
from pathlib import Path

import gymnasium
import pytest

from rl_lightning.runs.tracking.store import open_store

# Many tests stop a run with a huge budget early. Without a cache, `auto` builds no graph for it.
os.environ["RL_LIGHTNING_CACHE_DIR"] = os.devnull
# Subprocesses inherit it, so they sign checkpoints with the same key.
_STATE = tempfile.TemporaryDirectory()
os.environ["RL_LIGHTNING_STATE_DIR"] = _STATE.name
# Before Gymnasium 1.3, the same task is Taxi-v3.
if "Taxi-v4" not in gymnasium.registry:
    gymnasium.registry["Taxi-v4"] = dataclasses.replace(gymnasium.spec("Taxi-v3"), id="Taxi-v4")


@pytest.fixture
def graph_cache(request, monkeypatch):
    """Lets graphs be built. They are kept between test runs, in pytest's own cache."""
    monkeypatch.setenv("RL_LIGHTNING_CACHE_DIR", str(request.config.cache.mkdir("graphs")))


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("store"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        open_store(create=True)
        return Path("mlruns/mlflow.db").read_bytes()


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return tmp_path


@pytest.fixture
def folder_with_store(empty_folder, empty_database):
    """Saves each test the seconds that creating a store takes."""
    Path("mlruns").mkdir()
    Path("mlruns/mlflow.db").write_bytes(empty_database)
    return empty_folder


@pytest.fixture
def as_another_user(tmp_path, monkeypatch):
    """Call it, and every checkpoint so far is someone else's."""
    return lambda: monkeypatch.setenv("RL_LIGHTNING_STATE_DIR", str(tmp_path / "another user"))
