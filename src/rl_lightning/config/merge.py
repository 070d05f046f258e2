"""Laying settings over a config, by the rules of LightningCLI."""

import copy
from collections.abc import Mapping
from typing import Any

_CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
# Arguments for someone else's code: a new mapping replaces the old one, or none could be removed.
_REPLACED_WHOLE = ("kwargs", "env_kwargs")


class _Path(dict[str, Any]):
    """One step of a dotted key, as opposed to a mapping that was written out."""


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _spelt_out(value: Any, path: tuple[str, ...]) -> Any:
    """A name that stands for a mapping, as that mapping."""
    if isinstance(value, str) and path == ("model", "init_args", "env"):
        return {"id": value}
    if isinstance(value, str) and (path == ("model",) or path[-1:] == ("wrappers",)):
        return {"class_path": value}
    return value


def _with_init_args(new: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Settings for a class, where `init_args` may be left out of the keys."""
    kind: type[dict[str, Any]] = _Path if isinstance(new, _Path) else dict
    return [
        kind({key: value}) if key in _CLASS_KEYS else kind(init_args=kind({key: value}))
        for key, value in new.items()
    ]


def _merge(old: Any, new: Any, path: tuple[str, ...]) -> Any:
    new = _spelt_out(new, path)
    if not isinstance(new, Mapping):
        return copy.deepcopy(new)
    if isinstance(new, _Path):
        if isinstance(old, list) and old:  # --trainer.callbacks.patience sets the last callback's
            return [*old[:-1], _merge(old[-1], new, path)]
        if isinstance(old, str) and path[:1] == ("trainer",):
            old = {"class_path": old}
    elif path and path[-1] in _REPLACED_WHOLE:
        old = None
    merged = dict(old) if isinstance(old, Mapping) else {}
    is_model = path == ("model",)
    old_class = merged.get("class_path")
    if old_class and new.get("class_path", old_class) != old_class and not is_model:
        merged = {}  # another class takes other arguments
    for part in _with_init_args(new) if is_model or "class_path" in merged else [new]:
        for key, value in part.items():
            if isinstance(key, str) and key.endswith("+"):
                items = [_merge(None, item, (*path, key[:-1])) for item in _as_list(value)]
                merged[key[:-1]] = _as_list(merged.get(key[:-1])) + items
            else:
                merged[key] = _merge(merged.get(key), value, (*path, key))
    return merged


def merge(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with `settings` laid over it.

    The top-level keys of `settings` may be dotted, as in `{"model.optimizer.lr": 1e-3}`, and a
    key that ends in + appends to a list.
    """
    merged = copy.deepcopy(dict(config))
    for key, value in settings.items():
        for name in reversed(str(key).split(".")):
            value = _Path({name: value})
        merged = _merge(merged, value, ())
    return merged
