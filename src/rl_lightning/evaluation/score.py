"""What some episodes scored, and whether that beats what another player scored on the same ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from rl_lightning.core.output import format_return
from rl_lightning.envs.env_batch import EpisodeResult
from rl_lightning.envs.episode_metrics import COST, EXCESS, OF_A_RESPONSE, SUCCESS_RATE, by_name

RETURN, WORST_TENTH = "mean_return", "worst_tenth"
Verdict = Literal["better", "unclear", "worse"]

_MUCH_SOONER, _CLEARLY = 0.75, 0.05
_ROUNDING = 1e-9
CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float

    def __eq__(self, other: object) -> bool:
        """Also to a list, so that a result equals what JSON makes of it."""
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


def interval_of_mean(values: np.ndarray) -> Interval:
    """Return Student's interval. One value alone bounds nothing."""
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return Interval(-math.inf, math.inf)
    quantile = stdtrit(count - 1, (1 + CONFIDENCE) / 2)
    mean = values.mean()
    margin = quantile * values.std(ddof=1) / math.sqrt(count)
    return Interval(float(mean - margin), float(mean + margin))


def worst_tenth(returns: np.ndarray) -> float:
    """Return the mean of the lowest tenth, and of one return at least."""
    return float(np.sort(returns)[: math.ceil(len(returns) / 10)].mean())


def _shares_of_worst_tenth(returns: np.ndarray) -> np.ndarray:
    """Return a value for each episode, whose mean is `worst_tenth`, to take an interval from.

    They are the shortfalls below a quantile (Rockafellar and Uryasev, 2000). That is the next
    return above the tenth, as a tail of one episode would otherwise show no variance.
    """
    count = math.ceil(len(returns) / 10)
    quantile = np.sort(returns)[min(count, len(returns) - 1)]
    return quantile + np.minimum(returns - quantile, 0) * len(returns) / count


@dataclass(frozen=True)
class Score:
    """The episodes that one player played, and their statistics."""

    seeds: Sequence[int]
    episodes: Sequence[EpisodeResult]
    cap: int
    has_success: bool = False
    """Whether the environment is known to report `is_success`, even if no episode here did."""
    limits: Mapping[str, float] = field(default_factory=dict)

    def split(self, count: int) -> "list[Score]":
        """Split it into scores of `count` episodes each."""
        parts = (slice(at, at + count) for at in range(0, len(self.seeds), count))
        return [replace(self, seeds=self.seeds[x], episodes=self.episodes[x]) for x in parts]

    @property
    def returns(self) -> np.ndarray:
        """The return of each episode."""
        return np.array([episode.total for episode in self.episodes])

    @property
    def lengths(self) -> np.ndarray:
        """The length of each episode."""
        return np.array([episode.length for episode in self.episodes])

    @property
    def capped(self) -> int:
        """How many episodes were cut at `cap` steps before the environment ended them."""
        return sum(not episode.ended for episode in self.episodes)

    @property
    def mean_return(self) -> float:
        """The mean return of the episodes."""
        return float(self.returns.mean())

    @property
    def metrics(self) -> dict[str, float]:
        """Everything that is logged under `eval/`."""
        reported = by_name([episode.report for episode in self.episodes], self.has_success)
        metrics = {
            RETURN: self.mean_return,
            "std_return": float(self.returns.std()),
            "mean_length": float(self.lengths.mean()),
            WORST_TENTH: worst_tenth(self.returns),
        }
        for name, values in reported.items():
            # An episode that starts near its reference can overshoot by any multiple of that.
            is_response = name.partition("/")[0] in OF_A_RESPONSE and "/" in name
            metrics[name] = float(np.median(values) if is_response else np.mean(values))
        return metrics | ({EXCESS: self.excess} if self.limits else {})

    @property
    def excess(self) -> float:
        """The most that a mean cost is over its limit, as a share of it. Above 0 is too much."""
        over = ((self.cost(key) - most) / (abs(most) or 1) for key, most in self.limits.items())
        return max(over, default=0.0)

    def cost(self, key: str) -> float:
        """Return the mean of one cost's sum over an episode."""
        return float(self.each(COST + key).mean())

    def describe_costs(self) -> list[str]:
        """Return a line for each cost, which says whether it is within its limit."""
        return [
            f"{key} is {format_return(self.cost(key))} "
            f"({describe_interval(self.interval(COST + key))}), "
            f"{'over' if self.cost(key) > most else 'within'} its limit of {most:g}"
            for key, most in self.limits.items()
        ]

    def each(self, metric: str) -> np.ndarray:
        """Return a metric's value in each episode, or NaN where it has none."""
        if metric in (RETURN, "mean_length"):
            return self.returns if metric == RETURN else self.lengths.astype(float)
        if metric == WORST_TENTH:
            return _shares_of_worst_tenth(self.returns)
        missing = 0.0 if metric == SUCCESS_RATE else np.nan
        return np.array([episode.report.get(metric, missing) for episode in self.episodes])

    def interval(self, metric: str = RETURN) -> Interval:
        """Return the 95% interval of a metric's mean."""
        values = self.each(metric)
        return interval_of_mean(values[np.isfinite(values)])

    @classmethod
    def joined(cls, scores: Sequence[Self]) -> Self:
        """Join several scores of one player into one."""
        return cls(
            [seed for score in scores for seed in score.seeds],
            [episode for score in scores for episode in score.episodes],
            scores[0].cap,
            any(score.has_success for score in scores),
            scores[0].limits,
        )


