"""What went wrong in a run and what to try, from the curves that it kept and its verdict.

Each rule has a strict threshold, which healthy runs do not reach. Most have a loose one too, which
counts only where the policy failed to beat its baselines. `benchmarks/advice.py` has their cases.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_lightning.core.output import format_return
from rl_lightning.core.schedules import value_at
from rl_lightning.core.validation import flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.episode_metrics import COST, EXCESS, STEADY_ERROR
from rl_lightning.evaluation.judgement import Judgement
from rl_lightning.evaluation.score import RETURN, margin_over
from rl_lightning.networks.policy import Policy

WEIGHT_SIZE, WEIGHT_CHANGE = "weights/size", "weights/change"
"""The norm of the policy's weights, and that of an epoch's change as a share of it."""
WITHIN_LIMITS = "eval/within_limits"
"""1 for an evaluation that met the limits, and 0 for one that did not."""

_KEPT = (
    "rollout/episode_return",
    "rollout/episode_length",
    "eval/mean_return",
    WITHIN_LIMITS,
    "policy/kl",
    "policy/entropy",
    "value/explained_variance",
    WEIGHT_SIZE,
    WEIGHT_CHANGE,
)
_MOST_POINTS = 50
_NO_LEARNING = 0.01  # the weights' whole change, as a share of their size
_TRAINING_RETURN, _ENTROPY = "rollout/episode_return", "policy/entropy"


def _merge_a_pair(points: list[list[float]]) -> None:
    """Merge the two points that stand for the fewest reports, so that points cover the run evenly.

    The first point stays, as what the run began with.
    """
    at = min(range(1, len(points) - 1), key=lambda i: points[i][2] + points[i + 1][2])
    pair = np.array(points[at : at + 2])
    step, value = np.average(pair[:, :2], axis=0, weights=pair[:, 2])
    points[at : at + 2] = [[round(step), float(value), int(pair[:, 2].sum())]]


class History:
    """The curves of a run that its advice rests on, each of at most 50 points."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.points: dict[str, list[list[float]]] = {k: list(x) for k, x in (saved or {}).items()}
        """By metric: a step, a value, and the number of reports that these are the means of."""
        self._weights: torch.Tensor | None = None

    @property
    def is_partial(self) -> bool:
        """Whether it begins in the middle of a run."""
        return bool(self.points.get(WEIGHT_SIZE)) and self.points[WEIGHT_SIZE][0][0] > 0

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add an epoch's metrics, and merge old points to keep each curve short."""
        if (excess := metrics.get(f"eval/{EXCESS}")) is not None:
            metrics = {**metrics, WITHIN_LIMITS: excess <= 0}
        for name in _KEPT:
            if np.isfinite(value := float(metrics.get(name, np.nan))):
                points = self.points.setdefault(name, [])
                points.append([step, value, 1])
                if len(points) > _MOST_POINTS:
                    _merge_a_pair(points)

    @torch.no_grad()
    def add_weights(self, step: int, policy: Policy) -> None:
        """Add the size of the policy's weights, and how far they moved since the last call."""
        networks = nn.ModuleList(each.network for each in policy.each())
        learning = [each.flatten() for each in networks.parameters() if each.requires_grad]
        weights = torch.cat(learning).float() if learning else None
        before = self._weights
        self._weights = weights
        if weights is None:
            return
        size = float(weights.norm())
        if before is not None and before.shape == weights.shape:
            change = float((weights - before).norm()) / max(size, 1e-30)
            self.add(step, {WEIGHT_SIZE: size, WEIGHT_CHANGE: change})
        elif WEIGHT_SIZE not in self.points:
            self.add(step, {WEIGHT_SIZE: size})

    def values(self, name: str, start: float = 0.0, end: float = 1.0) -> np.ndarray:
        """Return a curve's values between two shares of the steps so far."""
        steps, values, _ = np.reshape(self.points.get(name, []), (-1, 3)).T
        steps = steps - (self.points[WEIGHT_SIZE][0][0] if self.is_partial else 0)
        shares = steps / max(steps.max(initial=0), 1)
        return values[(start <= shares) & (shares <= end)]

    def total(self, name: str) -> float:
        """Return the sum of a metric over all epochs."""
        return sum(value * reports for _, value, reports in self.points.get(name, []))

    def mean(self, name: str, start: float = 0.0, end: float = 1.0) -> float:
        """Return the mean of `values`, or NaN without any, so that any comparison is false."""
        values = self.values(name, start, end)
        return float(values.mean()) if len(values) else np.nan


