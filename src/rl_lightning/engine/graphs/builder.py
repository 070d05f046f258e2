"""The process that builds graphs, so that the compiler's memory is not the trainer's.

It reads one job a line, and answers each with a line that is empty if the build succeeded.
"""

import gc
import json
import math
import os
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from rl_lightning.engine.graphs.compiler_internals import build_package
from rl_lightning.engine.graphs.rewrites import Rewrites, blas_leaves_lanes_idle


def _build(code: str, inputs: list[Any], threads: int, path: str) -> None:
    scope: dict[str, Any] = {
        "torch": torch,
        "device": torch.device,
        "inf": math.inf,
        "nan": math.nan,
    }
    exec(code, scope)  # written by torch.fx in the process that started this one

    class Update(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            with Rewrites(replaces_blas=threads == 1 and blas_leaves_lanes_idle()):
                return scope["forward"](self, *tensors)

    examples = [torch.zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in inputs]
    build_package(Update(), examples, Path(path), threads)


def _read_jobs(jobs: SimpleQueue[str]) -> None:
    """Input ends when the trainer does, however it ends. The compilers must not outlive it."""
    for line in sys.stdin:
        jobs.put(line)
    if hasattr(os, "killpg") and os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    """Build each graph that arrives on standard input, until that ends."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    jobs: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    gc.disable()  # the compiler makes millions of objects, and this process is short-lived
    while True:
        job, answer = json.loads(jobs.get()), ""
        try:
            _build(**job)
        except Exception as error:  # the compiler has many kinds
            answer = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        print(answer, file=answers, flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
