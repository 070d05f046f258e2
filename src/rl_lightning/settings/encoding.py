"""Settings as data that YAML holds, from which what the user gave comes back exactly.

A value that YAML has no form for becomes a string such as `py:(3, 0)`. One that cannot be saved at
all becomes `py:unsaved('pandas.DataFrame')`, and is asked for when it is needed. So is a secret.
"""

import collections.abc
import dataclasses
import functools
import re
import sys
import typing
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.secrets import is_secret, names_secret
from rl_lightning.core.validation import SettingError, alternatives, fields_of, is_group
from rl_lightning.settings.arguments import Arguments
from rl_lightning.settings.notation import (
    PREFIX,
    Blobs,
    UnsavableError,
    Writer,
    is_importable,
    name_of,
    read,
    references,
)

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
    """Return whether its lists and dicts are few and shallow enough for a config file."""
    level, count = [value], 0
    for _ in range(_MAX_PLAIN_DEPTH):
        nests = [each for each in level if type(each) in (list, dict)]
        if (count := count + sum(map(len, nests))) > _MAX_PLAIN_ITEMS:
            return False
        level = [item for each in nests for item in (each.values() if type(each) is dict else each)]
    return not level


def unsaved(value: object) -> str:
    """Return the mark that stands for a value which cannot be saved."""
    return f"{PREFIX}unsaved({name_of(value)!r})"


SECRET = f"{PREFIX}unsaved('secret')"


def _holds_secret(name: object, value: object, depth: int = _MAX_PLAIN_DEPTH) -> bool:
    if type(value) is str and value.startswith(PREFIX):  # saved by a release that kept secrets
        pairs = [*re.findall(r"(\w+)'?(?:: |=)b?'([^']+)'", value), ("", value)]
        return any([is_secret(*pair) for pair in pairs])  # noqa: C419
    if isinstance(value, functools.partial):
        value = [value.args, value.keywords]
    elif hasattr(value, "_asdict") and not isinstance(value, type):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace):
        value = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    if not (depth and isinstance(value, Mapping | list | tuple | set | frozenset)):
        return is_secret(name, value)
    if len(value) > _MAX_PLAIN_ITEMS:  # data, and not settings
        return False
    entries = value.items() if isinstance(value, Mapping) else [(name, each) for each in value]
    # A list, so that each one is seen and can be redacted.
    found = [_holds_secret(key, each, depth - 1) or is_secret(name, each) for key, each in entries]
    return any(found)


def concealed(settings: object, name: object = "", depth: int = 2 * _MAX_PLAIN_DEPTH) -> Any:
    """Put a mark in place of each secret. Settings that hold none are not copied."""
    if not _holds_secret(name, settings, depth):
        return settings
    if type(settings) is dict and not names_secret(name):
        return {key: concealed(each, key, depth - 1) for key, each in settings.items()}
    if type(settings) is list:
        return [concealed(each, name, depth - 1) for each in settings]
    return SECRET


