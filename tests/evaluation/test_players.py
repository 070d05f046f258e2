import random
from functools import partial

import gymnasium
import numpy as np
import pytest

from examples.controllers import balance
from rl_lightning import InputError, evaluate
from tests import toys
from tests.evaluation import markets
from tests.evaluation.markets import Weather


def test_a_rule_scores_as_in_a_plain_loop_and_may_be_named():
    env, returns = gymnasium.make("CartPole-v1", max_episode_steps=40), []
    for seed in (3, 4, 5):
        (observation, _), total, ended = env.reset(seed=seed), 0, []
        while not any(ended):
            observation, reward, *ended, _ = env.step(int(observation[2] > 0))
            total += reward
        returns.append(total)
    result = evaluate(lambda x: int(x[2] > 0), "CartPole-v1", 3, seed=3, max_episode_steps=40)
    assert result.returns == returns
    named = evaluate("examples.controllers.balance", "CartPole-v1", 3, baselines=["random"])
    assert named == evaluate(balance, "CartPole-v1", 3, baselines="random")
    assert named.verdict == "better"


@pytest.mark.parametrize("draws", markets.DRAWS)
def test_every_player_meets_the_same_episodes(draws):
    before, env = random.getstate(), partial(Weather, draws)
    players = "random", "constant", markets.half, markets.restless
    first, *others = (evaluate(player, env, 6).returns for player in players)
    assert others == [first] * 3
    assert len(set(first)) == 6
    assert evaluate("random", env, 2, seed=4).returns == first[4:]
    assert random.getstate() == before


@pytest.mark.parametrize("draws", ["own", "python"])
def test_pairing_shows_a_small_lead_under_large_noise(draws):
    result = evaluate(markets.half, partial(Weather, draws, 0.1, 0.5), 20, baselines=["random"])
    assert result.interval.high - result.interval.low > 100
    assert result.verdict == "better"
    assert 0 < result.baselines["random"].difference < 1


@pytest.mark.parametrize(
    ("best", "low", "high"), [(0, -1, 3), (0.37, -1, 1), (20, 0, 200), ([0.6, -0.3], -1, 1)]
)
def test_constant_finds_the_best_fixed_action(best, low, high):
    env = partial(Weather, "own", 1.0, best, 1e-3, low, high, np.size(best))
    assert evaluate("constant", env, 2).mean_return > -1e-4 * (high - low) ** 2 - 0.01


@pytest.mark.parametrize("player", ["random", "constant"])
def test_baselines_keep_to_masks(player):
    result = evaluate(player, toys.Masked, 50)
    assert 0 < result.mean_return / result.mean_length < 3


def test_a_controller_with_a_state_is_reset_for_each_episode():
    assert evaluate(markets.Counting, partial(Weather, cost=1, noise=0), 3).returns == [-4] * 3


def test_the_worst_episodes_are_named():
    result = evaluate("random", Weather, 20, seed=100)
    order = np.argsort(result.returns)
    assert result.worst_seeds == list(100 + order[:5])
    assert result.worst_tenth == pytest.approx(np.sort(result.returns)[:2].mean())


@pytest.mark.parametrize(
    ("player", "env", "message"),
    [
        ("random", None, "does not know its environment"),
        (lambda x: 7, "CartPole-v1", "gave 7, which is outside the action space"),
        ("examples.controllers.ballance", "CartPole-v1", "ballance"),
        (3, "CartPole-v1", "a player is"),
    ],
)
def test_a_bad_player_is_named(player, env, message):
    with pytest.raises(InputError, match=message):
        evaluate(player, env)
