"""A batch as its tensors, and a hashable description of all the rest."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor


def take_apart(value: Any, tensors: list[Tensor]) -> Hashable:
    """Append the tensors in dataclasses, dicts and tuples. Equal results can share a graph."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, dict):
        return *value, *[take_apart(item, tensors) for item in value.values()]
    if isinstance(value, tuple | list):
        return tuple([take_apart(item, tensors) for item in value])
    if hasattr(value, "__dataclass_fields__"):
        return take_apart(vars(value), tensors)
    return value


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy that holds other tensors, given in the order of `take_apart`."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, dict):
        return {key: with_tensors(item, tensors) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [with_tensors(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if hasattr(value, "__dataclass_fields__"):
        return dataclasses.replace(value, **with_tensors(vars(value), tensors))
    return value
