"""A simulator with a quadruped's shapes that costs next to nothing, so learners set the pace."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

JOINTS, LIMIT = 12, 250


class Joints:
    """Each joint is to reach a target. It sees angles, rates, targets and its last actions."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-np.inf, np.inf, (4 * JOINTS,))
    single_action_space = spaces.Box(-1.0, 1.0, (JOINTS,))
    max_episode_length = LIMIT

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self._state = torch.zeros(num_envs, 4 * JOINTS, device=device)
        self._age = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(self, *, seed: int | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            torch.manual_seed(seed)
        self._state, self._age = torch.rand_like(self._state) - 0.5, torch.zeros_like(self._age)
        return self._state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        angles, rates, targets, _ = self._state.chunk(4, 1)
        actions = actions.clamp(-1, 1)
        rates = 0.7 * rates + 3 * (actions - angles)
        angles = angles + 0.02 * rates
        final, age = torch.cat([angles, rates, targets, actions], 1), self._age + 1
        errors = (angles - targets).abs()
        terminated, truncated = errors.amax(1) > 1.3, age >= LIMIT
        ended = terminated | truncated
        self._state = torch.where(ended[:, None], torch.rand_like(final) - 0.5, final)
        self._age = age.masked_fill(ended, 0)
        return self._state, 1 - errors.mean(1), terminated, truncated, {"final_obs": final}
