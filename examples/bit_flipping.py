"""A task that needs hindsight: `examples.bit_flipping:BitFlipping-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


class BitFlipping(gymnasium.Env[Observation, int]):
    """Flip one bit a step to match a random goal, in as many steps as there are bits.

    Each step pays −1 until the goal is reached, which chance almost never does (Andrychowicz et
    al., 2017). The two `compute_` methods take one pair of goals, or a batch of them.
    """

    def __init__(self, bits: int = 10) -> None:
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        while (self.goal == self.state).all():
            self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        info = {"is_success": reward == 0}
        return self._observe(), reward, reward == 0, self.time == self.bits, info

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def _observe(self) -> Observation:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state.copy(), "goal": self.goal, "time": self.time}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self.goal, self.time = state["state"].copy(), state["goal"], state["time"]


gymnasium.register("BitFlipping-v0", entry_point=f"{__name__}:BitFlipping")
