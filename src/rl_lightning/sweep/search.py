"""Optuna's search, and the rescoring of its winner, as a queue of trials that outlives workers.

Any number of workers, on any number of machines, may draw from one queue. A trial whose worker
stopped or died is queued again with the same parameters.
"""

import contextlib
import json
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
from rl_lightning.sweep.executor import EpochReport, Stopped
from rl_lightning.sweep.parent_run import folder_lock
from rl_lightning.sweep.runner import Pruner, Result, Runner, Scored

HEARTBEAT_SECONDS = 5
PRESUMED_DEAD_SECONDS = 60

INDEX = "index"
"""A user attribute: the trial's place in the budget, which a second attempt keeps."""
_HEARTBEAT = "heartbeat"
_REQUEUED = "second attempt"

Work = Callable[[Trial, int], float | TrialState]
"""Takes a trial and its index. Returns its value, or the state PRUNED or FAIL."""
_STAGES = 10  # trials are compared after each tenth of their budget
_STAGES_BEFORE_PRUNING = 3


@contextlib.contextmanager
def _heartbeat(trial: Trial) -> Iterator[None]:
    # Optuna's own heartbeat works only inside `optimize`, where asking cannot be put under a lock.
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            trial.set_user_attr(_HEARTBEAT, time.time())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class TrialQueue:
    """Hands out `budget` trials in all. `lock` keeps this machine's workers from racing."""

    def __init__(
        self,
        study: optuna.Study,
        distributions: Mapping[str, BaseDistribution],
        budget: int,
        lock: AbstractContextManager[Any],
        seed: int = 0,
    ) -> None:
        self.study, self._distributions = study, dict(distributions)
        self._budget, self._lock, self._seed = budget, lock, seed

    def drain(
        self, work: Work, stopping: threading.Event, on_wait: Callable[[], None] = lambda: None
    ) -> None:
        """Run trials until all have ended, and wait for those that other workers hold."""
        while not stopping.is_set():
            with self._lock:
                trial = self._claim()
                if trial is None and not self._in_state(TrialState.RUNNING):
                    return
            if trial is None:
                on_wait()
                stopping.wait(0.5)
            else:
                self._attempt(trial, work)
        raise Stopped

    def ended(self) -> list[FrozenTrial]:
        """Return the last attempt at each index, where that is over."""
        latest = {t.user_attrs[INDEX]: t for t in self.study.trials if INDEX in t.user_attrs}
        return [trial for _, trial in sorted(latest.items()) if trial.state.is_finished()]

    def _in_state(self, state: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=[state])

    def _first_attempts(self) -> list[int]:
        trials = self.study.get_trials(deepcopy=False)
        return [trial.number for trial in trials if _REQUEUED not in trial.user_attrs]

    def _claim(self) -> Trial | None:
        for running in self._in_state(TrialState.RUNNING):
            # A worker may also die between taking a trial and its first heartbeat.
            started = running.datetime_start.timestamp() if running.datetime_start else 0
            if time.time() - running.user_attrs.get(_HEARTBEAT, started) > PRESUMED_DEAD_SECONDS:
                self._requeue(running)
        if not self._in_state(TrialState.WAITING) and len(self._first_attempts()) >= self._budget:
            return None
        # A seed for each trial, or a resume and every other machine would repeat the first points.
        # The liar keeps workers that ask at the same time from trying the same place.
        seed = random.Random(f"{self._seed} {len(self._first_attempts())}").getrandbits(32)
        self.study.sampler = optuna.samplers.TPESampler(constant_liar=True, seed=seed)
        trial = self.study.ask(self._distributions)
        trial.set_user_attr(_HEARTBEAT, time.time())
        if INDEX not in trial.user_attrs:
            trial.set_user_attr(INDEX, self._first_attempts().index(trial.number))
        return trial

    def _requeue(self, trial: Trial | FrozenTrial) -> None:
        index = trial.user_attrs.get(INDEX)
        index = self._first_attempts().index(trial.number) if index is None else index
        # Queued before it is failed, so that no other worker sees a finished study in between.
        self.study.enqueue_trial(trial.params, {INDEX: index, _REQUEUED: True})
        self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _attempt(self, trial: Trial, work: Work) -> None:
        try:
            with _heartbeat(trial):
                outcome = work(trial, trial.user_attrs[INDEX])
        except optuna.exceptions.UpdateFinishedTrialError:
            return  # this machine slept, and another worker took the trial over
        except BaseException:
            with self._lock:
                self._requeue(trial)
            raise
        if isinstance(outcome, TrialState):
            self.study.tell(trial, state=outcome, skip_if_finished=True)
        else:
            self.study.tell(trial, outcome, skip_if_finished=True)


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
