"""The MLflow tags that `fit` writes and that other commands read, and names that MLflow accepts."""

import contextlib
import getpass
import importlib.metadata
import platform
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rl_lightning.runs.tracking.mlflow_internals import FOLDER_TAG as FOLDER_TAG
from rl_lightning.runs.tracking.mlflow_internals import RUN_PAGE

MAX_TEXT = 6000
"""MLflow's limit on the value of a parameter. Its limit on a tag is higher."""

ENVIRONMENT_TAG = "env_name"
VERDICT_TAG = "verdict"
NAME_TAG = "mlflow.runName"
PARENT_TAG = "mlflow.parentRunId"
KEY_TAG = "sweep.key"
"""By which a sweep finds its run again."""
DESCRIPTION_TAG = "mlflow.note.content"
BEST_PREFIX, BASELINE_PREFIX = "verdict/best/", "verdict/baseline/"
"""As in `verdict/baseline/random/mean_return`, which the UI draws after the learning curves."""
NON_DEFAULT_TAG = "non_default"
"""Lists the model's settings that differ from their defaults, with spaces between them."""
BRANCHED_FROM_TAG = "resumed.from_run"
REPLACES_TAG = "resumed.replaces_run"
"""The id of a run that the store no longer has, and that this one carries on."""
CHANGED_PREFIX = "changed."
"""MLflow's parameters cannot change, so the present value of one that a resume changed is a tag."""
RESUMED_PREFIX = "resumed.at_step_"
RESUME_TIME_TAG = "resumed.time"
"""Of the latest resume, in milliseconds since 1970, as MLflow's own times are."""
_PACKAGES = ("rl-lightning", "torch", "lightning", "gymnasium", "numpy", "numba", "mlflow")


class ResumeChange(NamedTuple):
    """A setting that a resume changed."""

    step: int
    key: str
    old: str
    new: str


def timestamp() -> int:
    """Return the time as MLflow counts it, in milliseconds since 1970."""
    return time.time_ns() // 10**6


def valid_name(name: str) -> str:
    """Return a name that MLflow accepts. One that it refuses would hold up its whole batch."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") and part[:2] != ".." else "_" for part in parts)


def own_tags(tags: Mapping[str, object]) -> dict[str, object]:
    """Return the tags without a sweep's, which earlier releases wrote into its runs' configs."""
    of_a_sweep = ("sweep.", PARENT_TAG, NAME_TAG) if KEY_TAG in tags else ()
    return {key: value for key, value in tags.items() if not key.startswith(of_a_sweep)}


def fine_tuning_tags(checkpoint: Path, step: int, run_id: str | None) -> dict[str, object]:
    """Return the tags that say where a new run's weights come from."""
    tags: dict[str, object] = {"init_from.checkpoint": checkpoint, "init_from.step": step}
    if run_id and run_id.isalnum():
        tags["init_from.run_id"] = run_id
        link = f"[run {run_id}]({RUN_PAGE.format(run_id)})"
        tags[DESCRIPTION_TAG] = f"Starts from the weights of {link} at step {step:,}."
    return tags


def describe_resume(checkpoint: Path, changes: Mapping[str, tuple[object, object]]) -> str:
    """Return the value of a tag `resumed.at_step_N`."""
    listed = (f"{key}: {old!s:.500} -> {new!s:.500}" for key, (old, new) in changes.items())
    return "; ".join([f"from {checkpoint}", *listed])


def resume_changes(tags: Mapping[str, str]) -> list[ResumeChange]:
    """Return what a run's resumes changed, in order."""

    def found() -> Iterator[ResumeChange]:
        for name, text in tags.items():
            if (step := name.removeprefix(RESUMED_PREFIX)) != name and step.isdecimal():
                for part in text.split("; ")[1:]:
                    key, _, values = part.partition(": ")
                    old, is_change, new = values.partition(" -> ")
                    if is_change:
                        yield ResumeChange(int(step), key, old, new)

    return sorted(found())


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=5).stdout.decode()


def provenance() -> dict[str, str]:
    """Return tags for the package versions, the user, and any commit of the working folder."""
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
