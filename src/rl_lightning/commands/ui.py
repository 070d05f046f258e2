"""The `ui` command: MLflow's own UI on this folder's store."""

import argparse
import contextlib
import http.client
import os
import socket
import sqlite3
import subprocess
import sys
import time

from rl_lightning.errors import InputError, RunError
from rl_lightning.tracking.folder import ROOT
from rl_lightning.tracking.store import (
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


def _answers(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=1)
    try:
        connection.request("GET", "/health")
        connection.getresponse()
    except OSError:
        return False
    finally:
        connection.close()
    return True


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
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    print("Starting MLflow...", flush=True)
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _answers(host, port):
                time.sleep(0.2)
            if server.poll() is None:
                address = f"[{host}]" if ":" in host else host
                print(f"MLflow is at http://{address}:{port} (Ctrl-C stops it)", flush=True)
            server.wait()
        finally:
            server.terminate()
            server.wait()
    raise RunError(f"MLflow's server ended with exit code {server.returncode}")
