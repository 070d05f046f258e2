"""Which MLflow experiment a run goes to, searches for runs, and where their artifacts lie."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.output import numbered
from rl_lightning.core.secrets import redacted
from rl_lightning.runs.folder import ROOT, folder_name
from rl_lightning.runs.tracking.mlflow_internals import (
    TRAINING_EXPERIMENT_TAGS,
    link_folders,
)
from rl_lightning.runs.tracking.store import DATABASE, TIMEOUT_VARIABLE, chosen_uri, is_server
from rl_lightning.runs.tracking.tags import DESCRIPTION_TAG, MAX_TEXT, RESUME_TIME_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

IS_TRAINING_RUN = "params.`env.id` LIKE '%'"
"""A filter that leaves out comparisons, the parent runs of sweeps and other people's work."""

_EXPERIMENTS_IN_A_SEARCH = 100  # servers limit the length of that list
_UPLOAD_SECONDS, _UPLOAD_BYTES_PER_SECOND = 600, 10**6
_OUR_PART = "<!-- rl-lightning writes what follows -->"


def chosen_experiment(client: "MlflowClient", setting: str | None = None) -> str | None:
    """Return the name that the user chose, by `run.experiment` or by MLflow's variables."""
    from mlflow.exceptions import MlflowException

    if name := setting or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        return name
    if not (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return None
    try:
        return str(client.get_experiment(number).name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        raise InputError(f"MLFLOW_EXPERIMENT_ID: there is no experiment {number!r}") from None


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Find or create an experiment. A deleted one keeps its name, so the next is `NAME (2)`."""
    from mlflow.exceptions import MlflowException

    location = None if is_server(chosen_uri()) else (ROOT / folder_name(name)).resolve().as_uri()
    names = numbered(name, "{} ({})")
    while True:
        candidate = next(names)
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            try:
                return client.create_experiment(candidate, location, TRAINING_EXPERIMENT_TAGS)
            except MlflowException:  # another run may have got there first
                if (experiment := client.get_experiment_by_name(candidate)) is None:
                    raise
        if experiment.lifecycle_stage == "active":
            return experiment.experiment_id


def name_asked_for(experiment: str) -> str:
    """Return an experiment's name without the number that `experiment_id` may have added."""
    return re.sub(r" \(\d+\)$", "", experiment)


def like_pattern(text: str) -> str:
    """Return a LIKE pattern that matches `text` and little else, as none can escape a quote."""
    return re.sub(r"[^A-Za-z0-9./-]", "_", text)


def active_run(client: "MlflowClient", run_id: str) -> "Run | None":
    """Return a run, or None if the store never had it, or if it was deleted."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        # A server with logins tells only an admin that a run does not exist.
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None


def _pages(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return


def search_experiments(client: "MlflowClient", where: str = "") -> list["Experiment"]:
    """Return every active experiment that passes an MLflow filter."""
    return list(_pages(client.search_experiments, filter_string=where))


def _in_parts(client: "MlflowClient", experiment_ids: Sequence[str] | None) -> Iterator[list[str]]:
    if experiment_ids is None:
        experiment_ids = [each.experiment_id for each in search_experiments(client)]
    for first in range(0, len(experiment_ids), _EXPERIMENTS_IN_A_SEARCH):
        yield list(experiment_ids[first : first + _EXPERIMENTS_IN_A_SEARCH])


def start_time(run: "Run") -> int:
    """Return when a run began, in milliseconds since 1970."""
    return int(run.info.start_time or 0)


def search_runs(
    client: "MlflowClient", where: str, experiment_ids: Sequence[str] | None = None
) -> list["Run"]:
    """Return the active runs that pass a filter, oldest first, by default in any experiment."""
    runs: list[Run] = []
    for ids in _in_parts(client, experiment_ids):
        # Oldest first, so that a run that starts meanwhile does not shift the pages.
        runs += _pages(client.search_runs, ids, where, order_by=["attributes.start_time ASC"])
    return sorted(runs, key=start_time)


def last_active_run(client: "MlflowClient") -> "Run | None":
    """Return the training run that was last started, resumed or ended."""

    def last_active(run: "Run") -> int:
        resumed = run.data.tags.get(RESUME_TIME_TAG, "")
        resumed_at = int(resumed) if resumed.isdecimal() else 0
        return max(start_time(run), run.info.end_time or 0, resumed_at)

    pages = (
        client.search_runs(ids, IS_TRAINING_RUN, max_results=1, order_by=[f"{time} DESC"])
        for ids in _in_parts(client, None)
        for time in ("attributes.start_time", "attributes.end_time", f"tags.`{RESUME_TIME_TAG}`")
    )
    return max(itertools.chain.from_iterable(pages), key=last_active, default=None)


def upload_file(client: "MlflowClient", run_id: str, path: Path) -> None:
    """Log an artifact. A server may be silent for minutes while it stores a large one."""
    usual = os.environ.get(TIMEOUT_VARIABLE, "30")  # no call takes a timeout of its own
    seconds = _UPLOAD_SECONDS + path.stat().st_size // _UPLOAD_BYTES_PER_SECOND
    os.environ[TIMEOUT_VARIABLE] = str(max(int(usual), seconds))
    try:
        client.log_artifact(run_id, str(path))
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual


def _is_run_folder(folder: Path) -> bool:
    """Return whether it is a run's own folder.

    `mlflow gc` deletes a run's artifact folder, so no other folder may become one.
    """
    return folder.resolve().parent.parent == ROOT.resolve()


def link_folder(run_id: str | None, folder: Path) -> bool:
    """Make `folder` the artifact folder of this run and of no other in the local store.

    If that cannot be, its files need uploading.
    """
    is_possible = DATABASE.exists() and _is_run_folder(folder)
    return is_possible and link_folders(DATABASE, folder, run_id)


def describe_run(client: "MlflowClient", run_id: str, text: str) -> None:
    """Replace our part of a run's description. What a person wrote before it stays."""
    before = client.get_run(run_id).data.tags.get(DESCRIPTION_TAG, "")
    theirs = before.partition(_OUR_PART)[0].rstrip()
    whole = "\n\n".join(filter(None, [theirs, text and _OUR_PART, redacted(text)]))[:MAX_TEXT]
    if whole != before:
        client.set_tag(run_id, DESCRIPTION_TAG, whole)
