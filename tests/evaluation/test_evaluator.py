import itertools

import numpy as np
import pytest

from rl_lightning import PPO, EnvConfig, EvaluationConfig, InputError
from rl_lightning.evaluation.standalone import assess
from tests import toys
from tests.algorithms.running import small, toy


def score(env, seed=0, **config):
    model = small(PPO, env=env)
    return assess(model.policy, model.env, EvaluationConfig(**config), seed=seed)


def test_short_episodes_are_not_favoured():
    lengths = itertools.cycle([1, 100])
    result = score(toy(lambda: toys.Constant(length=next(lengths))), episodes=20)
    assert result.mean_length == 50.5


def test_an_endless_episode_stops_at_the_cap():
    result = score(toy(toys.Constant), episodes=1)
    assert (result.mean_return, result.capped_episodes) == (10_000, 1)


def test_an_episode_depends_on_its_seed_alone():
    many = score({}, episodes=20, deterministic=False).returns
    np.testing.assert_array_equal(
        score({}, seed=15, episodes=5, deterministic=False).returns, many[15:]
    )
    assert len(set(many)) > 5


def test_evaluation_takes_its_own_env_kwargs():
    assert score(toy(toys.Constant, length=2), env_kwargs={"reward": 4}).mean_return == 8


def test_another_environment_is_refused():
    with pytest.raises(InputError, match="the policy reads observation as vector"):
        assess(small(PPO).policy, EnvConfig(id="Acrobot-v1"), EvaluationConfig())
