"""The checkpoint format: Lightning's dict, with a section of our own."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from rl_lightning.core.errors import InputError

SECTION = "rl_lightning"
FORMAT_VERSION = 1


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Load tensors and builtins only. Tensors are read from disk when they are first used."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{path} is {'a folder' if file.is_dir() else 'missing'}: no checkpoint")
    try:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is truncated, or is not a checkpoint")
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is not an rl_lightning checkpoint: it holds objects that are unsafe to load"
        ) from None
    except InputError:
        raise
    except Exception as error:  # torch raises all sorts of errors on a damaged archive
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged, or is not a checkpoint: {cause}") from None
    check_format(checkpoint, str(path))
    return checkpoint


def check_format(checkpoint: Any, name: str) -> None:
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not (isinstance(section, dict) and isinstance(section.get("format"), int)):
        raise InputError(f"{name} is not an rl_lightning checkpoint")
    if section["format"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {section['format']}, but this release reads up to format "
            f"{FORMAT_VERSION}; upgrade rl_lightning"
        )
