"""A continuous task that needs memory: `examples.blind_pendulum:BlindPendulum-v0`."""

import gymnasium
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation


def blind_pendulum(render_mode: str | None = None) -> gymnasium.Env:
    """Pendulum-v1 with the angle's cosine and sine, but without the velocity."""
    env = gymnasium.make("Pendulum-v1", render_mode=render_mode)
    return TransformObservation(env, lambda observation: observation[:2], spaces.Box(-1, 1, (2,)))


gymnasium.register("BlindPendulum-v0", entry_point=f"{__name__}:blind_pendulum")
