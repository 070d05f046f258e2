"""Settings that an earlier run saved: completing them, and comparing them with today's."""

import typing
from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar

from rl_lightning.core.validation import (
    Formerly,
    OnResume,
    Parameters,
    alternatives,
    as_plain,
    fields_of,
    group_of,
    marks,
)
from rl_lightning.settings.merge import overlaps
from rl_lightning.settings.notation import with_present_names

T = TypeVar("T")

_ALWAYS_CHOSEN = (
    "total_steps",
    "env.id",
    "env.factory",
    "env.fmu",
    "env.backend",
    "env.kwargs",
    "data.source",
)


class Change(NamedTuple):
    """A setting whose value differs from the saved one."""

    key: str
    old: Any
    new: Any
    is_allowed: bool
    """Whether a run can resume with it."""


def _former(parameter: Parameter) -> Formerly | None:
    return next((mark for mark in marks(parameter.annotation) if isinstance(mark, Formerly)), None)


def _inner_parameters(parameter: Parameter, names: Mapping[str, Any]) -> Parameters:
    """Return what a mapping under this setting holds: a group's fields, or named groups."""
    if cls := group_of(parameter.annotation):
        defaults = vars(parameter.default) if isinstance(parameter.default, cls) else {}
        fields = fields_of(cls).items()
        return {
            name: each.replace(default=defaults.get(name, each.default)) for name, each in fields
        }
    for kind in alternatives(parameter.annotation):
        if typing.get_origin(kind) is dict and group_of(entry := typing.get_args(kind)[1]):
            each = Parameter("entry", Parameter.KEYWORD_ONLY, annotation=entry)
            return dict.fromkeys(names, each)
    return {}


def complete(
    parameters: Parameters, saved: Mapping[str, Any], *, with_defaults: bool = True
) -> dict[str, Any]:
    """Add the settings that did not exist when these were saved, as that release behaved.

    Without `with_defaults`, leave out those that a constructor would fill in correctly.
    """
    completed = dict(saved)
    for name, parameter in parameters.items():
        if name in saved:
            if isinstance(value := saved[name], Mapping):
                inner = _inner_parameters(parameter, value)
                completed[name] = complete(inner, value, with_defaults=with_defaults)
        elif former := _former(parameter):
            completed[name] = as_plain(former.value)
        elif with_defaults and parameter.default is not parameter.empty:
            completed[name] = as_plain(parameter.default)
    return completed


def saved_group(cls: type[T], saved: Mapping[str, Any]) -> T:
    """Build a group from its saved settings, which any release may have written."""
    return cls(**complete(fields_of(cls), saved, with_defaults=False))  # type: ignore[arg-type]


def _differ(old: object, new: object) -> bool:
    # As text too, since NaN is unequal to itself.
    return old != new and with_present_names(repr(old)) != repr(new)


def changes(
    parameters: Parameters, old: Mapping[str, Any], new: Mapping[str, Any], *, fixed: bool = False
) -> Iterator[Change]:
    """Yield each plain setting that differs, under its dotted key, judged by its own mark."""
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        parameter = parameters.get(name, Parameter("unknown", Parameter.KEYWORD_ONLY))
        rules = marks(parameter.annotation)
        is_fixed = fixed or OnResume.FIXED in rules
        mappings = [value for value in (before, after) if isinstance(value, Mapping)]
        inner = _inner_parameters(parameter, {key: 0 for each in mappings for key in each})
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            for change in changes(inner, before, after, fixed=is_fixed):
                yield change._replace(key=f"{name}.{change.key}")
        elif _differ(before, after):
            is_fixed |= OnResume.FIXED_ON_OR_OFF in rules and (before is None or after is None)
            # A group that comes or goes takes its fixed settings with it.
            is_fixed |= any(OnResume.FIXED in marks(each.annotation) for each in inner.values())
            yield Change(str(name), before, after, not is_fixed)


def is_inherited(key: str, saved: object, given: Iterable[str]) -> bool:
    """Return whether a resume keeps a saved value that differs from the present one.

    It does where the user has chosen neither, as a default or a packaged config has changed then.
    """
    return not overlaps(key, [*given, *_ALWAYS_CHOSEN]) and _names_no_code(saved)


def _names_no_code(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_names_no_code, value.values() if isinstance(value, Mapping) else value))
    return value.isidentifier() if isinstance(value, str) else True


def non_default_keys(parameters: Parameters, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted keys whose values `complete` would not have filled in."""
    filled = complete(parameters, {})
    for name, value in settings.items():
        inner = {}
        if isinstance(value, Mapping) and name in parameters:
            inner = dict(_inner_parameters(parameters[name], value))
        if inner:
            if not isinstance(filled.get(name), Mapping):
                yield name
            yield from (f"{name}.{key}" for key in non_default_keys(inner, value))
        elif name not in filled or _differ(filled[name], value):
            yield f"{name}.*" if isinstance(value, Mapping) and value else name
