"""Built graphs on disk, shared by all of a user's runs."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version
from pathlib import Path

import filelock
import torch
from torch import Tensor, fx
from tqdm import tqdm

from rl_lightning.core.atomic import write_file
from rl_lightning.core.distributed import notify
from rl_lightning.engine.graphs import builder, compiler_internals, rewrites
from rl_lightning.engine.graphs.compiler_internals import Run, load_package
from rl_lightning.engine.graphs.tracing import NotTraceableError
from rl_lightning.functional import tanh

_SCRATCH = "building-rl-lightning-"


def cache_folder() -> Path:
    """Return the folder in which built graphs are kept."""
    if chosen := os.environ.get("RL_LIGHTNING_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
        / "rl_lightning"
    )


def why_no_compiler() -> str | None:
    """Return a message if there is no C++ compiler, and else None."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if shutil.which(compiler := os.environ.get("CXX", usual)) is None:
        return f"there is no C++ compiler, {compiler}"
    return None


def why_cannot_build() -> str | None:
    """Return why graphs cannot be built on this machine, or None if they can."""
    if reason := why_no_compiler():
        return reason
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except (OSError, RuntimeError):  # the second, if there is no home folder
        return "the cache folder is not writable; RL_LIGHTNING_CACHE_DIR moves it"
    return None


def _machine() -> list[object]:
    """Return what a build depends on: the libraries, and every instruction set of this CPU."""
    features = platform.processor()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        features = next((x for x in lines if x.startswith(("flags", "Features"))), features)
    libraries = torch.__version__, torch.version.git_version, version("rl-lightning")
    modules = compiler_internals, builder, rewrites, tanh
    recipe = [Path(str(each.__file__)).read_text("utf-8") for each in modules]
    capability = torch.backends.cpu.get_cpu_capability()
    return [
        *libraries,
        *recipe,
        sys.platform,
        platform.libc_ver(),
        features,
        capability,
    ]


def _checksum_file(path: Path) -> Path:
    """Return where a build's checksum lies. A zip's own checksums leave out its directory."""
    return path.with_suffix(".sha256")


def _is_whole(path: Path) -> bool:
    try:
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        return _checksum_file(path).read_bytes() == checksum.encode()
    except OSError:
        return False


def _scratch_parent() -> Path:
    """Torch writes paths into its compiler's command line unquoted, so they must need no quotes."""
    places = [cache_folder(), Path(tempfile.gettempdir()), Path("/tmp")]
    return next((x for x in places if shlex.quote(str(x)) == str(x) and x.is_dir()), places[0])


class BuildCache:
    """Builds graphs and keeps them on disk.

    One run builds a graph while others wait for it, and a package appears whole or not at all.
    """

    def __init__(self) -> None:
        self._loaded: dict[str, Run] = {}
        self._process: subprocess.Popen[str] | None = None
        self._resources = contextlib.ExitStack()
        self._scratch = Path()

    def get(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Run:
        """Return the built version of a graph, and build it first if the cache has none."""
        described = [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in inputs]
        job = {"code": graph.code, "inputs": described, "threads": torch.get_num_threads()}
        key = hashlib.sha256(json.dumps([job, _machine()]).encode()).hexdigest()[:32]
        if key not in self._loaded:
            path = cache_folder() / f"{key}.pt2"
            if not _is_whole(path):
                self._build(job, path)
            self._loaded[key] = load_package(path)
        return self._loaded[key]

    def _build(self, job: dict[str, object], path: Path) -> None:
        began = time.monotonic()
        notify(
            f"Building a graph of the update, kept for later runs in {path.parent}", logging.INFO
        )
        with filelock.FileLock(path.with_suffix(".lock")):
            if _is_whole(path):
                return
            process = self._process or self._start()
            partial = self._scratch / path.name
            assert process.stdin is not None
            assert process.stdout is not None
            print(json.dumps(job | {"path": str(partial)}), file=process.stdin, flush=True)
            with ThreadPoolExecutor(1) as pool, self._timer() as timer:
                answer = pool.submit(process.stdout.readline)
                try:
                    while not wait([answer], 0.5).done:
                        timer.update(0)
                except BaseException:
                    self.close()
                    raise
            if answer.result() != "\n":
                raise NotTraceableError(f"its build failed: {answer.result().strip() or 'killed'}")
            built = partial.read_bytes()
            write_file(path, built)
            write_file(_checksum_file(path), hashlib.sha256(built).hexdigest())
        notify(f"Built in {time.monotonic() - began:.0f} s.", logging.INFO)

    def _timer(self) -> tqdm:
        is_quiet = not logging.getLogger("rl_lightning").isEnabledFor(logging.INFO)
        return tqdm(
            bar_format="Building: {elapsed}", leave=False, miniters=0, disable=is_quiet or None
        )

    def _start(self) -> subprocess.Popen[str]:
        _sweep_scratch()
        scratch = tempfile.TemporaryDirectory(
            prefix=_SCRATCH, dir=_scratch_parent(), ignore_cleanup_errors=True
        )
        self._scratch = Path(self._resources.enter_context(scratch))
        places = {name: str(self._scratch) for name in ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR")}
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        # In a session of its own, as a signal to the job asks it to finish its epoch.
        self._process = subprocess.Popen(
            [sys.executable, "-m", builder.__name__],
            env=os.environ | places | {"PYTHONPATH": path},
            cwd=self._scratch,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        self._resources.enter_context(self._process)
        self._resources.callback(_kill, self._process)
        return self._process

    def close(self) -> None:
        """End the building process. Another starts if one is needed."""
        self._process = None
        self._resources.close()


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError, AttributeError):
        os.killpg(process.pid, signal.SIGKILL)  # with its compilers
    process.kill()


def _sweep_scratch() -> None:
    """Remove what killed runs left more than a day ago."""
    for folder in _scratch_parent().glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > 24 * 3600:
                shutil.rmtree(folder)
