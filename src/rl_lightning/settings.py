"""Typed groups of settings that validate themselves, the same from Python as from YAML."""

import dataclasses
import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from rl_lightning.errors import InputError

T = TypeVar("T")
Init = TypeVar("Init", bound=Callable[..., None])


def _number(value: Any) -> Any:
    # pydantic would read true as 1, and YAML reads 1e6 as text.
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return value
    return value


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), BeforeValidator(_number)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, or all of them."""
    names = {name.lower(): name for name in choices}
    if nearest := difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5):
        return f"did you mean {names[nearest[0]]}?"
    return f"choose from {', '.join(names.values())}"


class SettingError(InputError):
    """A bad setting. `key` is its dotted path below the constructor that refused it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def _groups_in(annotation: Any) -> list[type]:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return [annotation]
    return [group for part in typing.get_args(annotation) for group in _groups_in(part)]


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _build_group(cls: type, value: Any, default: Any, key: str) -> Any:
    """Make a group from a mapping. Keys that it leaves out keep the values of `default`."""
    if not isinstance(value, Mapping):
        raise SettingError(key, f"should be a mapping of settings, not {value!r}")
    given = {str(name): item for name, item in value.items()}
    try:
        return cls(**(vars(default) | given if isinstance(default, cls) else given))
    except SettingError as error:
        raise SettingError(f"{key}.{error.key}", error.problem) from None


def _convert(annotation: Any, value: Any, default: Any, key: str) -> Any:
    groups = _groups_in(annotation)
    origin = typing.get_origin(annotation)
    if groups and origin is dict and isinstance(value, Mapping):
        return {str(k): _convert(groups[0], v, None, f"{key}.{k}") for k, v in value.items()}
    if groups and origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(groups[0], v, None, f"{key}[{i}]") for i, v in enumerate(value))
    if groups and origin not in (dict, tuple):
        if isinstance(value, groups[0]):
            return value
        if annotation is groups[0]:
            return _build_group(groups[0], value, default, key)
        others = tuple(part for part in typing.get_args(annotation) if part is not groups[0])
        if isinstance(value, Mapping) or (others == (type(None),) and value is not None):
            return _build_group(groups[0], value, None, key)  # a schedule replaces its default
        annotation = typing.Union[others]  # noqa: UP007
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise SettingError(key, f"{problem}, not {value!r}") from None


def _check_arguments(
    parameters: Mapping[str, inspect.Parameter], given: Mapping[str, Any]
) -> dict[str, Any]:
    for name in given:
        if name not in parameters:
            raise SettingError(name, f"unknown setting; {suggestion(name, parameters)}")
    checked = {}
    for name, parameter in parameters.items():
        if name in given:
            checked[name] = _convert(parameter.annotation, given[name], parameter.default, name)
        elif parameter.default is parameter.empty:
            raise SettingError(name, "is required")
    return checked


def _keyword_parameters(init: Callable[..., None]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(init, eval_str=True).parameters.items())[1:])


@dataclass_transform(kw_only_default=True, frozen_default=True)
def group(cls: type[T]) -> type[T]:
    """Make a frozen dataclass whose fields are checked against their annotations."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    init = cls.__init__
    parameters = _keyword_parameters(init)

    @functools.wraps(init)
    def checked_init(self: T, /, **given: Any) -> None:
        init(self, **_check_arguments(parameters, given))

    cls.__init__ = checked_init  # type: ignore[assignment]
    return cls


def validated(init: Init) -> Init:
    """Check a constructor's arguments against their annotations and keep them as `arguments`.

    A group may be given as a dict of the keys that differ from the constructor's default.
    """
    parameters = _keyword_parameters(init)
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    @functools.wraps(init)
    def checked_init(self: Any, /, **given: Any) -> None:
        checked = _check_arguments(parameters, given)
        # A subclass's constructor comes first, and its arguments are the ones that rebuild it.
        vars(self).setdefault("arguments", defaults | checked)
        init(self, **checked)

    return cast(Init, checked_init)


def as_plain(value: Any) -> Any:
    """Settings as the lists, dicts and scalars that YAML holds. Other objects become names."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: as_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        keys = (str(key) if isinstance(key, tuple) else as_plain(key) for key in value)
        return dict(zip(keys, map(as_plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return qualified_name(value if hasattr(value, "__qualname__") else type(value))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def qualified_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"
