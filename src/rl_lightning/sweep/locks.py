"""Locks on a sweep's folder. They lie beside it, or MLflow would list them as its artifacts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from rl_lightning.core.atomic import write_failure
from rl_lightning.core.errors import InputError


def folder_lock(folder: Path, purpose: str) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_name(f".{folder.name}.{purpose}.lock"))


@contextlib.contextmanager
def holding(folder: Path, *, shared: bool) -> Iterator[None]:
    """Create the folder. Unless it is `shared`, no other command may work in it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder_lock(folder, "running")
        held = contextlib.nullcontext() if shared else lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is still running the sweep in {folder}") from None
    except OSError as error:
        raise write_failure(folder, error) from error
    with held:
        yield
