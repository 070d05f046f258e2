"""A checkpoint is data, but its config names code. Only harmless names are followed unasked."""

import importlib.util
import site
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rl_lightning.core.errors import InputError

# A class from these is built only once it is seen to be an algorithm, a wrapper or the like.
_KNOWN_PACKAGES = ("rl_lightning", "gymnasium", "ale_py", "minigrid")
_TRAINER_CLASSES = ("accelerator", "callbacks", "logger", "plugins", "profiler", "strategy")


def _is_own_code(module: str) -> bool:
    """Whether it comes from the user's own folders, not Python's library or installed packages."""
    if not module.isidentifier() or module == "rl_lightning":
        return False
    try:
        spec = importlib.util.find_spec(module) or PathFinder.find_spec(module, [str(Path.cwd())])
    except ValueError:  # __main__
        return False
    if spec is None:
        return True  # importing it fails with a clear message, or finds the shipped `examples`
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or [])
    return bool(places) and not any(
        Path(str(place)).is_relative_to(folder) for place in places for folder in installed
    )


def _names_code(key: str, value: str) -> bool:
    last = key.rpartition(".")[2]
    if last in _TRAINER_CLASSES or key.endswith("optimizer.name"):
        return "." in value
    return last in ("class_path", "factory") or (last == "id" and ":" in value)


def _foreign_names(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _foreign_names(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _foreign_names(item, key)
    elif key.endswith(".trust_code") and value:
        yield "the code that another checkpoint names"
    elif isinstance(value, str) and _names_code(key, value):
        package = value.partition(":")[0].partition(".")[0]
        is_known = package in _KNOWN_PACKAGES and not key.endswith(".factory")
        is_short = package == value  # jsonargparse finds such a class in Lightning
        if is_short or not (is_known or _is_own_code(package)):
            yield value


def check_trusted(settings: Mapping[str, Any], checkpoint: Path) -> None:
    """Refuse settings from `checkpoint` that would import or call other people's code."""
    if names := list(dict.fromkeys(_foreign_names(settings))):
        raise InputError(
            f"{checkpoint} asks to run {', '.join(names)}; if you trust the file, add --trust_code"
        )
