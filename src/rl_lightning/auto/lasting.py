"""A reward under which ending an episode saves nothing."""

from typing import Any, SupportsFloat

import gymnasium

LASTING = "lasting"


class LastingReward(gymnasium.Wrapper):
    """Adds `info["lasting"]`: the reward, plus a `bonus` for each step that does not terminate."""

    def __init__(self, env: gymnasium.Env, bonus: float) -> None:
        super().__init__(env)
        self._bonus = bonus

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        lasting = float(reward) + (0.0 if terminated else self._bonus)
        return observation, reward, terminated, truncated, info | {LASTING: lasting}

    def state_dict(self) -> dict[str, Any]:
        """Return no state, which tells a resume that this wrapper has none to lose."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore nothing, as there is no state."""
