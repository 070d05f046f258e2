"""The `ui` command: MLflow's own UI on this folder's store."""

import argparse
import contextlib
import os
import socket
import sqlite3
import subprocess
import sys
import time
from typing import Any

import requests

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.runs.folder import ROOT
from rl_lightning.runs.tracking.store import (
    DATABASE,
    chosen_uri,
    configure_mlflow,
    is_server,
    link_artifacts,
    sqlite_uri,
    store_errors,
    store_name,
)

_USUAL_PORTS = range(5000, 5020)
_SERVER_CHATTER = ("[MLflow] Security middleware", "Registry store URI not provided")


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


def _store_uri() -> str:
    uri = chosen_uri()
    if uri is not None and not is_server(uri):
        return uri
    if not DATABASE.exists():
        hint = f"the server has its own UI at {store_name()}" if uri else "start one with fit"
        raise InputError(f"there are no runs here: {DATABASE} does not exist; {hint}")
    with store_errors(), contextlib.suppress(sqlite3.OperationalError):  # it may be read-only
        link_artifacts()
    return sqlite_uri(DATABASE)


def _curves_page(address: str) -> str | None:
    """The charts of the newest run's experiment, or None while the server is starting.

    MLflow's front page leads to its tools for language models instead.
    """
    with requests.Session() as session:
        session.trust_env = False  # no proxy

        def search(what: str, **query: Any) -> list[Any]:
            url = f"{address}/api/2.0/mlflow/{what}/search"
            return list(session.post(url, json=query, timeout=30).json().get(what, []))

        try:
            ids = [each["experiment_id"] for each in search("experiments", max_results=1000)]
            runs = search("runs", experiment_ids=ids, max_results=1)
        except requests.JSONDecodeError:  # it is up, but does not answer to this host name
            runs = []
        except requests.RequestException:
            return None
    if not runs:
        return address
    view = "workflowType=machine_learning&compareRunsMode=CHART"
    return f"{address}/#/experiments/{runs[0]['info']['experiment_id']}/runs?{view}"


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    configure_mlflow()
    uri, port = _store_uri(), _free_port(options.host, options.port)
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts", "--workers=1"),
        f"--default-artifact-root={ROOT.resolve().as_uri()}",
        f"--host={options.host}",
        f"--port={port}",
        "--uvicorn-opts=--log-level warning",
    ]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": uri,  # not an argument, where others could read a password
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
            while server.poll() is None:
                if page := _curves_page(address):
                    print(f"MLflow is at {page}\nCtrl-C stops it.", flush=True)
                    break
                time.sleep(0.2)
            for line in server.stdout or ():
                if not line.startswith(_SERVER_CHATTER):
                    print(line, end="", file=sys.stderr)
        finally:
            server.terminate()
            server.wait()
    raise RunError(f"MLflow's server ended with exit code {server.returncode}")
