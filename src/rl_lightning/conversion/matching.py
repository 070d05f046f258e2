"""Whether an environment has the agent's spaces, and how Stable-Baselines3 would read them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lightning.conversion.archive import Agent, class_name
from rl_lightning.core.errors import InputError
from rl_lightning.spaces.actions import Part
from rl_lightning.spaces.fields import Field

_NUMBER = re.compile(r"[-+]?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)")
_WRAPPERS = "if it was trained behind wrappers, name them in the env of a --config"


def _numbers(summary: Any) -> list[float]:
    """Those of an array as NumPy prints it, where a long one lacks its middle."""
    return [float(number) for number in _NUMBER.findall(str(summary))]


def kind_of(space: Mapping[str, Any]) -> str:
    return class_name(space.get(":type:")).rpartition(".")[2]


def _extent(space: Mapping[str, Any]) -> tuple[str, list[int]]:
    """The number of values of each entry, or else the shape."""
    kind = kind_of(space)
    key = {"Discrete": "n", "MultiDiscrete": "nvec"}.get(kind, "_shape")
    return kind, [int(number) for number in _numbers(space.get(key, space.get("shape")))]


def is_picture(field: Field) -> bool:
    """Stable-Baselines3 takes bytes from 0 to 255 on three axes for one. A fourth stacks them."""
    return field.box_dtype == "uint8" and len(field.shape) >= 3 and field.brightest == 255


def has_channels_last(field: Field) -> bool:
    """Its guess, for a picture: the channels come first only if that axis is the shortest."""
    return is_picture(field) and np.argmin(field.shape[-3:]) != 0


def shape_seen(field: Field) -> list[int]:
    """The shape that reached the agent's network."""
    if field.kind == "discrete":
        return list(field.sizes)
    if not is_picture(field):
        return list(field.shape)
    *stack, first, middle, last = field.shape
    channels, *sides = (last, first, middle) if has_channels_last(field) else (first, middle, last)
    return [math.prod(stack) * channels, *sides]


def check_observations(agent: Agent, fields: Sequence[Field], env: str) -> None:
    space = agent.data["observation_space"]
    if any(any(field.starts) for field in fields):
        raise agent.refusal("discrete observations that do not start at 0")
    if kind_of(space) == "Dict":
        keys = re.findall(r"'([^']*)'[:,] [A-Z]", str(space.get("spaces")))
        if keys != [field.key for field in fields]:
            names = [field.key for field in fields]
            raise InputError(f"{agent.path} observes the keys {keys}, but {env} gives {names}")
        return
    kind, theirs = _extent(space)
    ours = [shape_seen(field) for field in fields]
    # VecFrameStack joins vectors end to end, and Gymnasium's wrapper stacks them.
    is_stack = kind == "Box" and len(theirs) == 1 and [list(map(math.prod, ours))] == [theirs]
    is_same_kind = ("Discrete" in kind) == (fields[0].kind == "discrete")
    if not (is_same_kind and (ours == [theirs] or is_stack)):
        given = ", ".join(f"{field.kind} {shape_seen(field)}" for field in fields)
        raise InputError(
            f"{agent.path} observes {kind} {theirs}, but {env} gives {given}; {_WRAPPERS}"
        )


def check_actions(agent: Agent, parts: Sequence[Part], env: str) -> None:
    space, part = agent.data["action_space"], parts[0]
    kind, theirs = _extent(space)
    sizes = {"Box": [], "MultiBinary": [2] * math.prod(theirs)}.get(kind, theirs)
    fits = len(parts) == 1 and sizes == list(part.sizes) and (sizes or theirs == list(part.shape))
    if not fits:
        taken = ", ".join(
            f"choices of {list(each.sizes)}" if each.sizes else f"Box {list(each.shape)}"
            for each in parts
        )
        raise InputError(f"{agent.path} acts in {kind} {theirs}, but {env} takes {taken}")
    if sizes and any(part.low):
        raise agent.refusal("discrete actions that do not start at 0")
    for name, ours in (("low", part.low), ("high", part.high)) if kind == "Box" else ():
        saved = _numbers(space.get(name))
        if len(saved) == len(ours) and not np.allclose(saved, ours, rtol=1e-4):
            raise InputError(
                f"{agent.path} has actions with {name} {saved}, but {env} has {list(ours)}; "
                f"{_WRAPPERS}"
            )
