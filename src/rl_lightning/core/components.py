"""The user's own modules and classes, named in settings."""

import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from rl_lightning.core.errors import InputError, install_hint
from rl_lightning.core.validation import as_plain, group, suggestion

T = TypeVar("T")

KNOWN_PACKAGES = ("rl_lightning", "gymnasium", "ale_py", "minigrid", "envpool")
"""A checkpoint may name these unasked, so only their wrappers and the like are built."""
_EXTRA_OF_PACKAGE = {"pettingzoo": "pettingzoo", "mpe2": "pettingzoo", "pygame": "render"}


def import_module(name: str) -> ModuleType:
    """Import an installed module, one in the working folder, or one of the shipped `examples`."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not the name of a module")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    shipped = [f"rl_lightning.{name}"] if name.startswith("examples.") else []
    for candidate in [name, *shipped]:
        try:
            return importlib.import_module(candidate)
        except ModuleNotFoundError as error:
            if error.name in _EXTRA_OF_PACKAGE:
                hint = install_hint(_EXTRA_OF_PACKAGE[error.name])
                raise InputError(f"{error.name} is missing; {hint}") from None
            if not f"{candidate}.".startswith(f"{error.name}."):
                if name.startswith("pettingzoo."):  # each family of games has an extra of its own
                    fix = f'pip install "pettingzoo[{name.split(".")[1]}]"'
                    raise InputError(f"{name} needs {error.name}; run: {fix}") from None
                raise  # the module exists, and an import inside it failed
    raise InputError(f"there is no module {name}, installed or in the working folder")


def import_object(path: str) -> Any:
    """Import what a dotted path such as `my_module.MyClass` names."""
    module_name, _, name = path.rpartition(".")
    if not (module_name and name.isidentifier()):
        raise InputError(f"{path!r} is not a dotted path such as my_module.MyClass")
    module = import_module(module_name)
    if not hasattr(module, name):
        names = [known for known in dir(module) if not known.startswith("_")]
        raise InputError(f"{path}: {module_name} has no {name}; {suggestion(name, names)}")
    return getattr(module, name)


def check_call(
    what: str, function: Callable[..., object], /, *args: object, **kwargs: object
) -> None:
    """Refuse arguments that `function` does not take, so a typo is not mistaken for a bug."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{what}: {error}") from None
    except ValueError:
        pass  # a class written in C may have no signature


def _as_declared(cls: type, kwargs: dict[str, Any]) -> dict[str, Any]:
    """YAML has only lists, so make each the tuple or array that its parameter asks for."""
    converted = dict(kwargs)
    for name, value in kwargs.items():
        if isinstance(value, list) and (parameter := _find_parameter(cls, name)):
            # As text, since an annotation may name what exists for type checkers alone.
            words = set(re.findall("[a-z]+", str(parameter.annotation).lower()))
            if not words & {"list", "sequence", "iterable"}:
                if "ndarray" in words:
                    converted[name] = np.array(value)
                elif "tuple" in words or isinstance(parameter.default, tuple):
                    converted[name] = _as_tuple(value)
    return converted


def _find_parameter(cls: type, name: str) -> inspect.Parameter | None:
    """Find a constructor's parameter, also in the parents, which `**kwargs` may reach."""
    owners = (vars(base).get("__init__") for base in getattr(cls, "__mro__", ()))
    inits = filter(inspect.isfunction, (cls, *owners))
    return next(
        filter(None, (inspect.signature(init).parameters.get(name) for init in inits)), None
    )


def _as_tuple(value: object) -> object:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value


@group
class Component:
    """A class of your own. Without arguments, its path alone will do."""

    class_path: str | type | Callable[..., Any]
    """Dotted path, such as `my_module.MyClass`. In Python, also the class itself."""
    init_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keyword arguments for its constructor."""

    @staticmethod
    def from_shorthand(value: object) -> object:
        """Read a bare path, class or function as the `class_path`."""
        return {"class_path": value} if isinstance(value, str) or callable(value) else value

    @property
    def name(self) -> str:
        """Its dotted path."""
        return as_plain(self.class_path)

    def resolve(self, base: type | None) -> Any:
        """Import the class, and check that it is a subclass of `base`, if there is one."""
        named = self.class_path
        cls = import_object(named) if isinstance(named, str) else named
        if base is None and not callable(cls):
            raise InputError(f"{self.name} is neither a class nor a function")
        if base is not None and not (isinstance(cls, type) and issubclass(cls, base)):
            raise InputError(f"{self.name} is not a subclass of {base.__name__}")
        return cls

    def build(self, base: type[T] | None, *arguments: object) -> T:
        """Call it with these arguments and `init_args`. Without a `base`, a function will do."""
        cls = self.resolve(base)
        check_call(f"init_args of {self.name}", cls, *arguments, **self.init_args)
        return cls(*arguments, **_as_declared(cls, self.init_args))
