"""Comparing groups of runs: on each environment, and across all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rl_lightning.analysis.grouping import (
    changed_in_training,
    differences,
    group_settings,
    label,
    varying_beside,
    with_later_settings,
)
from rl_lightning.analysis.logged_run import (
    MEAN_RETURN,
    MINUS_HELD_OUT_LOSS,
    PRUNED_TAG,
    Run,
    curve_names,
    metric_title,
)
from rl_lightning.analysis.statistics import (
    Estimate,
    estimate,
    first_crossing,
    interquartile_mean,
    probability_of_improvement,
)
from rl_lightning.envs.episode_metrics import EXCESS
from rl_lightning.evaluation.score import limits_first
from rl_lightning.runs.tracking.tags import resume_changes

ENOUGH_SEEDS = 5
SCALE = "On each environment 1 is the best run, and 0 is the worst or, if lower, random play."


@dataclass(frozen=True, kw_only=True)
class Group:
    """Finished runs with the same settings, one for each seed."""

    label: str
    settings: dict[str, str]
    runs: tuple[Run, ...]
    ranked_by: str = MEAN_RETURN

    def finals(self, metric: str) -> np.ndarray:
        """Return each run's last value of a metric such as `success_rate`, or NaN without one."""
        return np.array([run.final(metric) for run in self.runs])

    @cached_property
    def score(self) -> Estimate:
        """The interquartile mean of the metric that the groups are ranked by."""
        return estimate(interquartile_mean, self.finals(self.ranked_by))

    @property
    def returns(self) -> np.ndarray:
        """The final return of each run."""
        return self.finals(MEAN_RETURN)

    @cached_property
    def final_return(self) -> Estimate:
        """The interquartile mean of `returns`."""
        return estimate(interquartile_mean, self.returns)

    @property
    def limit_excess(self) -> float:
        """The mean of the runs' final `limit_excess`. It is above 0 if they are over a limit."""
        return float(np.nan_to_num(self.finals(EXCESS)).mean())

    @property
    def steps(self) -> int:
        """The median length of a run in env steps."""
        return int(np.median([run.steps for run in self.runs]))

    @property
    def seconds(self) -> float:
        """The median training time of a run."""
        return float(np.median([run.seconds_at(run.steps) for run in self.runs]))

    def baselines(self, metric: str) -> dict[str, Estimate]:
        """Return the interquartile mean of what each baseline scored in these runs' verdicts."""
        scores = defaultdict(list)
        for run in self.runs:
            for name, metrics in run.baselines.items():
                if metric in metrics:
                    scores[name].append(metrics[metric])
        return {name: estimate(interquartile_mean, each) for name, each in scores.items()}

    def improvement_over(self, other: "Group") -> Estimate:
        """Return the probability that a run of this group ends above a run of the other."""
        scores = (group.finals(self.ranked_by) for group in (self, other))
        return estimate(probability_of_improvement, *scores)

    def steps_to(self, threshold: float, metric: str) -> np.ndarray:
        """Return when each run's metric first reached the threshold; infinity if it never did."""
        curves = [run.curves.get(metric) for run in self.runs]
        return np.array([first_crossing(*c, threshold) if c else np.inf for c in curves])


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The groups on one environment, best first."""

    environment: str
    groups: tuple[Group, ...]
    differences: tuple[str, ...]
    """The settings on which the groups differ."""
    metric: str
    """The curve that the threshold refers to, such as `eval/mean_return`."""
    threshold: float | None
    warnings: tuple[str, ...]
    ranked_by: str = MEAN_RETURN

    def baselines(self, metric: str) -> dict[str, Estimate]:
        """Return the baselines' scores, best first, each from the best group that played it."""
        found = {k: x for group in self.groups[::-1] for k, x in group.baselines(metric).items()}
        return dict(sorted(found.items(), key=lambda item: -item[1].value))