class SettingsEncoder:
    """Turns Python values into plain data, from which they come back exactly."""

    def __init__(self) -> None:
        self._writer = Writer()
        self.blobs: Blobs = self._writer.blobs
        self.rewritten: set[tuple[str, str]] = set()
        """The reprs of a text as format 2 wrote it, and as it is now. Both are of one value."""

    def setting(self, value: Any, annotation: object) -> Any:
        """Encode a setting.

        Validation turns some things back by itself, such as a list into a tuple.
        """
        options = {typing.get_origin(each) or each: each for each in alternatives(annotation)}
        kind = type(value)
        if dataclasses.is_dataclass(kind) and kind in options:
            fields = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
            if is_group(value):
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
                key: self.setting(item, groups[0]) if groups else self.value(item, key)
                for key, item in value.items()
            }
        if str in options and isinstance(value, PurePath):
            return str(value)
        takes_name = str in options and options.keys() & {type, collections.abc.Callable}
        if takes_name and "." not in getattr(value, "__qualname__", ".") and is_importable(value):
            return name_of(value)
        return self.value(value)

    def value(self, value: Any, name: object = "") -> Any:
        """Encode a value that has no annotation, such as one of an env's kwargs."""
        kind = type(value)
        has_entries = kind is dict and _has_plain_keys(value) and not names_secret(name)
        is_split = (has_entries or kind is list) and _is_small(value)
        if not is_split and _holds_secret(name, value):
            return SECRET
        is_number = kind in (bool, float) or (kind is int and value.bit_length() < 64)
        if value is None or is_number or _is_plain_text(value):
            return value
        if kind is list and _is_small(value):
            return [self.value(item, name) for item in value]
        if kind is dict and _has_plain_keys(value) and _is_small(value):
            return {key: self.value(item, key) for key, item in value.items()}
        try:
            former = text = self._writer.write(value)
        except UnsavableError:
            return unsaved(value)
        if "Box(" in text:
            former = Writer(as_format_2=True).write(value)
        saved = PREFIX + text if self._reads_back(text) else unsaved(value)
        if saved != PREFIX + former:
            self.rewritten.add((repr(PREFIX + former), repr(saved)))
        return saved

    def _reads_back(self, text: str) -> bool:
        """Return whether a text reads back as the same value.

        A class of the user's may change its arguments, or need others than its fields.
        """
        try:
            calls_code = any(kind == "imported" for kind, _ in references(text, self.blobs))
            return not calls_code or Writer().write(read(text, self.blobs)) == text
        except (InputError, UnsavableError):
            return False


def _holds_group(annotation: object) -> bool:
    return any(map(dataclasses.is_dataclass, alternatives(annotation)))


class SavedArguments:
    """An algorithm's arguments as they were given, whatever an environment does to them later."""

    def __init__(self, arguments: Arguments) -> None:
        encoder = SettingsEncoder()

        def encoded(name: str, value: object) -> Any:
            if is_group(value) and name in ("env", "evaluation"):
                return encoder.setting(value, type(value))
            if is_secret(name, value):
                return SECRET
            parameter = arguments.parameters.get(name)
            return encoder.setting(value, parameter.annotation if parameter else Any)

        self.settings = {name: encoded(name, value) for name, value in arguments.values.items()}
        self.init_args = {
            name: self.settings[name]
            if name in arguments.values and value is arguments.values[name]
            else encoded(name, value)
            for name, value in arguments.init_args.items()
        }
        self.blobs, self.rewritten = encoder.blobs, encoder.rewritten

    @property
    def warning(self) -> str | None:
        """A message that names what no checkpoint of this algorithm will hold, or None."""
        lost = missing(self.init_args | self.settings, self.blobs, in_any_script=True)
        if not lost:
            return None
        return (
            f"Checkpoints cannot hold {listing(lost)}. Training is not affected, but to resume or "
            f"evaluate you will have to give {'them' if len(lost) > 1 else 'it'} again."
        )


_SAVED: weakref.WeakKeyDictionary[Arguments, SavedArguments] = weakref.WeakKeyDictionary()


def saved_arguments(arguments: Arguments) -> SavedArguments:
    """Return the arguments as a checkpoint stores them. The first call takes the record."""
    if arguments not in _SAVED:
        _SAVED[arguments] = SavedArguments(arguments)
    return _SAVED[arguments]


def encode_config(config: object, name: str = "") -> Any:
    """Encode a config that was put together in Python, ready for `dump_yaml`."""
    if type(config) is dict and all(type(key) is str for key in config) and not names_secret(name):
        return {key: encode_config(value, key) for key, value in config.items()}
    if type(config) is list and any(type(item) is dict for item in config):
        return [encode_config(item) for item in config]
    return SettingsEncoder().value(config, name)


