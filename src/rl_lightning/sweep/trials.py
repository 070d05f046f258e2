"""An Optuna study as a queue of trials that outlives its workers.

Any number of workers, on any number of machines, may draw from one queue. A trial whose worker
stopped or died is queued again with the same parameters.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from rl_lightning.sweep.executor import Stopped

HEARTBEAT_SECONDS = 5
PRESUMED_DEAD_SECONDS = 60

INDEX = "index"
"""A user attribute: the trial's place in the budget, which a second attempt keeps."""
_HEARTBEAT = "heartbeat"
_REQUEUED = "second attempt"

Work = Callable[[Trial, int], float | TrialState]
"""Takes a trial and its index. Returns its value, or the state PRUNED or FAIL."""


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
