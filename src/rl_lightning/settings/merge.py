"""Laying settings over a config, by the rules of LightningCLI."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import is_group
from rl_lightning.settings.syntax import MAX_DEPTH, TOO_DEEP

CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
ENV_KEYS = ("id", "factory", "fmu")
"""Of the `env` group. Each names an environment, and so replaces the others."""
KWARGS = ("kwargs", "env_kwargs")
"""Arguments for other people's code. A new mapping replaces the old, or none could be removed."""
_ENV = ("model", "init_args", "env")


class _Path(dict[str, Any]):
    """One step of a dotted key, as opposed to a mapping that was written out."""


def as_list(value: object) -> list[Any]:
    """Return a setting that may be null, one item or several as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_env_keys(env: object) -> Any:
    """Return the `env` group that an id or a factory stands for, and a group as it is."""
    if isinstance(env, str):
        return {"id": env}
    return env if env is None or isinstance(env, Mapping) or is_group(env) else {"factory": env}


def _check_depth(path: tuple[str, ...]) -> None:
    # A dotted key and its value may each reach the limit.
    if len(path) > 2 * MAX_DEPTH:
        raise InputError(f"{'.'.join(map(str, path)):.60}...: {TOO_DEEP}")


def _copied(value: object, path: tuple[str, ...]) -> Any:
    """New dicts and lists around the same values, which may be large or impossible to copy."""
    _check_depth(path)
    if type(value) is dict and path and path[-1] in KWARGS:
        return dict(value)
    if type(value) is dict:
        return {key: _copied(item, (*path, key)) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item, (*path, "item")) for item in value]
    return value


def _from_shorthand(value: object, path: tuple[str, ...]) -> object:
    """Return the mapping that a name stands for, and any other value as it is."""
    if isinstance(value, str) and path == _ENV:
        return as_env_keys(value)
    if isinstance(value, str) and (path == ("model",) or path[-1:] == ("wrappers",)):
        return {"class_path": value}
    return value


def _with_init_args(new: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Settings for a class, where `init_args` may be left out of the keys."""
    kind: type[dict[str, Any]] = _Path if isinstance(new, _Path) else dict
    return [
        kind({key: value}) if key in CLASS_KEYS else kind(init_args=kind({key: value}))
        for key, value in new.items()
    ]


def _merge(old: object, new: object, path: tuple[str, ...]) -> Any:
    _check_depth(path)
    is_kwarg = any(name in KWARGS for name in path[:-1])
    if is_kwarg and not isinstance(new, _Path) and not type(old) is type(new) is dict:
        return new
    new = _from_shorthand(new, path)
    if not isinstance(new, Mapping):
        return _copied(new, path)
    if isinstance(new, _Path):
        if isinstance(old, list) and old:  # --trainer.callbacks.patience sets the last callback's
            return [*old[:-1], _merge(old[-1], new, path)]
        if isinstance(old, str) and path[:1] == ("trainer",):
            old = {"class_path": old}
    elif path and path[-1] in KWARGS:
        return dict(new)
    if path == _ENV:
        old = as_env_keys(old)
    if is_group(old) and not is_kwarg:
        old = vars(old)  # a group from Python, such as a `NetworkConfig`
    merged = dict(old) if isinstance(old, Mapping) else {}
    if path == _ENV and names_an_env(new):
        for key in set(ENV_KEYS) & merged.keys() - new.keys():  # a later env replaces it
            merged[key] = None
    is_model = path == ("model",)
    old_class = merged.get("class_path")
    if old_class and new.get("class_path", old_class) != old_class and not is_model:
        merged = {}  # another class takes other arguments
    parts = _with_init_args(new) if is_model or "class_path" in merged else [new]
    for part in parts:
        for key, value in part.items():
            if isinstance(key, str) and key.endswith("+"):
                items = [_merge(None, item, (*path, key[:-1])) for item in as_list(value)]
                merged[key[:-1]] = as_list(merged.get(key[:-1])) + items
            else:
                merged[key] = _merge(merged.get(key), value, (*path, key))
    return merged


def names_an_env(env: Mapping[str, Any]) -> bool:
    """Return whether these settings of the `env` group say which environment it is."""
    return any(env.get(key) not in (None, "") for key in ENV_KEYS)


def merge(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` with `settings` laid over it.

    The top-level keys of `settings` may be dotted, as in `{"model.optimizer.lr": 1e-3}`, and a
    key that ends in + appends to a list. The values in an env's kwargs are passed on as they are.
    """
    merged: dict[str, Any] = _copied(dict(config), ())
    for key, value in settings.items():
        names = str(key).split(".")
        if len(names) > MAX_DEPTH:
            raise InputError(f"{key:.60}...: {TOO_DEEP}")
        for name in reversed(names):
            value = _Path({name: value})
        merged = _merge(merged, value, ())
    return merged


def dotted_keys(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of an algorithm's settings. Kwargs count as one value."""
    for name, value in settings.items():
        if type(value) is dict and value and name not in KWARGS:
            yield from dotted_keys(value, f"{prefix}{name}.")
        elif not (name == "env" and (isinstance(value, str) or callable(value))):  # a shorthand
            yield f"{prefix}{name}"


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Return whether another key is this one, a part of it, or a group that holds it."""
    return any(f"{x}.".startswith(f"{key}.") or key.startswith(f"{x}.") for x in others)
