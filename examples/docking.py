"""An environment with its own fast path: `examples.docking:Docking-v0`."""

from typing import Any

import gymnasium
import numba
import numpy as np
from gymnasium import spaces

from rl_lightning import CompiledEnv

DT = 0.1
GUST = 0.2
NEAR = 0.05


class Docking(gymnasium.Env[np.ndarray, np.ndarray]):
    """Thrust a craft to rest at position 0 in gusty wind. Each step costs the distance left."""

    def __init__(self) -> None:
        self.action_space = spaces.Box(-1.0, 1.0, (1,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-2.0, 2.0), 0.0])
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        position, speed = self.state
        speed += DT * (float(action[0]) + GUST * self.np_random.standard_normal())
        position += DT * speed
        self.state = np.array([position, speed])
        docked = bool(abs(position) < NEAR and abs(speed) < NEAR)
        return self.state.astype(np.float32), -abs(position), docked, False, {}

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"state": self.state}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.state = state["state"]

    def compiled(self) -> CompiledEnv:
        return CompiledEnv(
            state_size=2,
            reset=_reset,
            step=_step,
            observe=_observe,
            read_state=lambda env: env.get_wrapper_attr("state"),
        )


@numba.njit
def _reset(state: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(-2.0, 2.0)
    state[1] = 0.0


@numba.njit
def _step(state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    state[1] += DT * (action[0] + GUST * rng.standard_normal())
    state[0] += DT * state[1]
    return -abs(state[0]), abs(state[0]) < NEAR and abs(state[1]) < NEAR


@numba.njit
def _observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0] = state[0]
    observation[1] = state[1]


gymnasium.register("Docking-v0", entry_point=f"{__name__}:Docking", max_episode_steps=100)
