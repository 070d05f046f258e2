"""Nested dicts and tuples, such as a Dict space's observations."""

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], object], tree: object, *, in_lists: bool = False) -> Any:
    """Apply a function to each leaf, and return the results in the same nesting.

    A list is a leaf, as it usually holds the numbers of one array, unless `in_lists` is set.
    """
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, each, in_lists=in_lists) for key, each in tree.items()}
    if isinstance(tree, tuple) or (in_lists and isinstance(tree, list)):
        items = [map_leaves(function, each, in_lists=in_lists) for each in tree]
        return tuple(items) if isinstance(tree, tuple) else items
    return function(tree)
