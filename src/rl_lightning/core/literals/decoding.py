"""Saved settings back into values, and what they need for that from elsewhere."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.literals import PREFIX
from rl_lightning.core.literals.from_text import read, references
from rl_lightning.core.settings import SettingError


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if type(value) is str:
        yield key, value
    elif type(value) is dict:
        for name, item in value.items():
            yield from _strings(item, f"{key}.{name}" if key else str(name))
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from _strings(item, f"{key}[{index}]")


def references_in(saved: Any, blobs: Mapping[str, bytes]) -> Iterator[tuple[str, str, str]]:
    """The dotted key, kind and name of each thing that the settings need from outside."""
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
    saved: Any, blobs: Mapping[str, bytes], *, in_any_script: bool = False
) -> dict[str, str]:
    """By dotted key, what the settings name but do not hold.

    What a script defines can be found by that script alone, so `in_any_script` counts it too.
    """
    found = {
        key: name
        for key, name in _strings(saved, "")
        if f".{key}".endswith((".env.factory", ".class_path"))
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
    return ", ".join(f"{key.removeprefix('model.init_args.')} ({lost[key]})" for key in lost)


def refuse_missing(saved: Any, blobs: Mapping[str, bytes], holder: object, fix: str) -> None:
    if lost := missing(saved, blobs):
        raise InputError(f"{holder} does not hold {listing(lost)}; {fix}")


def decode(saved: Any, blobs: Mapping[str, bytes], key: str = "") -> Any:
    """The values that saved settings stand for. Any other object among them is passed on as it is.

    This imports what they name, so settings from a file that is not trusted are checked first.
    """
    if type(saved) is str and saved.startswith(PREFIX):
        try:
            return read(saved[len(PREFIX) :], blobs)
        except InputError as error:
            raise SettingError(key, str(error)) from None
    if type(saved) is dict:
        items = {
            name: decode(item, blobs, f"{key}.{name}".lstrip(".")) for name, item in saved.items()
        }
        return saved if all(items[name] is saved[name] for name in saved) else items
    if type(saved) is list:
        listed = [decode(item, blobs, f"{key}[{index}]") for index, item in enumerate(saved)]
        return saved if all(new is old for new, old in zip(listed, saved, strict=True)) else listed
    return saved
