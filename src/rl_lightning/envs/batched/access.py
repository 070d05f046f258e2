"""Reaching into a simulator: its attributes, and its state."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_lightning.core.errors import InputError
from rl_lightning.envs.batched.libraries import task_of
from rl_lightning.envs.batched.simulator import Simulator
from rl_lightning.envs.batched.vec_env import Proxy, is_from
from rl_lightning.envs.env_batch import called
from rl_lightning.envs.make import layers
from rl_lightning.envs.single.state import env_state, has_state_hook, set_env_state, why_inexact

_MASKS = "action_masks"
_STATELESS_WRAPPERS = (
    "gymnasium.wrappers.vector.vectorize_observation",
    "gymnasium.wrappers.vector.vectorize_action",
    "gymnasium.wrappers.vector.vectorize_reward",
    "gymnasium.wrappers.vector.array_conversion",
    "gymnasium.wrappers.vector.numpy_to_torch",
)


def call(
    simulator: Simulator, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """Call a method of each env. A batch that is not made of single envs answers once for all."""
    holder = simulator.holder_of("call")
    if holder is not None and not is_from(holder, "mani_skill"):  # whose `call` answers for all
        return list(holder.call(name, *args, **kwargs))
    holder = owner_of(simulator, name) or simulator.env
    return [called(getattr(holder, name), args, kwargs)] * simulator.size


def owner_of(simulator: Simulator, name: str) -> Any:
    """Return the layer with this attribute, or the task under wrappers that are not Gymnasium's."""
    owners = *layers(simulator.env), task_of(simulator.env)
    return next((each for each in owners if hasattr(each, name)), None)


def set_attr(simulator: Simulator, name: str, values: Sequence[Any]) -> None:
    """Set an attribute of each env, or of the batch if it has one for all."""
    if (holder := simulator.holder_of("set_attr")) is not None:
        holder.set_attr(name, list(values))
    elif (holder := owner_of(simulator, name)) is None:
        raise InputError(f"{type(simulator.env).__name__} has no attribute {name} to set")
    elif all(value is values[0] for value in values):
        setattr(holder, name, values[0])
    else:
        raise InputError(
            f"the batch has one {name} for all its envs; give it one value, which may be an array"
        )


def has_method(simulator: Simulator, name: str) -> bool:
    """Return whether the batch, or the single envs that it is made of, have this method."""
    if simulator.holder_of(name) is not None:
        return True
    is_of_single_envs = isinstance(simulator.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return is_of_single_envs and call(simulator, "has_wrapper_attr", (name,), {})[0]


def action_masks(simulator: Simulator) -> Any:
    """Return what the batch's `action_masks` method gives."""
    holder = simulator.holder_of(_MASKS)
    return call(simulator, _MASKS, (), {}) if holder is None else getattr(holder, _MASKS)()


def _stateful_layers(env: object) -> list[Any]:
    return [layer.env if isinstance(layer, Proxy) else layer for layer in layers(env)]


def why_batch_inexact(env: object) -> str | None:
    """Return what keeps a batch from resuming exactly, or None if nothing does."""
    for layer in reversed(_stateful_layers(env)):
        if has_state_hook(layer) or type(layer).__module__ in _STATELESS_WRAPPERS:
            continue
        if type(layer) is SyncVectorEnv:
            if reason := next(filter(None, map(why_inexact, layer.envs)), None):
                return reason
        elif type(layer).__name__ not in ("OrderEnforcing", "PassiveEnvChecker"):
            return f"{type(layer).__name__} has no state_dict and load_state_dict methods"
    return None


def batch_state(env: object) -> list[Any]:
    """Return a copy of the state of each layer of a batch."""
    states: list[Any] = []
    for layer in _stateful_layers(env):
        if has_state_hook(layer):
            generator: Any = getattr(layer, "_np_random", None)
            random = generator.bit_generator.state if hasattr(generator, "bit_generator") else None
            states.append(copy.deepcopy((layer.state_dict(), random)))
        elif type(layer) is SyncVectorEnv:
            states.append(([env_state(each) for each in layer.envs], layer._autoreset_envs.copy()))
        else:
            states.append(None)
    return states


def _placed_like(saved: Any, live: Any) -> Any:
    """Move a checkpoint's tensors, which are read to the CPU, to where the env keeps its own."""
    if isinstance(saved, dict) and isinstance(live, Mapping):
        return {key: _placed_like(each, live.get(key)) for key, each in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, Sequence) and len(saved) == len(live):
        return type(saved)(map(_placed_like, saved, live))
    return saved.to(live.device) if hasattr(saved, "detach") and hasattr(live, "detach") else saved


def set_batch_state(env: object, states: list[Any]) -> None:
    """Restore what `batch_state` gave."""
    for layer, state in zip(_stateful_layers(env), copy.deepcopy(states), strict=True):
        if has_state_hook(layer):
            layer.load_state_dict(_placed_like(state[0], layer.state_dict()))
            if state[1] is not None:
                layer.np_random.bit_generator.state = state[1]
        elif type(layer) is SyncVectorEnv:
            singles, layer._autoreset_envs = state
            for each, saved in zip(layer.envs, singles, strict=True):
                set_env_state(each, saved)
