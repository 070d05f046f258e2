"""A run's folder, mlruns/ENV/NAME, which one process holds at a time."""

import contextlib
import re
import shutil
import traceback
from pathlib import Path
from typing import Self

import filelock

from rl_lightning.core.atomic import write_failure, write_file
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import numbered
from rl_lightning.core.secrets import redacted

ROOT = Path("mlruns")
CONFIG, LAST, BEST, METRICS = "config.yaml", "last.ckpt", "best.ckpt", "metrics.jsonl"
RESPONSES = "responses.png"
TRACEBACK = "traceback.txt"


def folder_name(name: str) -> str:
    """Return `name` as one harmless path component."""
    return re.sub(r"[^\w.-]+", "-", name)[:60].strip(".-") or "run"


def is_cut_short(name: str) -> bool:
    """Return whether a name is so long that its folder's name lacks its end."""
    return folder_name(f"{name}x") == folder_name(name)


def save_traceback(error: BaseException, folder: Path) -> None:
    """Save an error's traceback in a run's folder, without secrets, if the disk allows."""
    with contextlib.suppress(RunError):
        write_file(folder / TRACEBACK, redacted("".join(traceback.format_exception(error))))


def run_folder_of(checkpoint: Path) -> Path | None:
    """Return the run folder under this working folder that directly holds `checkpoint`, if any."""
    folder = checkpoint.resolve().parent
    is_ours = folder.parent.parent == ROOT.resolve() and any(
        (folder / name).is_file() for name in (CONFIG, LAST)
    )
    return ROOT / folder.parent.name / folder.name if is_ours else None


def last_checkpoints() -> list[Path]:
    """Return the last.ckpt of every run, newest first."""
    return sorted(ROOT.glob(f"*/*/{LAST}"), key=lambda path: path.stat().st_mtime, reverse=True)


class RunFolder:
    """Holds a folder until `release`, or until this process ends in any way."""

    def __init__(self, path: Path, *, is_new: bool = False) -> None:
        self.path, self.is_new = path, is_new
        # Beside the folder, since MLflow lists all that is inside it as the run's artifacts.
        self._lock = filelock.FileLock(path.resolve().with_name(f".{path.resolve().name}.lock"))
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is still training the run in {path}") from None
        except OSError as error:
            raise write_failure(path, error) from error
        with contextlib.suppress(OSError):
            (path / ".lock").unlink()  # where the first release had it

    @classmethod
    def create(cls, env: str, name: str) -> Self:
        """Create a folder, called NAME-2, NAME-3 and so on where NAME is taken."""
        first = ROOT / folder_name(env) / folder_name(name)
        try:
            first.parent.mkdir(parents=True, exist_ok=True)
            path = next(filter(_claim, map(first.with_name, numbered(first.name))))
        except OSError as error:
            raise write_failure(first, error) from error
        return cls(path, is_new=True)

    def release(self, *, used: bool) -> None:
        """Let go of the folder, and remove a new one that was never `used`."""
        self._lock.release()
        if self.is_new and not used:
            shutil.rmtree(self.path, ignore_errors=True)
            with contextlib.suppress(OSError):
                Path(self._lock.lock_file).unlink()


def _claim(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True
