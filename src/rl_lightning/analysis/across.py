"""One score for each config over several environments, whose rewards have different units."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_lightning.analysis.comparison import Comparison, Group
from rl_lightning.analysis.grouping import label, varying_beside
from rl_lightning.analysis.statistics import Estimate, estimate, interquartile_mean

SCALE = "On each environment 1 is the best run, and 0 is the worst or, if lower, random play."


class Overall(NamedTuple):
    """One config's score over several environments."""

    label: str
    groups: tuple[Group, ...]
    """One for each environment."""
    seeds: int
    """How many runs count on each."""
    score: Estimate
    """The interquartile mean of their normalised scores, with seeds resampled within each."""


def _normalised(comparison: Comparison, group: Group, seeds: int) -> np.ndarray:
    metric = comparison.ranked_by
    scores = np.concatenate([each.finals(metric) for each in comparison.groups])
    random = comparison.baselines(metric).get("random")
    low, high = min(scores.min(), random.value if random else np.inf), scores.max()
    first = sorted(group.runs, key=lambda run: (run.seed or "").zfill(10))[:seeds]
    finals = np.array([run.final(metric) for run in first])
    return (finals - low) / (high - low) if high > low else np.full(seeds, float(not random))


def _pooled(*samples: np.ndarray) -> np.ndarray:
    return interquartile_mean(np.concatenate(samples, axis=-1))


def across_environments(comparisons: Sequence[Comparison]) -> list[Overall]:
    """Return the configs that ran on every environment, best first, each on equally many seeds.

    A config is an algorithm with the settings that tell it from its rivals on some environment.
    """
    comparisons = [each for each in comparisons if each.groups]
    telling: dict[str | None, set[str]] = defaultdict(lambda: {"algorithm"})
    for each in comparisons:
        everyone = [group.settings for group in each.groups]
        for own in everyone:
            telling[own.get("algorithm")].update(varying_beside(own, everyone))
    configs: dict[tuple[tuple[str, str], ...], list[Group]] = defaultdict(list)
    for group in (group for each in comparisons for group in each.groups):
        keys = telling[group.settings.get("algorithm")]
        configs[tuple(sorted(x for x in group.settings.items() if x[0] in keys))].append(group)
    whole = {key: groups for key, groups in configs.items() if len(groups) == len(comparisons) > 1}
    seeds = min((len(group.runs) for groups in whole.values() for group in groups), default=0)
    overall = []
    for key, groups in whole.items():
        samples = (_normalised(*pair, seeds) for pair in zip(comparisons, groups, strict=True))
        name = label(dict(key), [*map(dict, whole)])
        overall.append(Overall(name, tuple(groups), seeds, estimate(_pooled, *samples)))
    return sorted(overall, key=lambda each: -each.score.value)
