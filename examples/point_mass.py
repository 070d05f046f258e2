"""A simulator that steps thousands of envs on tensors: `examples.point_mass:PointMass-v0`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

DT, SUBSTEPS = 0.025, 4
THRUST, DRAG = 3.0, 0.5
NEAR = 0.1


class PointMass(VectorEnv):
    """Thrust a mass to a target and hold it there. Each step costs the distance that is left.

    Like Isaac Lab's tasks, it resets an env within the step that ends its episode, reuses its
    tensors, and draws from torch's global generator. No step makes the host wait for the device.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int = 4096, max_episode_steps: int = 50, device: str = "cpu"):
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (6,))
        self.single_action_space = spaces.Box(-1.0, 1.0, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = torch.zeros(num_envs, 6, device=device)
        """Position, velocity and target."""
        self.age = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            torch.manual_seed(seed)
        self._restart(torch.ones_like(self.age, dtype=torch.bool))
        return self.state, {}

    def _restart(self, ended: Tensor) -> None:
        fresh = torch.rand_like(self.state) * 2 - 1
        self.state.copy_(torch.where(ended[:, None], fresh, self.state))
        self.age.masked_fill_(ended, 0)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        position, velocity, target = self.state.split(2, 1)
        for _ in range(SUBSTEPS):
            velocity += DT * (THRUST * actions - DRAG * velocity)
            position += DT * velocity
        distance = (position - target).norm(dim=1)
        self.age += 1
        truncated = self.age >= self.max_episode_steps
        info = {
            "final_obs": self.state.clone(),
            "is_success": distance < NEAR,
            "distance": distance,
        }
        self._restart(truncated)
        return self.state, -distance, torch.zeros_like(truncated), truncated, info

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self.state, "age": self.age}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state.copy_(state["state"])
        self.age.copy_(state["age"])


gymnasium.register("PointMass-v0", vector_entry_point=f"{__name__}:PointMass", max_episode_steps=50)
