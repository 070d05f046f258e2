"""Optuna's search, and the rescoring of its winner, shared among any number of machines."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from rl_lightning.analysis.logged_run import FRESH_SEEDS
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.envs.episode_metrics import EXCESS
from rl_lightning.runs.tracking.store import cause_of, sqlite_uri
from rl_lightning.settings.encoding import encode_config
from rl_lightning.sweep.definition import Point, Range, digest
from rl_lightning.sweep.job import EpochReport
from rl_lightning.sweep.parent_run import folder_lock
from rl_lightning.sweep.runner import Pruner, Result, Runner, Scored
from rl_lightning.sweep.trials import INDEX, TrialQueue, Work

_STAGES = 10  # trials are compared after each tenth of their budget
_STAGES_BEFORE_PRUNING = 3


def _label(choice: object) -> str:
    """Optuna stores only scalars, and a choice may be any value."""
    try:
        return json.dumps(choice)
    except TypeError:
        return json.dumps(encode_config(choice))


def _distribution(values: Range | Sequence[Any]) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution([*map(_label, values)])
    if values.scale == "int":
        return IntDistribution(int(values.low), int(values.high))
    return FloatDistribution(values.low, values.high, log=values.scale == "log")


def _point(trial: Trial | FrozenTrial, space: Mapping[str, Any]) -> Point:
    def given(key: str, value: object) -> object:
        is_choice = not isinstance(space[key], Range)
        return next(each for each in space[key] if _label(each) == value) if is_choice else value

    return {key: given(key, value) for key, value in sorted(trial.params.items())}


def _pruner(trial: Trial) -> Pruner:
    reported = 0

    def prune(report: EpochReport) -> bool:
        nonlocal reported
        stage = int(report.progress * _STAGES)
        if report.latest_score is None or not reported < stage < _STAGES:
            return False
        for reported in range(reported + 1, stage + 1):  # noqa: B020 - an epoch may span several
            trial.report(report.latest_score, reported)
        return trial.should_prune()

    return prune


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ImportError) as error:
        raise InputError(f"cannot use the Optuna storage: {cause_of(error)}") from None
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise RunError(f"cannot use the Optuna storage: {cause_of(error)}") from None


def _open_storage(url: str) -> optuna.storages.RDBStorage:
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith("sqlite"):
        options["connect_args"] = {"timeout": 60}
    with contextlib.suppress(SQLAlchemyError):
        return optuna.storages.RDBStorage(url, options)
    time.sleep(2)  # another machine may have been creating the tables too
    return optuna.storages.RDBStorage(url, options)


class Search:
    """A hyperparameter search by Optuna, with pruning."""

    def __init__(self, runner: Runner, folder: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._runner, self._sweep = runner, runner.sweep
        self._lock = folder_lock(folder, "study")
        with self._lock, _storage_errors():
            self._storage = _open_storage(self._sweep.storage or sqlite_uri(folder / "study.db"))

    def _queue(self, name: str, space: dict[str, Any], budget: int) -> TrialQueue:
        with self._lock, _storage_errors():
            study = optuna.create_study(
                storage=self._storage,
                study_name=name,
                direction="maximize",
                load_if_exists=True,
                pruner=optuna.pruners.MedianPruner(n_warmup_steps=_STAGES_BEFORE_PRUNING),
            )
        fingerprint = self._runner.parent.fingerprint
        if study.user_attrs.get("fingerprint", fingerprint) != fingerprint:
            raise InputError(f"the study {name!r} exists with other settings; choose another name")
        study.set_user_attr("fingerprint", fingerprint)
        distributions = {key: _distribution(values) for key, values in space.items()}
        return TrialQueue(study, distributions, budget, self._lock, self._sweep.first_seed)

    def _drain(self, queue: TrialQueue, work: Work) -> list[FrozenTrial]:
        stopping, on_wait = self._runner.executor.stopping, self._runner.status.show
        with _storage_errors():
            workers = range(self._sweep.workers)
            self._runner.in_parallel(lambda _: queue.drain(work, stopping, on_wait), workers)
            return queue.ended()

    def _try(self, trial: Trial, index: int) -> float | TrialState:
        point, results = _point(trial, self._sweep.search), list[Result]()
        for seed in self._sweep.tuning_seeds:
            prune = _pruner(trial) if self._sweep.prune and not results else None
            result = self._runner.run("trial", index, point, seed, prune)
            if result.score is None:
                return TrialState.PRUNED if result.pruned else TrialState.FAIL
            results.append(result)
        scored = Scored.of(index, point, results)
        if EXCESS in result.metrics:
            trial.set_constraint(EXCESS, scored.excess)
        return scored.score

    def tune(self) -> list[Scored]:
        """Run the trials, and return the points that any worker trained to the end."""
        queue = self._queue(self._runner.parent.full_name, self._sweep.search, self._sweep.trials)
        completed = [t for t in self._drain(queue, self._try) if t.state == TrialState.COMPLETE]
        return [
            Scored(
                _point(t, self._sweep.search),
                t.values[0],
                t.constraints.get(EXCESS, 0.0),
                t.user_attrs[INDEX],
            )
            for t in completed
        ]

    def rescore(self, point: Point) -> list[float | None]:
        """Train a point on the fresh seeds, as trials of a second study that workers share."""

        def work(trial: Trial, index: int) -> float | TrialState:
            score = self._runner.run(FRESH_SEEDS, None, point, seeds.start + index).score
            return TrialState.FAIL if score is None else score

        seeds = self._sweep.fresh_seeds
        queue = self._queue(
            f"{self._runner.parent.full_name}/rescore-{digest(point)}", {}, len(seeds)
        )
        return [trial.value for trial in self._drain(queue, work)]
