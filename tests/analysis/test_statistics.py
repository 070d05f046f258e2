import numpy as np
import pytest
from scipy import stats

from rl_lightning.analysis.statistics import (
    estimate,
    first_crossing,
    interquartile_mean,
    probability_of_improvement,
)


def trimmed_mean(scores, axis=-1):
    return stats.trim_mean(scores, 0.25, axis=axis)


def mann_whitney_share(scores, others, axis=-1):
    wins = stats.mannwhitneyu(scores, others, axis=axis, method="asymptotic").statistic
    return wins / (scores.shape[axis] * others.shape[axis])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 7, 8, 13])
def test_interquartile_mean_matches_scipy(count):
    scores = np.random.default_rng(count).normal(size=(3, count))
    np.testing.assert_allclose(interquartile_mean(scores), trimmed_mean(scores))


def test_probability_of_improvement_matches_scipy_with_ties():
    generator = np.random.default_rng(0)
    scores, others = generator.integers(5, size=7), generator.integers(4, size=5)
    assert probability_of_improvement(scores, others) == pytest.approx(
        mann_whitney_share(scores, others)
    )
    assert probability_of_improvement([500, 500], [500]) == 0.5


@pytest.mark.parametrize(
    ("ours", "scipys", "counts"),
    [
        (interquartile_mean, trimmed_mean, [12]),
        (probability_of_improvement, mann_whitney_share, [12, 9]),
    ],
)
def test_interval_matches_scipy(ours, scipys, counts):
    generator = np.random.default_rng(0)
    samples = [generator.normal(size=count) for count in counts]
    expected = stats.bootstrap(samples, scipys, method="percentile", n_resamples=20_000, rng=1)
    result = estimate(ours, *samples)
    # Both are Monte Carlo estimates. A 90% interval would be off by 0.3 standard errors.
    assert (result.low, result.high) == pytest.approx(
        tuple(expected.confidence_interval), abs=0.12 * expected.standard_error
    )


def test_interval_does_not_depend_on_the_order_of_runs():
    scores = np.random.default_rng(0).normal(size=9)
    assert estimate(interquartile_mean, scores) == estimate(interquartile_mean, scores[::-1])


def test_one_run_has_no_interval():
    assert estimate(interquartile_mean, [3.0]) == (3.0, None, None)


def test_first_crossing():
    steps, values = np.array([10, 20, 30, 40]), np.array([1.0, 5.0, 2.0, 9.0])
    assert first_crossing(steps, values, 5) == 20
    assert first_crossing(steps, values, 10) == np.inf
