import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from rl_lightning.checkpoints.format import from_plain, to_plain
from rl_lightning.envs.single.state import env_state, set_env_state, why_inexact
from tests import toys


def stacked():
    env = wrappers.StickyAction(gymnasium.make("CartPole-v1"), 0.5)
    return wrappers.FrameStackObservation(wrappers.TimeAwareObservation(env), 3)


IDS = [
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("Taxi-v4", "FrozenLake-v1", "Blackjack-v1", "CliffWalking-v1"),
]


def play(env, seed):
    env.action_space.seed(seed)
    steps = []
    for _ in range(45):
        steps.append(env.step(env.action_space.sample())[:4])
        if any(steps[-1][2:]):
            env.reset()
    return steps


@pytest.mark.parametrize("name", [*IDS, stacked])
def test_a_restored_env_carries_on_exactly(name):
    make = name if callable(name) else lambda: gymnasium.make(name, max_episode_steps=20)
    original, restored = make(), make()
    original.reset(seed=0)
    restored.reset(seed=1)
    play(original, 0)
    assert why_inexact(original) is None
    set_env_state(restored, from_plain(to_plain(env_state(original))))
    np.testing.assert_equal(play(restored, 1), play(original, 1))


def test_every_layer_needs_a_hook():
    class Remembers(gymnasium.Wrapper):
        pass

    assert why_inexact(toys.Everything()) is None
    assert why_inexact(toys.Counter()).startswith("Counter has no state_dict")
    assert why_inexact(Remembers(toys.Everything())).startswith("Remembers has no state_dict")
