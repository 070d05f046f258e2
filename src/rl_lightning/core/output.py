"""What the user reads: numbers as text, and output that may be lost."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, TextIO


def format_return(value: float) -> str:
    """Format a return or another score, with at least three significant digits."""
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:#.3g}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 GPU" and "2 GPUs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def numbered(name: str, pattern: str = "{}-{}") -> Iterator[str]:
    """Yield a name and then NAME-2, NAME-3 and so on, for a caller that looks for a free one."""
    yield name
    for number in itertools.count(2):
        yield pattern.format(name, number)


def free_name(name: str, taken: Container[str], pattern: str = "{}-{}") -> str:
    """Return the first of the `numbered` names that is not taken."""
    return next(each for each in numbered(name, pattern) if each not in taken)


def _discard(descriptor: int) -> None:
    """Point a descriptor at the null device, for libraries and child processes that write to it."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    if nowhere == descriptor:
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


class _Tolerant:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def isatty(self) -> bool:
        return not getattr(self._stream, "closed", False) and self._stream.isatty()

    def _attempt(self, action: Callable[..., object], *text: str) -> None:
        try:
            action(*text)
        except UnicodeEncodeError as error:
            self.write(text[0].encode(error.encoding, "replace").decode(error.encoding))
        except (OSError, ValueError):  # the second is that of a closed file
            with contextlib.suppress(OSError, ValueError, AttributeError):
                _discard(self._stream.fileno())


@contextlib.contextmanager
def tolerating_lost_output() -> Iterator[None]:
    """Drop what cannot be written to stdout or stderr, whoever prints it."""
    with contextlib.ExitStack() as stack:
        for name, descriptor in (("stdout", 1), ("stderr", 2)):
            if getattr(sys, name) is None:  # it was closed before Python started
                try:
                    os.fstat(descriptor)
                except OSError:  # or the next file to be opened would take its place
                    _discard(descriptor)
                stream = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
            else:
                stream = getattr(sys, name)
            tolerant = _Tolerant(stream)
            stack.callback(setattr, sys, name, getattr(sys, name))
            stack.callback(tolerant.flush)
            setattr(sys, name, tolerant)
        yield


@contextlib.contextmanager
def only_warnings_from(*loggers: str) -> Iterator[None]:
    """Silence these loggers in here, but for their warnings and errors."""
    with contextlib.ExitStack() as levels:
        for logger in map(logging.getLogger, loggers):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
        yield
