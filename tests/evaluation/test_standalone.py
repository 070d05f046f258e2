"""`rl_lightning.evaluate`, and the metric that ranks policies."""

import threading

import gymnasium
import pytest

from rl_lightning import A2C, EnvConfig, InputError, load_policy
from rl_lightning.evaluation.standalone import evaluate
from tests import toys
from tests.algorithms.running import fit, small, toy


class Paying(toys.Constant):
    closed = False

    def __init__(self, reward=1.0, length=2, lock=None):
        super().__init__(reward, length)

    def reset(self, *, seed=None, options=None):
        assert seed is None or 0 <= seed < 2**31, "the seed does not fit a C int"
        return super().reset(seed=seed)

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"is_success": self.reward > 1, "pay": self.reward} if outcome[3] else {}

    def close(self):
        self.closed = True


@pytest.fixture(scope="module", autouse=True)
def ids():
    gymnasium.register("Paying-v0", Paying)
    gymnasium.register("PayingLong-v0", Paying, kwargs={"length": 10, "lock": threading.Lock()})
    yield
    del gymnasium.registry["Paying-v0"], gymnasium.registry["PayingLong-v0"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "last.ckpt"
    env = {"id": "Paying-v0", "kwargs": {"reward": 3, "length": 4}, "info_metrics": ["pay"]}
    fit(small(A2C, env=env, total_steps=16, evaluation={"episodes": 3}), save_to=path)
    return path


def test_a_checkpoint_and_its_policy_know_their_environment(checkpoint):
    result = evaluate(checkpoint)
    assert result == evaluate(load_policy(checkpoint)) == evaluate(str(checkpoint))
    assert (result.mean_return, result.episodes, result.env) == (12, 3, "Paying-v0")
    assert (result.success_rate, result.metrics["pay"]) == (1, 3)


@pytest.mark.parametrize(
    ("env", "mean_return"),
    [
        ("PayingLong-v0", 30),  # its own length, and the run's reward
        (Paying, 2),
        (lambda: Paying(5), 10),
        ({"id": "Paying-v0", "kwargs": {"length": 7}}, 7),
        (EnvConfig(factory=Paying, kwargs={"reward": 4}), 8),
    ],
)
def test_another_environment(checkpoint, env, mean_return):
    assert evaluate(checkpoint, env, episodes=2, seed=2**40).mean_return == mean_return


def test_an_open_environment_stays_open(checkpoint):
    env = Paying(6)
    assert evaluate(checkpoint, env, episodes=20).mean_return == 12
    assert not env.closed
    env.close()
    assert env.closed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes: should be greater"),
        ({"seed": -1}, "seed should be"),
        ({"env": 3}, "env should be an id"),
        ({"env": "Acrobot-v1"}, "the policy reads observation"),
        ({"env": "CartPole"}, r"did you mean CartPole-v1\?"),
    ],
)
def test_bad_arguments(checkpoint, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(checkpoint, **arguments)


def test_a_bare_policy_asks_for_an_environment():
    with pytest.raises(InputError, match="pass env"):
        evaluate(small(A2C).policy)


@pytest.mark.parametrize(("reward", "steps"), [(2, 32), (1, 128)])
def test_stop_at_reads_the_metric(reward, steps):
    evaluation = {"every": 32, "metric": "success_rate", "stop_at": 1}
    assert fit(small(A2C, env=toy(Paying, reward=reward), evaluation=evaluation)).steps[-1] == steps


@pytest.mark.parametrize(
    ("env", "evaluation", "message"),
    [
        (toy(Paying), {"metric": "mean_retrun"}, "did you mean mean_return"),
        (toy(toys.Counter), {"metric": "success_rate"}, "no episode ended with is_success"),
        (toy(Paying), {"env_kwargs": {"reward": float("nan")}}, "NaN or infinity in the reward"),
    ],
)
def test_what_would_fail_at_the_first_evaluation_fails_before_training(env, evaluation, message):
    class Trained(Exception):
        pass

    class Strict(A2C):
        def loss(self, batch):
            raise Trained

    with pytest.raises((InputError, RuntimeError), match=message):
        fit(Strict(env=env, total_steps=64, evaluation={"every": 32} | evaluation))
