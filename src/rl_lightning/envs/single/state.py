"""Saving and restoring an environment in the middle of an episode."""

import copy
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.envs.make import layers
from rl_lightning.envs.single.pacing import RealTime

# Gymnasium's own classes have no state hook. These attributes are all that changes in them.
_GAME_STATE = (
    "state",
    "steps_beyond_terminated",
    "last_u",
    "s",
    "lastaction",
    "fickle_step",
    "dealer",
    "player",
)
_WRAPPER_STATE = {
    "TimeLimit": ("_elapsed_steps",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "TimeAwareObservation": ("timesteps",),
    "DelayObservation": ("observation_queue",),
    "StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    "OrderEnforcing": (),
    "PassiveEnvChecker": (),
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths"),
}
_STATELESS_WRAPPERS = tuple(
    f"gymnasium.wrappers.transform_{what}" for what in ("observation", "action", "reward")
)


def has_state_hook(layer: gymnasium.Env) -> bool:
    """Return whether a layer has `state_dict` and `load_state_dict`."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _known_attributes(layer: gymnasium.Env) -> tuple[str, ...] | None:
    module = type(layer).__module__
    if module.startswith(("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")):
        return _GAME_STATE
    if module in _STATELESS_WRAPPERS:
        return ()
    return _WRAPPER_STATE.get(type(layer).__name__) if module.startswith("gymnasium.") else None


def why_inexact(env: gymnasium.Env) -> str | None:
    """Return what keeps this environment from resuming exactly, if anything does."""
    if isinstance(env, RealTime):
        return "the env runs in real time"
    for layer in reversed(list(layers(env))):
        if not has_state_hook(layer) and _known_attributes(layer) is None:
            return f"{type(layer).__name__} has no state_dict and load_state_dict methods"
    return None


def env_state(env: Any) -> dict[str, Any]:
    """Return a copy of the state of an env, its wrappers and its generator."""
    states = []
    for layer in layers(env):
        if has_state_hook(layer):
            states.append(layer.state_dict())
        else:
            names = _known_attributes(layer) or ()
            states.append({name: vars(layer)[name] for name in names if name in vars(layer)})
    return copy.deepcopy({"layers": states, "random": env.np_random.bit_generator.state})


def set_env_state(env: gymnasium.Env, state: dict[str, Any]) -> None:
    """Restore an environment that has been reset at least once."""
    for layer, saved in zip(layers(env), copy.deepcopy(state["layers"]), strict=True):
        if has_state_hook(layer):
            layer.load_state_dict(saved)
        else:
            vars(layer).update(saved)
    generator: np.random.Generator = env.np_random
    generator.bit_generator.state = state["random"]
