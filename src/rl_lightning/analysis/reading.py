"""Training runs, read from MLflow."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

FINAL_RETURN = "final/mean_return"
EVALUATION_RETURN = "eval/mean_return"
TRAINING_RETURN = "rollout/episode_return"
ELAPSED = "time/elapsed"

SWEEP_TAG = "sweep.name"
STAGE_TAG = "sweep.stage"
PRUNED_TAG = "sweep.pruned"
FRESH_SEEDS = "best"
"""The stage in which a sweep trains its best config again."""


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a comparison needs of one training run."""

    id: str
    name: str
    experiment: str
    status: str
    """MLflow's: FINISHED, FAILED, KILLED or RUNNING."""
    params: dict[str, str]
    tags: dict[str, str]
    curves: dict[str, Curve]
    """The history of each return metric that the run logged, and of its elapsed time."""

    @property
    def seed(self) -> str | None:
        return self.params.get("seed")

    @property
    def final_metric(self) -> str | None:
        """The most recent measure of return, and of equally recent ones the most exact."""
        logged = [m for m in (FINAL_RETURN, EVALUATION_RETURN, TRAINING_RETURN) if m in self.curves]
        return max(logged, key=lambda metric: self.curves[metric].steps[-1], default=None)

    @property
    def final_return(self) -> float:
        metric = self.final_metric
        return float(self.curves[metric].values[-1]) if metric else np.nan

    @property
    def steps(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    def seconds_at(self, steps: np.ndarray | int) -> np.ndarray:
        """Training time at these env steps."""
        if ELAPSED not in self.curves:
            return np.full(np.shape(steps), np.nan)
        elapsed = self.curves[ELAPSED]
        return np.asarray(np.interp(steps, np.r_[0, elapsed.steps], np.r_[0, elapsed.values]))


def search_all(
    client: "MlflowClient", experiment_ids: list[str], where: str = ""
) -> Iterator["entities.Run"]:
    """Every page of a search, oldest run first."""
    token = None
    while experiment_ids:
        page = client.search_runs(
            experiment_ids, where, order_by=["attributes.start_time ASC"], page_token=token
        )
        yield from page
        token = page.token
        if not token:
            return


def _read_curve(client: "MlflowClient", run_id: str, metric: str) -> Curve:
    history = sorted(client.get_metric_history(run_id, metric), key=lambda point: point.timestamp)
    # A resumed run logs the steps since its checkpoint again, and the later value counts.
    latest = {point.step: point.value for point in history}
    steps = sorted(latest)
    return Curve(np.array(steps), np.array([latest[step] for step in steps]))


def _read_run(client: "MlflowClient", run: "entities.Run", experiment: str) -> Run:
    metrics = run.data.metrics.keys() & {FINAL_RETURN, EVALUATION_RETURN, TRAINING_RETURN, ELAPSED}
    # MLflow's parameters cannot change, so a setting that changed on resume is a tag.
    tags = run.data.tags
    changed = {k.removeprefix("changed."): v for k, v in tags.items() if k.startswith("changed.")}
    return Run(
        id=run.info.run_id,
        name=run.info.run_name,
        experiment=experiment,
        status=run.info.status,
        params=run.data.params | changed,
        tags=tags,
        curves={metric: _read_curve(client, run.info.run_id, metric) for metric in metrics},
    )


def _names_of(run: "entities.Run") -> set[str]:
    tags = run.data.tags
    names = {
        run.info.run_name,
        run.info.run_id,
        tags.get(SWEEP_TAG),
        tags.get("mlflow.parentRunId"),
    }
    if tags.get(STAGE_TAG) == FRESH_SEEDS:
        names.add(f"{tags.get(SWEEP_TAG)}-{FRESH_SEEDS}")
    return {name for name in names if name}


def _refuse_unknown(kind: str, asked: Sequence[str], known: set[str]) -> None:
    for name in asked:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(f"there is no {kind} named {name!r}{hint}")


def find_runs(
    client: "MlflowClient", names: Sequence[str] = (), *, envs: Sequence[str] = ()
) -> list[Run]:
    """Read training runs, oldest first.

    Args:
        client: The store.
        names: Names or ids of runs or sweeps, or SWEEP-best for a sweep's runs on fresh seeds.
            Without any, every run is read.
        envs: Keep only runs on these environments.
    """
    # Names are matched here rather than in an MLflow filter, which has no way to escape a quote.
    experiments = {e.experiment_id: e.name for e in client.search_experiments()}
    runs = [run for run in search_all(client, list(experiments)) if "env.id" in run.data.params]
    if not runs:
        raise InputError("there are no training runs in the store; start one with fit or sweep")
    if envs:
        _refuse_unknown("environment", envs, {experiments[run.info.experiment_id] for run in runs})
        runs = [run for run in runs if experiments[run.info.experiment_id] in envs]
    if names:
        _refuse_unknown("run or sweep", names, set().union(*map(_names_of, runs)))
        runs = [run for run in runs if _names_of(run).intersection(names)]
    progress = tqdm(runs, "Reading runs", unit="run", delay=2, leave=False)
    return [_read_run(client, run, experiments[run.info.experiment_id]) for run in progress]
