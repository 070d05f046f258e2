"""Putting results where MLflow's UI shows them."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rl_lightning.analysis.comparison import Comparison
from rl_lightning.analysis.plots import plot_comparison
from rl_lightning.analysis.reports import as_csv, as_markdown
from rl_lightning.core.atomic import replacing, write_file
from rl_lightning.runs.folder import RunFolder
from rl_lightning.runs.tracking.experiments import (
    experiment_id,
    link_folder,
    name_asked_for,
    upload_file,
)
from rl_lightning.runs.tracking.mlflow_internals import RUN_PAGE
from rl_lightning.runs.tracking.store import cause_of, store_name
from rl_lightning.runs.tracking.tags import DESCRIPTION_TAG, FOLDER_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

CURVES, TABLES = "curves.png", "report.md"
_FILES = (TABLES, "report.csv", CURVES)


def attach_folder(client: "MlflowClient", run_id: str, folder: Path, names: Iterable[str]) -> None:
    """Make files in mlruns/ENV/NAME a run's artifacts. Only another store needs copies."""
    client.set_tag(run_id, FOLDER_TAG, folder.as_posix())
    if link_folder(run_id, folder):
        return
    try:
        for name in names:
            upload_file(client, run_id, folder / name)
    except Exception as error:  # each kind of artifact storage has its own
        log.warning("cannot upload %s to %s (%s)", folder / name, store_name(), cause_of(error))


def write_comparison(comparison: Comparison) -> Path:
    """Write curves and tables to a new folder beside those of the runs, and return it."""
    folder = RunFolder.create(comparison.environment, "compare")
    try:
        for name, as_text in zip(_FILES, (as_markdown, as_csv), strict=False):
            write_file(folder.path / name, as_text([comparison]))
        with replacing(folder.path / CURVES) as file:
            plot_comparison(comparison).savefig(file, format="png")
    finally:
        folder.release(used=True)
    return folder.path


def log_comparison(client: "MlflowClient", comparison: Comparison, folder: Path) -> str:
    """Log it in an experiment of its own. Beside the runs, it would be in each chart's legend.

    Returns where it is, in words.
    """
    beside = name_asked_for(comparison.groups[0].runs[0].experiment)
    experiment = experiment_id(client, f"{beside} comparisons")
    tags = {DESCRIPTION_TAG: "The curves and tables are under Artifacts."}
    run_id = client.create_run(experiment, tags=tags, run_name=folder.name).info.run_id
    attach_folder(client, run_id, folder, _FILES)
    client.set_terminated(run_id)
    page = RUN_PAGE.format(run_id)
    return (
        f"run {folder.name} of the experiment '{beside} comparisons', under Artifacts, at /{page}"
    )
