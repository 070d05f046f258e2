"""`env.step_seconds`. Nothing here depends on how quick the machine is."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import gymnasium
import lightning
import numpy as np
import pytest

from rl_lightning import PPO, SAC, InputError, RunError, evaluate, train
from rl_lightning.envs.single import pacing
from tests.algorithms.running import GRU, fit, small, toy
from tests.fitting import curve, saved_step, stored_runs

pytestmark = pytest.mark.usefixtures("folder_with_store")


class Valve(gymnasium.Env):
    """Notes every action that any copy is sent, and calls `on_step` with their number."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    sent, open_copies, on_step = [], 0, staticmethod(lambda count: None)

    def __init__(self):
        Valve.open_copies += 1
        assert Valve.open_copies == 1

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.sent.append(float(action[0]))
        reading = self.on_step(len(self.sent)) or 0.0
        return np.float32([reading]), -abs(float(action[0]) - 0.5), False, self.steps == 37, {}

    def close(self):
        Valve.open_copies -= 1


def hold(observation):
    return 0.75


@pytest.fixture(autouse=True)
def valve(monkeypatch):
    monkeypatch.setattr(Valve, "sent", [])
    yield lambda on_step: monkeypatch.setattr(Valve, "on_step", staticmethod(on_step))
    assert Valve.open_copies == 0
    assert "acting" not in [each.name for each in threading.enumerate()]


PLANT = toy(Valve, 1) | {"step_seconds": 0.001}


def config(env=(), **changes):
    settings = {
        "env": PLANT | dict(env),
        "total_steps": 10**6,
        "replay": {"warmup_steps": 16, "batch_size": 8, "updates": 1},
        "network": {"hidden_sizes": [8]},
        "evaluation": {"every": None},
        "runtime": {"epoch_steps": 10**5},
    }
    return {"model": {"class_path": "SAC", "init_args": settings | changes}}


def test_steps_keep_the_beat_and_a_late_one_is_not_made_up_for(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.perf_counter = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    env, began = pacing.RealTime(Valve(), 1.0), []
    env.reset()
    for work in (0.25, 1.0625, 0.5, 2.5, 0.25, 0):
        env.step([0.0])
        began.append(clock.now - 100)
        clock.now += work
    env.close()
    assert began == pytest.approx([0, 1, 2.0625, 3, 5.5, 6.5])
    assert env.take_lateness() == pytest.approx([0, 0.0625, 0, 1.5, 0])


@pytest.mark.parametrize(("algorithm", "network"), [(SAC, {}), (PPO, GRU)])
def test_acting_goes_on_while_the_learner_stalls(algorithm, network):
    class Stall(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            wanted, deadline = len(Valve.sent) + 50, time.monotonic() + 60
            while model.env_steps == 32 and len(Valve.sent) < wanted:
                assert time.monotonic() < deadline
                time.sleep(0.001)

    model = small(algorithm, env=PLANT, network=network)
    watch = fit(model, Stall())
    assert model.env_steps == 128
    assert watch.curve("realtime/skipped_iterations")[-1] >= 5
    assert watch.curve("loss/total")
    assert Valve.sent[-1] == 0


def test_actions_follow_the_learned_weights():
    class Open(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            model.policy.network.output.bias.data[0] = 50.0
            trainer.should_stop = Valve.sent[-5:] == [1.0] * 5

    model = small(PPO, env=PLANT, total_steps=10**5)
    fit(model, Open())
    assert model.env_steps < 10**5


def test_late_steps_are_logged_and_evaluation_takes_turns_and_a_run_resumes(valve):
    valve(lambda count: time.sleep(0.01) if count == 20 else None)
    settings = {"evaluation": {"every": 80, "episodes": 2}, "runtime": {"epoch_steps": 40}}
    first = train(config(total_steps=120, controller=hold, **settings), quiet=True)
    assert list(first.baselines) == ["controller"]
    second = train({"ckpt_path": str(first.checkpoint), "model.total_steps": 160}, quiet=True)
    late = [count for _, count in curve(second.run_id, "realtime/late_steps")]
    assert len(late) == 4
    assert late == sorted(late)
    assert late[0] >= 1


@pytest.mark.parametrize(("controller", "safe"), [(hold, 0.75), (None, 0.0)])
def test_ctrl_c_hands_the_plant_back_within_the_epoch_and_saves(valve, controller, safe):
    valve(lambda count: os.kill(os.getpid(), signal.SIGINT) if count == 60 else None)
    outcome = train(config(controller=controller, evaluation={"every": 10}), quiet=True)
    assert outcome.stopped_by == signal.SIGINT
    assert Valve.sent[-1] == safe
    assert 0 < saved_step(outcome.checkpoint) == outcome.env_steps <= len(Valve.sent)
    assert stored_runs()[0].info.status == "KILLED"


def test_a_failed_sensor_hands_it_back_within_the_rate_limit(valve):
    valve(lambda count: np.nan if count >= 30 else None)
    with pytest.raises(RunError, match="NaN"):
        train(config({"max_action_change": 0.05}), quiet=True)
    assert Valve.sent[-1] == 0 < Valve.sent[29]
    assert np.abs(np.diff(Valve.sent[1:])).max() <= 0.05 + 1e-6


def test_so_does_an_error_of_the_learner_under_a_plain_trainer():
    class Fail(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            raise OSError("disk")

    model = small(SAC, env=PLANT, controller=hold)
    with pytest.raises(OSError, match="disk"):
        fit(model, Fail())
    assert "acting" not in [each.name for each in threading.enumerate()]
    assert Valve.sent[-1] == 0.75 != Valve.sent[-2]
    model.close()


def test_so_does_an_error_in_evaluation():
    def failing(observation):
        if len(Valve.sent) > 5:
            raise KeyboardInterrupt
        return 1.0

    with pytest.raises(KeyboardInterrupt):
        evaluate(failing, PLANT, 1)
    assert Valve.sent[-2:] == [1.0, 0.0]


def test_so_does_an_episode_that_is_cut_at_the_cap():
    assert evaluate(lambda observation: 1.0, PLANT, 1, max_episode_steps=3).mean_length == 3
    assert Valve.sent[-4:] == [1.0, 1.0, 1.0, 0.0]


@pytest.mark.parametrize("changes", [{"num_envs": 2}, {"max_open": 2}])
def test_a_second_copy_of_the_plant_is_refused(changes):
    with pytest.raises(InputError, match="step_seconds runs one plant"):
        small(SAC, env=PLANT | changes)


@pytest.mark.slow
def test_auto_keeps_to_the_one_plant():
    env = {"factory": Valve, "step_seconds": 0.001, "max_action_change": 0.5}
    settings = {"env": env, "total_steps": 600, "controller": hold}
    settings["evaluation"] = {"metric": "worst_tenth"}
    outcome = train({"model": {"class_path": "auto", "init_args": settings}}, quiet=True)
    assert outcome.baselines["controller"].score == pytest.approx(-36 * 0.25)
    assert 0.5 <= min(Valve.sent) <= max(Valve.sent) <= 0.95 + 1e-6
