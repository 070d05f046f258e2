"""A constructor's arguments, checked and kept through any chain of subclasses."""

import contextlib
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, TypeVar, cast

from rl_lightning.core.validation import Parameters, alternatives, check_names, check_value, marks
from rl_lightning.settings.merge import dotted_keys

Init = TypeVar("Init", bound=Callable[..., None])

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Arguments:
    """What an object was built with. Each constructor adds its own, the outermost first."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        """Every setting, also those that a subclass chose for its parent."""
        self.init_args: dict[str, Any] = {}
        """The keyword arguments that build the object again."""
        self.parameters: dict[str, Parameter] = {}
        self.given: set[str] = set()
        """The dotted keys that the user chose, and the names of any packaged configs."""
        self._is_first = True
        self._forwards_keywords = True
        """Whether every constructor so far takes `**kwargs`."""

    def add(
        self, parameters: Parameters, given: Mapping[str, Any], checked: dict[str, Any]
    ) -> None:
        """Add the next constructor's arguments: `given` as called, and `checked` as they go on."""
        named = _named(parameters)
        values = {name: parameter.default for name, parameter in named.items()} | checked
        users = {name for name in values if self._is_the_users(name, given)}
        # A subclass may choose its parent's argument. That is a setting too, unless the subclass
        # has one of the same name.
        chosen = values.keys() - users - self.parameters.keys()
        for name, value in values.items():
            if name in users:
                self.init_args[name] = value
            if name in users or name in chosen:
                self.values[name] = value
                if name in named:
                    self._declare(named[name])
        if self._is_first:
            self.given = set(dotted_keys(given))
        self._is_first = False
        self._forwards_keywords &= _takes_keywords(parameters)

    def _is_the_users(self, name: str, given: Mapping[str, Any]) -> bool:
        """Return whether the user gave this argument, or could have and left it at its default."""
        if self._is_first:
            return True
        if name in given:  # by the constructor before, which may be passing on what it got
            return name in self.init_args and given[name] is self.init_args[name]
        return self._forwards_keywords and name not in self.values

    def settle(self, name: str, given: object, value: object) -> None:
        """Record the form in which the innermost constructor uses an argument."""
        self.values[name] = value
        if self.init_args.get(name) is given:
            self.init_args[name] = value

    def _declare(self, parameter: Parameter) -> None:
        """Record a parameter.

        A subclass that passes an argument on keeps its own default and its parent's rules.
        """
        outer = self.parameters.get(parameter.name)
        if outer is None or not _is_ours(outer.annotation):
            default = (outer or parameter).default
            self.parameters[parameter.name] = parameter.replace(
                default=default, kind=Parameter.KEYWORD_ONLY
            )
        elif inherited := marks(parameter.annotation):
            annotation = cast(Any, typing.Annotated)[outer.annotation, *inherited]
            self.parameters[parameter.name] = outer.replace(annotation=annotation)


def arguments_of(instance: object) -> Arguments:
    """Return the record of what an object was built with."""
    return vars(instance).setdefault("_arguments", Arguments())


@functools.cache
def _signature(init: Callable[..., None]) -> Parameters:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    scope = getattr(inspect.unwrap(init), "__globals__", {})
    return {each.name: each.replace(annotation=_resolved(each, scope)) for each in parameters}


def _resolved(parameter: Parameter, scope: dict[str, Any]) -> object:
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    with contextlib.suppress(NameError, AttributeError):  # it may exist for type checkers alone
        return eval(parameter.annotation, scope)
    return parameter.empty


def _named(parameters: Parameters) -> dict[str, Parameter]:
    return {name: each for name, each in parameters.items() if each.kind not in _VARIADIC}


def _takes_keywords(parameters: Parameters) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())


def parameters_of(cls: type) -> Parameters:
    """Return a constructor's parameters, and those of the parents that its `**kwargs` reach."""
    found: dict[str, Parameter] = {}
    for base in cls.__mro__:
        if inspect.isfunction(init := vars(base).get("__init__")):
            parameters = _signature(init)
            found |= {name: each for name, each in _named(parameters).items() if name not in found}
            if not _takes_keywords(parameters):
                break
    return found


def _is_ours(annotation: object) -> bool:
    """Return whether it asks for a check, as a group or a type such as `Positive` does."""
    if marks(annotation) or dataclasses.is_dataclass(annotation):
        return True
    return any(map(_is_ours, typing.get_args(annotation)))


def _check_gently(parameter: Parameter, value: object) -> object:
    """Check an argument whose plain annotation is only a hint.

    It converts only what a config file spells differently.
    """
    if value is parameter.default:
        return value
    kinds = {typing.get_origin(each) or each for each in alternatives(parameter.annotation)}
    is_text = isinstance(value, str) and bool(kinds & {int, float, bool, typing.Literal})
    is_list = isinstance(value, list) and tuple in kinds and list not in kinds
    is_checked = is_text or is_list or _is_ours(parameter.annotation)
    return check_value(parameter, value) if is_checked else value


def _keeping_arguments(init: Init, check: Callable[[Parameter, object], object]) -> Init:
    @functools.wraps(init)
    def checked_init(self: object, /, *positional: object, **keywords: object) -> None:
        parameters, arguments = _signature(init), arguments_of(self)
        named = _named(parameters)
        places = [name for name, each in named.items() if each.kind is not Parameter.KEYWORD_ONLY]
        given = dict(zip(places, positional, strict=False)) | keywords
        own = [name for name in given if name in named or not _takes_keywords(parameters)]
        if len(positional) <= len(places):  # or else Python's own error is the clearer one
            check_names(named, own, arguments.parameters)
        checked = given | {name: check(named[name], given[name]) for name in own if name in named}
        arguments.add(parameters, given, checked)
        by_place = [checked[name] for name in places[: len(positional)]]
        by_name = {name: checked[name] for name in keywords}
        init(self, *by_place, *positional[len(places) :], **by_name)

    checked_init.keeps_arguments = True  # type: ignore[attr-defined]
    return cast(Init, checked_init)


def validated(init: Init) -> Init:
    """Check every argument of a constructor against its annotation, and keep them all.

    An algorithm needs no decorator. Without one, an argument annotated with Python's own types is
    taken as it is given.
    """
    return _keeping_arguments(init, check_value)


def keep_arguments(cls: Any) -> None:
    """Make a class's constructor keep its arguments, unless it does so already."""
    if not hasattr(cls.__init__, "keeps_arguments"):
        cls.__init__ = _keeping_arguments(cls.__init__, _check_gently)
