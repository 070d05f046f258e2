"""Saved settings back into values, and what they need for that from elsewhere."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.literals import PREFIX
from rl_lightning.core.literals.from_text import read, references
from rl_lightning.core.settings import SettingError


def _strings(value: Any, key: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    if type(value) is str:
        yield key, value
    for inner_key, item in _children(value, key, within).values():
        yield from _strings(item, inner_key, (*within, id(value)))


def _children(value: Any, key: str, within: tuple[int, ...]) -> dict[Any, tuple[str, Any]]:
    """Those that may hold text, each with its dotted key. A user's list may hold itself."""
    if type(value) not in (dict, list) or id(value) in within:
        return {}
    is_dict = type(value) is dict
    return {
        name: (f"{key}.{name}".lstrip(".") if is_dict else f"{key}[{name}]", item)
        for name, item in (value.items() if is_dict else enumerate(value))
        if type(item) in (str, dict, list)
    }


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


def _mapped(
    saved: Any, key: str, change: Callable[[str, str], Any], within: tuple[int, ...] = ()
) -> Any:
    """With each text in the notation changed. A list or dict that holds none is not copied."""
    if type(saved) is str and saved.startswith(PREFIX):
        return change(key, saved)
    result = saved
    for name, (inner_key, item) in _children(saved, key, within).items():
        if (new := _mapped(item, inner_key, change, (*within, id(saved)))) is not item:
            result = saved.copy() if result is saved else result
            result[name] = new
    return result


def _read(key: str, text: str, blobs: Mapping[str, bytes]) -> Any:
    try:
        return read(text.removeprefix(PREFIX), blobs)
    except InputError as error:
        raise SettingError(key, str(error)) from None


def decode(saved: Any, blobs: Mapping[str, bytes]) -> Any:
    """The values that saved settings stand for. Any other object among them is passed on as it is.

    This imports what they name, so settings from a file that is not trusted are checked first.
    """
    return _mapped(saved, "", lambda key, text: _read(key, text, blobs))


def decode_stored(saved: Any, blobs: Mapping[str, bytes]) -> Any:
    """Only the values that need `blobs`, so that the result stands without them."""

    def change(key: str, text: str) -> Any:
        needs_blobs = any(kind == "stored" for _, kind, _ in references_in(text, blobs))
        return _read(key, text, blobs) if needs_blobs and not missing(text, blobs) else text

    return _mapped(saved, "", change)
