"""Fitted Q evaluation (Le et al., 2019): what a policy would earn, from another's logged steps.

Q is linear in fixed random features of the observation and the action, so each step of the horizon
is one ridge regression, and there is no rate or budget to tune.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.experience.logged.steps import is_time_limit

_FEATURES, _FEW_FEATURES = 512, 32
_RIDGE = 1e-3
_NEGLIGIBLE_DISCOUNT = 1e-3
_OPEN_HORIZON = 2_000
_BLOCK, _MOST_BLOCKS = 200, 4
_QUERIES, _NEIGHBOURS, _NEAR = 1_000, 32, 0.2


@dataclass(frozen=True)
class Episodes:
    """Whole episodes, one after another, with a row for each step."""

    states: Tensor
    """Standardised."""
    actions: Tensor
    """Choices are one-hot, and the rest is raw."""
    proposed: Tensor
    """What the policy would have done instead."""
    rewards: Tensor
    terminated: np.ndarray
    ends: np.ndarray
    """The last row of each episode."""
    durations: np.ndarray
    """The length of each step, in the units of time that γ is for."""

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.diff(self.ends, prepend=-1)

    @property
    def time_limit(self) -> int | None:
        """The greatest length, if an episode was cut there or many end there."""
        is_longest = self.lengths == self.lengths.max()
        was_cut = not self.terminated[self.ends[is_longest]].all()
        return int(self.lengths.max()) if is_time_limit(self.lengths) or was_cut else None


class FittedValue(NamedTuple):
    """An estimate of a policy's value, with its standard error and its bounds."""

    value: float
    standard_error: float
    """For the chance in the logs, and the fit's own error."""
    least: float
    most: float
    """No return lies beyond these two."""


def horizons(lengths: np.ndarray, terminated: np.ndarray) -> dict[int, float]:
    """Return the chance that an episode is cut at each length, unless it terminates first.

    It is Kaplan and Meier's estimate, so that a policy has as long as the logged episodes had.
    """
    chances = {}
    left = 1.0
    longest = int(lengths.max())
    for length, count in zip(*np.unique(lengths[~terminated], return_counts=True), strict=True):
        chances[int(length)] = left * count / (count + (lengths > length).sum())
        left -= chances[int(length)]
    if longest not in chances:
        chances[longest if is_time_limit(lengths) else max(longest, _OPEN_HORIZON)] = left
    return chances


def _features(logs: Episodes, count: int) -> tuple[Tensor, Tensor]:
    """Return random features of the states with the logged actions, and with the proposed ones."""
    generator = torch.Generator().manual_seed(0)
    logged, proposed = (torch.hstack([logs.states, x]) for x in (logs.actions, logs.proposed))
    widths = [logs.states.shape[1], logs.actions.shape[1]]
    stds = torch.cat([torch.full((width, 1), width**-0.5) for width in widths])
    weights = stds * torch.randn(len(stds), count, generator=generator)
    centres = logged[torch.randint(len(logged), (count,), generator=generator)]
    biases = -(centres * weights.T).sum(1)
    one, other = (
        torch.hstack([(rows @ weights + biases).relu(), torch.ones(len(rows), 1)])
        for rows in (logged, proposed)
    )
    return one, other


def _ridge(features: Tensor) -> Tensor:
    """Return the matrix that turns targets into weights."""
    wide = features.double()
    gram = wide.T @ wide
    penalty = _RIDGE * max(len(features), 1) ** 0.5 * torch.eye(len(gram))
    return torch.linalg.solve(gram + penalty, wide.T).float()


def _bounds(logs: Episodes, gamma: float, steps: int) -> np.ndarray:
    """[steps, 2]: the least and most that can be earned in 1, 2, ... steps. An end pays once."""
    signed = logs.rewards.double().numpy()[:, None] * [-1, 1]
    going_on = signed[~logs.terminated].max(0, initial=-np.inf)
    bounds = [signed.max(0)]
    extremes = gamma ** np.array([[logs.durations.min()], [logs.durations.max()]], float)
    for _ in range(steps - 1):
        later = (extremes * bounds[-1]).max(0)
        bounds.append(np.maximum(bounds[0], going_on + later if gamma else -np.inf))
    return np.array(bounds) * [-1, 1]


def _at_horizon(values: list[Tensor], horizon: int, gamma: float) -> Tensor:
    """Return the value at the horizon, given those of 1, 2, ... steps.

    Beyond them, gains fade as those of the last blocks.
    """
    if horizon <= len(values):
        return values[horizon - 1]
    first, second, third = (values[-1 - blocks * _BLOCK] for blocks in (2, 1, 0))
    ratio = ((third - second).mean() / (second - first).mean()).detach().nan_to_num()
    fading = float(ratio.clamp(0, gamma**_BLOCK))
    blocks = (horizon - len(values)) / _BLOCK
    factor = blocks if fading == 1 else fading * (1 - fading**blocks) / (1 - fading)
    return third + factor * (third - second)


