"""The `ui` command: MLflow's own UI on this folder's store."""

import argparse
import os
import socket
import subprocess
import sys
import time

import requests

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.runs.folder import ROOT
from rl_lightning.runs.tracking.experiments import last_active_run
from rl_lightning.runs.tracking.mlflow_internals import (
    RUNS_PAGE,
    SERVER_CHATTER,
    UI_APP,
    VIEW_TAG,
    ui_app_is_installed,
    view_of,
)
from rl_lightning.runs.tracking.store import (
    DATABASE,
    chosen_uri,
    configure_mlflow,
    connect,
    is_server,
    sqlite_uri,
    store_errors,
    store_name,
)
from rl_lightning.runs.tracking.tags import VERDICT_TAG

_USUAL_PORTS = range(5000, 5020)
_MODE_HINT = (
    'If an experiment shows no runs, switch from "GenAI" to "Model training" at the top left.'
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning ui", description=f"Serve MLflow's UI on {DATABASE} until Ctrl-C."
    )
    parser.add_argument("--port", type=int, help="by default the first free one from 5000")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; the UI has no login, so keep the default, 127.0.0.1, "
        "except for 0.0.0.0 inside a container",
    )
    return parser


def _free_port(host: str, wanted: int | None) -> int:
    if wanted is not None and not 0 < wanted < 2**16:
        raise InputError(f"--port should be from 1 to 65535, not {wanted}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in [wanted] if wanted else _USUAL_PORTS:
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
        else:
            return port
    raise InputError(f"cannot listen on {host}, port {port}: {cause}; change --port or --host")


def _database_uri() -> str | None:
    """Return the user's own database, or None for the local store."""
    uri = chosen_uri()
    if uri is not None and not is_server(uri):
        return uri
    if not DATABASE.exists():
        hint = f"the server has its own UI at {store_name()}" if uri else "start one with fit"
        raise InputError(f"there are no runs here: {DATABASE} does not exist; {hint}")
    return None


def _prepare_store(uri: str | None) -> str:
    """Returns the page to open first: the runs of the experiment that was last active."""
    client = connect(uri)
    with store_errors():
        run = last_active_run(client)
    if run is None:
        return ""
    metric = run.data.params.get("evaluation.metric", "mean_return")
    try:
        with store_errors():
            view = view_of([VERDICT_TAG], [f"eval/{metric}"])
            client.set_experiment_tag(run.info.experiment_id, VIEW_TAG, view)
    except RunError:  # the store may be one that this user can only read
        return ""
    return RUNS_PAGE.format(run.info.experiment_id)


def _answers(address: str) -> bool:
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        try:
            session.get(f"{address}/health", timeout=30)
        except requests.RequestException:
            return False
    return True


def main(argv: list[str]) -> int:
    """Serve MLflow's UI until Ctrl-C."""
    options = _parser().parse_args(argv)
    configure_mlflow()
    uri, port = _database_uri(), _free_port(options.host, options.port)
    has_app = ui_app_is_installed()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--no-serve-artifacts",
        "--workers=1",
        f"--default-artifact-root={ROOT.resolve().as_uri()}",
        f"--host={options.host}",
        f"--port={port}",
        "--uvicorn-opts=--log-level warning",
        *([f"--app-name={UI_APP}"] if has_app else []),
    ]
    settings = {
        # Not an argument, where others could read a password.
        "MLFLOW_BACKEND_STORE_URI": uri or sqlite_uri(DATABASE),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several more processes, for LLM scorers
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
        "PYTHONWARNINGS": "ignore",
    }
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print("Starting MLflow...", flush=True)
    with subprocess.Popen(
        command,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            page = _prepare_store(uri)
            while server.poll() is None and not _answers(address):
                time.sleep(0.2)
            if server.poll() is None:
                lines = [f"MLflow is at {address}{page}", *([_MODE_HINT] if not has_app else [])]
                print(*lines, "Ctrl-C stops it.", sep="\n", flush=True)
            for line in server.stdout or ():
                if not any(chatter in line for chatter in SERVER_CHATTER):
                    print(line, end="", file=sys.stderr)
        finally:
            server.terminate()
            server.wait()
    raise RunError(f"MLflow's server ended with exit code {server.returncode}")
