"""Copies that are shared among processes."""

import os
import signal
import threading
from contextlib import closing

import numpy as np
import pytest

from rl_lightning import PPO, InputError
from rl_lightning.envs import workers as workers_module
from tests.algorithms.running import small, toy
from tests.envs.adjustable import Placed


def opened(**env):
    model = small(PPO, env=toy(Placed, 3) | env)
    return closing(model.env_info.source.open(model.env_info, model.env_layout()))


def test_this_process_takes_a_share_and_workers_outlast_the_groups_signals(monkeypatch):
    monkeypatch.setattr(workers_module, "usable_cores", lambda: 2)
    with opened(workers=1) as envs:
        os.kill(envs._workers[0].process.pid, signal.SIGUSR1)  # while it is starting
        envs.reset([0, 1, 2])
        worker, _, own = envs.call("process", (), {})
        assert own == os.getpid() != worker
        for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
            os.kill(worker, getattr(signal, name))
        steps = [envs.step(np.zeros((3, 1))) for _ in range(3)]
    assert [step.observations["observation"].max() for step in steps] == [1, 2, 0]
    assert steps[-1].final_observations["observation"].tolist() == [[3]] * 3


def test_a_kwarg_that_cannot_be_sent_to_a_worker():
    with pytest.raises(InputError, match=r"env\.workers: cannot be sent .*lock"):
        opened(workers=1, kwargs={"lock": threading.Lock()})
