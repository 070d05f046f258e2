"""A run's files as its artifacts. The local store shows them in place, and others get copies."""

import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from rl_lightning.runs.folder import ROOT, folder_name
from rl_lightning.runs.tracking.experiments import name_asked_for, search_experiments, search_runs
from rl_lightning.runs.tracking.mlflow_internals import set_artifact_folders
from rl_lightning.runs.tracking.store import DATABASE, TIMEOUT_VARIABLE, chosen_uri
from rl_lightning.runs.tracking.tags import FOLDER_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

_UPLOAD_SECONDS, _UPLOAD_BYTES_PER_SECOND = 600, 10**6


def upload_file(client: "MlflowClient", run_id: str, path: Path) -> None:
    """Log an artifact. A server may be silent for minutes while it stores a large one."""
    usual = os.environ.get(TIMEOUT_VARIABLE, "30")  # no call takes a timeout of its own
    seconds = _UPLOAD_SECONDS + path.stat().st_size // _UPLOAD_BYTES_PER_SECOND
    os.environ[TIMEOUT_VARIABLE] = str(max(int(usual), seconds))
    try:
        client.log_artifact(run_id, str(path))
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual


def _is_run_folder(folder: Path) -> bool:
    """`mlflow gc` deletes a run's artifact folder, so no other folder may become one."""
    return folder.resolve().parent.parent == ROOT.resolve()


def link_folder(run_id: str, folder: Path) -> bool:
    """Make `folder` the run's artifact folder. If that cannot be, its files need uploading."""
    is_possible = chosen_uri() is None and _is_run_folder(folder)
    return is_possible and set_artifact_folders(DATABASE, {run_id: folder}, {})


def relink_folders(client: "MlflowClient") -> None:
    """Point the local store at where its folders are now, as mlruns/ may have been moved."""
    experiments, here = search_experiments(client), ROOT.resolve().as_uri()
    ids = [each.experiment_id for each in experiments]
    moved_runs = {
        run.info.run_id: folder
        for run in search_runs(client, f"tags.{FOLDER_TAG} LIKE '{ROOT.name}/%'", ids)
        if _is_run_folder(folder := Path(run.data.tags[FOLDER_TAG]))
        and run.info.artifact_uri != folder.resolve().as_uri()
    }
    folders = [(each, ROOT / folder_name(name_asked_for(each.name))) for each in experiments]
    moved_experiments = {
        each.experiment_id: folder
        for each, folder in folders
        if Path(unquote(each.artifact_location)).parts[-2:] == folder.parts
        and not each.artifact_location.startswith(f"{here}/")
    }
    if moved_runs or moved_experiments:
        set_artifact_folders(DATABASE, moved_runs, moved_experiments)
