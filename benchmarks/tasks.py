"""Tasks that no config is tuned for, and what a score on each is measured against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

APPLIED_PACKAGES = (
    "or-gymnasium==0.1.0",
    "gym-invmgmt==0.2.1",
    "building-energy-storage-simulation==0.9.0",
    "setuptools<81",  # the battery imports pkg_resources
)


@dataclass(frozen=True)
class Task:
    """A share is the part of the way from `floor` to `reference`."""

    env: str
    """An id, or the name of a factory here."""
    steps: int
    floor: float | Callable[..., Any]
    reference: float | Callable[..., Any]
    """A rule is played on the same episodes as the policy."""
    episodes: int = 100
    tried: int = 2
    """How many portfolios have been scored on it. Each gets seeds of its own."""

    @property
    def options(self) -> list[str]:
        if self.env not in globals():
            return [f"--model.env.id={self.env}"]
        return ["--model.env.id=null", f"--model.env.factory={__name__}.{self.env}"]

    def make(self) -> gymnasium.Env:
        return globals()[self.env]() if self.env in globals() else gymnasium.make(self.env)


def battery() -> gymnasium.Env:
    """A week from a random start."""
    from building_energy_storage_simulation import BuildingSimulation, Environment

    return Environment(BuildingSimulation(), max_timesteps=168, randomize_start_time_step=True)


def store_the_surplus(observation: np.ndarray) -> float:
    load, solar = observation[1], observation[5]
    return float(np.clip((solar - load) / 20, -1, 1))


def base_stock(observation: np.ndarray) -> float:
    """Order up to the mean demand over the lead time and one more day."""
    return max(0.0, 6 * float(observation[4]) - float(observation[5:].sum()))


def _always(*values: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda observation: np.array(values)


KNOWN = {
    "Pendulum": Task("Pendulum-v1", 200_000, -1230, -155),
    "Acrobot": Task("Acrobot-v1", 200_000, -500, -75),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 200_000, 0, 94, 30, tried=3),
    "MountainCar": Task("MountainCar-v0", 600_000, -200, -105),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 600_000, 0, 0.86, 300),
    "Taxi": Task("Taxi-v4", 600_000, -200, 7.9),
    "HalfCheetah": Task("HalfCheetah-v5", 600_000, -280, 5800, 10, tried=3),
    "LunarLander": Task("LunarLander-v3", 600_000, -180, 260, 50),
    "Hopper": Task("Hopper-v5", 600_000, 20, 3100, 20, tried=3),
    "Swimmer": Task("Swimmer-v5", 600_000, 0, 330, 10, tried=3),
}
"""From random play to the best tuned score known."""
APPLIED = {
    "Newsvendor": Task("or_gymnasium:Newsvendor-v0", 600_000, _always(0), base_stock, 60),
    "Battery": Task("battery", 600_000, _always(0), store_the_surplus, 60),
    "Serial": Task(
        "gym_invmgmt:GymInvMgmt/Serial-v0", 600_000, _always(0, 0, 0), _always(20, 20, 20), 60
    ),
}
"""From doing nothing to a one-line rule."""
HELD_OUT = {
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 200_000, 50, 9350, 20, tried=3),
    "Reacher": Task("Reacher-v5", 200_000, -43, -4),
    "Blackjack": Task("Blackjack-v1", 200_000, -0.39, -0.043, 10_000),
}
"""Nothing may be tuned on these."""


class OtherUnits(gymnasium.Wrapper):
    """Rewards times a factor, and with `sensors` each entry scaled and offset in its own way."""

    def __init__(self, env: gymnasium.Env, reward: float = 1.0, sensors: bool = False) -> None:
        super().__init__(env)
        (count,) = env.observation_space.shape
        self._reward, self._scales = reward, np.geomspace(1e-6, 1e6, count) ** sensors
        self._offsets = sensors * self._scales * np.linspace(100, -100, count)
        self.observation_space = spaces.Box(-np.inf, np.inf, (count,))

    def _read(self, observation: np.ndarray) -> np.ndarray:
        return (observation * self._scales + self._offsets).astype(np.float32)

    def reset(self, **arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return self._read(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._read(observation), self._reward * float(reward), terminated, truncated, info
