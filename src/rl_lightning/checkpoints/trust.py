"""A checkpoint is data, but its config names code. Only harmless names are followed unasked."""

import importlib.util
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.checkpoints.saved_settings import StoredValues
from rl_lightning.core.components import KNOWN_PACKAGES
from rl_lightning.core.errors import InputError
from rl_lightning.settings.encoding import decode, references_in

_TRAINER_CLASSES = ("accelerator", "callbacks", "logger", "plugins", "profiler", "strategy")
_WORD_OR_CLASS = ("optimizer.name", "network.head", "network.memory")
_CLASS_SHORTHANDS = (".wrappers", ".training_wrappers", "network.encoder", "network.joint_encoder")
_PLAYERS = (".agents.opponents", "evaluation.baselines")
_GAMES = re.compile(r"(pettingzoo|mpe2)(\.(?!_|test\.|utils\.)\w+)+\.(env|raw_env|parallel_env)")
# We pass these on without reading any name in them.
_DATA = tuple(
    f"{prefix}.{key}"
    for prefix in ("", ".model.init_args")
    for key in ("env.kwargs", "evaluation.env_kwargs")
)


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


def _is_own(name: str) -> bool:
    module, _, rest = name.partition(":")[0].partition(".")
    if module != "__main__":
        return _is_own_code(module)
    script = sys.modules[module]  # with a spec, it is some package's command
    definition = getattr(script, rest.partition(".")[0], None)
    is_script = getattr(script, "__spec__", None) is None
    return is_script and getattr(definition, "__module__", None) == module


def _names_code(key: str, value: str) -> bool:
    parent, _, last = key.rpartition(".")
    if last in _TRAINER_CLASSES or key.endswith(_WORD_OR_CLASS):
        return "." in value
    is_shorthand = key.endswith(_CLASS_SHORTHANDS) or parent.endswith("network.encoders")
    if key.endswith(_PLAYERS) or parent.endswith(".agents.fixed"):
        is_file = "/" in value or value.endswith(".ckpt")
        return value not in ("random", "constant") and not is_file
    names_module = last in ("id", "env") and ":" in value
    return is_shorthand or names_module or last in ("class_path", "factory", "function")


def _foreign_names(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, bytes | bytearray):  # validation would take it for text
        value = value.decode(errors="replace")
    if key in _DATA:
        return
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _foreign_names(item, f"{key}.{name}")
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for item in value:
            yield from _foreign_names(item, key)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OSUV":
        yield from _foreign_names(value.tolist(), key)
    elif key.endswith(".trust_code") and value:
        yield "the code that another checkpoint names"
    elif isinstance(value, str) and _names_code(key, value):
        package = value.partition(":")[0].partition(".")[0]
        is_called = ".agents." in key or "evaluation.baselines" in key or key.endswith(".factory")
        is_known = package in KNOWN_PACKAGES and not is_called
        is_known |= key.endswith(".factory") and _GAMES.fullmatch(value) is not None
        is_short = package == value  # jsonargparse finds such a class in Lightning
        if is_short or not (is_known or _is_own(value)):
            yield value


def _foreign_values(settings: Any, blobs: Mapping[str, bytes]) -> Iterator[str]:
    """A value in Python's notation may name code itself, or spell out settings that do."""
    needs = list(references_in(settings, blobs))
    names = [name for _, kind, name in needs if kind == "imported"]
    foreign = [name for name in names if not _is_own(name)]
    yield from foreign
    if not foreign:
        yield from _foreign_names(decode(settings, blobs))


def check_trusted(
    settings: Mapping[str, Any], checkpoint: object, blobs: Mapping[str, bytes] | None = None
) -> None:
    """Refuse settings from `checkpoint` that would import or call other people's code."""
    if names := list(dict.fromkeys(_foreign_values(settings, blobs or {}))):
        raise InputError(
            f"{checkpoint} asks to run {', '.join(names)}; if you trust the file, add --trust_code"
        )


def trust_flag(checkpoint: Path) -> str:
    """What to add to a command on this checkpoint, which this process has just written."""
    content = read_checkpoint(checkpoint, verify=False)
    settings = content["hyper_parameters"]
    return " --trust_code" if any(_foreign_values(settings, StoredValues(content))) else ""
