"""An image, a vector and two reward streams: `examples.catch:Catch-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


class Catch(gymnasium.Env[Observation, int]):
    """Move a paddle left (0), not at all (1) or right (2) to meet a falling ball.

    Only `image` shows the ball and only `paddle` gives the paddle's place, so a policy needs both.
    The reward is the sum of two entries of `info`: `catch`, which is 1 or −1 when the ball lands,
    and `effort`, which is −1/20 for each move.
    """

    def __init__(self, size: int = 7) -> None:
        self.size = size
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (size, size, 3), np.uint8),
            paddle=spaces.Box(0.0, 1.0, (size,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = 0
        self.column, self.paddle = self.np_random.integers(self.size, size=2).tolist()
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        move = int(action) - 1
        self.paddle = min(max(self.paddle + move, 0), self.size - 1)
        self.row += 1
        landed = self.row == self.size - 1
        outcome = 1.0 if self.paddle == self.column else -1.0
        streams = {"catch": outcome if landed else 0.0, "effort": -abs(move) / 20}
        return self._observe(), sum(streams.values()), landed, False, streams

    def _observe(self) -> Observation:
        image = np.zeros((self.size, self.size, 3), dtype=np.uint8)
        image[self.row, self.column] = 255
        paddle = np.zeros(self.size, dtype=np.float32)
        paddle[self.paddle] = 1.0
        return {"image": image, "paddle": paddle}

    def state_dict(self) -> dict[str, int]:
        return {"row": self.row, "column": self.column, "paddle": self.paddle}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.row, self.column, self.paddle = state["row"], state["column"], state["paddle"]


gymnasium.register("Catch-v0", entry_point=f"{__name__}:Catch")
