"""The checkpoint format: Lightning's dict, with a section of our own in tensors and builtins."""

import contextlib
import os
import pickle
import zipfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.serialization import MAP_LOCATION

from rl_lightning.checkpoints.upgrade import FORMAT_VERSION as FORMAT_VERSION
from rl_lightning.checkpoints.upgrade import SECTION as SECTION
from rl_lightning.checkpoints.upgrade import upgrade
from rl_lightning.core.errors import InputError, RunError, first_line

_TAG = "__type__"


def check_intact(source: str | os.PathLike[str] | IO[bytes], name: object = None) -> None:
    """Refuse a file whose bytes have changed since it was saved, which torch would not notice."""
    name = source if name is None else name
    try:
        with zipfile.ZipFile(source) as archive:
            # Torch can be told to write no checksums.
            has_checksums = any(entry.CRC for entry in archive.infolist())
            spoilt = archive.testzip() if has_checksums else None
    except Exception as error:  # zipfile raises all sorts of errors on a damaged archive
        raise InputError(f"{name} is damaged, or is not a checkpoint: {error}") from None
    if spoilt is not None:
        raise InputError(f"{name} is damaged: its part {spoilt} does not match its checksum")


def check_if_local(path: str | os.PathLike[str] | None) -> None:
    """Check a checkpoint that a Trainer has read, unless it is remote or in a plugin's format."""
    if path is not None and zipfile.is_zipfile(path):
        check_intact(path)


def read_checkpoint(
    path: str | os.PathLike[str], *, verify: bool = True, map_location: MAP_LOCATION = "cpu"
) -> dict[str, Any]:
    """Load tensors and builtins only. Tensors are read from disk when they are first used.

    Without `verify`, the rest of the file is not read, so use none of its tensors.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{path} is {'a folder' if file.is_dir() else 'missing'}: no checkpoint")
    if not os.access(file, os.R_OK):
        raise InputError(f"cannot read {path}: Permission denied")
    with contextlib.suppress(zipfile.BadZipFile):  # the checks below then name the damage
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is truncated, or is not a checkpoint")
    if verify:
        check_intact(file, path)
    return _load(file, path, map_location=map_location, mmap=True)


def read_stream(
    file: IO[bytes], name: object, map_location: MAP_LOCATION = "cpu"
) -> dict[str, Any]:
    """Read and check a checkpoint from an open file."""
    start = file.tell()
    check_intact(file, name)
    file.seek(start)
    return _load(file, name, map_location=map_location)


def _load(source: Path | IO[bytes], name: object, **how: Any) -> dict[str, Any]:
    try:
        checkpoint = torch.load(source, weights_only=True, **how)
    except pickle.UnpicklingError:
        raise InputError(
            f"{name} is not an rl_lightning checkpoint: it holds objects that are unsafe to load"
        ) from None
    except Exception as error:  # torch raises all sorts of errors on a damaged archive
        cause = first_line(error)
        raise InputError(f"{name} is damaged, or is not a checkpoint: {cause}") from None
    bring_up_to_date(checkpoint, str(name))
    return checkpoint


def bring_up_to_date(checkpoint: Any, name: str) -> None:
    """Refuse what is not a checkpoint that this release reads, and upgrade an earlier one."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not (isinstance(section, dict) and isinstance(section.get("format"), int)):
        raise InputError(f"{name} is not an rl_lightning checkpoint")
    if section["format"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {section['format']}, but this release reads up to format "
            f"{FORMAT_VERSION}; upgrade rl_lightning"
        )
    upgrade(checkpoint)


def to_plain(value: object) -> Any:
    """Turn state into tensors and builtins. Arrays are shared, as a replay buffer may be huge."""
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


def from_plain(value: object) -> Any:
    """Undo `to_plain`."""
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
