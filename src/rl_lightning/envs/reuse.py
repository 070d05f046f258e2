"""Reusing tensor simulators from one run to the next, as each may take minutes to build."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class _Built:
    settings: Hashable
    env: Any
    restore: Callable[[], None] | None = None
    """While nobody uses it: makes it as new."""


_pools: list[list[_Built]] = []


@contextmanager
def reusing_simulators() -> Iterator[None]:
    """Keep each tensor simulator that is closed in here, for the next run with its settings."""
    _pools.append([])
    try:
        yield
    finally:
        for built in _pools.pop():
            if built.restore is not None and hasattr(built.env, "close"):
                built.env.close()


def is_reusing() -> bool:
    """Return whether simulators are being kept for reuse."""
    return bool(_pools)


def take_or_build(settings: Hashable, build: Callable[[], Any]) -> Any:
    """Return an idle simulator with these settings, or else a new env."""
    for built in _pools[-1]:
        if built.restore is not None and built.settings == settings:
            built.restore()
            built.restore = None
            return built.env
    env = build()
    if hasattr(getattr(env, "unwrapped", env), "num_envs"):  # a single env is never kept
        _pools[-1].append(_Built(settings, env))
    return env


def put_back(layers: Iterable[Any], restore: Callable[[], None]) -> bool:
    """Keep a simulator open, if one of its layers came from `take_or_build`."""
    if not is_reusing():
        return False
    identities = set(map(id, layers))
    for built in _pools[-1]:
        if id(built.env) in identities:
            built.restore = restore
            return True
    return False