def _strings(value: object, key: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    if type(value) is str:
        yield key, value
    for inner_key, item in _children(value, key, within).values():
        yield from _strings(item, inner_key, (*within, id(value)))


def _children(value: Any, key: str, within: tuple[int, ...]) -> dict[Any, tuple[str, Any]]:
    """Return the items that may hold text, each with its dotted key.

    A user's list may hold itself.
    """
    if type(value) not in (dict, list) or id(value) in within:
        return {}
    is_dict = type(value) is dict
    return {
        name: (f"{key}.{name}".lstrip(".") if is_dict else f"{key}[{name}]", item)
        for name, item in (value.items() if is_dict else enumerate(value))
        if type(item) in (str, dict, list)
    }


def references_in(saved: object, blobs: Mapping[str, bytes]) -> Iterator[tuple[str, str, str]]:
    """Yield the dotted key, kind and name of each thing that settings need from outside."""
    for key, text in _strings(saved, ""):
        if text.startswith(PREFIX):
            try:
                yield from ((key, *each) for each in references(text[len(PREFIX) :], blobs))
            except InputError as error:
                raise SettingError(key, str(error)) from None


def _is_out_of_reach(name: str, in_any_script: bool) -> bool:
    module, _, rest = name.partition(".")
    if module in ("__main__", "__mp_main__"):
        return in_any_script or not hasattr(sys.modules["__main__"], rest.partition(".")[0])
    return "<" in name or name == "functools.partial"  # as the first release saved them


def missing(
    saved: object, blobs: Mapping[str, bytes], *, in_any_script: bool = False
) -> dict[str, str]:
    """Return what the settings name but do not hold, by dotted key.

    What a script defines can be found by that script alone, so `in_any_script` counts it too.
    """
    found = {
        key: name
        for key, name in _strings(saved, "")
        if f".{key}".endswith((".env.factory", ".fmu.reward", ".class_path"))
        and not name.startswith(PREFIX)
        and _is_out_of_reach(name, in_any_script)
    }
    for key, kind, name in references_in(saved, blobs):
        if kind == "unsaved" or (kind == "imported" and _is_out_of_reach(name, in_any_script)):
            found[key] = name
        elif kind == "stored" and name not in blobs:
            found[key] = "a large value, kept in the run's checkpoints"
    return found


def listing(lost: Mapping[str, str]) -> str:
    """List missing settings for a message."""
    return ", ".join(f"{key.removeprefix('model.init_args.')} ({lost[key]})" for key in lost)


def refuse_missing(saved: object, blobs: Mapping[str, bytes], holder: object, fix: str) -> None:
    """Refuse settings that name a value which they do not hold."""
    if lost := missing(saved, blobs):
        raise InputError(f"{holder} does not hold {listing(lost)}; {fix}")


def _with_texts_changed(
    saved: Any, key: str, change: Callable[[str, str], Any], within: tuple[int, ...] = ()
) -> Any:
    """Change each text in the notation. A list or dict that holds none is not copied."""
    if type(saved) is str and saved.startswith(PREFIX):
        return change(key, saved)
    result = saved
    for name, (inner_key, item) in _children(saved, key, within).items():
        if (new := _with_texts_changed(item, inner_key, change, (*within, id(saved)))) is not item:
            result = saved.copy() if result is saved else result
            result[name] = new
    return result


def _read_text(key: str, text: str, blobs: Mapping[str, bytes]) -> Any:
    try:
        return read(text.removeprefix(PREFIX), blobs)
    except InputError as error:
        raise SettingError(key, str(error)) from None


def decode(saved: object, blobs: Mapping[str, bytes]) -> Any:
    """Return the values that saved settings stand for. Any other object is passed on as it is.

    This imports what they name, so settings from a file that is not trusted are checked first.
    """
    return _with_texts_changed(saved, "", lambda key, text: _read_text(key, text, blobs))


def decode_stored(saved: object, blobs: Mapping[str, bytes]) -> Any:
    """Decode only the values that need `blobs`, so that the result stands without them."""

    def change(key: str, text: str) -> object:
        needs_blobs = any(kind == "stored" for _, kind, _ in references_in(text, blobs))
        return _read_text(key, text, blobs) if needs_blobs and not missing(text, blobs) else text

    return _with_texts_changed(saved, "", change)
