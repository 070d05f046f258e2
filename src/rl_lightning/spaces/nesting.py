"""Tuple and Dict spaces as flat lists of named leaves."""

from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rl_lightning.core.errors import InputError

KeyPath = tuple[Hashable, ...]


def leaves(
    space: spaces.Space[Any], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, spaces.Space[Any]]]:
    """Yield each leaf of a space with its path. An empty Tuple or Dict is a leaf."""
    if isinstance(space, spaces.Dict) and len(space):
        for name, child in space.items():
            yield from leaves(child, (*path, _plain_key(name)))
    elif isinstance(space, spaces.Tuple) and len(space):
        for index, child in enumerate(space):
            yield from leaves(child, (*path, index))
    else:
        yield path, space


def _plain_key(name: Hashable) -> Hashable:
    """Return an equal key of a built-in type, which a checkpoint can hold."""
    key = name.item() if isinstance(name, np.generic) else name
    if isinstance(key, tuple):
        key = tuple(map(_plain_key, key))
    elif isinstance(key, str):
        key = "".join(key)  # str() of an enum would give its name
    elif not isinstance(key, bool | None):
        kinds: tuple[type, ...] = int, float, bytes
        key = next((kind(key) for kind in kinds if isinstance(key, kind)), object())
    if key not in {name: None}:
        raise InputError(
            f"a checkpoint cannot hold {name!r} as the key of a Dict space; "
            "use strings, numbers, or tuples of them"
        )
    return key


def named_leaves(
    space: spaces.Space[Any], plain: str
) -> dict[str, tuple[KeyPath, spaces.Space[Any]]]:
    """Return the leaves by dotted name, or under `plain` if the space is no Tuple or Dict."""
    named: dict[str, tuple[KeyPath, spaces.Space[Any]]] = {}
    for path, leaf in leaves(space):
        key = ".".join(map(str, path)) or plain
        if key in named:
            one, other = ("".join(f"[{name!r}]" for name in each) for each in (named[key][0], path))
            raise InputError(f"{plain}{one} and {plain}{other} are both called {key}; rename one")
        named[key] = path, leaf
    return named


def is_empty(space: spaces.Space[Any]) -> bool:
    """Return whether a space holds no numbers."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return not len(space)
    return 0 in (space.shape or ())


def numbered_dicts(space: spaces.Space[Any], path: KeyPath) -> tuple[int, ...]:
    """Return the places in a path where an integer is a Dict's key, not a Tuple's index."""
    return tuple(
        depth
        for depth, name in enumerate(path)
        if isinstance(name, int) and isinstance(pick(space, path[:depth]), spaces.Dict)
    )


def pick(tree: Any, path: KeyPath) -> Any:
    """Return the leaf at a path."""
    for name in path:
        tree = tree[name]
    return tree


def assemble(values: dict[KeyPath, Any], dicts: Container[KeyPath] = (), root: KeyPath = ()) -> Any:
    """Build nested tuples and dicts from their leaves. Integers index tuples, but in `dicts`."""
    if () in values:
        return values[()]
    branches: dict[Hashable, dict[KeyPath, Any]] = {}
    for path, value in values.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    children = {name: assemble(branch, dicts, (*root, name)) for name, branch in branches.items()}
    is_tuple = isinstance(next(iter(children)), int) and root not in dicts
    return tuple(children.values()) if is_tuple else children


def choices(space: spaces.Space[Any]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return each entry's number of values and its first, or None for a space not discrete."""
    sizes: ArrayLike
    starts: ArrayLike
    if isinstance(space, spaces.Discrete):
        sizes, starts = space.n, space.start
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, starts = space.nvec, space.start
    elif isinstance(space, spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
    else:
        return None
    return tuple(np.ravel(sizes).tolist()), tuple(np.ravel(starts).tolist())
