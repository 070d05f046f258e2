"""Installs the contenders, runs each in a process of its own on one core, and prints tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from benchmarks.workloads import Workload

ROOT = Path(__file__).resolve().parent.parent
TITLES = {
    "ours": "rl_lightning",
    "sb3": "Stable-Baselines3",
    "rejax": "rejax",
    "sbx": "SBX",
    "rltools": "RLtools",
}
REQUIREMENTS = {
    "sbx": ["sbx-rl==0.28.0", "torch==2.13.0"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "flax==0.12.8", "distrax==0.1.9"],
}


def python_for(name: str) -> str:
    """The contender's interpreter. A peer that ours lacks goes into .venv-NAME at first use."""
    if name not in REQUIREMENTS:
        return sys.executable
    venv = ROOT / f".venv-{name}"
    python, stamp = str(venv / "bin" / "python"), venv / "installed"
    wanted = " ".join(REQUIREMENTS[name])
    if not stamp.exists() or stamp.read_text() != wanted:
        progress(f"installing {TITLES[name]} into {venv.name}")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]]
        subprocess.run(install, cwd=ROOT, check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return python


def pin_to_one_core() -> None:
    """Confine this process, and so all that it starts, to one core and one thread."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"


def share_checkout() -> None:
    """Let the processes that this one starts import the benchmarks and the tests' envs."""
    os.environ["PYTHONPATH"] = str(ROOT)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A working folder for the contenders, whose mlruns/ takes all that they log."""
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


class Contender:
    """A running `contenders/serve.py`, idle between jobs."""

    def __init__(self, name: str, folder: Path, **variables: str) -> None:
        command = [python_for(name), "-m", "benchmarks.contenders.serve", name]
        self.name, self.log = name, folder / f"{name}.log"
        self.launched_at = time.time()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)} | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def run(self, job: str, workload: Workload, seed: int = 0) -> dict[str, Any]:
        print(json.dumps([job, asdict(workload), seed]), file=self.process.stdin, flush=True)
        result = self.process.stdout.readline()
        if not result:
            sys.exit(f"{TITLES[self.name]} failed:\n{self.log.read_text()}")
        return json.loads(result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.communicate()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def chosen_studies(names: Sequence[str], description: str | None) -> tuple[Sequence[str], range]:
    """The studies and the seeds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("studies", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--seeds", type=positive, default=5, help="how many")
    parser.add_argument("--first_seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.studies if name not in names]:
        parser.error(f"no study {unknown[0]}; choose from {', '.join(names)}")
    first = arguments.first_seed
    return arguments.studies or names, range(first, first + arguments.seeds)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as it comes, so that an interrupted benchmark keeps what it measured."""
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()


def train(config: dict[str, Any], **options: Any) -> Any:
    """A run that Ctrl-C has cut short ends the benchmark, and is not scored."""
    import rl_lightning  # the peers' processes do without it

    outcome = rl_lightning.train(config, quiet=True, **options)
    if outcome.stopped_by:
        sys.exit(128 + outcome.stopped_by)
    return outcome


def kept(name: str, measure: Callable[[], Any]) -> Any:
    """Measure it only if the working folder does not hold its result."""
    if not (path := Path(f"{name}.json")).exists():
        began = time.perf_counter()
        path.write_text(json.dumps({"score": measure(), "seconds": time.perf_counter() - began}))
        progress(f"{name}: {path.read_text()}")
    return json.loads(path.read_text())["score"]
