import gymnasium
import numpy as np
import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.envs.atari import AtariFrames

pytest.importorskip("ale_py")


def test_observations_are_a_sliding_stack_padded_with_the_first_frame():
    env = AtariFrames(gymnasium.make("ALE/Pong-v5", frameskip=1, obs_type="grayscale"))
    stack, info = env.reset(seed=0)
    assert (stack.shape, stack.dtype) == ((4, 84, 84), np.uint8)
    assert (stack == stack[0]).all()
    start = info["episode_frame_number"]
    for _ in range(30):
        before, (stack, _, _, _, info) = stack, env.step(2)
        np.testing.assert_array_equal(stack[:-1], before[1:])
    assert (stack[-1] != stack[0]).any()
    assert info["episode_frame_number"] - start == 30 * 4


def test_an_episode_is_a_whole_game_with_its_real_score():
    env = AtariFrames(gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1, obs_type="grayscale"))
    _, info = env.reset(seed=0)
    env.action_space.seed(0)
    lives, rewards, terminated = {info["lives"]}, [], False
    while not terminated:
        _, reward, terminated, _, info = env.step(env.action_space.sample())
        lives.add(info["lives"])
        rewards.append(reward)
    assert lives >= {3, 2, 1}
    assert max(rewards) > 1


def test_skipping_frames_twice_is_refused():
    with pytest.raises(InputError, match="frameskip: 1"):
        AtariFrames(gymnasium.make("ALE/Pong-v5"))


def test_other_environments_are_refused():
    with pytest.raises(InputError, match="needs an Atari game"):
        AtariFrames(gymnasium.make("CartPole-v1"))