@dataclass(frozen=True)
class Evidence:
    """All that the rules of advice may look at."""

    algorithm: Algorithm[Any]
    history: History
    judgement: Judgement

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The algorithm's settings, by dotted key."""
        return flatten(self.algorithm.settings)

    @property
    def lags(self) -> bool:
        """Whether the policy failed to beat its baselines."""
        return self.judgement.verdict in ("worse", "unclear")

    def threshold(self, strict: float, loose: float) -> float:
        """Return the loose threshold if the policy lags, and else the strict one."""
        return loose if self.lags else strict

    @property
    def lr(self) -> float:
        """The learning rate at the start."""
        return value_at(self.algorithm.optimizer_config.lr, 0, self.algorithm.total_steps)

    @property
    def baseline_return(self) -> float:
        """The return of the worst baseline, or without any the first that training saw."""
        played = [each.mean_return for each in self.judgement.baselines.values() if each]
        return min(played or self.history.values(_TRAINING_RETURN)[:1].tolist() or [math.nan])


_TO_MEET_A_LIMIT = "Try a larger model.total_steps, or a model.limits somewhat below the true ones."


def over_the_limits(run: Evidence) -> str | None:
    """Advise on a best policy that breaks a cost limit."""
    best = run.judgement.best
    if best.excess <= 0:
        return None
    what = "The limits are not met on fresh episodes"
    if not run.history.total(WITHIN_LIMITS):
        what = "The limits were never met"
    fix = _TO_MEET_A_LIMIT if run.algorithm.limits else "Train under them, with model.limits."
    return f"{what}: the best policy is over by {best.excess:.0%}. {fix}"


def steady_error_grew(run: Evidence) -> str | None:
    """Advise on a steady error above a rival's, which a better return can hide."""
    (_, own), *rivals = run.judgement.responders.items()
    for (player, theirs), name in itertools.product(rivals, own.episodes[0].responses):
        metric = f"{STEADY_ERROR}/{name}"
        ours, other = own.metrics[metric], theirs.metrics[metric]
        if ours > 2 * other and margin_over(own, theirs, metric).interval.low > 0:
            return (
                f"The steady error of {name} is {ours:.3g}, against {player}'s {other:.3g}. If "
                "that matters, pay for the error's size and not for its square."
            )
    return None


def over_limits_in_training(algorithm: Algorithm[Any], latest: Mapping[str, float]) -> list[str]:
    """Advise on limits that training ended over, for a run that does not evaluate."""
    return [
        f"The limit on {key} is not met: training ended at {format_return(cost)}, over {most:g}. "
        + _TO_MEET_A_LIMIT
        for key, most in algorithm.evaluation.limits.items()
        if (cost := latest.get(f"rollout/{COST}{key}", most)) > most
    ]


