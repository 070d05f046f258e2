"""State as the tensors and builtins that `torch.load(weights_only=True)` accepts, and back."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_lightning.core.errors import RunError

_TAG = "__type__"


def to_plain(value: Any) -> Any:
    """Arrays are shared, not copied: a replay buffer may fill most of the memory."""
    if isinstance(value, np.ndarray | np.generic):
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            data = torch.from_numpy(np.require(array, requirements=["C", "W"]))
            return {_TAG: kind, "data": data}
        if array.dtype.kind == "U":
            return {_TAG: kind, "data": array.tolist()}
    elif value is None or type(value) in (bool, int, float, str) or torch.is_tensor(value):
        return value
    elif isinstance(value, Mapping):
        return {_TAG: "dict", "data": [[to_plain(k), to_plain(v)] for k, v in value.items()]}
    elif isinstance(value, deque):
        return {_TAG: "deque", "data": to_plain(list(value)), "maxlen": value.maxlen}
    elif isinstance(value, list):
        return [to_plain(item) for item in value]
    elif isinstance(value, tuple):
        return tuple(to_plain(item) for item in value)
    raise RunError(
        f"a checkpoint cannot hold a {type(value).__name__}: an environment's state_dict() may "
        "return numbers, strings, arrays, and lists, tuples and dicts of them"
    )


def from_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(from_plain(item) for item in value)
    if not isinstance(value, dict):
        return value
    data = value["data"]
    match value[_TAG]:
        case "dict":
            return {from_plain(key): from_plain(item) for key, item in data}
        case "deque":
            return deque(from_plain(data), value["maxlen"])
        case kind:
            array = data.cpu().numpy() if torch.is_tensor(data) else np.array(data)
            return array if kind == "array" else array[()]
