"""Tuple and Dict spaces as flat lists of named leaves."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

Path = tuple[str | int, ...]


def leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict):
        for name, child in space.items():
            yield from leaves(child, (*path, name))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space):
            yield from leaves(child, (*path, index))
    else:
        yield path, space


def key_of(path: Path, plain: str) -> str:
    """The dotted name of a leaf, or `plain` when the space is no Tuple or Dict."""
    return ".".join(map(str, path)) or plain


def pick(tree: Any, path: Path) -> Any:
    for name in path:
        tree = tree[name]
    return tree


def assemble(values: dict[Path, Any]) -> Any:
    """The nested tuples and dicts that have these leaves."""
    if () in values:
        return values[()]
    branches: dict[str | int, dict[Path, Any]] = {}
    for path, value in values.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    children = {name: assemble(branch) for name, branch in branches.items()}
    return tuple(children.values()) if isinstance(next(iter(children)), int) else children


def choices(space: spaces.Space[Any]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """How many values each entry of a discrete space has, and its first; None for other spaces."""
    sizes: Any
    starts: Any
    if isinstance(space, spaces.Discrete):
        sizes, starts = space.n, space.start
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, starts = space.nvec, space.start
    elif isinstance(space, spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
    else:
        return None
    return tuple(np.ravel(sizes).tolist()), tuple(np.ravel(starts).tolist())
