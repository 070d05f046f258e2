"""What an environment supplies to run inside the fused collector."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np


@dataclass(frozen=True, kw_only=True)
class CompiledEnv:
    """An environment as three numba functions over a float64 state vector.

    Return one from a `compiled()` method of your Gymnasium environment. Spaces and the time limit
    come from the Gymnasium environment.
    """

    state_size: int
    reset: Callable[[np.ndarray, np.random.Generator], None]
    """`reset(state, rng)` fills `state` with the start of an episode."""
    step: Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[float, bool]]
    """`step(state, action, rng)` advances `state` in place and returns reward and terminated.

    `action` is a float64 vector: the environment's own action, flattened.
    """
    observe: Callable[[np.ndarray, np.ndarray], None]
    """`observe(state, observation)` fills a float32 vector."""
    read_state: Callable[[gymnasium.Env], np.ndarray]
    """The state vector of the unwrapped Python environment, for `check_compiled`."""
