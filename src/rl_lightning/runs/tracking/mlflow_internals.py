"""Every use of a part of MLflow that is not public. Each has a test, and can be done without."""

import contextlib
import importlib
import importlib.metadata
import json
import logging
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

TRAINING_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without them the UI guesses what kind of experiment it shows."""
CHARTS_PAGE = (
    "/#/experiments/{}/runs?workflowType=machine_learning&compareRunsMode=CHART"
    "&orderByKey=attributes.created"
)
"""In its default order the UI folds a sweep's runs away, curves and all. This is the same order."""
RUN_PAGE = "#/runs/{}"

DATABASE_LOGGER = "mlflow.store.db.utils"
DATABASE_STORE_MODULE = "mlflow.store.tracking.sqlalchemy_store"
SERVER_CHATTER = (
    "[MLflow] Security middleware",
    "Registry store URI not provided",
    "Presigned download is not supported",  # the UI asks for one first, then downloads plainly
)

UI_APP = "rl-lightning"
UI_PREFERENCES = {
    "mlflow.workflowType": "machine_learning",
    "mlflow.assistant.fab.autoOpenedOnFirstLoad": True,  # or its panel covers the charts
}
# Once for each browser, so that the user's own choice is kept afterwards.
_SET_PREFERENCES = f"""<script>
if (!localStorage.getItem("{UI_APP}")) {{
  localStorage.setItem("{UI_APP}", "true");
  for (const [key, value] of Object.entries({json.dumps(UI_PREFERENCES)}))
    localStorage.setItem(key + "_v1", JSON.stringify(value));
}}
</script>"""


def silence_database_retries() -> None:
    """MLflow prints a traceback for each failed try, of errors that we report in one line."""
    logging.getLogger(DATABASE_LOGGER).setLevel(logging.CRITICAL)


def import_database_store() -> None:
    """Load what a client would load when it first opens a database."""
    with contextlib.suppress(ImportError):
        importlib.import_module(DATABASE_STORE_MODULE)


def set_artifact_folders(
    database: Path, runs: Mapping[str, Path], experiments: Mapping[str, Path]
) -> bool:
    """Change where runs and experiments, by id, keep their artifacts. Returns whether it could.

    MLflow has no call for this. Without it, artifacts must be copied into the store.
    """
    updates = {
        "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?": runs,
        "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?": experiments,
    }
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            for update, folders in updates.items():
                rows = [(folder.resolve().as_uri(), key) for key, folder in folders.items()]
                connection.executemany(update, rows)
    except sqlite3.Error:
        return False
    return True


def ui_app_is_installed() -> bool:
    """Whether `mlflow server --app-name` can find `create_ui_app`."""
    return UI_APP in importlib.metadata.entry_points(group="mlflow.app").names


def create_ui_app() -> Any:
    """MLflow's server, with a UI that opens on model training instead of its GenAI pages."""
    from flask import Response, request
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import app

    @flask_app.before_request
    def front_page() -> Response | None:
        index = Path(flask_app.static_folder or "", "index.html")
        if request.path != "/" or not index.is_file():
            return None
        return Response(index.read_text("utf-8").replace("<head>", f"<head>{_SET_PREFERENCES}"))

    return app
