"""The two kinds of failure that are reported without a traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A mistake in a setting, a file or a choice of environment. The CLI exits with 2."""


class RunError(RuntimeError):
    """A failure while running whose message says all there is to know. The CLI exits with 1."""


def first_line(error: BaseException) -> str:
    """Return the start of another library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def describe_error(error: BaseException) -> str:
    """Return an error's type and message as one line, for an error in the user's own code."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def diverged() -> RunError:
    """Return the error for actions that are not finite."""
    return RunError(
        "the policy's actions are not finite: training diverged; try a lower learning rate"
    )


def install_hint(extra: str) -> str:
    """Say how to install an extra."""
    return f'install the "{extra}" extra: in a checkout of rl_lightning, pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that an optional extra provides, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name or module} is missing; {install_hint(extra)}") from error
