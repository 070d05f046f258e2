"""Whatever reaches an env has passed its bounds and rate limit, and unasked it is rest."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rl_lightning
from rl_lightning.__main__ import main

SENT, OPEN = [], []
RIG = "tests.envs.test_action_gate.Rig"
LIMITS = ["--model.env.action_bounds=2", "--model.env.max_action_change=0.5"]
ONE_COPY = ["--model.env.max_open", "1", "--model.env.num_envs=1"]


class Rig(gymnasium.Env):
    observation_space = Box(-1, 1, (1,))

    def __init__(self, space=Box(-100, 100, (1,)), insists_on_weights=False):
        self.action_space, self.insists_on_weights = space, insists_on_weights
        OPEN.append(OPEN[-1] + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last, self.age = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert not self.insists_on_weights or np.isclose(np.sum(action), 1)
        SENT.append((self.last, np.array(action)))
        self.last, self.age = np.array(action), self.age + 1
        return np.zeros(1, np.float32), 0.0, False, self.age == 10, {}

    def close(self):
        OPEN.append(OPEN[-1] - 1)


def full_scale(observation):
    return 100.0


@pytest.fixture(autouse=True)
def fresh_log():
    SENT[:], OPEN[:] = [], [0]


def assert_within_limits():
    before, after = np.array([(np.sum(a), b.sum()) for a, b in SENT]).T
    assert 1 < np.abs(after).max() <= 2
    assert np.abs(after - before).max() <= 0.5 + 1e-6
    assert max(OPEN) == 1


@pytest.mark.parametrize(
    ("space", "rest"),
    [
        (Box(-1, 1, (1,)), [0]),
        (Box(0, 1, (1,)), [0]),
        (Box(0, 1, (3,)), [0, 0, 0]),
        (Box(-2, 10, (1,)), [0]),
        (Box(20, 30, (1,)), [20]),
        (Discrete(3, start=-1), 0),
    ],
)
def test_constructing_an_algorithm_sends_rest_alone(space, rest):
    env = {"factory": Rig, "kwargs": {"space": space}}
    rl_lightning.PPO(env=env, total_steps=100, limits={"never_reported": 1})
    assert SENT
    assert all(action.tolist() == rest for _, action in SENT)


def test_an_env_that_refuses_zeros_gets_equal_weights():
    kwargs = {"space": Box(0, 1, (4,)), "insists_on_weights": True}
    result = rl_lightning.evaluate("random", {"factory": Rig, "kwargs": kwargs}, episodes=1)
    assert SENT[0][1].tolist() == [0.25] * 4
    assert result.mean_length == 10


def test_check_keeps_to_the_limits():
    assert main(["check", f"--model.env.factory={RIG}", "--steps=200", *ONE_COPY, *LIMITS]) == 0
    assert_within_limits()


@pytest.mark.parametrize("from_file", [False, True])
def test_evaluate_takes_the_limits_of_a_rule(from_file, tmp_path):
    flags = [f"--model.env.factory={RIG}", *ONE_COPY, *LIMITS]
    if from_file:
        env = f"{{factory: {RIG}, max_open: 1, action_bounds: 2, max_action_change: 0.5}}"
        (tmp_path / "rig.yaml").write_text(f"model: {{env: {env}}}")
        flags = ["--config", str(tmp_path / "rig.yaml")]
    assert main(["evaluate", "tests.envs.test_action_gate.full_scale", *flags]) == 0
    assert_within_limits()


def test_the_random_steps_of_a_recording_keep_to_the_limits(tmp_path):
    env = {"factory": Rig, "max_open": 1, "action_bounds": 2, "max_action_change": 0.5}
    rl_lightning.record(lambda _: 2.0, env, episodes=5, epsilon=0.5, output=tmp_path / "log.npz")
    assert_within_limits()
