"""A task that needs memory: `examples.cue_recall:CueRecall-v0`."""

from typing import Any

import gymnasium
from gymnasium import spaces


class CueRecall(gymnasium.Env[int, int]):
    """See a cue, wait, and name it when asked: 1 if right, else 0. Chance is 1 / cues.

    The observation is the cue's number at first, then `cues` while waiting, then `cues + 1` for
    the question.

    Args:
        cues: How many different cues there are.
        delay: Steps of waiting between the cue and the question.
    """

    def __init__(self, cues: int = 4, delay: int = 5) -> None:
        self.cues = cues
        self.delay = delay
        self.action_space = spaces.Discrete(cues)
        self.observation_space = spaces.Discrete(cues + 2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(self.cues))
        self.time = 0
        return self.cue, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        answered = self.time > self.delay
        self.time += 1
        observation = self.cues + 1 if self.time > self.delay else self.cues
        return observation, float(answered and action == self.cue), answered, False, {}

    def state_dict(self) -> dict[str, int]:
        return {"cue": self.cue, "time": self.time}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.cue, self.time = state["cue"], state["time"]


gymnasium.register("CueRecall-v0", entry_point=f"{__name__}:CueRecall")
