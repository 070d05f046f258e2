"""Deciding whether an environment's numba version stands in for it faithfully."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import layers
from rl_lightning.envs.observations import Field


def find_compiled(
    env: gymnasium.Env,
    config: EnvConfig,
    fields: tuple[Field, ...],
    mask_source: str | None,
    reward: Any,
) -> tuple[CompiledEnv | None, str | None]:
    """The compiled version, or None and the reason."""
    *wrappers, inner = layers(env)
    if config.compiled is False:
        return None, "env.compiled is false"
    if config.workers:
        return None, "env.workers is set"
    for setting in ("info_metrics", "schedules", "lessons"):
        if getattr(config, setting):
            return None, f"env.{setting} needs the Python version"
    if callable(own := getattr(inner, "compiled", None)):
        compiled = own()
    else:
        compiled = _classic_control(inner, config)
        if compiled and (kwargs := sorted(set(config.kwargs) - {"max_episode_steps"})):
            return None, f"the compiled version does not take {', '.join(kwargs)}"
    if compiled is None:
        return None, f"{config.name} has no compiled version"
    for wrapper in wrappers:
        if type(wrapper) not in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
            return None, f"the compiled version cannot apply {type(wrapper).__name__}"
    if [field.kind for field in fields] != ["vector"] or mask_source or np.size(reward) != 1:
        return None, "compiled environments have one Box observation, one reward and no masks"
    return compiled, None


def _classic_control(env: gymnasium.Env, config: EnvConfig) -> CompiledEnv | None:
    # A factory may have changed the physics, and an id may have been registered anew.
    if config.id is None or env.spec is None or env.spec.kwargs.keys() - config.kwargs.keys():
        return None
    if not type(env).__module__.startswith("gymnasium.envs.classic_control"):
        return None
    from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL

    return CLASSIC_CONTROL.get(env.spec.id)
