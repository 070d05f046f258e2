"""Tags that say which code made a run."""

import contextlib
import getpass
import importlib.metadata
import platform
import subprocess

_PACKAGES = ("rl-lightning", "torch", "lightning", "gymnasium", "numpy", "numba", "mlflow")


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=5).stdout.decode()


def provenance() -> dict[str, str]:
    """Package versions, the user, and the commit of the working folder if it is in a repository."""
    tags = {"mlflow.source.name": "rl-lightning fit", "version.python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            tags[f"version.{package}"] = importlib.metadata.version(package)
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        tags["mlflow.source.git.commit"] = _git("rev-parse", "HEAD").strip()
        changed = _git("status", "--porcelain", "--untracked-files=no")
        tags["mlflow.source.git.dirty"] = str(bool(changed)).lower()
    return tags
