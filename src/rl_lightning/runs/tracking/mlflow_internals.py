"""Every use of a part of MLflow that is not public. Each has a test, and can be done without."""

import contextlib
import importlib
import importlib.metadata
import json
import logging
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FOLDER_TAG = "run_folder"
"""Names the folder that a run owns, as mlruns/ENV/NAME."""
TRAINING_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without them the UI guesses what kind of experiment it shows."""
RUNS_PAGE = "/#/experiments/{}/runs?workflowType=machine_learning&viewStateShareKey=rl-lightning"
VIEW_TAG = "mlflow.sharedViewState.rl-lightning"
"""Of an experiment: what that page shows."""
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


def view_of(tags: Sequence[str], metrics: Sequence[str]) -> str:
    """Return a value of `VIEW_TAG`, as the UI's default order folds a sweep's runs away."""
    columns = [*(f"tags.`{x}`" for x in tags), *(f"metrics.`{x}`" for x in metrics)]
    return json.dumps({"selectedColumns": columns, "orderByKey": "attributes.created"})


def silence_database_retries() -> None:
    """Keep MLflow from printing a traceback for each try, of errors that we report in one line."""
    logging.getLogger(DATABASE_LOGGER).setLevel(logging.CRITICAL)


def import_database_store() -> None:
    """Load what a client would load when it first opens a database."""
    with contextlib.suppress(ImportError):
        importlib.import_module(DATABASE_STORE_MODULE)


# The folder that holds the database, wherever it is now, as the start of a URI.
_HERE = """(
    SELECT 'file://' || replace(replace(replace(replace(replace(
        substr(file, 1, length(file) - length('mlflow.db')),
        '%', '%25'), ' ', '%20'), '#', '%23'), '?', '%3F'), '\\', '/')
    FROM pragma_database_list WHERE name = 'main'
)"""
_FOLDER = f"""(
    SELECT substr(value, length('mlruns/') + 1) FROM tags
    WHERE tags.run_uuid = runs.run_uuid AND key = '{FOLDER_TAG}'
        AND value GLOB 'mlruns/*/*' AND value NOT GLOB '*/..*'
)"""
_RELINK = f"UPDATE runs SET artifact_uri = {_HERE} || {_FOLDER} WHERE {_FOLDER} IS NOT NULL"
# `mlflow gc` deletes what a deleted run points at, so it has to point into this copy of mlruns/.
_RELINK_ON_DELETION = f"""
    CREATE TRIGGER IF NOT EXISTS rl_lightning_relink AFTER UPDATE OF lifecycle_stage ON runs
    BEGIN {_RELINK} AND run_uuid = NEW.run_uuid; END"""
# Of the runs that name one folder, all but the one that trained last.
_FORMER_OWNERS = f"""
    SELECT run_uuid FROM (
        SELECT run_uuid, row_number() OVER (
            PARTITION BY value ORDER BY max(start_time, coalesce(end_time, 0)) DESC
        ) AS place FROM runs JOIN tags USING (run_uuid) WHERE key = '{FOLDER_TAG}'
    ) WHERE place > 1"""


def _release(connection: sqlite3.Connection, runs: str, values: Sequence[object] = ()) -> None:
    """Take their folder from the runs that a query selects."""
    for (run_id,) in connection.execute(runs, values).fetchall():
        elsewhere = f"artifact_uri = {_HERE} || '.artifacts/' || run_uuid"
        connection.execute(f"UPDATE runs SET {elsewhere} WHERE run_uuid = ?", [run_id])
        connection.execute("DELETE FROM tags WHERE run_uuid = ? AND key = ?", [run_id, FOLDER_TAG])


def link_folders(database: Path, taken: Path | None = None, by: str | None = None) -> bool:
    """Make each run's folder its artifact folder, wherever mlruns/ has been moved or copied.

    A folder that is `taken` leaves every run but the one it is taken `by`. Returns whether that
    one has it: MLflow has no call for this, and without it artifacts must be copied into the store.
    """
    others = "SELECT run_uuid FROM tags WHERE key = ? AND value = ? AND run_uuid IS NOT ?"
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            connection.execute(_RELINK_ON_DELETION)
            if taken is not None:
                _release(connection, others, [FOLDER_TAG, taken.as_posix(), by])
            _release(connection, _FORMER_OWNERS)
            connection.execute(f"{_RELINK} AND artifact_uri != {_HERE} || {_FOLDER}")
            for table in ("experiments", "logged_models"):
                _relocate(connection, table, database.parent.resolve())
            return bool(
                connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [by]).fetchall()
            )
    except sqlite3.Error:
        return False


def _relocate(connection: sqlite3.Connection, table: str, root: Path) -> None:
    """Point the locations that are in some mlruns/ at this one."""
    places = connection.execute(f"SELECT DISTINCT artifact_location FROM {table}").fetchall()
    for (place,) in places:
        _, is_ours, inner = place.rpartition(f"/{root.name}/")
        if is_ours and place.startswith("file:") and not place.startswith(f"{root.as_uri()}/"):
            update = f"UPDATE {table} SET artifact_location = ? WHERE artifact_location = ?"
            connection.execute(update, [f"{root.as_uri()}/{inner}", place])


def ui_app_is_installed() -> bool:
    """Return whether `mlflow server --app-name` can find `create_ui_app`."""
    return UI_APP in importlib.metadata.entry_points(group="mlflow.app").names


def create_ui_app() -> Any:
    """Return MLflow's server, with a UI that opens on model training instead of its GenAI pages."""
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
