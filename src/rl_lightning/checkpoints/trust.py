"""A checkpoint is data, but its settings name code.

Settings that this user saved carry their signature, and are followed. In any other file, only
harmless names are followed unasked.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.saved_settings import StoredValues
from rl_lightning.core.components import KNOWN_PACKAGES
from rl_lightning.core.errors import InputError
from rl_lightning.core.ownership import signature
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


_SIGNATURE = "signature"


def _signature_of(checkpoint: Mapping[str, Any]) -> str | None:
    section, run = checkpoint[SECTION], checkpoint.get("run", {})
    naming = [section.get(key) for key in ("algorithm", "init_args", "policy")]
    blobs = [hashlib.sha256(blob).hexdigest() for blob in StoredValues(checkpoint).values()]
    return signature(repr([naming, checkpoint.get("hyper_parameters"), run, blobs]).encode())


def sign(checkpoint: dict[str, Any]) -> None:
    """Mark its settings as this user's own. Any later change to them undoes that."""
    checkpoint[SECTION][_SIGNATURE] = _signature_of(checkpoint)


def is_own(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether this user signed a checkpoint's settings."""
    signed = checkpoint[SECTION].get(_SIGNATURE)
    return signed is not None and signed == _signature_of(checkpoint)


def _is_installed(package: str) -> bool:
    """Return whether importing a package cannot run a file of that name in the working folder."""
    spec = PathFinder.find_spec(package, [str(Path.cwd())])
    return spec is None or spec.origin is None


def _names_code(key: str, value: str) -> bool:
    parent, _, last = key.rpartition(".")
    if last in _TRAINER_CLASSES or key.endswith(_WORD_OR_CLASS):
        return "." in value
    is_shorthand = key.endswith(_CLASS_SHORTHANDS) or parent.endswith("network.encoders")
    if key.endswith(_PLAYERS) or parent.endswith(".agents.fixed"):
        is_file = "/" in value or value.endswith(".ckpt")
        return value not in ("random", "constant") and not is_file
    names_module = last in ("id", "env") and ":" in value
    is_path = last in ("class_path", "factory", "function", "symmetry", "controller", "player")
    is_path |= parent.endswith("env.fmu") and last in ("path", "reward")  # an FMU is a program
    return is_shorthand or names_module or is_path


def _foreign_names(value: object, key: str = "") -> Iterator[str]:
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
        is_called = ".agents." in key or "evaluation.baselines" in key
        is_called |= ".fmu." in key or ".controller" in key
        is_called |= key.endswith((".factory", ".symmetry"))
        is_known = package in KNOWN_PACKAGES and not is_called
        is_known |= key.endswith(".factory") and _GAMES.fullmatch(value) is not None
        is_short = package == value  # jsonargparse finds such a class in Lightning
        if is_short or not (is_known and _is_installed(package)):
            yield value


def _foreign_values(settings: object, blobs: Mapping[str, bytes]) -> Iterator[str]:
    """Yield the code that settings name, also inside values in Python's notation."""
    names = [name for _, kind, name in references_in(settings, blobs) if kind == "imported"]
    yield from names or _foreign_names(decode(settings, blobs))


def check_trusted(
    settings: Mapping[str, Any], checkpoint: object, blobs: Mapping[str, bytes] | None = None
) -> None:
    """Refuse settings from `checkpoint` that would import or call other people's code."""
    if names := list(dict.fromkeys(_foreign_values(settings, blobs or {}))):
        raise InputError(
            f"{checkpoint} asks to run {', '.join(names)}; if you trust the file, add --trust_code"
        )


def trust_flag(checkpoint: Path) -> str:
    """Return ` --trust_code` if a command on this new checkpoint needs it, and else nothing."""
    content = read_checkpoint(checkpoint, verify=False)
    names = _foreign_values(content["hyper_parameters"], StoredValues(content))
    return " --trust_code" if not is_own(content) and any(names) else ""