def _left_out_because(run: Run, metric: str) -> str | None:
    if PRUNED_TAG in run.tags:
        return "pruned"
    if run.status != "FINISHED":
        return {"FAILED": "failed", "KILLED": "interrupted"}.get(run.status, "unfinished")
    if np.isfinite(run.final(metric)):
        return None
    if metric != MEAN_RETURN:
        return f"without {metric}"
    if run.last_measure(MINUS_HELD_OUT_LOSS) is None:
        return "without a return"
    return f"without a return (--metric {MINUS_HELD_OUT_LOSS} ranks them)"


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def _warnings(
    groups: Sequence[Group], left_out: dict[str, list[Run]], metric: str
) -> Iterator[str]:
    for reason, runs in left_out.items():
        yield f"Left out, {reason}: {_some(run.name for run in runs)}."
    runs = [run for group in groups for run in group.runs]
    steps = [run.steps for run in runs]
    budgets = {run.params.get("total_steps") for run in runs}
    # Runs overshoot one budget a little, each by its own rollout size.
    if len(budgets) > 1 or (runs and max(steps) > 1.1 * min(steps)):
        yield f"Unequal budgets: runs took from {min(steps):,} to {max(steps):,} steps."
    few = [f"#{rank}" for rank, group in enumerate(groups, 1) if len(group.runs) < ENOUGH_SEEDS]
    if few:
        yield f"Too few seeds for a trustworthy interval (under {ENOUGH_SEEDS}): {_some(few)}."
    if over := [f"#{rank}" for rank, group in enumerate(groups, 1) if group.limit_excess > 0]:
        yield f"Over their limits, and so ranked last, the nearest first: {_some(over)}."
    if changed := [run.name for run in runs if changed_in_training(run)]:
        yield f"Kept apart, as a resume changed their settings: {_some(changed)}."
    if stretched := [run.name for run in runs if _schedule_was_stretched(run)]:
        yield f"A resume changed the budget, and so the schedules, of {_some(stretched)}."
    measures = sorted({str(run.last_measure(metric)) for run in runs})
    if len(measures) == 1 and measures[0].startswith("rollout/"):
        yield "Scores are of training episodes, as not every run ended with an evaluation."
    if len(measures) > 1:
        title = "returns" if metric == MEAN_RETURN else f"values of {metric_title(metric)}"
        yield f"Final {title} were measured in different ways: {', '.join(measures)}."


def _schedule_was_stretched(run: Run) -> bool:
    """Return whether a resume changed the budget, and with it the length of a schedule."""
    schedules = [key.removesuffix("kind") for key in run.params if key.endswith(".kind")]
    follows_budget = any(run.params.get(f"{key}steps") == "None" for key in schedules)
    return follows_budget and any(each.key == "total_steps" for each in resume_changes(run.tags))


def _measured_alike(runs: list[Run], metric: str) -> list[Run]:
    """Keep only training scores if some run has no others, so that all are ranked alike."""
    names = curve_names(metric)
    has_no_other = any(run.last_measure(metric) == names.training for run in runs)
    if not (has_no_other and all(names.training in run.curves for run in runs)):
        return runs
    others = set(names) - {names.training}
    return [
        replace(run, curves={name: x for name, x in run.curves.items() if name not in others})
        for run in runs
    ]


def _compare_on(
    environment: str, runs: Sequence[Run], threshold: float | None, metric: str | None
) -> Comparison:
    if metric is None:
        metric, *others = {run.metric for run in runs}
        metric = MEAN_RETURN if others else metric
    left_out: dict[str, list[Run]] = defaultdict(list)
    finished: list[Run] = []
    for run in runs:
        if reason := _left_out_because(run, metric):
            left_out[reason].append(run)
        else:
            finished.append(run)
    finished = _measured_alike(finished, metric)
    seeds: dict[tuple[tuple[str, str], ...], dict[str, Run]] = defaultdict(dict)
    for run, settings in zip(finished, group_settings(finished), strict=True):
        by_seed, seed = seeds[tuple(settings.items())], run.seed or run.id
        if seed in by_seed:
            left_out["repeated later with the same seed and settings"].append(by_seed[seed])
        by_seed[seed] = run
    everyone = [dict(settings) for settings in seeds]
    groups = [
        Group(label=label(own, everyone), settings=own, runs=(*each.values(),), ranked_by=metric)
        for own, each in zip(everyone, seeds.values(), strict=True)
    ]
    # Success rates often tie.
    groups.sort(
        key=lambda x: limits_first(x.limit_excess, x.score.value, x.returns.mean()), reverse=True
    )
    curves = curve_names(metric)
    evaluated = all(curves.evaluation in run.curves for group in groups for run in group.runs)
    return Comparison(
        environment=environment,
        groups=tuple(groups),
        differences=differences(everyone),
        metric=curves.evaluation if evaluated else curves.training,
        threshold=threshold,
        warnings=tuple(_warnings(groups, left_out, metric)),
        ranked_by=metric,
    )


def compare(
    runs: Sequence[Run], *, threshold: float | None = None, metric: str | None = None
) -> list[Comparison]:
    """Group and rank runs, which come oldest first. Returns a comparison for each environment.

    Groups are ranked by `metric`, such as `success_rate`, with higher values first. By default
    that is the `evaluation.metric` of the runs if they agree on it, and else their return.
    """
    runs = with_later_settings(runs)
    return [
        _compare_on(name, [run for run in runs if run.environment == name], threshold, metric)
        for name in sorted({run.environment for run in runs})
    ]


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
    low = min(scores.min(), random.value if random else np.inf)
    high = scores.max()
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
