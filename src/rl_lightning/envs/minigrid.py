"""MiniGrid's view of the grid, declared as the categories that it is."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError, import_extra

_STATES = 4  # a door is open, closed or locked; the agent faces one of four ways


class MiniGridCells(gymnasium.ObservationWrapper):
    """Makes `image` a MultiDiscrete space, which networks read as one-hot vectors.

    MiniGrid declares its codes for object, colour and state as pixels from 0 to 255. Read as
    pixels, they are all nearly black.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        if not (isinstance(space, spaces.Dict) and "image" in space.spaces):
            raise InputError("MiniGridCells needs a MiniGrid task, whose observation has an image")
        codes = import_extra("minigrid.core.constants", "minigrid")
        sizes = len(codes.OBJECT_TO_IDX), len(codes.COLOR_TO_IDX), _STATES
        cells = spaces.MultiDiscrete(np.broadcast_to(sizes, space["image"].shape or ()))
        self.observation_space = spaces.Dict({**space, "image": cells})

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return observation
