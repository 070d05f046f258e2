"""Making an environment from its settings, with clear errors for the usual mistakes."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rl_lightning.core.components import Component, check_call, import_module, import_object
from rl_lightning.core.errors import InputError, import_extra, install_hint
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.config import EnvConfig

EnvMaker = Callable[[], gymnasium.Env]

# A word in the id, the module that registers such ids, and the extra that installs it.
_REGISTERED_ON_IMPORT = [
    ("ALE/", "ale_py", "atari"),
    ("NoFrameskip-", "ale_py", "atari"),
    ("MiniGrid-", "minigrid", "minigrid"),
    ("BabyAI-", "minigrid", "minigrid"),
]
_EXTRA_OF_DEPENDENCY = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "render", "opencv": "atari"}
# These learn statistics that a checkpoint's policy would not carry.
_BUILT_IN_INSTEAD = {
    NormalizeObservation: "network.normalize_observations",
    NormalizeReward: "rollout.scale_rewards",
}


def make_env(config: EnvConfig, **extra_kwargs: Any) -> gymnasium.Env:
    return env_maker(config, **extra_kwargs)()


def env_maker(config: EnvConfig, **extra_kwargs: Any) -> EnvMaker:
    """A function that also works in a subprocess, where the id may not be registered."""
    kwargs = config.kwargs | extra_kwargs
    if config.id is not None:
        create = functools.partial(_make_registered, _find_spec(config.id), kwargs)
    elif config.factory is not None:
        named = config.factory
        factory = import_object(named) if isinstance(named, str) else named
        check_call(f"env.kwargs for {config.name}", factory, **kwargs)
        create = functools.partial(factory, **kwargs)
    else:
        raise SettingError("env.id", "is required, or env.factory")
    return functools.partial(_make_wrapped, create, config.wrappers)


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def _find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    for word, registering_module, extra in _REGISTERED_ON_IMPORT:
        if word in name:
            import_extra(registering_module, extra)
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        versions = [spec for spec in gymnasium.registry.values() if spec.name == name]
        if len(versions) == 1:
            return versions[0]
        raise SettingError("env.id", f"{env_id}: {error}") from None


def _make_registered(spec: EnvSpec, kwargs: dict[str, Any]) -> gymnasium.Env:
    if "mujoco" in str(spec.entry_point):
        # Left alone, MuJoCo writes its warnings to a file in the working folder.
        import_extra("mujoco", "mujoco").set_mju_user_warning(_log_mujoco_warning)
    try:
        # Gymnasium's checker warns of vector rewards; the adapter makes the checks that matter.
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        if any(f"unexpected keyword argument '{name}'" in cause for name in kwargs):
            raise SettingError("env.kwargs", cause) from None
        if "must inherit from the gymnasium.Env" in cause or "Gym is incompatible" in cause:
            raise InputError(f"{spec.id}: {cause}") from None
        raise


def _log_mujoco_warning(message: str) -> None:
    level = logging.DEBUG if "deprecated" in message.lower() else logging.WARNING
    logging.getLogger("rl_lightning").log(level, "MuJoCo: %s", message)


def _make_wrapped(create: EnvMaker, wrappers: tuple[Component, ...]) -> gymnasium.Env:
    try:
        env = create()
        if not isinstance(env, gymnasium.Env):
            raise SettingError("env.factory", f"returned {type(env).__name__}, not a gymnasium.Env")
        for wrapper in wrappers:
            env = wrapper.build(gymnasium.Wrapper, env)
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_dependency(error) from None
    for layer in layers(env):
        if instead := _BUILT_IN_INSTEAD.get(type(layer)):
            raise InputError(
                f"the statistics of {type(layer).__name__} would not be saved with the policy; "
                f"remove the wrapper and set {instead}"
            )
    return env


def missing_dependency(error: Exception) -> InputError:
    cause = str(error)
    for dependency, extra in _EXTRA_OF_DEPENDENCY.items():
        if dependency in cause.lower():
            return InputError(f"{dependency} is missing; {install_hint(extra)}")
    return InputError(cause)
