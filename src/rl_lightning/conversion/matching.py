"""The spaces of a Stable-Baselines3 agent, and how it would read an environment's."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from rl_lightning.conversion.archive import Agent, Statistics, class_name, is_statistics
from rl_lightning.core.errors import InputError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import layers
from rl_lightning.experience.source_choice import first_copy
from rl_lightning.spaces.actions import Part
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.nesting import leaves

_NUMBER = re.compile(r"[-+]?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)")
_DICT_ENTRY = re.compile(r"'([^']*)'[:,] ([A-Z]\w+)\(")
_WRAPPERS = "if it was trained behind wrappers, name them in the env of a --config"


def _numbers(summary: object) -> list[float]:
    """Return the numbers of an array as NumPy prints it, where a long one lacks its middle."""
    return [float(number) for number in _NUMBER.findall(str(summary))]


def kind_of(space: Mapping[str, Any]) -> str:
    """Return a saved space's class name, such as `Box`."""
    return class_name(space.get(":type:")).rpartition(".")[2]


def is_picture(field: Field) -> bool:
    """Return whether Stable-Baselines3 takes it for an image: bytes on three axes, or a stack."""
    return field.box_dtype == "uint8" and len(field.shape) >= 3 and field.brightest == 255


def has_channels_last(field: Field) -> bool:
    """Return its guess for an image, whose channels come first only on the shortest axis."""
    return is_picture(field) and np.argmin(field.shape[-3:]) != 0


def _as_seen(field: Field) -> Field:
    """Return a field in the shape in which it would reach the agent's network."""
    if not is_picture(field):
        return _field(field.key, field.sizes or field.shape, is_discrete=bool(field.sizes))
    *stack, first, middle, last = field.shape
    channels, *sides = (last, first, middle) if has_channels_last(field) else (first, middle, last)
    return _field(field.key, (math.prod(stack) * channels, *sides), is_discrete=False)


def _field(key: str, extent: tuple[int, ...], *, is_discrete: bool) -> Field:
    """Make a field. `extent` is the number of values of each entry, or else the shape."""
    if is_discrete:
        return Field(key, (), "discrete", (len(extent),), "int64", extent)
    return Field(key, (), "vector", extent, "float32")


def _whole_numbers(summary: object) -> tuple[int, ...]:
    return tuple(map(int, _numbers(summary)))


def _extent(space: Mapping[str, Any]) -> tuple[int, ...]:
    key = {"Discrete": "n", "MultiDiscrete": "nvec"}.get(kind_of(space), "_shape")
    return _whole_numbers(space.get(key, space.get("shape")))


def _agents_fields(space: Mapping[str, Any], key: str) -> Iterator[Field]:
    """Yield the fields of the agent's observation space.

    A Dict's entries are known only as they print, such as `Box(-1.0, 1.0, (3,), float32)`.
    """
    if kind_of(space) != "Dict":
        yield _field(key, _extent(space), is_discrete="Discrete" in kind_of(space))
        return
    _, *pieces = _DICT_ENTRY.split(str(space.get("spaces")))
    for name, kind, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        extent = re.findall(r"\(([\d, ]*)\), \w+\)", text)[0] if kind == "Box" else text
        extent = re.split(r"\)|start=|dtype=", extent)[0]
        yield _field(name, _whole_numbers(extent), is_discrete="Discrete" in kind)


def _agents_part(space: Mapping[str, Any], ours: Part) -> Part:
    """Return the agent's action part, which is the env's wherever its summary does not differ."""
    kind, extent = kind_of(space), _extent(space)
    if kind != "Box":
        sizes = (2,) * math.prod(extent) if kind == "MultiBinary" else extent
        shape = ours.shape if sizes == ours.sizes else (len(sizes),)
        low, high = (0,) * len(sizes), tuple(size - 1 for size in sizes)
        return replace(ours, shape=shape, low=low, high=high, sizes=sizes)

    def bound(name: str) -> tuple[float, ...]:
        saved, own = tuple(_numbers(space.get(name))), getattr(ours, name)
        is_cut_short = len(saved) != math.prod(extent)
        is_same = len(saved) == len(own) and np.allclose(saved, own, rtol=1e-4)
        return own if is_cut_short or is_same else saved

    return replace(ours, shape=extent, low=bound("low"), high=bound("high"), sizes=())


def check_agent_fits(agent: Agent, offered: Spaces, env: str) -> None:
    """Refuse an env whose spaces are not those that the agent was trained on."""
    if any(any(field.starts) for field in offered.fields):
        raise agent.refusal("discrete observations that do not start at 0")
    if any(part.sizes and any(part.low) for part in offered.parts):
        raise agent.refusal("discrete actions that do not start at 0")
    seen = {field.key: _as_seen(field) for field in offered.fields}
    pictures = {field.key for field in offered.fields if is_picture(field)}

    def unstacked(field: Field) -> Field:
        """VecFrameStack joins vectors end to end, and Gymnasium's wrapper stacks them."""
        ours = seen.get(field.key, field)
        is_stack = ours.kind == field.kind == "vector" and field.shape == (math.prod(ours.shape),)
        return ours if is_stack and field.key not in pictures else field

    fields = _agents_fields(agent.data["observation_space"], offered.fields[0].key)
    part = _agents_part(agent.data["action_space"], offered.parts[0])
    try:
        trained = Spaces(tuple(map(unstacked, fields)), (part,))
        trained.check_fit(Spaces(tuple(seen.values()), offered.parts), (), agent.path, env)
    except InputError as error:
        raise InputError(f"{error}; {_WRAPPERS}") from None


def pads_otherwise(env: EnvConfig, statistics: Statistics | None) -> bool:
    """Return whether a stack of frames begins with anything but VecFrameStack's zeros."""
    if statistics is not None and statistics.are_of_one_frame:
        return True
    with first_copy(env) as (_, copy):
        for layer in layers(copy):
            if isinstance(layer, FrameStackObservation) and layer.stack_size > 1:
                copy.reset(seed=0)
                oldest: Any = spaces.flatten(layer.env.observation_space, layer.obs_queue[0])
                return bool(oldest.any())
    return False


def seems_normalized(agent: Agent, env: EnvConfig) -> bool:
    """Return whether an off-policy agent shows signs of VecNormalize."""
    given, raw = (agent.array_bytes(key) for key in ("_last_obs", "_last_original_obs"))
    if [*map(len, given)] != [*map(len, raw)]:  # VecNormalize gives float32, whatever the env does
        return bool(given and raw)
    copies = int(agent.number("n_envs") or 1)
    with first_copy(env) as (source, copy):
        boxes: list[Any] = [space for _, space in leaves(source.spaces_of(copy)[0])]
    for box, *pair in zip(boxes, given, raw, strict=False):
        is_vector = isinstance(box, spaces.Box) and np.issubdtype(box.dtype, np.floating)
        if is_vector and len(pair[0]) == copies * box.low.nbytes:
            low, high = box.low.ravel(), box.high.ravel()
            rows = (np.frombuffer(each, box.dtype).reshape(copies, -1) for each in pair)
            is_input_outside, is_raw_outside = (((x < low) | (x > high)).any(0) for x in rows)
            if (is_input_outside & ~is_raw_outside).any():
                return True
    return bool(raw) and any(map(is_statistics, agent.path.parent.glob("*.pkl")))
