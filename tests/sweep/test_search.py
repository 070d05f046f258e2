import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from rl_lightning.sweep import Stopped, search
from rl_lightning.sweep.search import INDEX, TrialQueue

SPACE = {"x": FloatDistribution(0, 1)}


@pytest.fixture
def open_queue(tmp_path):
    storage = optuna.storages.InMemoryStorage()

    def open_queue(budget):
        study = optuna.create_study(storage=storage, study_name="shared", load_if_exists=True)
        return TrialQueue(study, SPACE, budget, filelock.FileLock(tmp_path / "lock"))

    return open_queue


def test_two_workers_share_a_budget(open_queue):
    both_busy, done = threading.Barrier(2, timeout=20), []

    def work(trial, index):
        both_busy.wait()
        done.append(index)
        return TrialState.FAIL if index == 0 else trial.params["x"]

    queues = [open_queue(6), open_queue(6)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda queue: queue.drain(work, threading.Event()), queues))
    assert sorted(done) == list(range(6))
    assert [trial.state.name for trial in queues[0].ended()] == ["FAIL", *["COMPLETE"] * 5]


def test_a_stopped_trial_is_tried_again_with_its_parameters(open_queue):
    attempts = []

    def work(trial, index):
        attempts.append((index, trial.params["x"]))
        if len(attempts) == 2:
            raise Stopped
        return 1.0

    with pytest.raises(Stopped):
        open_queue(3).drain(work, threading.Event())
    queue = open_queue(3)
    queue.drain(work, threading.Event())
    assert [index for index, _ in attempts] == [0, 1, 1, 2]
    assert attempts[1] == attempts[2]
    assert [trial.value for trial in queue.ended()] == [1, 1, 1]


def test_a_dead_workers_trial_is_taken_over(open_queue, monkeypatch):
    monkeypatch.setattr(search, "PRESUMED_DEAD_SECONDS", 0.2)
    queue = open_queue(1)
    abandoned = queue.study.ask(SPACE)
    queue.drain(lambda trial, index: trial.params["x"], threading.Event())
    [trial] = queue.ended()
    assert (trial.user_attrs[INDEX], trial.value) == (0, abandoned.params["x"])


def test_a_slow_trial_is_not_taken_over(open_queue, monkeypatch):
    monkeypatch.setattr(search, "PRESUMED_DEAD_SECONDS", 0.9)
    monkeypatch.setattr(search, "HEARTBEAT_SECONDS", 0.02)

    def work(trial, index):
        threading.Event().wait(1.6)
        return 1.0

    queues = [open_queue(1), open_queue(1)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda queue: queue.drain(work, threading.Event()), queues))
    assert len(queues[0].study.trials) == 1


def test_a_seed_decides_the_points_also_over_a_resume():
    def points(seed, *budgets):
        study = optuna.create_study()
        for budget in budgets:
            queue = TrialQueue(study, SPACE, budget, threading.Lock(), seed)
            queue.drain(lambda trial, index: trial.params["x"], threading.Event())
        return [trial.params["x"] for trial in study.trials]

    assert points(0, 12) == points(0, 3, 12) != points(1, 12)
    assert len(set(points(0, 3, 12))) == 12
