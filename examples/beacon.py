"""A task whose difficulty is an attribute, for a curriculum: `examples.beacon:Beacon-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Beacon(gymnasium.Env[np.ndarray, int]):
    """Walk over an endless grid to a beacon that is `distance` moves away. Only arriving pays.

    The observation is the way to the beacon. From far away, a random walk hardly ever arrives.
    """

    def __init__(self, distance: int = 30) -> None:
        self.distance = distance
        self.action_space = spaces.Discrete(len(MOVES))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        distance = round(self.distance)
        across = self.np_random.integers(distance + 1)
        self.way = self.np_random.choice([-1, 1], 2) * (across, distance - across)
        return self.way.astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.way = self.way - MOVES[action]
        left = int(np.abs(self.way).sum())
        info = {"is_success": left == 0, "moves_left": left}
        return self.way.astype(np.float32), float(left == 0), left == 0, False, info

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"way": self.way}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.way = state["way"]


gymnasium.register("Beacon-v0", entry_point=f"{__name__}:Beacon", max_episode_steps=50)
