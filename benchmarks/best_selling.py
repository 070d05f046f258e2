"""The best policy for `OrderExecution` that cannot see the future, by dynamic programming."""

import numpy as np

from examples.order_execution import PACES, Observation, OrderExecution

_INVENTORIES, _MOVES = np.linspace(0, 1, 401), np.linspace(-5, 5, 201)


class BestSelling:
    """The moves are Markov, so the state is the time, the inventory and the last move."""

    def __init__(self, env: OrderExecution) -> None:
        surprises = _MOVES - env.momentum * _MOVES[:, None]
        chances = np.exp(-(surprises**2) / (2 * (1 - env.momentum**2)))
        chances /= chances.sum(1, keepdims=True)
        self._horizon, self._best = env.horizon, {}
        values = np.zeros((len(_MOVES), len(_INVENTORIES)))
        for left in range(1, env.horizon + 1):
            shares = np.minimum(np.array(PACES) / left, 1) if left > 1 else np.ones(1)
            sold = shares[:, None] * _INVENTORIES
            held = _INVENTORIES - sold
            expected_move = env.volatility * env.momentum * _MOVES[:, None, None]
            q = (held - (left - 1) / env.horizon) * expected_move - env.impact * sold**2
            q += [np.interp(held, _INVENTORIES, row) for row in chances @ values]
            self._best[left], values = q.argmax(1), q.max(1)
        self.expected_return = float(np.average(values[:, -1], weights=np.exp(-(_MOVES**2) / 2)))

    def __call__(self, observation: Observation) -> int:
        inventory, time_left = observation["order"]
        move = np.abs(_MOVES - observation["past"][-1]).argmin()
        held = np.abs(_INVENTORIES - inventory).argmin()
        return int(self._best[round(time_left * self._horizon)][move, held])
