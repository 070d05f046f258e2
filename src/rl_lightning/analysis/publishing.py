"""Putting results where MLflow's UI shows them."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rl_lightning.analysis.comparison import Comparison
from rl_lightning.analysis.plots import plot_comparison
from rl_lightning.analysis.reports import as_csv, as_markdown
from rl_lightning.core.atomic import replacing
from rl_lightning.runs.folder import RunFolder
from rl_lightning.runs.tracking.store import FOLDER_TAG, chosen_uri, experiment_id, link_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

CURVES = "curves.png"


def attach_folder(client: "MlflowClient", run_id: str, folder: Path, names: Iterable[str]) -> None:
    """Make files in mlruns/ENV/NAME a run's artifacts. Only another store needs copies."""
    client.set_tag(run_id, FOLDER_TAG, folder.as_posix())
    if chosen_uri() is None:
        link_artifacts(run_id)
    else:
        for name in names:
            client.log_artifact(run_id, str(folder / name))


def log_comparison(client: "MlflowClient", comparison: Comparison) -> Path:
    """Log curves and tables as a run beside the compared ones. Returns the folder with them."""
    folder = RunFolder.create(comparison.environment, "compare")
    texts = {"report.md": as_markdown([comparison]), "report.csv": as_csv([comparison])}
    try:
        for name, text in texts.items():
            with replacing(folder.path / name) as file:
                file.write(text.encode())
        with replacing(folder.path / CURVES) as file:
            plot_comparison(comparison).savefig(file, format="png")
    finally:
        folder.release(used=True)
    experiment = experiment_id(client, comparison.environment)
    tags = {"mlflow.note.content": "The curves and tables are under Artifacts."}
    run_id = client.create_run(experiment, tags=tags, run_name=folder.path.name).info.run_id
    attach_folder(client, run_id, folder.path, [*texts, CURVES])
    client.set_terminated(run_id)
    return folder.path
