"""Attributes of a single environment: drawn at each reset in training, or held in evaluation."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.components import Component
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.batched.simulator import is_batch
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.curriculum import refuse_unsettable
from rl_lightning.envs.env_batch import attribute_holder, set_attribute


def is_single(env: object) -> bool:
    """Return whether it is one Gymnasium env, and not a batch or a game."""
    return isinstance(env, gymnasium.Env) and not is_batch(env)


def check_attribute(env: object, name: str, key: str) -> None:
    """Refuse an attribute that the env lacks, as setting it would silently change nothing."""
    if not is_single(env):
        raise SettingError(key, "is for a single Gymnasium env, not a batch or a PettingZoo game")
    holder = attribute_holder(env, name)
    if not hasattr(holder, name):
        known = (each for each in vars(holder) if not each.startswith("_"))
        problem = f"the environment has no attribute {name}; {suggestion(name, known)}"
        raise SettingError(key, problem)
    refuse_unsettable(holder, name, key)


class Randomized(gymnasium.Wrapper):
    """Domain randomisation: it draws attributes at each reset, from a generator of its own."""

    def __init__(self, env: gymnasium.Env, ranges: Mapping[str, Sequence[float]]) -> None:
        for name in ranges:
            check_attribute(env, name, f"env.randomize.{name}")
        super().__init__(env)
        self._ranges = dict(sorted(ranges.items()))
        self._drawn = dict[str, Any]()
        self._examples = {name: np.asarray(env.get_wrapper_attr(name)) for name in ranges}
        for name, example in self._examples.items():
            if example.dtype.kind not in "iuf":
                problem = f"the attribute is {example.tolist()!r:.60}, which is no number"
                raise SettingError(f"env.randomize.{name}", problem)
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 3])
        self._drawn = {name: self._draw(name) for name in self._ranges}
        self._assign()
        result = self.env.reset(seed=seed, options=options)
        self._assign()  # a reset may put its own default back
        return result

    def _draw(self, name: str) -> Any:
        example, (low, high) = self._examples[name], self._ranges[name]
        drawn: Any
        if example.dtype.kind != "f" and low % 1 == high % 1 == 0:
            drawn = self._rng.integers(int(low), int(high), example.shape, endpoint=True)
        else:
            drawn = self._rng.uniform(low, high, example.shape)
        return drawn if example.shape else drawn.item()

    def _assign(self) -> None:
        for name, value in self._drawn.items():
            set_attribute(self.env, name, value)

    def state_dict(self) -> dict[str, Any]:
        """Return the values that were drawn, and the generator's state."""
        return {"drawn": self._drawn, "random": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._drawn = state["drawn"]
        self._rng.bit_generator.state = state["random"]
        self._assign()


def for_training(config: EnvConfig) -> EnvConfig:
    """Return the settings with the wrappers that only training has."""
    wrappers = config.wrappers + config.training_wrappers
    if config.randomize:
        wrappers += (_wrapper(Randomized, ranges=config.randomize),)
    return replace(config, wrappers=wrappers)


def with_kwargs(config: EnvConfig, kwargs: Mapping[str, Any]) -> EnvConfig:
    """Add kwargs, and hold the attributes of their names against a wrapper that randomises."""
    holds = (_wrapper(_hold, names=list(kwargs)),) if kwargs else ()
    return replace(config, kwargs=config.kwargs | dict(kwargs), wrappers=holds + config.wrappers)


def with_attributes(config: EnvConfig, values: Mapping[str, Any], key: str) -> EnvConfig:
    """Add a wrapper that sets and holds these attributes. `key` is the setting that asks."""
    sets = (_wrapper(_set_and_hold, values=values, key=key),) if values else ()
    return replace(config, wrappers=config.wrappers + sets)


def _wrapper(function: Callable[..., Any], **arguments: object) -> Component:
    return Component(class_path=functools.partial(function, **arguments))


def _set_and_hold(env: Any, values: Mapping[str, Any], key: str) -> Any:
    for name, value in values.items():
        check_attribute(env, name, f"{key} {name}")
        set_attribute(env, name, value)
    inner, reset = env.unwrapped, env.unwrapped.reset

    def reset_and_set(**arguments: object) -> Any:
        """Reset, and set the attributes both before and after, as `Randomized` does."""
        vars(inner).update(own := {k: v for k, v in values.items() if k in vars(inner)})
        result = reset(**arguments)
        vars(inner).update(own)
        return result

    inner.reset = reset_and_set
    return _hold(env, list(values))


def _hold(env: Any, names: Sequence[str]) -> Any:
    """Undo what wrappers do to these attributes. The environment itself may change them."""
    if not is_single(env):
        return env
    inner = env.unwrapped
    held = {name: vars(inner)[name] for name in names if name in vars(inner)}

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            for name, value in held.items():
                if getattr(inner, name) is not value:
                    _warn_of_override(name)
                    setattr(inner, name, value)
            result = method(*args, **kwargs)
            held.update({name: getattr(inner, name) for name in held})
            return result

        return call

    if held:
        inner.reset, inner.step = guarded(inner.reset), guarded(inner.step)
    return env


@functools.cache
def _warn_of_override(name: str) -> None:
    logging.getLogger("rl_lightning").warning(
        f"A wrapper sets {name}, but the value that was asked for is kept. A wrapper that is "
        "meant for training alone belongs in env.training_wrappers."
    )
