"""The command line. Each command is imported only when it is chosen."""

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.secrets import redacted
from rl_lightning.core.signals import handling

COMMANDS = {
    "fit": "train a policy, or resume a run",
    "evaluate": "score a checkpoint, watch it or record it",
    "ui": "open MLflow's UI on this folder's runs",
    "check": "diagnose an environment before training on it",
    "sweep": "train over seeds, a grid or a search",
    "compare": "statistics and learning curves over runs",
    "export": "write a policy as ONNX or as C",
    "convert": "turn an agent of Stable-Baselines3 or rsl_rl into a checkpoint",
    "record": "play a policy into a dataset",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items())
    return (
        "usage: rl-lightning COMMAND [options]\n\n"
        "Deep reinforcement learning as PyTorch Lightning modules, tracked in MLflow.\n\n"
        f"commands:\n{commands}\n\n"
        "Start with:  rl-lightning fit --config ppo.yaml\n"
        "More help:   rl-lightning COMMAND --help"
    )


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_usage(), file=sys.stderr)
        return 2
    name, *arguments = argv
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(version("rl-lightning"))
        return 0
    if name not in COMMANDS:
        from rl_lightning.core.validation import suggestion

        raise InputError(f"{name} is not a command; {suggestion(name, COMMANDS)}")
    return int(importlib.import_module(f"rl_lightning.commands.{name}").main(arguments))


def _terminate(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)


def _print_traceback(kind: type[BaseException], error: BaseException, _: object) -> None:
    print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Only an unforeseen error keeps its traceback."""
    # OpenMP threads spin while they wait, so runs that share cores would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    sys.excepthook = _print_traceback
    try:
        with handling([signal.SIGTERM], _terminate):
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError) as error:
        print(redacted(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
