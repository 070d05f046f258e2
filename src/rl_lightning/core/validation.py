"""Typed groups of settings that validate themselves, the same from Python as from YAML."""

import dataclasses
import difflib
import enum
import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter
from pathlib import Path, PurePath
from typing import Annotated, Any, TypeAlias, TypeVar, dataclass_transform

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter
from pydantic_core import core_schema

from rl_lightning.core.errors import InputError

T = TypeVar("T")
Parameters = Mapping[str, Parameter]

_NO_MAPPING = "should be a mapping of settings"


def _number(value: object) -> object:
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
PositiveFraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_number)]


class OnResume(enum.Enum):
    """A setting without one of these marks may change when a run resumes."""

    FIXED = enum.auto()
    FIXED_ON_OR_OFF = enum.auto()


Fixed: TypeAlias = Annotated[T, OnResume.FIXED]
"""Saved weights, statistics or data depend on this setting, so a resume may not change it."""
FixedOnOrOff: TypeAlias = Annotated[T, OnResume.FIXED_ON_OR_OFF]
"""A resume may change this setting's value, but not to or from null."""


@dataclasses.dataclass(frozen=True, eq=False)
class Formerly:
    """Marks a new setting whose default is not what runs did before it existed."""

    value: object


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the nearest valid name, or all of them."""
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


def alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the types that an annotation allows, without unions and marks."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(annotation.__origin__)
    elif origin in (typing.Union, types.UnionType):
        for part in typing.get_args(annotation):
            yield from alternatives(part)
    else:
        yield annotation


def marks(annotation: object) -> tuple[object, ...]:
    """Return the marks of an `Annotated` type."""
    return getattr(annotation, "__metadata__", ())


def group_of(annotation: object) -> type | None:
    """Return the group that a setting may hold directly, or None."""
    classes = (each for each in alternatives(annotation) if isinstance(each, type))
    return next((each for each in classes if dataclasses.is_dataclass(each)), None)


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    # In a tuple, since pydantic takes no config for a bare dataclass.
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def _cause(problem: Mapping[str, Any]) -> Exception | None:
    return problem.get("ctx", {}).get("error")


def _located(error: pydantic.ValidationError, name: str, value: object) -> SettingError:
    """pydantic has an error for each type of a union. The one from inside a group says most."""
    problems = error.errors()
    telling = [each for each in problems if isinstance(_cause(each), InputError)]
    telling += [each for each in problems if not each["msg"].endswith(_NO_MAPPING)]
    problem = (telling or problems)[0]
    key, cause = name, _cause(problem)
    for step in problem["loc"][1:]:  # some steps only name a type of a union
        if isinstance(value, Mapping) and step in value:
            key, value = f"{key}.{step}", value[step]
        elif isinstance(value, list | tuple) and isinstance(step, int) and step < len(value):
            key, value = f"{key}[{step}]", value[step]
    if isinstance(cause, SettingError):
        return SettingError(f"{key}.{cause.key}", cause.problem)
    if isinstance(cause, InputError):
        return SettingError(key, str(cause))
    message = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return SettingError(key, f"{message}, not {value!r:.200}")


def check_value(parameter: Parameter, value: object) -> Any:
    """Validate a value. A group may be a dict of the keys that differ from the default."""
    if parameter.annotation is parameter.empty:
        return value
    has_one_type = list(alternatives(parameter.annotation)) == [type(parameter.default)]
    if has_one_type and dataclasses.is_dataclass(parameter.default) and isinstance(value, Mapping):
        value = vars(parameter.default) | dict(value)
    try:
        return _adapter(parameter.annotation).validate_python((value,))[0]
    except pydantic.ValidationError as error:
        raise _located(error, parameter.name, value) from None


def check_names(parameters: Parameters, given: Iterable[str], others: Iterable[str] = ()) -> None:
    """Refuse unknown and missing names. `others` are more names to suggest."""
    for name in given:
        if name not in parameters:
            raise SettingError(name, f"unknown setting; {suggestion(name, [*parameters, *others])}")
    for name, parameter in parameters.items():
        if name not in given and parameter.default is parameter.empty:
            raise SettingError(name, "is required")


@functools.cache
def fields_of(cls: type) -> Parameters:
    """Return a group's settings, with the defaults that factories make."""
    parameters = dict(inspect.signature(cls, eval_str=True).parameters)
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return parameters


def _as_group(cls: type, value: object) -> object:
    value = cls.from_shorthand(value) if hasattr(cls, "from_shorthand") else value
    if isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(_NO_MAPPING)
    return cls(**{str(name): item for name, item in value.items()})


@dataclass_transform(kw_only_default=True, frozen_default=True)
def group(cls: type[T]) -> type[T]:
    """Make a frozen dataclass whose fields are checked against their annotations.

    A static method `from_shorthand(value)` may turn a shorthand into the mapping it stands for.
    """
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    init = cls.__init__

    @functools.wraps(init)
    def checked_init(self: T, /, **given: object) -> None:
        fields = fields_of(cls)  # type: ignore[arg-type]
        check_names(fields, given)
        init(self, **{name: check_value(fields[name], value) for name, value in given.items()})

    schema = core_schema.no_info_plain_validator_function(functools.partial(_as_group, cls))
    cls.__init__ = checked_init  # type: ignore[assignment]
    cls.__get_pydantic_core_schema__ = lambda source, handler: dict(schema)  # type: ignore[attr-defined]
    return cls


def is_group(value: object) -> bool:
    """Return whether a value is an instance of a class that `group` made."""
    return hasattr(type(value), "__get_pydantic_core_schema__") and dataclasses.is_dataclass(value)


def _class_name(instance: object) -> str:
    return qualified_name(type(instance))


def as_plain(value: Any, name_instance: Callable[[object], str] = _class_name) -> Any:
    """Turn settings into lists, dicts and scalars for YAML.

    A class or a function becomes its dotted path, and any other object what `name_instance` gives.
    """
    plain = functools.partial(as_plain, name_instance=name_instance)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        keys = (str(key) if isinstance(key, tuple) else plain(key) for key in value)
        return dict(zip(keys, map(plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return qualified_name(value) if hasattr(value, "__qualname__") else name_instance(value)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def qualified_name(definition: Callable[..., object]) -> str:
    """Return the dotted path of a class or a function."""
    return f"{definition.__module__}.{definition.__qualname__}"


def memory_limit() -> float:
    """Return physical memory, or the container's limit if that is lower."""
    limits = [float("inf")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        file = Path("/sys/fs/cgroup", name)
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def check_memory(key: str, needed_bytes: float) -> None:
    """Refuse a setting that needs more than the machine's memory. Pass a low estimate."""
    if needed_bytes > (limit := memory_limit()):
        size = f"{needed_bytes / 1e9:,.1f}" if needed_bytes < 1e21 else "over a trillion"
        raise SettingError(
            key, f"needs {size} GB, but the limit is this machine's memory, {limit / 1e9:,.1f} GB"
        )
