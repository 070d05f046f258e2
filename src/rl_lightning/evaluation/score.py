"""What some episodes scored, and whether that beats what another player scored on the same ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from rl_lightning.core.output import format_return
from rl_lightning.envs.env_batch import EpisodeResult
from rl_lightning.envs.episode_metrics import SUCCESS_RATE, by_name

RETURN = "mean_return"
Verdict = Literal["better", "unclear", "worse"]

_ROUNDING = 1e-9


class Interval(NamedTuple):
    low: float
    high: float

    def __eq__(self, other: object) -> bool:
        """Also to a list, so that a result equals what JSON makes of it."""
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


def interval_of_mean(values: np.ndarray) -> Interval:
    """Student's 95% interval. One value alone bounds nothing."""
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return Interval(-math.inf, math.inf)
    mean, margin = values.mean(), stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)
    return Interval(float(mean - margin), float(mean + margin))


@dataclass(frozen=True)
class Score:
    seeds: Sequence[int]
    episodes: Sequence[EpisodeResult]
    cap: int
    has_success: bool = False
    """Whether the environment is known to report `is_success`, even if no episode here did."""

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.total for episode in self.episodes])

    @property
    def lengths(self) -> np.ndarray:
        return np.array([episode.length for episode in self.episodes])

    @property
    def capped(self) -> int:
        """How many episodes were cut at `cap` steps before the environment ended them."""
        return sum(not episode.ended for episode in self.episodes)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def metrics(self) -> dict[str, float]:
        """Everything that is logged under `eval/`."""
        reported = by_name([episode.report for episode in self.episodes], self.has_success)
        return {
            RETURN: self.mean_return,
            "std_return": float(self.returns.std()),
            "mean_length": float(self.lengths.mean()),
        } | {name: float(np.mean(values)) for name, values in reported.items()}

    def each(self, metric: str) -> np.ndarray:
        """A metric's value in each episode, or NaN where it has none."""
        if metric in (RETURN, "mean_length"):
            return self.returns if metric == RETURN else self.lengths.astype(float)
        missing = 0.0 if metric == SUCCESS_RATE else np.nan
        return np.array([episode.report.get(metric, missing) for episode in self.episodes])

    def interval(self, metric: str = RETURN) -> Interval:
        values = self.each(metric)
        return interval_of_mean(values[np.isfinite(values)])

    @classmethod
    def joined(cls, scores: Sequence[Self]) -> Self:
        return cls(
            [seed for score in scores for seed in score.seeds],
            [episode for score in scores for episode in score.episodes],
            scores[0].cap,
            any(score.has_success for score in scores),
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

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"


def margin_over(ours: Score, theirs: Score, metric: str = RETURN) -> Margin:
    """A success rate often ties in every episode, and then the return decides."""
    own, other = ours.each(metric), theirs.each(metric)
    is_paired = np.isfinite(own) & np.isfinite(other)
    own, other = own[is_paired], other[is_paired]
    differences = np.where(np.isclose(own, other, rtol=_ROUNDING, atol=0), 0.0, own - other)
    if metric != RETURN and not differences.any():
        return margin_over(ours, theirs)
    interval = interval_of_mean(differences)
    return Margin(metric, float(other.mean()), float(differences.mean()), interval)


def verdict_of(margins: Mapping[str, Margin]) -> Verdict | None:
    """Better than every baseline, worse than one, or else unclear. None without baselines."""
    verdicts = {margin.verdict for margin in margins.values()}
    order: tuple[Verdict, ...] = ("worse", "unclear", "better")
    return next((each for each in order if each in verdicts), None)


def describe_interval(interval: Interval) -> str:
    low, high = map(format_return, interval)
    return f"95%: {low} to {high}" if math.isfinite(interval[0]) else "no interval from one episode"


def describe_verdict(margins: Mapping[str, Margin]) -> str:
    """In a few words, which begin with the verdict itself."""
    verdict = verdict_of(margins)
    names = " and ".join(name for name, each in margins.items() if each.verdict == verdict)
    return f"unclear against {names}" if verdict == "unclear" else f"{verdict} than {names}"


def describe_margin(name: str, margin: Margin) -> str:
    metric = "" if margin.metric == RETURN else f" {margin.metric}"
    difference = "+" * (margin.difference > 0) + format_return(margin.difference)
    return (
        f"{name} scores {format_return(margin.score)}{metric}: "
        f"a lead of {difference} ({describe_interval(margin.interval)})"
    )
