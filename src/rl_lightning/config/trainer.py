"""The `trainer` section of a config, read by LightningCLI's own parser."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rl_lightning.errors import InputError
from rl_lightning.settings import SettingError, suggestion

DEFAULTS = {"accelerator": "auto", "devices": 1}

_AT_LEAST = {"gradient_clip_val": 0, "accumulate_grad_batches": 1, "num_nodes": 1}


@functools.cache
def _parser() -> LightningArgumentParser:
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    return parser


def _gist(error: Exception) -> str:
    """jsonargparse lists why a value is none of the types it may be. Keep what tells the most."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    noise = ("Parser key", "Does not validate", "Subtypes", "Errors", "Given value", "Problem with")
    reasons = [line for line in lines if line and not line.startswith(noise)]
    telling = [line for line in reasons if not line.startswith(("Expected a", "Unexpected import"))]
    return (telling or reasons or lines)[0]


@contextlib.contextmanager
def _refused_as(key: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, MisconfigurationException, ValueError) as error:
        raise SettingError(key, _gist(error)) from None


def trainer_arguments(section: Mapping[str, Any]) -> dict[str, Any]:
    """The section as keyword arguments for `Trainer`, with its classes built."""
    known = inspect.signature(Trainer).parameters
    if str(Path.cwd()) not in sys.path:  # for the user's own callbacks
        sys.path.append(str(Path.cwd()))
    arguments = {}
    for name, value in section.items():
        key = f"trainer.{name}"
        if name not in known:
            raise SettingError(key, f"unknown setting; {suggestion(str(name), known)}")
        if value is None and known[name].default is not None:
            raise SettingError(key, "should have a value, not null")
        with _refused_as(key):
            parsed = _parser().parse_object({"trainer": {name: value}})
            arguments[name] = value = _parser().instantiate(parsed).trainer[name]
        if name in _AT_LEAST and value is not None and not value >= _AT_LEAST[name]:
            raise SettingError(key, f"should be at least {_AT_LEAST[name]}, not {value}")
    return arguments


def listed(value: Any) -> list[Any]:
    """A Trainer argument that is nothing, a flag, one object or several, as a list of objects."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, Iterable) else [value]


def build_trainer(arguments: Mapping[str, Any]) -> Trainer:
    arguments = dict(arguments)
    with _refused_as("trainer"):
        if (duration := arguments.pop("max_time", None)) is not None:
            # Lightning's own limit stops in mid-epoch, where a resume is not exact.
            timer = Timer(duration, interval="epoch")
            arguments["callbacks"] = [*listed(arguments.get("callbacks")), timer]
        trainer = Trainer(**arguments)
    if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
        raise InputError("trainer.strategy: fit starts each rank as a command; use ddp")
    return trainer
