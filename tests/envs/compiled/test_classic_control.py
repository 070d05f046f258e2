import gymnasium
import numpy as np
import pytest

from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL
from rl_lightning.envs.compiled.parity import check_compiled

RNG = np.random.default_rng(0)


def step_both(env, state, action):
    """Step both versions from `state`, require that they agree, and return what happened."""
    compiled = CLASSIC_CONTROL[env.spec.id]
    env = env.unwrapped
    env.reset(seed=0)
    env.state = np.array(state, dtype=np.float64)
    observation, reward, terminated, _, _ = env.step(action)

    state = np.array(state, dtype=np.float64)
    fast_reward, fast_terminated = compiled.step(state, np.array(action, float).ravel(), RNG)
    fast_observation = np.empty_like(observation)
    compiled.observe(state, fast_observation)

    np.testing.assert_allclose(state, env.state, atol=1e-6)
    np.testing.assert_allclose(fast_observation, observation, atol=1e-5)
    assert fast_reward == pytest.approx(reward, abs=1e-6)
    assert fast_terminated == terminated
    return state, fast_reward, fast_terminated


@pytest.mark.parametrize("env_id", CLASSIC_CONTROL)
def test_follows_gymnasium_through_episodes_and_resets(env_id):
    assert check_compiled(gymnasium.make(env_id), steps=1_100) is None


@pytest.mark.parametrize(
    ("env_id", "low", "high"),
    [
        ("CartPole-v1", [-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
        ("Pendulum-v1", [-20, -8], [20, 8]),
        ("Acrobot-v1", [-np.pi, -np.pi, -12, -28], [np.pi, np.pi, 12, 28]),
        ("MountainCar-v0", [-1.2, -0.07], [0.6, 0.07]),
        ("MountainCarContinuous-v0", [-1.2, -0.07], [0.6, 0.07]),
    ],
)
def test_follows_gymnasium_where_random_play_never_gets(env_id, low, high):
    env = gymnasium.make(env_id)
    env.action_space.seed(0)
    states = np.random.default_rng(0).uniform(low, high, size=(500, len(low)))
    endings = {step_both(env, state, env.action_space.sample())[2] for state in states}
    assert endings == ({False} if env_id == "Pendulum-v1" else {False, True})


@pytest.mark.parametrize(
    ("env_id", "state", "action", "reward", "terminated"),
    [
        ("CartPole-v1", [2.39, 1, 0, 0], 1, 1, True),
        ("CartPole-v1", [-2.39, -1, 0, 0], 1, 1, True),
        ("CartPole-v1", [0, 0, 0.2, 1], 0, 1, True),
        ("CartPole-v1", [0, 0, -0.2, -1], 0, 1, True),
        ("CartPole-v1", [2.39, 0, 0.2, 0], 0, 1, False),
        ("Pendulum-v1", [2 * np.pi, 0], [5.0], -0.004, False),
        ("Acrobot-v1", [3, 0, 0, 0], 1, 0, True),
        ("Acrobot-v1", [0, 0, 0, 0], 1, -1, False),
        ("MountainCar-v0", [0.49, 0.02], 2, -1, True),
        ("MountainCar-v0", [0.44, 0.02], 2, -1, False),
        ("MountainCar-v0", [0.58, -0.02], 0, -1, False),
        ("MountainCarContinuous-v0", [0.44, 0.02], [1.0], 99.9, True),
        ("MountainCarContinuous-v0", [0.58, -0.02], [0.0], 0, False),
        ("MountainCarContinuous-v0", [-0.5, 0], [3.0], -0.9, False),
    ],
)
def test_endings_and_their_rewards(env_id, state, action, reward, terminated):
    _, *outcome = step_both(gymnasium.make(env_id), state, action)
    assert outcome == [pytest.approx(reward), terminated]


@pytest.mark.parametrize(
    ("env_id", "state", "action", "limits"),
    [
        ("Pendulum-v1", [1, 8], [2.0], {1: 8}),
        ("Pendulum-v1", [-1, -8], [-2.0], {1: -8}),
        ("Acrobot-v1", [0, 0, 15, 0], 1, {2: 4 * np.pi}),
        ("Acrobot-v1", [0, 0, 0, 33], 1, {3: 9 * np.pi}),
        ("MountainCar-v0", [-1.19, -0.05], 0, {0: -1.2, 1: 0}),
        ("MountainCar-v0", [0.59, 0.07], 2, {0: 0.6, 1: 0.07}),
        ("MountainCar-v0", [0, -0.07], 0, {1: -0.07}),
        ("MountainCarContinuous-v0", [-1.19, -0.05], [-1.0], {0: -1.2, 1: 0}),
        ("MountainCarContinuous-v0", [0.59, 0.07], [1.0], {0: 0.6, 1: 0.07}),
    ],
)
def test_walls_and_speed_limits(env_id, state, action, limits):
    state, _, _ = step_both(gymnasium.make(env_id), state, action)
    assert {entry: state[entry] for entry in limits} == limits
