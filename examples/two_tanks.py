"""Two tanks in series, and the PI controller that holds the level of the lower one."""

from typing import Any

import gymnasium
import numpy as np

SECONDS, STEPS = 4.0, 100
_SUBSTEPS, _PUMP, _OUTLET = 4, 0.04, 0.04


def levels_after(upper: float, lower: float, pump: float, seconds: float) -> tuple[float, float]:
    """Torricelli's law: a tank drains with the root of its level. One that is full spills."""
    for _ in range(_SUBSTEPS):
        between, out = _OUTLET * upper**0.5, _OUTLET * lower**0.5
        upper = min(max(upper + seconds / _SUBSTEPS * (_PUMP * pump - between), 0.0), 1.0)
        lower = min(max(lower + seconds / _SUBSTEPS * (between - out), 0.0), 1.0)
    return upper, lower


class TwoTanks(gymnasium.Env):
    """It observes both levels, the setpoint and the error, and pays minus the error's size."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (4,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.upper = self.lower = self.np_random.uniform(0.1, 0.6)
        self.setpoint = self.np_random.uniform(0.1, 0.6)
        return self._observation(), self._info()

    def step(self, action: np.ndarray) -> Any:
        self.upper, self.lower = levels_after(self.upper, self.lower, float(action[0]), SECONDS)
        return self._observation(), -abs(self.setpoint - self.lower), False, False, self._info()

    def _observation(self) -> np.ndarray:
        error = self.setpoint - self.lower
        return np.array([self.upper, self.lower, self.setpoint, error], np.float32)

    def _info(self) -> dict[str, float]:
        return {"level": self.lower, "setpoint": self.setpoint}


class PI:
    """It reads the error from the end of the observation, and does not wind up at a bound."""

    def __init__(self, gain: float = 5.0, integral_seconds: float = 70.0) -> None:
        self.gain, self.integral_seconds = gain, integral_seconds
        self.reset()

    def reset(self) -> None:
        self.integral = 0.55

    def __call__(self, observation: np.ndarray) -> float:
        error = float(observation[-1])
        pump = self.gain * error + self.integral
        if 0 < pump < 1:
            self.integral += self.gain * error * SECONDS / self.integral_seconds
        return min(max(pump, 0.0), 1.0)


gymnasium.register("TwoTanks-v0", TwoTanks, max_episode_steps=STEPS)
