"""The MLflow store: mlruns/mlflow.db, or wherever MLFLOW_TRACKING_URI points.

MLflow is imported only when a store is opened, as that takes seconds.
"""

import contextlib
import itertools
import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from rl_lightning.core.atomic import write_failure
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.startup import importing
from rl_lightning.runs.folder import ROOT, folder_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = ROOT / "mlflow.db"
FOLDER_TAG = "run_folder"
NON_DEFAULT_TAG = "non_default"
"""Lists the model's settings that differ from their defaults, with spaces between them."""

_SECONDS_TO_ANSWER = 3
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries block for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def configure_mlflow() -> None:
    """Call before importing or starting MLflow: no telemetry, no chatter, short waits."""
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)


def chosen_uri() -> str | None:
    """The user's own store, if they chose one."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def is_server(uri: str | None) -> bool:
    return uri is not None and uri.startswith(("http://", "https://"))


def store_name() -> str:
    """The store as messages name it, without any password."""
    return re.sub(r"//[^/]*@", "//", chosen_uri() or str(DATABASE))


def sqlite_uri(database: Path) -> str:
    from sqlalchemy import URL

    # Quoted, or a ? or % in the path would open another file.
    return URL.create("sqlite", database=str(database.resolve())).render_as_string()


def check_server() -> None:
    """Fail within seconds if the chosen store is a server that is down."""
    uri = chosen_uri()
    if uri is None or not is_server(uri):
        return
    import requests

    try:
        status = requests.get(f"{uri.rstrip('/')}/health", timeout=_SECONDS_TO_ANSWER).status_code
    except requests.exceptions.SSLError:
        return  # it is up, and MLflow has its own settings for certificates
    except ValueError:
        raise InputError(f"MLFLOW_TRACKING_URI is not a valid address: {store_name()}") from None
    except requests.RequestException:
        status = None
    if status is None or status >= 500:
        raise RunError(
            f"the MLflow server at {store_name()} does not answer; "
            f"start it, or unset MLFLOW_TRACKING_URI to use {DATABASE}"
        )


def cause_of(error: BaseException) -> str:
    """The root of a chain of errors in one line. MLflow's own messages can run to pages."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r"//[^/\s]*@", "//", text)[:200]


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    """Turn a failure of the store into a short error."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        raise RunError(f"cannot use the MLflow store {store_name()}: {cause_of(error)}") from error


def open_store(*, create: bool = False) -> "MlflowClient":
    """A client for the store. Without `create`, a folder that has no store is an error."""
    uri = chosen_uri()
    if uri is None and not create and not DATABASE.exists():
        raise InputError(f"there are no runs here: {DATABASE} does not exist; start one with fit")
    if uri is not None and not re.match(r"(?!file:)[\w+-]+://|databricks|arn:", uri):
        raise InputError(
            f"MLFLOW_TRACKING_URI should be a server (http://HOST:PORT) or a database "
            f"(sqlite:///FILE), not {store_name()}; unset it to use {DATABASE}"
        )
    check_server()
    configure_mlflow()
    with importing("mlflow"):
        from mlflow import MlflowClient

        # These print a traceback for each failed try, of errors that we report in one line.
        for chatty in ("mlflow.store.db.utils", "urllib3.connectionpool"):
            logging.getLogger(chatty).setLevel(logging.CRITICAL)
        with store_errors():
            if uri is None and not DATABASE.exists():
                _create_database()
            return MlflowClient(uri or sqlite_uri(DATABASE))


def _create_database() -> None:
    """One process builds it under another name, so that no one ever opens half a store."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    partial = ROOT / ".mlflow.db.partial"
    try:
        ROOT.mkdir(exist_ok=True)
        with filelock.FileLock(ROOT / ".mlflow.db.lock"):
            if DATABASE.exists():
                return
            for leftover in ROOT.glob(f"{partial.name}*"):
                leftover.unlink()
            SqlAlchemyStore(sqlite_uri(partial), ROOT.resolve().as_uri()).engine.dispose()
            partial.replace(DATABASE)
    except OSError as error:
        raise write_failure(DATABASE, error) from error


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Find or create an experiment. A deleted one keeps its name, so the next is `NAME (2)`."""
    from mlflow.exceptions import MlflowException

    location = None if is_server(chosen_uri()) else (ROOT / folder_name(name)).resolve().as_uri()
    kind = {"mlflow.experimentKind": "custom_model_development"}  # or the UI would guess
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    while True:
        candidate = next(names)
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            try:
                return client.create_experiment(candidate, location, kind)
            except MlflowException:  # another run may have got there first
                if (experiment := client.get_experiment_by_name(candidate)) is None:
                    raise
        if experiment.lifecycle_stage == "active":
            return experiment.experiment_id


def link_artifacts(run_id: str | None = None) -> None:
    """In the local store, make the folder of a run, or of every run, its artifact folder.

    The UI then shows the config and checkpoints without second copies, also after mlruns/ has
    moved. MLflow has no call that sets this.
    """
    with contextlib.closing(sqlite3.connect(DATABASE, timeout=60)) as database, database:
        query = "SELECT run_uuid, value FROM tags WHERE key = ? AND run_uuid = IFNULL(?, run_uuid)"
        folders = database.execute(query, (FOLDER_TAG, run_id)).fetchall()
        database.executemany(
            "UPDATE runs SET artifact_uri = ?1 WHERE run_uuid = ?2 AND artifact_uri != ?1",
            [
                (Path(folder).resolve().as_uri(), run)
                for run, folder in folders
                if Path(folder).resolve().parent.parent == ROOT.resolve()
            ],
        )
