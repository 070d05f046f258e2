"""Privileged observations on tensors: `examples.blind_point_mass:BlindPointMass-v0`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor

from .point_mass import PointMass


def _groups(state: Tensor) -> dict[str, Tensor]:
    position, _, target = state.split(2, 1)
    return {"policy": torch.cat([position, target], 1), "privileged": state}


class BlindPointMass(PointMass):
    """Its sensors give no velocity, which only the simulator knows."""

    def __init__(self, num_envs: int = 4096, max_episode_steps: int = 50, device: str = "cpu"):
        super().__init__(num_envs, max_episode_steps, device)
        self.single_observation_space = spaces.Dict(
            policy=spaces.Box(-np.inf, np.inf, (4,)), privileged=spaces.Box(-np.inf, np.inf, (6,))
        )
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(self, **arguments: Any) -> Any:
        state, info = super().reset(**arguments)
        return _groups(state), info

    def step(self, actions: Tensor) -> Any:
        state, *outcome, info = super().step(actions)
        return _groups(state), *outcome, info | {"final_obs": _groups(info["final_obs"])}


gymnasium.register(
    "BlindPointMass-v0", vector_entry_point=f"{__name__}:BlindPointMass", max_episode_steps=50
)