def _values_at_starts(
    logs: Episodes, gamma: float, bounds: np.ndarray, features: int, pulls: Tensor
) -> list[Tensor]:
    """Return the values of the episodes' first states, over 1, 2, ... steps.

    Each row's target moves by its residual times its entry of `pulls`. The one further entry gives
    back that share of what the bounds cut off.
    """
    # What follows a time limit is unknown, even where the logs call it a termination.
    goes_on, is_known = np.ones((2, len(logs.rewards)), bool)
    goes_on[logs.ends] = False
    is_known[logs.ends] = logs.terminated[logs.ends] & (logs.lengths != logs.time_limit)
    known = torch.from_numpy(np.flatnonzero(is_known))
    following = (known + 1).clamp(max=len(logs.rewards) - 1)
    discounts = torch.from_numpy(gamma**logs.durations * goes_on).float()[known]
    starts = torch.from_numpy(logs.ends - logs.lengths + 1)

    def regress(solver: Tensor, features: Tensor, targets: Tensor, rows: Any) -> Tensor:
        with torch.no_grad():
            residuals = targets - features @ (solver @ targets)
        return solver @ (targets + pulls[rows] * residuals)

    logged, proposed = _features(logs, features)
    of_known = logged[known]
    of_reward = regress(_ridge(logged), logged, logs.rewards, slice(-1))
    solver = _ridge(of_known)
    values = torch.zeros(len(logs.rewards))
    at_starts = []
    for least, most in bounds[: _MOST_BLOCKS * _BLOCK].tolist():
        weights = of_reward + regress(solver, of_known, discounts * values[following], known)
        values = (free := proposed @ weights).clamp(least, most)
        values = values + pulls[-1] * (free - values).detach()
        at_starts.append(values[starts].double())
    return at_starts


def fitted_value(logs: Episodes, gamma: float, chances: Mapping[int, float]) -> FittedValue:
    """Return the mean value of the episodes' starts, over the `horizons` in `chances`.

    Chance is the delta method's: each row's residual, by its pull on the value. The fit's own
    error shows in what the bounds had to cut off, and in how a fit with few features differs.
    """
    steps, of_step = max(chances), gamma ** float(logs.durations.mean())
    if of_step < 1:
        steps = min(steps, math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, max(of_step, 1e-9))))
    bounds = _bounds(logs, gamma, steps)
    least, most = ([*chances.values()] @ bounds[np.minimum([*chances], steps) - 1]).tolist()

    def fitted(features: int, pulls: Tensor) -> Tensor:
        values = _values_at_starts(logs, gamma, bounds, features, pulls)
        terms = [x * _at_horizon(values, min(h, steps), of_step) for h, x in chances.items()]
        return torch.stack(terms).sum(0)

    with torch.enable_grad():
        pulls = torch.zeros(len(logs.rewards) + 1, requires_grad=True)
        at_starts = fitted(_FEATURES, pulls)
        (influence,) = torch.autograd.grad(at_starts.mean(), pulls)
    at_starts = at_starts.detach()
    variance = influence.double().square().sum() + at_starts.var(correction=0) / len(at_starts)
    variance += (at_starts - fitted(_FEW_FEATURES, pulls.detach())).mean().square()
    value = min(max(float(at_starts.mean()), least), most)
    return FittedValue(value, float(variance.sqrt()), least, most)


def share_not_covered(logs: Episodes, choices: int) -> float:
    """Return the share of logged states near which nothing like the policy's action was logged."""
    rows = torch.linspace(0, len(logs.states) - 1, min(_QUERIES, len(logs.states))).long()
    count = min(max(_NEIGHBOURS, 8 * choices), len(logs.states))
    distances = torch.cdist(logs.states[rows], logs.states)
    distances[torch.arange(len(rows)), rows] = -1  # so that each is its own first neighbour
    nearby = logs.actions[distances.topk(count, largest=False).indices]

    def gaps(actions: Tensor, among: Tensor) -> Tensor:
        return (among - actions[rows, None]).abs().amax(2).amin(1)

    # As near as most logged actions are to the others, but never another choice.
    usual = float(gaps(logs.actions, nearby[:, 1:]).quantile(0.9)) if count > 1 else 0.0
    return float((gaps(logs.proposed, nearby) > min(max(_NEAR, usual), 0.99)).float().mean())
