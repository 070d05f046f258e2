"""Settings as data that YAML holds, from which what the user gave comes back exactly.

A value that YAML has no form for becomes a string such as `py:(3, 0)`. One that cannot be saved at
all becomes `py:unsaved('pandas.DataFrame')`, and is asked for when it is needed.
"""

import collections.abc
import dataclasses
import typing
import weakref
from pathlib import PurePath
from typing import Any

from rl_lightning.core.arguments import Arguments
from rl_lightning.core.literals import PREFIX, Blobs
from rl_lightning.core.literals.decoding import listing, missing
from rl_lightning.core.literals.to_text import UnsavableError, Writer, is_importable, name_of
from rl_lightning.core.settings import alternatives, fields_of

_MAX_PLAIN_ITEMS, _MAX_PLAIN_DEPTH = 2_000, 8
_SPECIAL_KEYS = ("class_path", "<<")  # to a config file, as is a key that ends in +


def _is_plain_text(text: Any) -> bool:
    is_short = type(text) is str and len(text) <= 5 * _MAX_PLAIN_ITEMS
    return is_short and text.replace("\n", "").isprintable() and not text.startswith(PREFIX)


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return all(type(key) is int and key.bit_length() < 64 for key in mapping) or all(
        _is_plain_text(key) and key not in _SPECIAL_KEYS and not key.endswith("+")
        for key in mapping
    )


def _is_small(value: Any) -> bool:
    """Whether its lists and dicts are few and shallow enough for a config file."""
    level, count = [value], 0
    for _ in range(_MAX_PLAIN_DEPTH):
        nests = [each for each in level if type(each) in (list, dict)]
        if (count := count + sum(map(len, nests))) > _MAX_PLAIN_ITEMS:
            return False
        level = [item for each in nests for item in (each.values() if type(each) is dict else each)]
    return not level


class Encoder:
    """An annotation says what validation will turn back by itself, such as a list into a tuple."""

    def __init__(self) -> None:
        self._writer = Writer()
        self.blobs: Blobs = self._writer.blobs

    def setting(self, value: Any, annotation: Any) -> Any:
        options = {typing.get_origin(each) or each: each for each in alternatives(annotation)}
        kind = type(value)
        if dataclasses.is_dataclass(kind) and kind in options:
            fields = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
            if hasattr(kind, "__get_pydantic_core_schema__"):
                fields = {name: each.annotation for name, each in fields_of(kind).items()}
            return {name: self.setting(getattr(value, name), fields[name]) for name in fields}
        if kind is tuple and tuple in options and list not in options:
            inner = typing.get_args(options[tuple])
            each = inner[0] if inner[1:] == (...,) else Any
            return [self.setting(item, each) for item in value]
        if kind is dict and _has_plain_keys(value) and len(value) <= _MAX_PLAIN_ITEMS:
            # Entry by entry, so that one which cannot be saved does not take the others with it.
            groups = [each for each in typing.get_args(options.get(dict))[1:] if _holds_group(each)]
            return {
                key: self.setting(item, groups[0]) if groups else self.value(item)
                for key, item in value.items()
            }
        if str in options and isinstance(value, PurePath):
            return str(value)
        takes_name = str in options and options.keys() & {type, collections.abc.Callable}
        if takes_name and "." not in getattr(value, "__qualname__", ".") and is_importable(value):
            return name_of(value)
        return self.value(value)

    def value(self, value: Any) -> Any:
        kind = type(value)
        is_number = kind in (bool, float) or (kind is int and value.bit_length() < 64)
        if value is None or is_number or _is_plain_text(value):
            return value
        if kind is list and _is_small(value):
            return [self.value(item) for item in value]
        if kind is dict and _has_plain_keys(value) and _is_small(value):
            return {key: self.value(item) for key, item in value.items()}
        try:
            return PREFIX + self._writer.write(value)
        except UnsavableError:
            return f"{PREFIX}unsaved({name_of(value)!r})"


def _holds_group(annotation: Any) -> bool:
    return any(map(dataclasses.is_dataclass, alternatives(annotation)))


class SavedArguments:
    """An algorithm's arguments as they were given, whatever an environment does to them later."""

    def __init__(self, arguments: Arguments) -> None:
        encoder = Encoder()

        def encoded(name: str, value: Any) -> Any:
            if hasattr(type(value), "__get_pydantic_core_schema__") and name in (
                "env",
                "evaluation",
            ):
                return encoder.setting(value, type(value))
            parameter = arguments.parameters.get(name)
            return encoder.setting(value, parameter.annotation if parameter else Any)

        self.settings = {name: encoded(name, value) for name, value in arguments.values.items()}
        self.init_args = {
            name: self.settings[name]
            if name in arguments.values and value is arguments.values[name]
            else encoded(name, value)
            for name, value in arguments.init_args.items()
        }
        self.blobs = encoder.blobs

    @property
    def warning(self) -> str | None:
        """Names what no checkpoint of this algorithm will hold."""
        lost = missing(self.init_args | self.settings, self.blobs, in_any_script=True)
        if not lost:
            return None
        return (
            f"Checkpoints cannot hold {listing(lost)}. Training is not affected, but to resume or "
            f"evaluate you will have to give {'them' if len(lost) > 1 else 'it'} again."
        )


_SAVED: weakref.WeakKeyDictionary[Arguments, SavedArguments] = weakref.WeakKeyDictionary()


def saved_arguments(arguments: Arguments) -> SavedArguments:
    """The first call takes the record, and later ones return it."""
    if arguments not in _SAVED:
        _SAVED[arguments] = SavedArguments(arguments)
    return _SAVED[arguments]


def encode_config(config: Any) -> Any:
    """A config that was put together in Python, ready for `dump_yaml`."""
    if type(config) is dict and all(type(key) is str for key in config):
        return {key: encode_config(value) for key, value in config.items()}
    is_nest = type(config) is list and any(type(item) is dict for item in config)
    return [encode_config(item) for item in config] if is_nest else Encoder().value(config)
