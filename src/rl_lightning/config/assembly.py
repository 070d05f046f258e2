"""A config's `model` as an algorithm, and its `trainer` as a Trainer, by LightningCLI's parser."""

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from jsonargparse import ArgumentError
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rl_lightning.config.sections import AUTO
from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, as_plain, suggestion
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.engine.lightning_internals import starts_ranks_by_multiprocessing
from rl_lightning.settings.encoding import concealed, decode, refuse_missing, unsaved

HOW_TO_GIVE = (
    "give it again, as in --model.env.kwargs.NAME VALUE or --model.env.factory my_module.make_env, "
    "or under the same keys to rl_lightning.train in Python"
)
DEFAULTS = {"accelerator": "auto", "devices": 1}

_AT_LEAST = {"gradient_clip_val": 0, "accumulate_grad_batches": 1, "num_nodes": 1}
_BOILERPLATE = (
    "Parser key",
    "Does not validate",
    "Subtypes",
    "Errors",
    "Given value",
    "Problem with",
    "Expected a",
    "Unexpected import",
    "Not a valid subclass",
    "Subclass types expect",
    "a class path",
    "a dict with",
    "a dict without",
)


def algorithm_class(class_path: object) -> type[Algorithm]:
    """Return the class that a path such as `rl_lightning.PPO`, or just `PPO`, names."""
    if not isinstance(class_path, str):
        raise SettingError("model.class_path", "is required; start from --config ppo.yaml")
    if class_path == AUTO:
        problem = "auto is for fit alone; use the config.yaml that it writes, or ppo.yaml"
        raise SettingError("model.class_path", problem)
    try:
        cls = import_object(class_path if "." in class_path else f"rl_lightning.{class_path}")
    except InputError as error:
        raise SettingError("model.class_path", str(error)) from None
    if not (isinstance(cls, type) and issubclass(cls, Algorithm)) or cls is Algorithm:
        raise SettingError("model.class_path", f"{class_path} is not an algorithm such as PPO")
    return cls


def build_algorithm(
    section: Mapping[str, Any], stored: Mapping[str, bytes] | None = None
) -> Algorithm:
    """Build the `model` section. `stored` has the large values that a checkpoint keeps."""
    cls = algorithm_class(section.get("class_path"))
    arguments: dict[str, Any] = {}
    for key in ("init_args", "dict_kwargs"):
        given = section.get(key, {})
        if not isinstance(given, Mapping):
            raise SettingError(
                f"model.{key}", f"should be a mapping of settings, not {given!r:.200}"
            )
        arguments |= {str(name): value for name, value in given.items()}
    try:
        refuse_missing(arguments, stored or {}, "the config", HOW_TO_GIVE)
        return cls(**decode(arguments, stored or {}))
    except SettingError as error:
        raise SettingError(f"model.{error.key}", error.problem) from None


@functools.cache
def _parser() -> LightningArgumentParser:
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    return parser


def _choices(annotation: type) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice) for choice in typing.get_args(annotation)]
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [choice for part in typing.get_args(annotation) for choice in _choices(part)]
    return ["null" if annotation is types.NoneType else annotation.__name__]


def _reason(error: ArgumentError) -> str | None:
    """jsonargparse lists every type that a value is not. Find a line that says more."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    return next((line for line in lines if line and not line.startswith(_BOILERPLATE)), None)


@contextlib.contextmanager
def _refused_as(key: str, *also: type[Exception]) -> Iterator[None]:
    refusals: tuple[type[Exception], ...] = (MisconfigurationException, ValueError, *also)
    try:
        yield
    except refusals as error:
        raise SettingError(key, " ".join(str(error).split())) from None


def _argument(parameter: inspect.Parameter, value: Any) -> Any:
    name, key = parameter.name, f"trainer.{parameter.name}"
    if value is None and parameter.default is not None:
        raise SettingError(key, "should have a value, not null")
    if _is_object(value):
        return value
    if isinstance(value, list | tuple) and any(map(_is_object, value)):
        return [x if _is_object(x) else _argument(parameter, [x])[0] for x in value]
    if as_plain(value, unsaved) != as_plain(value):
        raise SettingError(key, "holds an object inside a class_path entry; give the whole object")
    is_count = type(value) is int and {"int", "float"} <= set(_choices(parameter.annotation))
    if is_count and name not in _AT_LEAST:
        return value  # of batches, which the parser would turn into a share of them
    try:
        # A copy, as the parser writes its own objects into what it is given.
        parsed = _parser().parse_object({"trainer": {name: as_plain(value)}})
    except ArgumentError as error:
        choices = ", ".join(dict.fromkeys(_choices(parameter.annotation)))
        problem = _reason(error) or f"should be one of {choices}; not {value!r:.200}"
        raise SettingError(key, problem) from None
    with _refused_as(key):
        value = _parser().instantiate(parsed).trainer[name]
    if name in _AT_LEAST and value is not None and not value >= _AT_LEAST[name]:
        raise SettingError(key, f"should be at least {_AT_LEAST[name]}, not {value}")
    return value


def _is_object(value: object) -> bool:
    """Return whether a config cannot hold it, as with a callback or a profiler."""
    is_named = type(value) is str or isinstance(value, PurePath) or hasattr(value, "__qualname__")
    return not is_named and isinstance(as_plain(value), str)


def plain_trainer(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `trainer` section as plain data. A resume asks again for any object in it."""
    return concealed(as_plain(DEFAULTS | dict(section), unsaved))


def trainer_arguments(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the section as keyword arguments for `Trainer`, with its classes built."""
    known = inspect.signature(Trainer).parameters
    if str(Path.cwd()) not in sys.path:  # for the user's own callbacks
        sys.path.append(str(Path.cwd()))
    refuse_missing({"trainer": section}, {}, "the config", "give it again to rl_lightning.train")
    for name in section:
        if name not in known:
            hint = suggestion(str(name), known)
            raise SettingError(f"trainer.{name}", f"unknown setting; {hint}")
    return {name: _argument(known[name], value) for name, value in section.items()}


def listed(value: object) -> list[Any]:
    """Turn a Trainer argument that is nothing, a flag, one object or several into a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, Iterable) else [value]


def build_trainer(arguments: Mapping[str, Any]) -> Trainer:
    """Build a Trainer whose `max_time` stops only at an epoch's end."""
    arguments = dict(arguments)
    if (duration := arguments.pop("max_time", None)) is not None:
        # Lightning's own limit stops in mid-epoch, where a resume is not exact.
        with _refused_as("trainer.max_time", TypeError):
            timer = Timer(duration, interval="epoch")
        arguments["callbacks"] = [*listed(arguments.get("callbacks")), timer]
    with _refused_as("trainer", ModuleNotFoundError):
        trainer = Trainer(**arguments)
    if starts_ranks_by_multiprocessing(trainer):
        raise InputError("trainer.strategy: fit starts each rank as a command; use ddp")
    return trainer