def no_reward(run: Evidence) -> str | None:
    """Advise on a run in which nearly every episode had the same, lowest return."""
    judgement = run.judgement
    trained = run.history.values(_TRAINING_RETURN)
    scores = judgement.best, judgement.last, *filter(None, judgement.baselines.values())
    returns = np.concatenate([each.returns for each in scores])
    # Equal returns may also be the best that there are, unless random play gets them too.
    has_explored = judgement.baselines.get("random") or (len(trained) and not np.ptp(trained))
    share = np.mean(returns == returns.min())
    if share < 0.95 or not has_explored or judgement.verdict == "better":
        return None
    if run.algorithm.env_info.goal_methods and "replay.hindsight" in run.settings:
        fix = "Learn from the goals that it did reach, with model.replay.hindsight 0.8"
    elif "streams" in run.settings:
        streams = "{reward: {}, novelty: {source: curiosity}}"
        fix = f"Reward novelty, with model.streams '{streams}'"
    elif run.settings.get("replay.noise_steps", 0) is None:
        fix = "Explore with noise that lasts, with model.replay.noise_steps 1000"
    else:
        fix = "Give it demonstrations, with model.data.source"
    return (
        f"No reward was seen: {share:.0%} of the episodes returned {format_return(returns.min())}, "
        f"whatever was done. {fix}, or make the reward say when it gets closer."
    )


def wins_by_ending(run: Evidence) -> str | None:
    """Advise on a policy that leads only by ending its episodes early."""
    names = [name for name, each in run.judgement.margins.items() if each.wins_by_ending]
    if not names or (other := run.judgement.baselines.get(names[-1])) is None:
        return None
    return (
        f"The policy wins by ending its episodes: after {run.judgement.best.lengths.mean():,.0f} "
        f"steps, where {names[-1]} lasts {other.lengths.mean():,.0f} and loses less at each. Every "
        "step costs, so an end saves all that would follow. If it is a failure, charge at least "
        "that much for it, or pay for each step. If it is the goal, report is_success in info."
    )


def has_learned(history: History, is_tuning: bool) -> bool:
    """Return whether the weights moved enough for a lead to be due to learning."""
    moved = history.total(WEIGHT_CHANGE)
    return is_tuning or history.is_partial or not 0 < moved < _NO_LEARNING


def updates_too_large(run: Evidence) -> str | None:
    """Advise on a large KL divergence, or on weights that grew many times over."""
    sizes = run.history.values(WEIGHT_SIZE)
    kl = run.history.values("policy/kl")
    growth = sizes[-1] / max(sizes[0], 1e-30) if len(sizes) else 1.0
    # A teacher moves the policy far on purpose, and a mirror image counts as a move.
    is_measure = not (run.settings.get("teacher.checkpoint") or run.settings.get("symmetry"))
    if is_measure and len(kl) and (worst := np.quantile(kl, 0.9)) > run.threshold(0.5, 0.1):
        sign = f"the policy moved by a KL divergence of {worst:.2g} at a time, where 0.02 is usual"
    elif growth > run.threshold(25, 8):
        sign = f"the weights grew to {growth:,.0f} times their size"
    else:
        return None
    lr = min(run.lr / 10, 1e-3)
    return f"The updates are too large: {sign}. Try model.optimizer.lr {lr:.2g}."


def updates_too_small(run: Evidence) -> str | None:
    """Advise on weights that hardly moved."""
    changes = run.history.values(WEIGHT_CHANGE)
    moved = run.history.total(WEIGHT_CHANGE)
    is_tuning = run.algorithm.warms_up_with_policy or run.history.is_partial
    if not len(changes) or moved >= run.threshold(0 if is_tuning else 0.02, 0.05):
        return None
    if stuck_at_a_bound(run):  # which is why they did not move
        return None
    fix = "a larger model.total_steps"
    if run.lr < 3e-4:
        fix = f"model.optimizer.lr {1e-4 if is_tuning and run.lr < 1e-4 else 1e-3:g}, or {fix}"
    return f"The updates are too small: the weights moved by {moved:.2%} in all. Try {fix}."