@dataclass(frozen=True)
class Margin:
    """How a player fared against another, on the same episodes."""

    metric: str
    score: float
    """The other's mean."""
    difference: float
    """The player's mean less the other's."""
    interval: Interval
    """The 95% interval of the difference, paired by episode."""
    over_limits: tuple[bool, bool] = (False, False)
    """Whether the player, and whether the other, was over a limit. That counts before any score."""
    wins_by_ending: bool = False
    """Whether the player loses more at each step than the other, and leads by ending sooner."""

    @property
    def verdict(self) -> Verdict:
        """`better`, `unclear` or `worse`. Keeping within the limits counts before any score."""
        (low, high), (is_over, is_other_over) = self.interval, self.over_limits
        if is_over and is_other_over:
            return "unclear"
        if is_over or is_other_over:
            return "worse" if is_over else "better"
        if low > 0 and not self.wins_by_ending:
            return "better"
        return "worse" if high < 0 else "unclear"


def margin_over(ours: Score, theirs: Score, metric: str = RETURN) -> Margin:
    """Compare two players on the same episodes.

    Where the metric always ties, the return decides.
    """
    own, other = ours.each(metric), theirs.each(metric)
    is_paired = np.isfinite(own) & np.isfinite(other)
    own, other = own[is_paired], other[is_paired]
    differences = np.where(np.isclose(own, other, rtol=_ROUNDING, atol=0), 0.0, own - other)
    if metric != RETURN and not differences.any():
        return margin_over(ours, theirs)
    interval = interval_of_mean(differences)
    over = ours.excess > 0, theirs.excess > 0
    by_ending = metric == RETURN and interval.low > 0 and _only_ends_sooner(ours, theirs)
    return Margin(metric, float(other.mean()), float(differences.mean()), interval, over, by_ending)


def _only_ends_sooner(ours: Score, theirs: Score) -> bool:
    """Reaching a goal also ends an episode, but is reported as a success, or costs no more."""
    own, other = (each.returns.sum() / max(each.lengths.sum(), 1) for each in (ours, theirs))
    is_sooner = ours.lengths.mean() < _MUCH_SOONER * theirs.lengths.mean()
    succeeds = ours.metrics.get(SUCCESS_RATE, 0.0) > 0.5
    return bool(is_sooner and not succeeds and own < 0 and own < other - _CLEARLY * abs(other))


def margins_over(ours: Score, baselines: Mapping[str, Score], metric: str) -> dict[str, Margin]:
    """Compare a player with each baseline. Each rival team has to beat it on its own episodes."""
    teams = {name.split("/")[1]: name for name in ours.metrics if name.startswith("team/")}
    if metric != RETURN or not any(np.isnan(ours.each(name)).any() for name in teams.values()):
        return {name: margin_over(ours, theirs, metric) for name, theirs in baselines.items()}
    return {
        f"{name} as {team}": margin_over(ours, theirs, of_team)
        for name, theirs in baselines.items()
        for team, of_team in sorted(teams.items())
    }


def limits_first(excess: float, *scores: float) -> tuple[float, ...]:
    """Return a key to sort by. Higher is better: nearer to the limits, then by each score."""
    return -max(excess, 0.0), *scores


def rank(metrics: Mapping[str, float], metric: str) -> tuple[float, ...]:
    """Return a key to sort evaluations by: the limits, then `metric`, then the return."""
    scores = (metrics.get(name, -math.inf) for name in (metric, RETURN))
    return limits_first(metrics.get(EXCESS, 0.0), *scores)


def verdict_of(margins: Mapping[str, Margin]) -> Verdict | None:
    """Return `better` than every baseline, `worse` than one, or `unclear`. None without any."""
    verdicts = {margin.verdict for margin in margins.values()}
    order: tuple[Verdict, ...] = ("worse", "unclear", "better")
    return next((each for each in order if each in verdicts), None)


def describe_interval(interval: Interval) -> str:
    """Put a 95% interval into words."""
    low, high = map(format_return, interval)
    return (
        f"95%: {low} to {high}" if math.isfinite(interval.low) else "no interval from one episode"
    )


def describe_verdict(margins: Mapping[str, Margin]) -> str:
    """Put the verdict into a few words, which begin with the verdict itself."""
    verdict = verdict_of(margins)
    if verdict == "unclear" and all(each.over_limits[0] for each in margins.values()):
        return "unclear, as no player is within the limits"
    if verdict == "unclear" and any(each.wins_by_ending for each in margins.values()):
        return "unclear, as the policy leads only by ending its episodes early"
    names = " and ".join(name for name, each in margins.items() if each.verdict == verdict)
    return f"unclear against {names}" if verdict == "unclear" else f"{verdict} than {names}"


def describe_margin(name: str, margin: Margin) -> str:
    """Put the comparison with one baseline into words."""
    metric = "" if margin.metric == RETURN else f" {margin.metric}"
    over = ", over a limit" if margin.over_limits[1] else ""
    difference = ("+" if margin.difference > 0 else "") + format_return(margin.difference)
    return (
        f"{name} scores {format_return(margin.score)}{metric}{over}: "
        f"a lead of {difference} ({describe_interval(margin.interval)})"
    )
