"""The MLflow store: mlruns/mlflow.db, or wherever MLFLOW_TRACKING_URI points.

MLflow is imported only when a store is opened, as that takes seconds.
"""

import contextlib
import logging
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

import filelock

from rl_lightning.core.atomic import write_failure, write_file
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.secrets import redacted
from rl_lightning.core.startup import importing
from rl_lightning.runs.folder import ROOT
from rl_lightning.runs.tracking.mlflow_internals import link_folders, silence_database_retries
from rl_lightning.runs.tracking.outages import PatientClient, outage_seconds

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = ROOT / "mlflow.db"
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"

_SECONDS_TO_ANSWER = 3
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries block for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    TIMEOUT_VARIABLE: "30",
}


def configure_mlflow() -> None:
    """Call before importing or starting MLflow: no telemetry, no chatter, short waits."""
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)


_LOGIN = re.compile(r"(https?://)([^/:@]*):(.*)@([^@]*)", re.DOTALL)
_LOGIN_VARIABLES = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
_own_login: dict[str, str | None] = {}
"""What those variables held before a login from the address replaced it."""


def chosen_uri() -> str | None:
    """Return the user's own store, if they chose one.

    MLflow quotes a server's address in its errors, so a login in it moves to MLflow's variables.
    """
    uri = os.environ.get("MLFLOW_TRACKING_URI") or None
    if not (login := _LOGIN.fullmatch(uri or "")):
        _restore_login()
        return uri
    scheme, user, password, place = login.groups()
    if re.match(r"\d+/", password):  # it may as well be a port and a path
        raise InputError("MLFLOW_TRACKING_URI is ambiguous; write / as %2F in a password, @ as %40")
    for name, value in zip(_LOGIN_VARIABLES, (user, password), strict=True):
        _own_login.setdefault(name, os.environ.get(name))
        os.environ[name] = unquote(value)
    return scheme + place


def _restore_login() -> None:
    """Put the user's own login back, as one server's must not go to the next."""
    while _own_login:
        name, value = _own_login.popitem()
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def is_server(uri: str | None) -> bool:
    """Return whether it is no database, but MLflow's server, Databricks or another service."""
    return uri is not None and not re.match(r"sqlite|postgresql|mysql|mssql", uri)


def store_name() -> str:
    """Return the store as messages name it, without any password."""
    return re.sub(r"//.*@", "//", chosen_uri() or str(DATABASE))


def sqlite_uri(database: Path) -> str:
    """Return the URI of a SQLite file."""
    from sqlalchemy.engine import URL

    # Quoted, or a ? or % in the path would open another file.
    return URL.create("sqlite", database=str(database.resolve())).render_as_string()


def server_answers() -> bool:
    """Return False, within seconds, if the chosen store is a server that is down or frozen."""
    uri = chosen_uri()
    if _stand_ins or uri is None or not uri.startswith(("http://", "https://")):
        return True
    import requests

    try:
        status = requests.get(f"{uri.rstrip('/')}/health", timeout=_SECONDS_TO_ANSWER).status_code
    except requests.exceptions.SSLError:
        return True  # it is up, and MLflow has its own settings for certificates
    except ValueError:
        raise InputError(f"MLFLOW_TRACKING_URI is not a valid address: {store_name()}") from None
    except requests.RequestException:
        return False
    return status < 500


def check_server() -> None:
    """Refuse to go on if the chosen server does not answer."""
    if not server_answers():
        raise RunError(
            f"the MLflow server at {store_name()} does not answer; "
            f"start it, or unset MLFLOW_TRACKING_URI to use {DATABASE}"
        )


def cause_of(error: BaseException) -> str:
    """Return the root of a chain of errors in one line. MLflow's own messages can run to pages."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r"//\S*@", "//", redacted(text))[:200]


def _advice(error: BaseException) -> str:
    if getattr(error, "error_code", None) == "UNAUTHENTICATED" or "error code 401" in str(error):
        return "; set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or the right token"
    if getattr(error, "error_code", None) == "PERMISSION_DENIED" or "error code 403" in str(error):
        return "; if the experiment is someone else's, set run.experiment to one of your own"
    if (chosen_uri() or "").startswith("databricks") and "experiment name" in str(error).lower():
        return "; set run.experiment to a workspace path such as /Users/YOU/NAME"
    return ""


@contextlib.contextmanager
def store_errors(*, os_errors: bool = True) -> Iterator[None]:
    """Turn a failure of the store into a short error. Leave out `os_errors` around an env."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        if isinstance(error, OSError | sqlite3.Error) and not os_errors:
            raise
        cause = cause_of(error) + _advice(error)
        raise RunError(f"cannot use the MLflow store {store_name()}: {cause}") from error


_stand_ins: list[Any] = []


def use_instead(client: object) -> None:
    """Make `open_store` give this client, in a process whose store is another machine's."""
    _stand_ins[:] = [client]
    configure_mlflow()


def open_store(*, create: bool = False) -> "MlflowClient":
    """Return a client for the store. Without `create`, a folder that has no store is an error."""
    if _stand_ins:
        return _stand_ins[0]
    uri = chosen_uri()
    if uri is None and not create and not DATABASE.exists():
        raise InputError(f"there are no runs here: {DATABASE} does not exist; start one with fit")
    if uri is not None and not re.match(r"(?!file:)[\w+-]+://|databricks|arn:", uri):
        raise InputError(
            f"MLFLOW_TRACKING_URI should be a server (http://HOST:PORT) or a database "
            f"(sqlite:///FILE), not {store_name()}; unset it to use {DATABASE}"
        )
    if is_server(uri) and outage_seconds():
        return cast("MlflowClient", PatientClient(connect(uri)))
    check_server()
    return connect(uri)


def connect(uri: str | None) -> "MlflowClient":
    """Return a client for `uri`, or for the local store, which is created if it is missing."""
    configure_mlflow()
    with importing("mlflow"):
        from mlflow import MlflowClient

        silence_database_retries()
        logging.getLogger("urllib3.connectionpool").setLevel(logging.CRITICAL)
        with store_errors():
            if uri is None and not DATABASE.exists():
                _create_database()
            client = MlflowClient(uri or sqlite_uri(DATABASE))
    if uri is None:
        link_folders(DATABASE)
    return client


def _create_database() -> None:
    """Build the database elsewhere and copy it into place, so that no one opens half a store."""
    from mlflow import MlflowClient

    prefix = f".{DATABASE.name}.new-"
    try:
        ROOT.mkdir(exist_ok=True)
        with filelock.FileLock(ROOT / f".{DATABASE.name}.lock"):
            if DATABASE.exists():
                return
            for leftover in ROOT.glob(f"{prefix}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory("", prefix, ROOT, ignore_cleanup_errors=True) as new:
                built = Path(new, DATABASE.name)
                MlflowClient(sqlite_uri(built)).search_experiments()
                write_file(DATABASE, built.read_bytes())  # a copy, as the client keeps it open
    except OSError as error:
        raise write_failure(DATABASE, error) from error
