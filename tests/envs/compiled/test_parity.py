from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL
from rl_lightning.envs.compiled.parity import check_compiled

CARTPOLE = CLASSIC_CONTROL["CartPole-v1"]


def narrow_reset(state, rng):
    state[:] = rng.uniform(-0.05, 0.05, 4) * [1, 1, 0.7, 1]


def partial_reset(state, rng):
    state[:3] = rng.uniform(-0.05, 0.05, 3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            {"step": lambda state, action, rng: CARTPOLE.step(state, 1 - action, rng)},
            "next state differs at step 0, from state .* with action",
        ),
        (
            {"step": lambda *args: (2.0, CARTPOLE.step(*args)[1])},
            "reward differs .* 1.0 in Python, 2.0 when compiled",
        ),
        (
            {"step": lambda *args: (CARTPOLE.step(*args)[0], False)},
            "terminated flag differs .* True in Python, False when compiled",
        ),
        ({"observe": lambda state, observation: None}, "observation differs"),
        ({"state_size": 5}, r"shape \(4,\), but state_size is 5"),
        ({"reset": narrow_reset}, r"state\[2\] is distributed differently"),
        ({"reset": partial_reset}, r"leaves state\[3\] unset"),
    ],
)
def test_names_the_fault(fault, message):
    with pytest.raises(InputError, match=message):
        check_compiled(gymnasium.make("CartPole-v1"), replace(CARTPOLE, **fault), steps=100)


def test_a_reset_may_draw_its_numbers_differently():
    def reset(state, rng):
        state[:] = 0.05 - 0.1 * rng.random(8)[4:]

    env = gymnasium.make("CartPole-v1")
    assert check_compiled(env, replace(CARTPOLE, reset=reset), steps=10) is None


def test_kwargs_that_the_built_in_version_ignores_are_caught():
    with pytest.raises(InputError, match="next state differs"):
        check_compiled(gymnasium.make("Pendulum-v1", g=3.0))


def test_truncation_outside_the_time_limit_is_refused():
    class Impatient(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, terminated, _, info = self.env.step(action)
            return observation, reward, terminated, np.True_, info

    with pytest.raises(InputError, match="max_episode_steps"):
        check_compiled(Impatient(gymnasium.make("CartPole-v1")))


def test_nothing_to_check_is_an_error():
    with pytest.raises(InputError, match=r"no compiled\(\) method"):
        check_compiled(gymnasium.make("FrozenLake-v1"))
    declining = gymnasium.make("CartPole-v1")
    declining.unwrapped.compiled = lambda: None
    with pytest.raises(InputError, match="returned None"):
        check_compiled(declining)
    with pytest.raises(InputError, match="steps must be at least 1"):
        check_compiled(gymnasium.make("CartPole-v1"), steps=0)
