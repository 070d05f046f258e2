"""Tells the files that this user's commands wrote from those of anyone else.

What it keeps is outside every project folder, so that no download can bring its own.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rl_lightning.core.atomic import replacing
from rl_lightning.core.errors import InputError


def state_folder() -> Path:
    """Return the folder for this user's key and receipts."""
    if chosen := os.environ.get("RL_LIGHTNING_STATE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "rl_lightning"


def signature(content: bytes) -> str | None:
    """Return a signature that only this user can make, or None where no key can be kept."""
    try:
        if not (path := state_folder() / "key").exists():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(secrets.token_bytes(32))
                with contextlib.suppress(FileExistsError):  # another run was quicker
                    os.link(draft.name, path)
        return hmac.new(path.read_bytes(), content, "sha256").hexdigest()
    except (OSError, RuntimeError):  # the second, if there is no home folder
        return None


def _receipt(path: Path) -> Path:
    return state_folder() / "outputs" / hashlib.sha256(bytes(path.resolve())).hexdigest()


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_replaceable(*paths: Path) -> None:
    """Refuse any file that exists, unless a command wrote it and nobody has changed it since."""
    for path in filter(Path.exists, paths):
        with contextlib.suppress(OSError, RuntimeError):
            if _receipt(path).read_bytes() == _checksum(path):
                continue
        raise InputError(
            f"{path} exists, and is not as this command left it; remove it, or choose another name"
        )


def note_written(path: Path) -> None:
    """Let a later command replace this file. Without a receipt, that command is refused."""
    with contextlib.suppress(OSError, RuntimeError):
        _receipt(path).parent.mkdir(parents=True, exist_ok=True)
        _receipt(path).write_bytes(_checksum(path))


@contextlib.contextmanager
def writing_output(path: Path) -> Iterator[BinaryIO]:
    """Replace a file atomically, unless it is one that the user made or changed."""
    check_replaceable(path)
    with replacing(path) as file:
        yield file
    note_written(path)
