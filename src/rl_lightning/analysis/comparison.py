"""Runs grouped by their settings, and ranked."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_lightning.analysis.grouping import differences, label, settings_of, with_later_settings
from rl_lightning.analysis.reading import (
    EVALUATION_RETURN,
    PRUNED_TAG,
    TRAINING_RETURN,
    Run,
)
from rl_lightning.analysis.statistics import (
    Estimate,
    estimate,
    first_crossing,
    interquartile_mean,
    probability_of_improvement,
)

ENOUGH_SEEDS = 5


@dataclass(frozen=True, kw_only=True)
class Group:
    """Finished runs with the same settings, one for each seed."""

    label: str
    settings: dict[str, str]
    runs: tuple[Run, ...]

    @property
    def returns(self) -> np.ndarray:
        """The final return of each run."""
        return np.array([run.final_return for run in self.runs])

    @cached_property
    def final_return(self) -> Estimate:
        """The interquartile mean of `returns`."""
        return estimate(interquartile_mean, self.returns)

    @property
    def steps(self) -> int:
        """The median length of a run in env steps."""
        return int(np.median([run.steps for run in self.runs]))

    @property
    def seconds(self) -> float:
        """The median training time of a run."""
        return float(np.median([run.seconds_at(run.steps) for run in self.runs]))

    def improvement_over(self, other: "Group") -> Estimate:
        """The probability that a run of this group ends above a run of the other."""
        return estimate(probability_of_improvement, self.returns, other.returns)

    def steps_to(self, threshold: float, metric: str) -> np.ndarray:
        """When each run's metric first reached the threshold; infinity if it never did."""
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
    """The return that the threshold refers to."""
    threshold: float | None
    warnings: tuple[str, ...]


def _left_out_because(run: Run) -> str | None:
    if PRUNED_TAG in run.tags:
        return "pruned"
    if run.status != "FINISHED":
        return {"FAILED": "failed", "KILLED": "interrupted"}.get(run.status, "unfinished")
    return None if np.isfinite(run.final_return) else "without a return"


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def _warnings(groups: Sequence[Group], left_out: dict[str, list[Run]]) -> Iterator[str]:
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
    metrics = sorted({str(run.final_metric) for run in runs})
    if len(metrics) > 1:
        yield f"Final returns were measured in different ways: {', '.join(metrics)}."


def _compare_on(environment: str, runs: Sequence[Run], threshold: float | None) -> Comparison:
    left_out: dict[str, list[Run]] = defaultdict(list)
    seeds: dict[tuple[tuple[str, str], ...], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        if reason := _left_out_because(run):
            left_out[reason].append(run)
            continue
        by_seed, seed = seeds[tuple(settings_of(run).items())], run.seed or run.id
        if seed in by_seed:
            left_out["repeated later with the same seed and settings"].append(by_seed[seed])
        by_seed[seed] = run
    everyone = [dict(settings) for settings in seeds]
    groups = [
        Group(label=label(own, everyone), settings=own, runs=tuple(by_seed.values()))
        for own, by_seed in zip(everyone, seeds.values(), strict=True)
    ]
    groups.sort(key=lambda group: -group.final_return.value)
    evaluated = all(EVALUATION_RETURN in run.curves for group in groups for run in group.runs)
    return Comparison(
        environment=environment,
        groups=tuple(groups),
        differences=differences(everyone),
        metric=EVALUATION_RETURN if evaluated else TRAINING_RETURN,
        threshold=threshold,
        warnings=tuple(_warnings(groups, left_out)),
    )


def compare(runs: Sequence[Run], *, threshold: float | None = None) -> list[Comparison]:
    """One comparison for each environment among the runs, which come oldest first."""
    runs = with_later_settings(runs)
    return [
        _compare_on(name, [run for run in runs if run.experiment == name], threshold)
        for name in sorted({run.experiment for run in runs})
    ]
