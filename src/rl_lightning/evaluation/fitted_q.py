"""Fitted Q evaluation (Le et al., 2019): what a policy would earn, from another's logged steps.

Q is linear in fixed random features of the observation and the action, so each step of the horizon
is one ridge regression, and there is no rate or budget to tune.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_FEATURES = 512
_RIDGE = 1e-3
_NEGLIGIBLE_DISCOUNT = 1e-3
_LONGEST_HORIZON = 2_000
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

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=-1)

    @property
    def time_limit(self) -> int | None:
        """The greatest length, if an episode was cut there or many end there."""
        is_longest = self.lengths == self.lengths.max()
        is_common = is_longest.sum() >= max(2, 0.05 * len(is_longest))
        was_cut = not self.terminated[self.ends[is_longest]].all()
        return int(self.lengths.max()) if is_common or was_cut else None


class FittedValue(NamedTuple):
    value: float
    standard_error: float


def _features(logs: Episodes) -> tuple[Tensor, Tensor]:
    """Of the logged actions and of the proposed ones."""
    generator = torch.Generator().manual_seed(0)
    logged, proposed = (torch.hstack([logs.states, x]) for x in (logs.actions, logs.proposed))
    widths = [logs.states.shape[1], logs.actions.shape[1]]
    spreads = torch.cat([torch.full((width, 1), width**-0.5) for width in widths])
    weights = spreads * torch.randn(len(spreads), _FEATURES, generator=generator)
    centres = logged[torch.randint(len(logged), (_FEATURES,), generator=generator)]
    biases = -(centres * weights.T).sum(1)
    one, other = (
        torch.hstack([(rows @ weights + biases).relu(), torch.ones(len(rows), 1)])
        for rows in (logged, proposed)
    )
    return one, other


def _ridge(features: Tensor) -> Tensor:
    """The matrix that turns targets into weights."""
    wide = features.double()
    gram = wide.T @ wide
    penalty = _RIDGE * max(len(features), 1) ** 0.5 * torch.eye(len(gram))
    return torch.linalg.solve(gram + penalty, wide.T).float()


def fitted_value(logs: Episodes, gamma: float) -> FittedValue:
    """The standard error is the delta method's: each row's residual, by its pull on the value."""
    limit, rewards = logs.time_limit, logs.rewards
    horizon = limit or _LONGEST_HORIZON
    if gamma < 1:
        horizon = min(horizon, math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, max(gamma, 1e-9))))
    # What follows a time limit is unknown, even where the logs call it a termination.
    goes_on, is_known = np.ones((2, len(rewards)), bool)
    goes_on[logs.ends] = False
    is_known[logs.ends] = logs.terminated[logs.ends] & (logs.lengths != limit)
    known = torch.from_numpy(np.flatnonzero(is_known))
    following = (known + 1).clamp(max=len(rewards) - 1)
    discounts = gamma * torch.from_numpy(goes_on)[known]

    logged, proposed = _features(logs)
    of_known = logged[known]
    with torch.enable_grad():
        pulls = torch.zeros(len(rewards), requires_grad=True)

        def regress(solver: Tensor, features: Tensor, targets: Tensor, rows: Any) -> Tensor:
            with torch.no_grad():
                residuals = targets - features @ (solver @ targets)
            return solver @ (targets + pulls[rows] * residuals)

        of_reward = regress(_ridge(logged), logged, rewards, slice(None))
        solver, values, span = _ridge(of_known), torch.zeros(len(rewards)), 0.0
        least, most = float(rewards.min()), float(rewards.max())
        for _ in range(horizon):
            weights = of_reward + regress(solver, of_known, discounts * values[following], known)
            span = 1 + gamma * span  # no return can lie beyond these bounds
            values = (proposed @ weights).clamp(min(least, least * span), max(most, most * span))
        at_starts = values[torch.from_numpy(logs.ends - logs.lengths + 1)]
        (influence,) = torch.autograd.grad(at_starts.mean(), pulls)
    at_starts = at_starts.detach().double()
    variance = influence.double().square().sum() + at_starts.var(correction=0) / len(at_starts)
    return FittedValue(float(at_starts.mean()), float(variance.sqrt()))


def share_not_covered(logs: Episodes, choices: int) -> float:
    """Of the logged states, those near which nothing like the policy's action was logged."""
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
