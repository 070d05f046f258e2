"""Runs on the nodes of a Ray cluster, which need no store, no credentials and no shared disk.

A node trains in a scratch folder. Its calls to MLflow are made here on its behalf, and its files
are copied into the run's folder here after each save, so any other node can carry the run on.
"""

import contextlib
import logging
import math
import os
import queue
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rl_lightning.analysis.publishing import attach_folder
from rl_lightning.core.atomic import write_file
from rl_lightning.core.errors import InputError, RunError, import_extra
from rl_lightning.core.signals import handling
from rl_lightning.core.validation import flatten
from rl_lightning.runs.folder import BEST, LAST, ROOT, folder_name
from rl_lightning.runs.tracking import store
from rl_lightning.runs.tracking.experiments import experiment_id
from rl_lightning.sweep.executor import Ask, Executor, Job, Lost, Stopped, outcome_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SECONDS_TO_ANSWER = 3
_NOT_SHIPPED = [f"/{ROOT}", ".git", ".venv*", "venv", "__pycache__"]
_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")

Files = dict[str, bytes | None]
"""By a path under the working folder, its content, or None for a folder whose name is taken."""


def _write(files: Files) -> None:
    for name, content in files.items():
        if content is None:
            Path(name).mkdir(parents=True, exist_ok=True)
        else:
            write_file(Path(name), content)


class _RelayedClient:
    """Stands in for `MlflowClient` on a node."""

    def __init__(self, send: Callable[[str, object], Any]) -> None:
        self._send, self.run_id = send, None

    def __getattr__(self, method: str) -> Callable[..., object]:
        def call(*args: Any, **kwargs: object) -> object:
            result = self._send("mlflow", (method, args, kwargs))
            if isinstance(result, Exception):
                raise result
            if method in ("create_run", "update_run"):
                self.run_id = args[0] if result is None else result.info.run_id
            return result

        return call

    def log_artifact(self, run_id: str, path: str, *args: object) -> None:
        if not Path(path).resolve().is_relative_to(ROOT.resolve()):
            raise RunError(f"on a cluster, only files in the run's folder are kept, unlike {path}")


class _Node:
    """A Ray actor that runs one task. Its caller takes each message in exchange for a reply."""

    def __init__(self, task: str, arguments: Sequence[object], files: Files, release: str) -> None:
        self._messages = queue.Queue[Any]()
        self._replies = queue.Queue[Any]()
        self._lock, self._client = threading.Lock(), _RelayedClient(self._send)
        threading.Thread(
            target=self._work, args=(task, arguments, files, release), daemon=True
        ).start()

    def exchange(self, *reply: object) -> tuple[str, Any]:
        for each in reply:
            self._replies.put(each)
        return self._messages.get()

    def _send(self, kind: str, content: object) -> Any:
        with self._lock:
            self._messages.put((kind, content))
            return self._replies.get()

    def _work(self, task: str, arguments: Sequence[object], files: Files, release: str) -> None:
        def ask(message: object) -> object:
            self._mirror(is_over=False)
            return self._send("ask", message)

        outcome = "raise", RunError("it ended without a result")
        try:
            if (own := version("rl-lightning")) != release:
                raise RunError(f"it has rl_lightning {own}, and the sweep {release}")
            with _scratch_folder():
                _write(files)
                self._sent = _stamps()
                store.use_instead(self._client)
                outcome = outcome_of(task, arguments[0], ask, *arguments[1:])
                self._mirror(is_over=True)
        except BaseException as error:
            outcome = "raise", RunError(f"the node {socket.gethostname()} failed: {error}")
        self._send(*outcome)

    def _mirror(self, *, is_over: bool) -> None:
        stamps = _stamps()
        changed = [path for path, stamp in stamps.items() if self._sent.get(path) != stamp]
        if changed and (is_over or any(path.name in (LAST, BEST) for path in changed)):
            changed.sort(key=lambda path: path.name == LAST)  # a resume needs the others too
            files = {path.as_posix(): path.read_bytes() for path in changed}
            self._send("files", (self._client.run_id, files))
            self._sent = stamps


