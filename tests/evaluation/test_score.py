import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rl_lightning.envs.env_batch import EpisodeResult
from rl_lightning.evaluation.score import Score, margin_over, verdict_of


def score(returns, **reports):
    episodes = [
        EpisodeResult(total, 1, True, {name: each[index] for name, each in reports.items()})
        for index, total in enumerate(returns)
    ]
    return Score(range(len(episodes)), episodes, cap=1)


def test_the_interval_of_a_difference_is_that_of_a_paired_t_test():
    ours, theirs = [103.0, 12.0, -46.0, 8.5], [100.0, 10.0, -50.0, 7.0]
    margin = margin_over(score(ours), score(theirs))
    assert tuple(margin.interval) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )
    assert (margin.score, margin.verdict) == (np.mean(theirs), "better")
    assert margin_over(score(theirs), score(ours)).verdict == "worse"


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20))
def test_no_player_beats_itself(returns):
    assert margin_over(score(returns), score(returns)).verdict == "unclear"


def test_one_lost_comparison_decides_the_verdict():
    won, tied, lost = (margin_over(score([x, x]), score([0, 0])) for x in (1, 0, -1))
    assert verdict_of({"a": won, "b": won}) == "better"
    assert verdict_of({"a": won, "b": tied}) == "unclear"
    assert verdict_of({"a": won, "b": tied, "c": lost}) == "worse"
    assert verdict_of({}) is None


def test_the_return_decides_where_every_success_ties():
    ours, theirs = score([2, 2], success_rate=[1, 1]), score([1, 1], success_rate=[1, 1])
    margin = margin_over(ours, theirs, "success_rate")
    assert (margin.metric, margin.verdict) == ("mean_return", "better")
