"""Spread wealth over a few assets, day by day: `examples.portfolio:Portfolio-v0`."""

from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

DAYS = 20_000
LOOKBACKS = (5, 20)
"""The observation averages each asset's log return over these numbers of past days."""


@cache
def synthetic_returns(assets: int, price_seed: int) -> np.ndarray:
    """Daily log returns in percent: noise of 1 around a hidden trend that fades within weeks."""
    trend_spread, persistence = 0.4, 0.95
    shocks, returns = np.random.default_rng(price_seed).standard_normal((2, DAYS, assets))
    trend = np.zeros(assets)
    for day in range(DAYS):
        trend = persistence * trend + trend_spread * np.sqrt(1 - persistence**2) * shocks[day]
        returns[day] += trend
    return returns


class Portfolio(gymnasium.Env[np.ndarray, np.ndarray]):
    """The action is the weights to hold for a day; the reward is log growth in percent.

    The observation is the recent mean returns for each lookback, then the weights now held.
    An episode starts on a random day of a fixed price history.

    Args:
        assets: How many there are to choose from.
        cost: Paid on every purchase and every sale, as a share of its value.
        price_seed: Picks the price history. Evaluate on another seed to hold prices out.
    """

    def __init__(self, assets: int = 3, cost: float = 0.001, price_seed: int = 0) -> None:
        self.assets = assets
        self.cost = cost
        self.returns = synthetic_returns(assets, price_seed)
        self.action_space = spaces.Box(0.0, 1.0, (assets,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (assets * (len(LOOKBACKS) + 1),))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(max(LOOKBACKS), DAYS))
        self.weights = np.full(self.assets, 1 / self.assets)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # Any point of the action space stands for weights, and all zeros for no trade.
        total = action.sum(dtype=np.float64)
        target = action / total if total > 0 else self.weights
        fees = self.cost * np.abs(target - self.weights).sum()
        holdings = target * np.exp(self.returns[self.day] / 100)
        growth = holdings.sum()
        self.weights = holdings / growth
        self.day += 1
        reward = 100 * np.log(growth * (1 - fees))
        # The market goes on when the history runs out, so this is no termination.
        return self._observe(), float(reward), False, self.day == DAYS, {}

    def _observe(self) -> np.ndarray:
        trends = [self.returns[self.day - days : self.day].sum(0) / days for days in LOOKBACKS]
        return np.concatenate([*trends, self.weights], dtype=np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {"day": self.day, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.day, self.weights = state["day"], state["weights"]


def equal_weights(observation: np.ndarray) -> np.ndarray:
    """The baseline: rebalance to the same weight for every asset."""
    assets = len(observation) // (len(LOOKBACKS) + 1)
    return np.full(assets, 1 / assets, dtype=np.float32)


gymnasium.register("Portfolio-v0", entry_point=f"{__name__}:Portfolio", max_episode_steps=50)
