"""Sell an inventory by a deadline: `examples.order_execution:OrderExecution-v0`.

`OrderFlowExecution-v0` is the same sale, where order flow betrays a hidden drift.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]

PACES = (0.0, 0.5, 1.0, 2.0, 4.0)
"""What each action sells, in multiples of the rate that would spread the rest evenly."""


class OrderExecution(gymnasium.Env[Observation, int]):
    """An episode's return is the sale's proceeds above the average price, in basis points.

    The observation's `order` holds the shares of inventory and of time that are left, and `past`
    the last two price moves. `future` holds the moves to come: it is for a teacher's eyes only.

    Args:
        horizon: Steps until the deadline. The last one sells whatever is left.
        volatility: Standard deviation of a price move, in basis points.
        momentum: Correlation of successive moves: all that the past says about the future.
        impact: Selling a share q of the order in one step costs impact × q² basis points.
    """

    def __init__(
        self,
        horizon: int = 8,
        volatility: float = 10.0,
        momentum: float = 0.5,
        impact: float = 10.0,
    ) -> None:
        self.horizon = horizon
        self.volatility = volatility
        self.momentum = momentum
        self.impact = impact
        self.action_space = spaces.Discrete(len(PACES))
        self.observation_space = spaces.Dict(
            order=spaces.Box(0.0, 1.0, (2,)),
            past=spaces.Box(-np.inf, np.inf, (2,)),
            future=spaces.Box(-np.inf, np.inf, (horizon,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._draw_market()
        self.time = 0
        self.inventory = 1.0
        return self._observe(), {}

    def _draw_market(self) -> None:
        # Two moves before the first sale, then one after each sale, in standard deviations.
        self.moves = self.np_random.standard_normal(2 + self.horizon)
        surprise = np.sqrt(1 - self.momentum**2)
        for i in range(1, len(self.moves)):
            self.moves[i] = self.momentum * self.moves[i - 1] + surprise * self.moves[i]

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        steps_left = self.horizon - self.time
        deadline = steps_left == 1
        sold = self.inventory * (1.0 if deadline else min(PACES[action] / steps_left, 1.0))
        move = self.volatility * self.moves[2 + self.time]
        self.inventory -= sold
        self.time += 1
        # Even selling earns the average price, so only what is held beyond its schedule gains.
        behind_schedule = self.inventory - (1 - self.time / self.horizon)
        reward = behind_schedule * move - self.impact * sold**2
        return self._observe(), float(reward), deadline, False, {"sold": sold}

    def _observe(self) -> Observation:
        future = np.zeros(self.horizon, dtype=np.float32)
        future[: self.horizon - self.time] = self.moves[2 + self.time :]
        return {
            "order": np.array([self.inventory, 1 - self.time / self.horizon], dtype=np.float32),
            "past": self.moves[self.time : self.time + 2].astype(np.float32),
            "future": future,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"moves": self.moves, "time": self.time, "inventory": self.inventory}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moves, self.time, self.inventory = state["moves"], state["time"], state["inventory"]


class OrderFlowExecution(OrderExecution):
    """Prices drift, up or down for a whole episode, and order flow leans the same way.

    `flow` holds the latest imbalances between buyers and sellers. Each is mostly noise, but their
    mean is near the drift. `drift` is the drift itself: it is for a teacher's eyes only.

    Args:
        window: How many imbalances are seen.
        flow_noise: Their standard deviation, where the drift's is 1.
    """

    def __init__(self, window: int = 32, flow_noise: float = 2.0, **kwargs: Any) -> None:
        super().__init__(momentum=0.0, **kwargs)
        self.window, self.flow_noise = window, flow_noise
        self.observation_space = spaces.Dict(
            order=spaces.Box(0.0, 1.0, (2,)),
            flow=spaces.Box(-np.inf, np.inf, (window,)),
            drift=spaces.Box(-np.inf, np.inf, (1,)),
        )

    def _draw_market(self) -> None:
        super()._draw_market()
        self.drift = self.np_random.standard_normal(1)
        self.moves += self.drift / 4
        self.flow = self.np_random.normal(self.drift, self.flow_noise, self.window + self.horizon)

    def _observe(self) -> Observation:
        return {
            "order": super()._observe()["order"],
            "flow": self.flow[self.time : self.time + self.window].astype(np.float32),
            "drift": self.drift.astype(np.float32),
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"drift": self.drift, "flow": self.flow}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.drift, self.flow = state["drift"], state["flow"]


def even_selling(observation: Observation) -> int:
    """The baseline: the same amount at every step."""
    return PACES.index(1.0)


gymnasium.register("OrderExecution-v0", entry_point=f"{__name__}:OrderExecution")
gymnasium.register("OrderFlowExecution-v0", entry_point=f"{__name__}:OrderFlowExecution")
