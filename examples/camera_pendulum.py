"""Gymnasium's pendulum, seen by a small camera: `examples.camera_pendulum:CameraPendulum-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import FrameStackObservation, TransformObservation

SIDE, FRAMES = 32, 3
LENGTH, RADIUS = 12.0, 2.0  # of the rod, in pixels
_UP, _RIGHT = (SIDE - 1) / 2 - np.mgrid[:SIDE, :SIDE]


def picture(observation: np.ndarray) -> np.ndarray:
    """A grey image of the rod, from the cosine and sine of its angle."""
    cosine, sine, _ = observation
    along = (_UP * cosine + _RIGHT * sine).clip(0, LENGTH)
    distance = np.hypot(_UP - along * cosine, _RIGHT - along * sine)
    return (255 * (RADIUS - distance).clip(0, 1)).astype(np.uint8)


def make() -> gymnasium.Env:
    """A replay buffer stores each frame of such a stack once."""
    camera = TransformObservation(
        PendulumEnv(), picture, spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    )
    return FrameStackObservation(camera, FRAMES)


gymnasium.register("CameraPendulum-v0", entry_point=f"{__name__}:make", max_episode_steps=200)