def _stamps() -> dict[Path, tuple[int, int]]:
    files = (path for path in ROOT.glob("*/*/**/[!.]*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


@contextlib.contextmanager
def _scratch_folder() -> Iterator[None]:
    """Work in a folder of links to Ray's copy of the working folder, which a node's runs share."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for entry in Path.cwd().iterdir():
            Path(folder, entry.name).symlink_to(entry)
        with contextlib.chdir(folder):
            yield


def _files_for(job: Job) -> Files:
    """Return the runs' files that a config names, and the folder of any run that it resumes."""
    name = folder_name(job.config["run"]["name"])
    files: Files = {path.as_posix(): None for path in ROOT.glob(f"*/{name}*") if path.is_dir()}
    named = [Path(x) for x in flatten(job.config).values() if isinstance(x, str | Path)]
    if resumed := job.config.get("ckpt_path"):
        named += Path(resumed).parent.iterdir()
    own = (path for path in named if path.parts[:1] == ROOT.parts and path.is_file())
    return files | {path.as_posix(): path.read_bytes() for path in own}


def _reach(address: str) -> str:
    """Connect to the cluster, and return this machine's IP as it sees it.

    Ray would try a dead address for minutes.
    """
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.port is None:
            raise ValueError
        with socket.create_connection((url.hostname, url.port), _SECONDS_TO_ANSWER) as connection:
            return str(connection.getsockname()[0])
    except ValueError:
        raise InputError(
            f"a cluster's address is HOST:PORT or ray://HOST:PORT, not {address}"
        ) from None
    except OSError as error:
        raise RunError(f"the Ray cluster at {address} does not answer: {error}") from None


class Cluster(Executor):
    """Runs each task on a node of a Ray cluster."""

    def __init__(
        self, address: str, cpus: float, gpus: float, arguments: Sequence[object] = ()
    ) -> None:
        """Each run asks for so many CPUs and GPUs, and each task is also given `arguments`."""
        super().__init__()
        self._needs, self._arguments = {"CPU": cpus, "GPU": gpus}, arguments
        own_ip = _reach(address)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        self._ray = ray = import_extra("ray", "ray")
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        shipped = {"working_dir": ".", "excludes": _NOT_SHIPPED, "env_vars": variables}
        # Ray would otherwise take the IP of the default route, which the nodes may not reach.
        local = {} if "://" in address else {"_node_ip_address": own_ip}
        try:
            # Ray installs a handler of its own, which would end the command with exit code 15.
            ours: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            with handling([signal.SIGTERM], ours):
                ray.init(
                    address,
                    runtime_env=shipped,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    **local,
                )
        except Exception as error:
            ray.shutdown()
            raise RunError(
                f"cannot use the Ray cluster at {address}: {store.cause_of(error)}"
            ) from None
        self.capacity = sum(
            self._runs_on(node["Resources"]) for node in ray.nodes() if node["Alive"]
        )
        if not self.capacity:  # an autoscaler starts a node only once something asks for one
            self.capacity = 1
            logging.getLogger("rl_lightning").warning(
                f"No node at {address} has {cpus:g} CPUs and {gpus:g} GPUs for a run, so this "
                "waits for the cluster to grow."
            )

    def _runs_on(self, resources: Mapping[str, float]) -> int:
        return min(int(resources.get(kind, 0) / need) for kind, need in self._needs.items() if need)

    def threads(self, workers: int) -> int:
        return math.ceil(self._needs["CPU"])

    def run(self, task: str, argument: Job, answer: Ask = lambda message: None) -> Any:
        ray, client = self._ray, store.open_store()
        remote = ray.remote(num_cpus=self._needs["CPU"], num_gpus=self._needs["GPU"])(_Node)
        node = remote.remote(
            task, [argument, *self._arguments], _files_for(argument), version("rl-lightning")
        )
        handlers = {
            "ask": answer,
            "mlflow": lambda x: _call(client, *x),
            "files": lambda x: _keep(client, *x),
        }
        try:
            kind, content = self._await(node.exchange.remote())
            while kind in handlers:
                kind, content = self._await(node.exchange.remote(handlers[kind](content)))
        except ray.exceptions.RayActorError as error:
            raise Lost(
                f"its node or its process was lost: {str(error).strip().splitlines()[-1]:.200}"
            ) from None
        except ray.exceptions.RayError as error:
            raise RunError(f"Ray could not run it: {store.cause_of(error)}") from None
        finally:
            ray.kill(node)
        if kind == "raise":
            raise content
        return content

    def _await(self, answer: object) -> Any:
        """Wait for a node's answer, or a stop, which loses the steps since the last save."""
        while not self.stopping.is_set():
            if self._ray.wait([answer], timeout=0.5)[0]:
                return self._ray.get(answer)
        raise Stopped

    def close(self) -> None:
        """Disconnect from the cluster."""
        self._ray.shutdown()


def _call(
    client: "MlflowClient", method: str, args: Sequence[Any], kwargs: Mapping[str, object]
) -> object:
    try:
        if method == "create_experiment":  # its artifacts belong here, and not on the node
            return experiment_id(client, args[0])
        return getattr(client, method)(*args, **kwargs)
    except Exception as error:
        return error


def _keep(client: "MlflowClient", run_id: str | None, files: Files) -> None:
    paths = [*map(Path, files)]
    if any(path.parts[0] != ROOT.name or ".." in path.parts for path in paths):
        raise RunError(f"its node sent a file for outside {ROOT}")
    _write(files)
    if run_id is not None:
        folder = Path(*paths[-1].parts[:3])
        with store.store_errors():
            attach_folder(client, run_id, folder, [str(path.relative_to(folder)) for path in paths])
