"""Statistics over seeds, after Agarwal et al. (2021), https://arxiv.org/abs/2108.13264."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.evaluation.score import CONFIDENCE


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which a single run does not have."""

    value: float
    low: float | None
    high: float | None


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """Return the mean over the last axis without its lowest and highest quarter, rounded down."""
    ordered = np.sort(np.asarray(scores, dtype=np.float64), axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def probability_of_improvement(scores: ArrayLike, others: ArrayLike) -> np.ndarray:
    """Return the chance that one of `scores` beats one of `others`, with a tie as half a win."""
    differences = np.asarray(scores)[..., :, None] - np.asarray(others)[..., None, :]
    return (np.sign(differences).mean(axis=(-2, -1)) + 1) / 2


def bootstrap_interval(
    statistic: Callable[..., np.ndarray], *samples: ArrayLike, resamples: int = 10_000
) -> tuple[np.ndarray, np.ndarray]:
    """Return a statistic's percentile interval, resampling each sample along its last axis."""
    generator = np.random.default_rng(0)
    drawn = []
    for sample in samples:
        # Sorted, so that the interval does not depend on the order in which the runs ended.
        ordered = np.sort(np.asarray(sample, dtype=np.float64), axis=-1)
        count = ordered.shape[-1]
        drawn.append(ordered[..., generator.integers(count, size=(resamples, count))])
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(statistic(*drawn), [tail, 1 - tail], axis=-1)
    return low, high


def estimate(statistic: Callable[..., np.ndarray], *samples: ArrayLike) -> Estimate:
    """Return a statistic of some samples, with its bootstrap interval."""
    value = float(statistic(*samples))
    if min(np.size(sample) for sample in samples) < 2:
        return Estimate(value, None, None)
    low, high = bootstrap_interval(statistic, *samples)
    return Estimate(value, float(low), float(high))


def first_crossing(steps: np.ndarray, values: np.ndarray, threshold: float) -> float:
    """Return the first step whose value reaches the threshold, or infinity."""
    reached = steps[values >= threshold]
    return float(reached.min()) if reached.size else np.inf
