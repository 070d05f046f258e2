import threading
from contextlib import contextmanager

import gymnasium
import lightning
import numpy as np
import pytest

from rl_lightning import InputError, RunError, attach, evaluate, load_config, load_policy, train
from tests import toys
from tests.fitting import assert_same_weights, saved_step, steps, stored_runs

pytestmark = pytest.mark.usefixtures("folder_with_store")

SMALL = [
    *("--config=sac.yaml", "--model.total_steps=120", "--model.network.hidden_sizes=[8]"),
    "--model.replay={warmup_steps: 16, batch_size: 8, steps: 4, updates: 2}",
    *("--model.runtime.epoch_steps=40", "--trainer.accelerator=cpu"),
]


class Counted(gymnasium.Wrapper):
    """Pendulum, whose episodes are the same whoever resets it."""

    def __init__(self, length=25):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=length))
        self.episodes = self.steps = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return self.env.reset(seed=self.episodes)

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not {"training", "acting"} & {each.name for each in threading.enumerate()}


@contextmanager
def attached(env, *options, **more):
    spaces = env.observation_space, env.action_space
    with attach(load_config([*SMALL, *options]), *spaces, quiet=True, **more) as agent:
        yield agent


def play_episode(agent, env):
    action = agent.act(env.reset()[0])
    while action is not None:
        action = agent.act(*env.step(action))


def play(env, *options, **more):
    with attached(env, *options, **more) as agent:
        while not agent.finished:
            play_episode(agent, env)
    return agent.outcome


@pytest.mark.parametrize("options", [[], ["--model.controller=tests.toys.Integrator"]])
def test_it_learns_just_what_fit_does(options):
    outcome = play(env := Counted(), *options)
    assert (outcome.env_steps, env.steps, outcome.is_finished) == (120, 125, True)
    assert steps(outcome.run_id) == [40, 80, 120]
    assert stored_runs()[0].info.status == "FINISHED"
    same = [f"--model.env.factory={__name__}.Counted", "--model.evaluation.every=null"]
    by_fit = train(load_config([*SMALL, *same, *options]), quiet=True)
    assert_same_weights(outcome.checkpoint, by_fit.checkpoint)
    assert evaluate(outcome.checkpoint, Counted, 1).mean_length == 25
    with pytest.raises(InputError, match="given to attach"):
        evaluate(outcome.checkpoint)


def test_a_budget_that_ends_with_an_episode_is_finished_there_and_then_acts_greedily():
    with attached(env := Counted(30)) as agent:
        for _ in range(4):
            assert not agent.finished
            play_episode(agent, env)
        assert agent.finished
        seen = env.reset()[0]
        assert agent.act(seen) == pytest.approx(
            load_policy(agent.outcome.checkpoint).act(seen), abs=1e-5
        )


def test_leaving_early_saves_the_run_and_it_resumes():
    with attached(env := Counted()) as agent:
        play_episode(agent, env)
        play_episode(agent, env)
    assert saved_step(agent.outcome.checkpoint) == agent.outcome.env_steps == 48
    assert stored_runs()[0].info.status == "KILLED"
    outcome = play(env, "--ckpt_path=last")
    assert (outcome.run_id, outcome.env_steps, env.steps) == (agent.outcome.run_id, 120, 125)
    assert play(env, "--ckpt_path=last").env_steps == 120


def test_leaving_before_any_step_leaves_no_run():
    with attached(Counted()):
        pass
    assert not stored_runs()


def test_the_simulators_own_random_numbers_are_left_alone():
    np.random.seed(7)
    expected = np.random.random(3).tolist()
    np.random.seed(7)
    with attached(env := Counted()) as agent:
        drawn = [np.random.random()]
        play_episode(agent, env)
        drawn.append(np.random.random())
    assert [*drawn, np.random.random()] == expected


def test_calls_in_the_wrong_order_are_refused_and_do_no_harm():
    with attached(env := Counted()) as agent:
        seen = env.reset()[0]
        with pytest.raises(InputError, match="no episode is under way"):
            agent.act(seen, 0.0, False, False)
        action = agent.act(seen)
        with pytest.raises(InputError, match="an episode is under way"):
            agent.act(seen)
        with pytest.raises(InputError, match="needs the reward"):
            agent.act(seen, terminated=True)
        assert agent.act(*env.step(action)) in env.action_space
    with pytest.raises(InputError, match="with block has ended"):
        agent.act(seen)


def test_the_simulators_error_reaches_the_run_which_is_saved():
    def crash():
        with attached(env := Counted()) as agent:
            play_episode(agent, env)
            raise ZeroDivisionError("in the solver")

    with pytest.raises(ZeroDivisionError):
        crash()
    (run,) = stored_runs()
    assert run.info.status == "FAILED"
    assert "in the solver" in run.data.tags["mlflow.note.content"]
    assert saved_step("mlruns/attached/sac-seed0/last.ckpt") == 24


@pytest.mark.parametrize("options", [[], ["--model.env.step_seconds=0.001"]])
def test_the_runs_error_reaches_the_simulator(options):
    class Fail(lightning.Callback):
        def on_report(self, trainer, algorithm, metrics):
            raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        play(Counted(), *options, callbacks=[Fail()])


def test_a_bad_reading_is_named_at_this_call_and_at_every_later_one():
    with attached(env := Counted()) as agent:
        agent.act(env.reset()[0])
        for _ in range(2):
            with pytest.raises(RunError, match="NaN"):
                agent.act(np.full(3, np.nan), 0.0)


def test_in_real_time_the_simulator_never_waits_for_the_learner():
    is_released = threading.Event()

    class Stall(lightning.Callback):
        def on_report(self, trainer, algorithm, metrics):
            assert is_released.wait(60)

    with attached(env := Counted(), "--model.env.step_seconds=0.01", callbacks=[Stall()]) as agent:
        for _ in range(8):
            play_episode(agent, env)
        is_released.set()
    assert agent.outcome.env_steps == 120


def test_limits_and_durations_read_the_info_and_a_misspelt_key_is_named():
    timed = ["--model.env.duration=seconds", "--model.limits={seconds: 99}"]
    assert play(toys.Jobs(), *timed).is_finished
    with pytest.raises(InputError, match="no second; did you mean seconds"):
        play(toys.Jobs(), "--model.limits={second: 99}")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.gama=0.9", "gamma"),
        ("--model.evaluation.every=50", "every: should be null under attach"),
        ("--trainer.devices=2", "devices: should be 1 under attach"),
        ("--config=auto.yaml", "cannot try"),
    ],
)
def test_a_bad_config_is_refused_as_the_block_is_entered(option, message):
    with pytest.raises(InputError, match=message), attached(Counted(), option):
        pytest.fail("it was entered")
