"""Making an environment from its settings, with clear errors for its usual mistakes and faults."""

import contextlib
import copy
import functools
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rl_lightning.core.components import (
    KNOWN_PACKAGES,
    Component,
    check_call,
    import_module,
    import_object,
)
from rl_lightning.core.errors import InputError, RunError, first_line, import_extra, install_hint
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.config import TASK_BACKENDS, EnvConfig
from rl_lightning.envs.fmu import make_fmu
from rl_lightning.envs.placement import DEVICE, device_for, names_a_device, placed
from rl_lightning.envs.reuse import is_reusing, take_or_build

EnvMaker = Callable[[], gymnasium.Env]

_EXTRA_OF_DEPENDENCY = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "render", "opencv": "atari"}
_BUILT_IN_INSTEAD = {
    "NormalizeObservation": "network.normalize_observations",
    "NormalizeReward": "rollout.scale_rewards",
}
# A word in the id, the module that registers such ids, and the extra that installs it.
_REGISTERED_ON_IMPORT = [
    ("ALE/", "ale_py", "atari"),
    ("NoFrameskip-", "ale_py", "atari"),
    ("MiniGrid-", "minigrid", "minigrid"),
    ("BabyAI-", "minigrid", "minigrid"),
]
_SIGNAL_EXIT_CODES = range(129, 160)


def make_env(config: EnvConfig, **extra_kwargs: object) -> gymnasium.Env:
    """Make one Gymnasium env, with its wrappers. A `Source` opens every other kind."""
    return env_maker(config, **extra_kwargs)()


def env_maker(config: EnvConfig, **extra_kwargs: object) -> EnvMaker:
    """Return a function that makes one Gymnasium env, with its wrappers."""
    return functools.partial(_make_single, creator(config, **extra_kwargs), config.wrappers)


def _make_single(create: Callable[[], Any], wrappers: tuple[Component, ...]) -> gymnasium.Env:
    env = create()
    if not isinstance(env, gymnasium.Env):
        raise SettingError("env.factory", f"returned {type(env).__name__}, not a gymnasium.Env")
    return wrapped(env, wrappers)


def creator(config: EnvConfig, **extra_kwargs: object) -> Callable[[], Any]:
    """Return a function that makes whatever the id or factory gives, without `env.wrappers`.

    It also works in a subprocess, where the id may not be registered.
    """
    kwargs = config.kwargs | extra_kwargs
    create: Callable[[], Any]
    if config.fmu is not None:
        if kwargs:
            problem = f"an FMU takes no {next(iter(kwargs))}; env.fmu.start sets its variables"
            raise SettingError("env.kwargs", problem)
        create = functools.partial(make_fmu, config.fmu)
    elif config.id is None:
        if (named := config.factory) is None:
            raise SettingError("env.id", "is required, or env.factory")
        factory = import_object(named) if isinstance(named, str) else named
        check_call(f"env.kwargs for {config.name}", factory, **kwargs)
        create = functools.partial(factory, **placed(factory, kwargs))
    elif config.backend in TASK_BACKENDS:
        make = import_object(f"rl_lightning.envs.backends.{config.backend}.make")
        sized = {"num_envs": config.num_envs} | kwargs | {DEVICE: device_for(kwargs.get(DEVICE))}
        create = functools.partial(make, config.id, **sized)
    elif config.backend == "envpool":
        create = functools.partial(_make_pool, config.id, {"num_envs": config.num_envs} | kwargs)
    else:
        spec = find_spec(config.id)
        is_batch = config.backend == "vector" or spec.entry_point is None
        if is_batch and spec.vector_entry_point is None:
            raise SettingError("env.backend", f"is vector, but {spec.id} has no vector entry point")
        size = config.num_envs if is_batch else None
        kwargs = placed(_constructor(config), kwargs)
        create = functools.partial(_make_registered, spec, kwargs, size)
    create = functools.partial(_create, create)
    if is_reusing() and _is_reusable(config):
        size = config.num_envs if takes_a_size(config) else None
        device = device_for(kwargs.get(DEVICE)) if takes_a_device(config) else None
        settings = config.id, config.backend, _constructor(config), size, device, repr(kwargs)
        return functools.partial(take_or_build, settings, create)
    return create


def _is_reusable(config: EnvConfig) -> bool:
    """Attributes that one run has set must not reach the next, or an evaluation."""
    is_changed = config.randomize or config.schedules or config.lessons
    return not (is_changed or config.workers or config.max_open or config.backend == "isaaclab")


def takes_a_device(config: EnvConfig) -> bool:
    """Return whether it is built on the run's device."""
    if config.backend in TASK_BACKENDS:
        return True
    return names_a_device(placed(_constructor(config), config.kwargs).get(DEVICE))


def _constructor(config: EnvConfig) -> Callable[..., Any] | None:
    """Return the function that makes a factory's env or a registered batch, if there is one."""
    if isinstance(named := config.factory, str):
        return import_object(named)
    if config.id is None or config.backend == "envpool" or not takes_a_size(config):
        return named
    return _entry_point(find_spec(config.id).vector_entry_point)


def takes_a_size(config: EnvConfig) -> bool:
    """Return whether it makes one batch of `num_envs`."""
    if config.id is None:
        return False
    return config.backend != "gymnasium" or find_spec(config.id).entry_point is None


def _entry_point(named: Any) -> Callable[..., Any]:
    with dependencies_named():
        return load_env_creator(named) if isinstance(named, str) else named


