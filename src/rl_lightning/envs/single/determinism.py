"""Looking for sources of randomness in an environment."""

import io
import pickle
import random
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.envs.make import layers

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SET_BY_SEEDING = ("_np_random", "_np_random_seed")


class _StatePickler(pickle.Pickler):
    """Pickles an env's attributes to compare them, and fails on a generator."""

    def persistent_id(self, value: object) -> Any:
        if isinstance(value, _GENERATORS):
            raise pickle.PicklingError("it holds a generator")
        if isinstance(value, gymnasium.Env | FunctionType):
            return type(value).__name__
        return None


def _state_bytes(env: gymnasium.Env) -> bytes:
    file = io.BytesIO()
    for layer in layers(env):
        attributes = {name: x for name, x in vars(layer).items() if name not in _SET_BY_SEEDING}
        _StatePickler(file).dump(attributes)
    return file.getvalue()


def _shares_a_generator(env: gymnasium.Env) -> bool:
    """Return whether the class of one of its layers, or that class's module, holds one."""
    classes = [type(layer) for layer in layers(env)]
    owners = [*classes, *(sys.modules.get(each.__module__, each) for each in classes)]
    return any(isinstance(x, _GENERATORS) for owner in owners for x in vars(owner).values())


def are_in_one_state(envs: Sequence[gymnasium.Env]) -> bool:
    """Return whether the copies are equal but for `np_random`, and have no other generator.

    False where that cannot be told, as for an env that holds a socket or a simulator in C.
    """
    try:
        first = _state_bytes(envs[0])
        return not _shares_a_generator(envs[0]) and all(_state_bytes(x) == first for x in envs[1:])
    except Exception:  # each kind of object refuses to be pickled in its own way
        return False


def _has_one_outcome_for_each_action(env: gymnasium.Env) -> bool:
    """Return whether it is a tabular env without chance.

    Gymnasium's tabular envs draw a number at each step, even if there is no choice to make.
    """
    inner: Any = env.unwrapped
    return (
        all(type(layer).__module__.startswith("gymnasium.") for layer in layers(env))
        and type(inner).__name__ in ("CliffWalkingEnv", "FrozenLakeEnv")
        and np.count_nonzero(inner.initial_state_distrib) == 1
        and all(len(outcomes) == 1 for state in inner.P.values() for outcomes in state.values())
        and not any(type(layer).__name__ == "StickyAction" for layer in layers(env))
    )


def has_used_np_random(env: gymnasium.Env, seed: int) -> bool:
    """Return whether `np_random` has had a say in the episode since `reset(seed=seed)`."""
    generator = vars(env.unwrapped).get("_np_random")
    if generator is None:
        return False
    is_untouched = generator.bit_generator.state == np.random.default_rng(seed).bit_generator.state
    return not (is_untouched or _has_one_outcome_for_each_action(env))
