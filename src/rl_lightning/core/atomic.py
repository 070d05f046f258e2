"""Writing a file so that a crash leaves either the old content or the new."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rl_lightning.core.errors import RunError


def write_failure(path: Path, error: OSError) -> RunError:
    """Return a short error for a file that could not be written."""
    return RunError(f"cannot write {path}: {error.strerror or error}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file to write, which replaces `path` once it is complete and on disk."""
    # Beside its target, as a rename is only atomic within one filesystem. The name is fixed, so
    # that the next save clears away what a killed process left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    """Replace a file with this content, whole or not at all. Text is written as UTF-8."""
    with replacing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
