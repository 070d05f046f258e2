"""Making an environment from its settings, with clear errors for the usual mistakes."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorWrapper

from rl_lightning.core.components import Component, check_call, import_object
from rl_lightning.core.errors import InputError, import_extra, install_hint
from rl_lightning.core.settings import SettingError, suggestion
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.registry import find_spec

EnvMaker = Callable[[], gymnasium.Env]

_EXTRA_OF_DEPENDENCY = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "render", "opencv": "atari"}
# These learn statistics that a checkpoint's policy would not carry.
_BUILT_IN_INSTEAD = {
    wrappers.NormalizeObservation: "network.normalize_observations",
    wrappers.NormalizeReward: "rollout.scale_rewards",
    wrappers.vector.NormalizeObservation: "network.normalize_observations",
    wrappers.vector.NormalizeReward: "rollout.scale_rewards",
}


def make_env(config: EnvConfig, **extra_kwargs: Any) -> gymnasium.Env:
    """One Gymnasium environment, with its wrappers. `envs.sources` opens every other kind."""
    return env_maker(config, **extra_kwargs)()


def env_maker(config: EnvConfig, **extra_kwargs: Any) -> EnvMaker:
    return functools.partial(_make_single, creator(config, **extra_kwargs), config.wrappers)


def _make_single(create: Callable[[], Any], wrappers: tuple[Component, ...]) -> gymnasium.Env:
    env = create()
    if not isinstance(env, gymnasium.Env):
        raise SettingError("env.factory", f"returned {type(env).__name__}, not a gymnasium.Env")
    return wrapped(env, wrappers, gymnasium.Wrapper)


def creator(config: EnvConfig, **extra_kwargs: Any) -> Callable[[], Any]:
    """Makes whatever the id or factory gives, without `env.wrappers`.

    It also works in a subprocess, where the id may not be registered.
    """
    kwargs = config.kwargs | extra_kwargs
    create: Callable[[], Any]
    if config.id is None:
        if (named := config.factory) is None:
            raise SettingError("env.id", "is required, or env.factory")
        factory = import_object(named) if isinstance(named, str) else named
        check_call(f"env.kwargs for {config.name}", factory, **kwargs)
        create = functools.partial(factory, **kwargs)
    elif config.backend == "envpool":
        create = functools.partial(_make_pool, config.id, {"num_envs": config.num_envs} | kwargs)
    else:
        spec = find_spec(config.id)
        is_batch = config.backend == "vector" or spec.entry_point is None
        if is_batch and spec.vector_entry_point is None:
            raise SettingError("env.backend", f"is vector, but {spec.id} has no vector entry point")
        size = config.num_envs if is_batch else None
        create = functools.partial(_make_registered, spec, kwargs, size)
    return functools.partial(_create, create)


def _create(create: Callable[[], Any]) -> Any:
    from rl_lightning.envs.adapter import exit_fault  # which imports this module

    try:
        with _dependencies_named():
            return create()
    except SystemExit as error:
        raise exit_fault(error, "the environment", "while it was being made") from None


def _make_registered(spec: EnvSpec, kwargs: dict[str, Any], batch_size: int | None) -> Any:
    if "mujoco" in str(spec.entry_point):
        # Left alone, MuJoCo writes its warnings to a file in the working folder.
        import_extra("mujoco", "mujoco").set_mju_user_warning(_log_mujoco_warning)
    # Gymnasium deep-copies the kwargs in a spec, and a lock or a socket cannot be copied.
    shared = {key: value for key, value in spec.kwargs.items() if not _can_be_copied(value)}
    if shared:
        spec = replace(spec, kwargs={k: v for k, v in spec.kwargs.items() if k not in shared})
    try:
        if batch_size is not None:
            return gymnasium.make_vec(spec, **{"num_envs": batch_size, **shared, **kwargs})
        # Gymnasium's checker warns of vector rewards; the adapter makes the checks that matter.
        return gymnasium.make(spec, **{"disable_env_checker": True, **shared, **kwargs})
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        if any(f"unexpected keyword argument '{name}'" in cause for name in kwargs):
            raise SettingError("env.kwargs", cause) from None
        if "must inherit from the gymnasium.Env" in cause or "Gym is incompatible" in cause:
            raise InputError(f"{spec.id}: {cause}") from None
        raise


def _can_be_copied(value: Any) -> bool:
    try:
        copy.deepcopy(value)
    except Exception:
        return False
    return True


def _make_pool(env_id: str, kwargs: dict[str, Any]) -> Any:
    envpool = import_extra("envpool", "envpool")
    if env_id not in (known := envpool.list_all_envs()):
        nearest = suggestion(env_id, known)
        hint = nearest if nearest.startswith("did") else "see envpool.list_all_envs()"
        raise SettingError("env.id", f"EnvPool has no {env_id}; {hint}")
    try:
        return envpool.make_gymnasium(env_id, **kwargs)
    except TypeError as error:
        raise SettingError("env.kwargs", str(error).partition("\n")[0]) from None


def _log_mujoco_warning(message: str) -> None:
    level = logging.DEBUG if "deprecated" in message.lower() else logging.WARNING
    logging.getLogger("rl_lightning").log(level, "MuJoCo: %s", message)


def wrapped(env: Any, wrappers: tuple[Component, ...], base: type) -> Any:
    """With `env.wrappers`, each of which has to be a subclass of `base`."""
    with _dependencies_named():
        for wrapper in wrappers:
            env = wrapper.build(base, env)
    for layer in layers(env):
        if instead := _BUILT_IN_INSTEAD.get(type(layer)):
            raise InputError(
                f"the statistics of {type(layer).__name__} would not be saved with the policy; "
                f"remove the wrapper and set {instead}"
            )
    return env


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, then the environment itself."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


@contextmanager
def _dependencies_named() -> Iterator[None]:
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_dependency(error) from None


def missing_dependency(error: Exception) -> InputError:
    cause = str(error)
    for dependency, extra in _EXTRA_OF_DEPENDENCY.items():
        if dependency in cause.lower():
            return InputError(f"{dependency} is missing; {install_hint(extra)}")
    return InputError(cause)