def stuck_at_a_bound(run: Evidence) -> str | None:
    """Advise on an action that nearly always sat at one of its bounds."""
    if not run.lags or (share := run.judgement.share_at_bound) < 0.9:
        return None
    fix = "model.network.normalize_observations true"
    if run.algorithm.policy.config.normalize_observations:
        fix = f"model.optimizer.lr {run.lr / 3:.2g}, or narrower model.env.action_bounds"
    return (
        f"An action is stuck at a bound: it was there in {share:.0%} of the steps, where it gets "
        f"no gradient. Try {fix}."
    )


def entropy_gone(run: Evidence) -> str | None:
    """Advise on a policy whose entropy collapsed early."""
    actions = run.algorithm.policy.actions
    early = run.history.mean(_ENTROPY, 0.25, 0.5)
    if not run.lags or "entropy_weight" not in run.algorithm.schedules:
        return None
    # That of a choice that is nearly certain, and of a Gaussian with a deviation of 0.04.
    if not early < 0.05 * len(actions.sizes) - 1.8 * actions.continuous_size:
        return None
    weight = value_at(run.algorithm.schedules["entropy_weight"], 0, run.algorithm.total_steps)
    return (
        f"The entropy is gone: it was {early:.2g} before half of the run, so the policy stopped "
        f"exploring early. Try model.entropy_weight {max(10 * weight, 0.1):.2g}."
    )


def critic_explains_nothing(run: Evidence) -> str | None:
    """Advise on a critic with no explained variance, in a run no better than chance."""
    explained = run.history.mean("value/explained_variance", 0.5)
    # Where every episode is the same, there is no variance to explain.
    varies = np.ptp(run.judgement.last.returns) > 0
    # Noise in the rewards cannot be explained either, but then a policy still beats chance.
    over_chance = run.judgement.margins.get("random")
    is_at_chance = run.lags and not (over_chance and over_chance.interval.low > 0)
    if not (is_at_chance and varies and explained < 0.05 and run.judgement.last.lengths.max() > 1):
        return None
    scalings = "rollout.normalize_returns", "rollout.scale_rewards", "network.unit_free"
    if abs(run.judgement.best.mean_return) > 100 and not any(map(run.settings.get, scalings)):
        fix = "Returns may be too large for it: try model.rollout.normalize_returns true"
    elif not run.algorithm.policy.config.normalize_observations:
        fix = "Its inputs may be too large: try model.network.normalize_observations true"
    elif run.algorithm.policy.config.memory is None:
        fix = (
            "Observations may lack what decides the reward: add it, or try model.network.memory gru"
        )
    else:
        fix = "Observations may lack what decides the reward: add it to them"
    return (
        f"The critic explains nothing: {max(explained, 0):.0%} of the variance of returns. {fix}."
    )


def discount_too_short(run: Evidence) -> str | None:
    """Advise on a discount whose horizon is far shorter than the episodes."""
    gamma = run.algorithm.gamma
    length = run.judgement.best.lengths.mean()
    horizon = 1 / max(1 - gamma, 1e-9)
    is_short = horizon * run.threshold(25, 4) < length and (run.lags or horizon < 20)
    if not is_short or run.settings.get("gamma") == "auto" or run.algorithm.env.duration:
        return None
    digits = min(max(math.ceil(math.log10(length)), 2), 4)
    return (
        f"The discount is too short for the episodes: it looks about {horizon:,.0f} steps ahead, "
        f"and they last {length:,.0f}. Try model.gamma 0.{'9' * digits}."
    )


def greedy_below_sampled(run: Evidence) -> str | None:
    """Advise on greedy actions that score far below sampled ones."""
    greedy, sampled = run.judgement.last, run.judgement.sampled
    if sampled is None or (margin := margin_over(sampled, greedy)).verdict != "better":
        return None
    if margin.difference < 0.3 * abs(sampled.mean_return - run.baseline_return):
        return None
    return (
        f"Greedy actions score far below sampled ones: {format_return(greedy.mean_return)} against "
        f"{format_return(sampled.mean_return)}. Set model.evaluation.deterministic false and "
        "sample in use too, or give it what it cannot see with model.network.memory gru."
    )