def _create(create: Callable[[], Any]) -> Any:
    # Or a simulator in JAX would take three quarters of the GPU, whatever it needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        with dependencies_named():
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


def _can_be_copied(value: object) -> bool:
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
        raise SettingError("env.kwargs", first_line(error)) from None


def _log_mujoco_warning(message: str) -> None:
    level = logging.DEBUG if "deprecated" in message.lower() else logging.WARNING
    logging.getLogger("rl_lightning").log(level, "MuJoCo: %s", message)


def wrapped(env: object, wrappers: tuple[Component, ...]) -> Any:
    """Apply `env.wrappers`. Each is a class or a function, and may give another kind of env."""
    for wrapper in wrappers:
        base = VectorWrapper if isinstance(env, VectorEnv) else gymnasium.Wrapper
        is_known = wrapper.name.partition(".")[0] in KNOWN_PACKAGES
        with dependencies_named():
            env = wrapper.build(base if is_known else None, env)
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            problem = f"{wrapper.name} gave {type(env).__name__}, which is no environment"
            raise SettingError("env.wrappers", problem)
    _refuse_normalizers(env)
    return env


def _refuse_normalizers(env: object) -> None:
    """Refuse normalising wrappers, whose statistics a checkpoint's policy would not carry."""
    *outer, inner = layers(env)
    names = [
        type(layer).__name__ for layer in outer if type(layer).__module__.startswith("gymnasium.")
    ]
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):  # a wrapped env prints as <Wrapper<Env>>
        names += "".join(inner.call("__str__")).split("<")
    if refused := _BUILT_IN_INSTEAD.keys() & names:
        name = min(refused)
        raise InputError(
            f"the statistics of {name} would not be saved with the policy; "
            f"remove the wrapper and set {_BUILT_IN_INSTEAD[name]}"
        )


def open_copies(make: Callable[[], Any], count: int) -> list[Any]:
    """Open so many copies. If one fails to open, the others are closed again."""
    with ExitStack() as on_failure:
        copies = [on_failure.enter_context(closing(make())) for _ in range(count)]
        on_failure.pop_all()
    return copies


def layers(env: object) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the env itself."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


@contextmanager
def dependencies_named() -> Iterator[None]:
    """Turn Gymnasium's error for a missing package into one that names our extra."""
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_dependency(error) from None


def missing_dependency(error: Exception) -> InputError:
    """Return an error that says which extra installs the missing package."""
    cause = str(error)
    for dependency, extra in _EXTRA_OF_DEPENDENCY.items():
        if dependency in cause.lower():
            return InputError(f"{dependency} is missing; {install_hint(extra)}")
    return InputError(cause)


def find_spec(env_id: str) -> EnvSpec:
    """Look an id up, after importing whatever registers it. A wrong one gets a suggestion."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    for word, registering_module, extra in _REGISTERED_ON_IMPORT:
        if word in name:
            import_extra(registering_module, extra)
    if name not in gymnasium.registry and not _versions(name):
        with contextlib.suppress(ImportError):  # nothing in an id such as Pong-v4 says Atari
            import ale_py  # noqa: F401
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        versions = _versions(name)
        if len(versions) == 1:
            return versions[0]
        problem = f"needs a version; did you mean {versions[-1].id}?" if versions else error
        if not versions and re.fullmatch(r"\w+(\.\w+)+", env_id):
            problem = "no such id; give a function or a class as --model.env.factory"
        raise SettingError("env.id", f"{env_id}: {problem}") from None


def _versions(name: str) -> list[EnvSpec]:
    """Return the ids that a name without a version may mean, the likeliest last."""
    specs = [
        spec
        for spec in gymnasium.registry.values()
        if name in (spec.name, f"{spec.namespace}/{spec.name}")
    ]
    namespace = parse_env_id(name)[0] if specs else None
    return sorted(specs, key=lambda spec: (spec.namespace == namespace, spec.version or 0))


def kwargs_for_other_id(kwargs: Mapping[str, Any], old_id: str, new_id: str) -> dict[str, Any]:
    """Return the kwargs that another id takes, less those that its registration changes."""
    new = find_spec(new_id)
    old = gymnasium.registry.get(old_id.rpartition(":")[2])
    registered = old.kwargs if old else {}
    constructor = _entry_point(new.entry_point or new.vector_entry_point)
    parameters = inspect.signature(constructor).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def is_kept(key: str) -> bool:
        if key == "max_episode_steps":
            return new.max_episode_steps in (None, old and old.max_episode_steps)
        is_shared = key not in new.kwargs or repr(new.kwargs[key]) == repr(registered.get(key))
        return is_shared and (takes_any or key in parameters)

    return {key: value for key, value in kwargs.items() if is_kept(key)}


def env_fault(name: str, what: str, step: int, episode_step: int | None = None) -> RunError:
    """Return the error for an environment that returned `what`."""
    in_episode = "" if episode_step is None else f" (step {episode_step} of its episode)"
    comma = "," if "," in what else ""
    return RunError(f"{name} returned {what}{comma} at step {step}{in_episode}")


def exit_fault(error: SystemExit, who: str = "the environment", where: str = "") -> BaseException:
    """Return the error for an env that called `sys.exit`, which would pass for a finished run."""
    if error.code in _SIGNAL_EXIT_CODES:  # our own handler, which may interrupt any code
        return error
    return RunError(f"{who} called sys.exit({error.code!r}) {where}".strip())
