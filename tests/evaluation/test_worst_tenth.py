"""Ranking by `eval/worst_tenth`."""

import gymnasium
import lightning
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import load_config, load_policy, open_store, train
from rl_lightning.analysis import compare, find_runs
from rl_lightning.envs.env_batch import EpisodeResult
from rl_lightning.evaluation.score import Score, margin_over
from rl_lightning.sweep import Sweep, run_sweep


class Bet(gymnasium.Env):
    """Action 0 pays 1. Action 1 pays 5, but loses 5 on every fifth seed."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, always=None):
        self.always = always

    def reset(self, *, seed=None, options=None):
        self.is_unlucky = seed is not None and seed % 5 == 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        bets = action if self.always is None else self.always
        return np.zeros(1, np.float32), (5 - 10 * self.is_unlucky) if bets else 1, True, False, {}


BY_RISK = [
    *("--config=ppo.yaml", f"--model.env.factory={__name__}.Bet", "--model.total_steps=64"),
    *("--model.rollout.steps=4", "--model.evaluation={every: 32, metric: worst_tenth}"),
]


def score_of(returns):
    return Score(range(len(returns)), [EpisodeResult(x, 1, True, {}) for x in returns], 1)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=40))
def test_it_is_the_mean_of_the_lowest_tenth_and_of_each_episodes_share(returns):
    score, lowest = score_of(returns), sorted(returns)[: -(-len(returns) // 10)]
    assert score.metrics["worst_tenth"] == pytest.approx(np.mean(lowest), abs=1e-9)
    assert score.each("worst_tenth").mean() == pytest.approx(np.mean(lowest), abs=1e-9)


@pytest.mark.parametrize("episodes", [10, 100])
def test_of_two_equal_players_one_is_seldom_better(episodes):
    pairs = -np.random.default_rng(0).exponential(size=(400, 2, episodes))
    verdicts = [margin_over(*map(score_of, pair), "worst_tenth").verdict for pair in pairs]
    assert verdicts.count("better") <= 400 / 20


def test_it_chooses_the_best_checkpoint(folder_with_store):
    class SafeThenBold(lightning.Callback):
        def on_train_epoch_start(self, trainer, algorithm):
            algorithm.policy.network.output.bias.data[1] = 9.0 if algorithm.env_steps else -9.0

    outcome = train(load_config(BY_RISK), callbacks=[SafeThenBold()], quiet=True)
    assert (outcome.score, outcome.best_score) == (3, 1)
    assert load_policy(outcome.best_checkpoint).act(np.zeros(1)) == 0


def test_it_ranks_a_sweep_and_a_comparison(folder_with_store):
    grid = {"model.env.kwargs.always": [1, 0]}
    summary = run_sweep(Sweep(config=load_config(BY_RISK), grid=grid, seeds=1))
    assert summary.metric == "worst_tenth"
    by_risk, by_mean = (
        compare(find_runs(open_store()), metric=x)[0].groups[0] for x in (None, "mean_return")
    )
    assert by_risk.runs[0].params["env.kwargs.always"] == "0"
    assert by_mean.runs[0].params["env.kwargs.always"] == "1"