def fell_from_best(run: Evidence) -> str | None:
    """Advise on a last policy that is far below an earlier one."""
    best, last = run.judgement.best, run.judgement.last
    margin = margin_over(best, last)
    if any(margin.over_limits):
        return None
    gain = best.mean_return - run.baseline_return
    if margin.verdict != "better" or margin.difference < 0.25 * gain:
        return None
    falling = f"{{kind: linear, start: {min(run.lr / 3, 1e-3):.1e}, end: 0}}"
    return (
        f"The policy fell from an earlier best: from {format_return(best.mean_return)} to "
        f"{format_return(last.mean_return)}. Use best.ckpt, and try a lower learning rate "
        f"that falls, with model.optimizer.lr '{falling}'."
    )


def still_rising(run: Evidence) -> str | None:
    """Advise on a return that had not levelled off by the end."""
    evaluations = run.history.values(f"eval/{RETURN}")
    history = run.history
    curve = _TRAINING_RETURN if len(history.values(_TRAINING_RETURN)) > 3 else f"eval/{RETURN}"
    first, before, last = (history.mean(curve, *x) for x in ((0, 0.25), (0.5, 0.75), (0.76, 1)))
    bends = np.abs(np.diff(history.values(curve), 2))
    noise = np.median(bends) if bends.size else 0
    latest_gain = np.diff(evaluations[-2:]).sum() if len(evaluations) > 1 else math.inf
    has_levelled = latest_gain < 0.03 * (last - first)
    if has_levelled or not last - before > max(0.25 * (last - first), noise):
        return None
    return (
        f"The return was still rising at the end: from {format_return(before)} to "
        f"{format_return(last)} over the last quarter. "
        f"Try model.total_steps {3 * run.algorithm.total_steps}."
    )


Rule = Callable[[Evidence], str | None]

ROOT_CAUSES: tuple[Rule, ...] = (no_reward, wins_by_ending, updates_too_large, updates_too_small)
"""The first of these that holds would explain every other sign, so it is given alone."""
SIGNS: tuple[Rule, ...] = (
    stuck_at_a_bound,
    entropy_gone,
    critic_explains_nothing,
    discount_too_short,
    greedy_below_sampled,
    fell_from_best,
    still_rising,
)


def _without_a_cause(run: Evidence) -> str:
    margins = run.judgement.margins
    ties = [name for name, margin in margins.items() if not any(margin.interval)]
    if ties and run.judgement.verdict == "unclear":
        return (
            f"The policy scores just what {ties[0]} does, in every episode. Either nothing does "
            "better, or the reward does not depend on the action as you meant it to."
        )
    if all(margin.difference > 0 for margin in margins.values()):
        episodes = 4 * len(run.judgement.best.seeds)
        return (
            "The policy leads, but by less than the episodes differ. Try "
            f"model.evaluation.episodes {episodes} to tell, or a larger model.total_steps."
        )
    longer = f"model.total_steps {3 * run.algorithm.total_steps}"
    rivals = run.judgement.rivals.keys() & margins.keys()
    if any(margins[name].difference < 0 for name in rivals):
        return f"No one cause stands out. Try {longer}."  # a rule shows that the task can be done
    return (
        "No one cause stands out. See that the observations hold what a good action depends on, "
        f"then try {longer}."
    )


def advise(run: Evidence) -> list[str]:
    """Return every piece of advice that applies to a run."""

    def sentences(rules: tuple[Rule, ...]) -> list[str]:
        return [sentence for rule in rules if (sentence := rule(run))]

    advice = sentences((over_the_limits,)) + (sentences(ROOT_CAUSES)[:1] or sentences(SIGNS))
    margins = run.judgement.margins.values()
    is_behind = any(each.verdict != "better" for each in margins)
    advice = advice or ([_without_a_cause(run)] if is_behind else [])
    return advice + sentences((steady_error_grew,))
