"""What a comparison needs of a training run, and reading that from MLflow."""

import dataclasses
import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import InputError
from rl_lightning.runs.tracking.experiments import (
    IS_TRAINING_RUN,
    like_pattern,
    name_asked_for,
    search_experiments,
    search_runs,
    start_time,
)
from rl_lightning.runs.tracking.tags import (
    BASELINE_PREFIX,
    CHANGED_PREFIX,
    ENVIRONMENT_TAG,
    PARENT_TAG,
    valid_name,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

MEAN_RETURN, SUCCESS_RATE = "mean_return", "success_rate"
ELAPSED = "time/elapsed"
HELD_OUT_LOSS = "loss/held_out"
MINUS_HELD_OUT_LOSS = "minus_held_out_loss"
"""Ranks offline runs that have no environment. Like every metric here, higher is better."""

SWEEP_TAG = "sweep.name"
STAGE_TAG = "sweep.stage"
PRUNED_TAG = "sweep.pruned"
SHORT_NAME_TAG = "sweep.run"
"""The name of a sweep's run without its settings, which its folder has too."""
PRUNED_MARK, BEST_MARK = "pruned: ", "best: "
"""Before a run's name in MLflow, where the UI always shows them."""
FRESH_SEEDS = "best"
"""The stage in which a sweep trains its best config again."""

_IN_TRAINING = {MEAN_RETURN: "episode_return", "mean_length": "episode_length"}
# Each curve costs a request, and these are seldom what runs are ranked by.
_READ_ON_REQUEST = (
    "mean_action_change",
    "std_return",
    "worst_tenth",
    "mean_length",
    "episode_length",
    "episodes",
    "capped_episodes",
)


def unmarked(name: str) -> str:
    """Return a run's name without the mark that a sweep may have put before it."""
    return name.removeprefix(PRUNED_MARK).removeprefix(BEST_MARK)


class CurveNames(NamedTuple):
    """Where one metric is logged, from its most exact measure to its least."""

    final: str
    evaluation: str
    training: str


def curve_names(metric: str) -> CurveNames:
    """Return the names that a metric is logged under: final, in evaluation and in training."""
    if metric == MINUS_HELD_OUT_LOSS:
        return CurveNames(f"final/{metric}", f"eval/{metric}", f"-{HELD_OUT_LOSS}")
    names = f"final/{metric}", f"eval/{metric}", f"rollout/{_IN_TRAINING.get(metric, metric)}"
    return CurveNames(*map(valid_name, names))


def metric_title(metric: str) -> str:
    """Return a metric's name in words."""
    return {MEAN_RETURN: "return", SUCCESS_RATE: "success rate"}.get(metric, metric)


class Curve(NamedTuple):
    """A metric's values, and the env steps at which they were logged."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Run:
    """One training run, as `find_runs` reads it from MLflow."""

    id: str
    name: str
    experiment: str
    status: str
    """MLflow's: FINISHED, FAILED, KILLED or RUNNING."""
    params: dict[str, str]
    tags: dict[str, str]
    curves: dict[str, Curve]
    """The history of each metric of its episodes, and of its elapsed time."""
    baselines: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """By name and then by metric, what each baseline of its verdict scored."""

    @property
    def seed(self) -> str | None:
        """Its `seed_everything`, as MLflow stores it."""
        return self.params.get("seed")

    @property
    def environment(self) -> str:
        """The name of its environment."""
        if name := self.tags.get(ENVIRONMENT_TAG):
            return name
        env_id = self.params.get("env.id", "None")
        # The first release wrote no tag, and named every experiment after its environment.
        return name_asked_for(self.experiment) if env_id == "None" else env_id.rpartition(":")[2]

    @property
    def metric(self) -> str:
        """The metric that the run ranked its own policies by."""
        return self.params.get("evaluation.metric", MEAN_RETURN)

    def last_measure(self, metric: str) -> str | None:
        """Return the curve that measured `metric` last, or in a tie the most exact."""
        logged = [name for name in curve_names(metric) if name in self.curves]
        return max(logged, key=lambda name: self.curves[name].steps[-1], default=None)

    def final(self, metric: str) -> float:
        """Return the last value of a metric such as `success_rate`; NaN if the run has none."""
        name = self.last_measure(metric)
        return float(self.curves[name].values[-1]) if name else np.nan

    @property
    def final_return(self) -> float:
        """Its last mean return, by the most exact measure that it has."""
        return self.final(MEAN_RETURN)

    @property
    def steps(self) -> int:
        """The env step of its last report."""
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    def seconds_at(self, steps: np.ndarray | int) -> np.ndarray:
        """Return its training time at these env steps."""
        if ELAPSED not in self.curves:
            return np.full(np.shape(steps), np.nan)
        elapsed = self.curves[ELAPSED]
        return np.asarray(np.interp(steps, np.r_[0, elapsed.steps], np.r_[0, elapsed.values]))


def _read_curve(client: "MlflowClient", run_id: str, metric: str) -> Curve:
    history = sorted(client.get_metric_history(run_id, metric), key=lambda point: point.timestamp)
    # A resumed run logs the steps since its checkpoint again, and the later value counts.
    latest = {point.step: point.value for point in history}
    steps = sorted(latest)
    return Curve(np.array(steps), np.array([latest[step] for step in steps]))


def _with_curves(
    client: "MlflowClient", run: Run, logged: Collection[str], metrics: Sequence[str]
) -> Run:
    wanted = {ELAPSED, *(name for metric in (run.metric, *metrics) for name in curve_names(metric))}
    for name in logged:
        source, _, metric = name.partition("/")
        if source in ("final", "eval", "rollout") and metric not in _READ_ON_REQUEST:
            wanted.add(name)
    names = wanted.intersection(logged)
    curves = {name: _read_curve(client, run.id, name) for name in names}
    if HELD_OUT_LOSS in logged:
        steps, losses = _read_curve(client, run.id, HELD_OUT_LOSS)
        curves[curve_names(MINUS_HELD_OUT_LOSS).training] = Curve(steps, -losses)
    return replace(run, curves=curves)


def _without_curves(run: "entities.Run", experiment: str) -> Run:
    tags = run.data.tags
    changed = {
        name.removeprefix(CHANGED_PREFIX): value
        for name, value in tags.items()
        if name.startswith(CHANGED_PREFIX)
    }
    baselines: dict[str, dict[str, float]] = {}
    for key, value in sorted(run.data.metrics.items()):
        if key.startswith(BASELINE_PREFIX):
            player, _, metric = key.removeprefix(BASELINE_PREFIX).partition("/")
            baselines.setdefault(player, {})[metric] = value
    return Run(
        id=run.info.run_id,
        name=unmarked(run.info.run_name) if SWEEP_TAG in tags else run.info.run_name,
        experiment=experiment,
        status=run.info.status,
        params=run.data.params | changed,
        tags=tags,
        curves={},
        baselines=baselines,
    )


def _names_of(run: Run) -> set[str]:
    names = {run.name, run.id, *map(run.tags.get, (SHORT_NAME_TAG, SWEEP_TAG, PARENT_TAG))}
    if run.tags.get(STAGE_TAG) == FRESH_SEEDS:
        names.add(f"{run.tags.get(SWEEP_TAG)}-{FRESH_SEEDS}")
    return {name for name in names if name}


def _filters(names: Sequence[str], envs: Sequence[str]) -> list[str]:
    """Return filters that together pass the runs asked for, as MLflow's filters have no OR."""
    matches = []
    for name in names:
        sweeps = {name, name.removesuffix(f"-{FRESH_SEEDS}")}
        matches += [("attributes.run_name", mark + name) for mark in ("", PRUNED_MARK, BEST_MARK)]
        matches += [(f"tags.`{SHORT_NAME_TAG}`", name)]
        matches += [(f"tags.`{SWEEP_TAG}`", sweep) for sweep in sweeps]
        if len(name) == 32:
            matches += [("attributes.run_id", name), (f"tags.`{PARENT_TAG}`", name)]
    clauses = [f"{field} LIKE '{like_pattern(text)}'" for field, text in matches]
    if not names:
        fields = (f"tags.{ENVIRONMENT_TAG}", "params.`env.id`", "params.`env.factory`")
        clauses += [f"{field} LIKE '%{like_pattern(env)}'" for env in envs for field in fields]
    return [f"{IS_TRAINING_RUN} AND {clause}" for clause in clauses] or [IS_TRAINING_RUN]


def _refuse_unknown(kind: str, asked: Sequence[str], known: set[str]) -> None:
    for name in asked:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(f"there is no {kind} named {name!r}{hint}")


def _select(runs: list[Run], names: Sequence[str], envs: Sequence[str]) -> list[Run]:
    if not runs:
        raise InputError("there are no training runs in the store; start one with fit or sweep")
    _refuse_unknown("environment", envs, {run.environment for run in runs})
    runs = [run for run in runs if run.environment in envs or not envs]
    _refuse_unknown("run or sweep", names, set().union(*map(_names_of, runs)))
    return [run for run in runs if _names_of(run).intersection(names) or not names]


def _experiments(client: "MlflowClient", names: Sequence[str]) -> dict[str, str]:
    """Names by id. Asked for, an experiment comes with those that took its place."""
    found = {
        each.experiment_id: each.name
        for name in names
        for each in search_experiments(client, f"name LIKE '{like_pattern(name)}%'")
        if name in (each.name, name_asked_for(each.name))
    }
    if not names or set(names) - {*found.values(), *map(name_asked_for, found.values())}:
        found = {each.experiment_id: each.name for each in search_experiments(client)}
        _refuse_unknown(
            "experiment", names, {*found.values(), *map(name_asked_for, found.values())}
        )
    return found


def find_runs(
    client: "MlflowClient",
    names: Sequence[str] = (),
    *,
    envs: Sequence[str] = (),
    experiments: Sequence[str] = (),
    metrics: Sequence[str] = (),
) -> list[Run]:
    """Read training runs, oldest first.

    Args:
        client: The store.
        names: Names or ids of runs or sweeps, or SWEEP-best for a sweep's runs on fresh seeds.
            Without any, every run is read.
        envs: Keep only runs on these environments.
        experiments: Look only in these MLflow experiments.
        metrics: More to read, such as `mean_length`. Returns, success rates and the metrics of
            `env.info_metrics` are always read.
    """
    experiment_names = _experiments(client, experiments)
    stored: dict[str, entities.Run] = {}

    def search(filters: list[str]) -> list[Run]:
        for where in filters:
            found = search_runs(client, where, list(experiment_names))
            stored.update((run.info.run_id, run) for run in found)
        ordered = sorted(stored.values(), key=start_time)
        return [_without_curves(run, experiment_names[run.info.experiment_id]) for run in ordered]

    try:
        runs = _select(search(_filters(names, envs)), names, envs)
    except InputError:  # the nearest name is among the runs that were filtered out
        runs = _select(search([IS_TRAINING_RUN]), names, envs)
    progress = tqdm(runs, "Reading runs", unit="run", delay=2, leave=False, disable=None)
    return [_with_curves(client, run, stored[run.id].data.metrics, metrics) for run in progress]
