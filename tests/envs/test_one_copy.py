"""An environment that can be open only so many times."""

import gymnasium
import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, InputError
from rl_lightning.evaluation.standalone import evaluate
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy

EVALUATION = {"every": 32, "episodes": 3}


class Robot(toys.Counter):
    open = 0
    level = 0

    def __init__(self, seats=1):
        if Robot.open >= seats:
            raise OSError("the port is in use")
        Robot.open += 1
        super().__init__(length=5)

    def close(self):
        Robot.open -= 1


class SavingRobot(Robot):
    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.fixture(autouse=True)
def every_copy_is_closed():
    gymnasium.register("Robot-v0", Robot)
    yield
    del gymnasium.registry["Robot-v0"]
    assert Robot.open == 0


@pytest.mark.parametrize("env", [toy(Robot, 1), {"id": "Robot-v0", "num_envs": 1}])
def test_a_second_copy_that_fails_is_reported_with_the_fix(env):
    with pytest.raises(InputError, match=r"the port is in use.*set env.max_open to 1"):
        small(PPO, env=env, evaluation=EVALUATION)


def test_a_later_copy_that_fails_is_found_before_training():
    model = small(PPO, env=toy(Robot, 1, seats=3), evaluation=EVALUATION)
    with pytest.raises(InputError, match=r"env\.max_open"):
        fit(model)
    model.close()
    assert model.env_steps == 0


def test_more_envs_than_may_be_open_are_refused():
    with pytest.raises(InputError, match=r"env.max_open: is 1, but training opens 2; lower"):
        small(PPO, env=toy(Robot, 2) | {"max_open": 1})


@pytest.mark.parametrize("seats", [1, 2])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_taking_turns_changes_nothing_if_the_env_can_save_its_state(algorithm, seats):
    env = toy(SavingRobot, 1, seats=seats) | {"max_open": seats}
    plain = small(algorithm, env=env, total_steps=96)
    fit(plain)
    evaluated = small(algorithm, env=env, total_steps=96, evaluation=EVALUATION)
    assert fit(evaluated).curve("eval/mean_length") == [5, 5, 5]
    assert_same_weights(plain, evaluated)
    assert evaluate(evaluated).mean_return == 5


def test_an_abandoned_episode_leaves_no_false_transition():
    env, network = toy(Robot, 1) | {"max_open": 1}, {"normalize_observations": False}
    watch = fit(small(DQN, env=env, network=network, evaluation=EVALUATION), keep_batches=True)
    assert set(watch.curve("rollout/episode_length")) == {5}
    steps = torch.cat(
        [b.next_inputs["observation"] - b.inputs["observation"] for b in watch.batches]
    )
    np.testing.assert_array_equal(steps, 1)
