"""From text to its value. Only the constructors listed here can be called."""

import ast
import collections
import dataclasses
import datetime
import decimal
import fractions
import functools
import importlib
import io
import math
import pathlib
import sys
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_lightning.core.components import import_module
from rl_lightning.core.errors import InputError
from rl_lightning.core.literals.to_text import BUILTIN_TYPES, name_of

_NAMES = {"nan": math.nan, "inf": math.inf, "Ellipsis": ...}
_SCALARS = [name for name, kind in np.sctypeDict.items() if np.dtype(kind).kind in "biufc"]


def _spaces() -> Any:
    return importlib.import_module("gymnasium.spaces")


def _torch() -> Any:
    return importlib.import_module("torch")


def _of_type(kind: type, value: Any) -> Any:
    """Without this, a few characters such as `set(range(10000000000))` could fill the memory."""
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, not {value!r:.40}")
    return value


def _object_array(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(_of_type(list, items), object, len(items)).reshape(shape)


def _npy(content: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _discrete(n: int, start: int = 0, dtype: str = "int64") -> Any:
    return _spaces().Discrete(n, start=start, **({} if dtype == "int64" else {"dtype": dtype}))


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{name: np.sctypeDict[name] for name in _SCALARS if name not in ("int", "float")},
    "set": lambda items=None: set(_of_type(list, items or [])),
    "frozenset": lambda items=None: frozenset(_of_type(list, items or [])),
    "range": range,
    "slice": slice,
    "complex": complex,
    "bytearray": lambda content: bytearray(_of_type(bytes, content)),
    "type": lambda name: {kind.__name__: kind for kind in BUILTIN_TYPES}[name],
    "Path": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "Decimal": decimal.Decimal,
    "Fraction": lambda text: fractions.Fraction(*map(int, text.split("/"))),
    "UUID": uuid.UUID,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "OrderedDict": lambda items: collections.OrderedDict(_of_type(dict, items)),
    "Counter": lambda items: collections.Counter(_of_type(dict, items)),
    "defaultdict": lambda factory, items: collections.defaultdict(factory, _of_type(dict, items)),
    "deque": lambda items, maxlen=None: collections.deque(_of_type(list, items), maxlen),
    "SimpleNamespace": lambda items: types.SimpleNamespace(**items),
    "dtype": np.dtype,
    "numpy_type": lambda name: np.sctypeDict[name],
    "array": lambda items, dtype=None: np.array(items, dtype),
    "object_array": _object_array,
    "npy": _npy,
    "scalar": lambda array: array[()],
    "Box": lambda *arguments: _spaces().Box(*arguments),
    "Discrete": _discrete,
    "MultiDiscrete": lambda n, start: _spaces().MultiDiscrete(n, n.dtype, start=start),
    "MultiBinary": lambda n: _spaces().MultiBinary(n),
    "Tuple": lambda spaces: _spaces().Tuple(_of_type(list, spaces)),
    "Dict": lambda pairs: _spaces().Dict(_of_type(list, pairs)),
    "tensor": lambda array: _torch().from_numpy(array),
    "torch_dtype": lambda name: _of_type(_torch().dtype, vars(_torch())[name]),
    "torch_device": lambda name: _torch().device(name),
}


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{text:.60} is not a Python value") from None


def references(text: str, blobs: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """What `text` needs from outside itself, as pairs such as ("imported", "my_module.reward")."""
    pending, seen = [text], set()
    while pending:
        for node in ast.walk(_parse(pending.pop())):
            match node:
                case ast.Call(ast.Name(kind), [ast.Constant(str(name)), *_]) if kind in _OUTSIDE:
                    yield _OUTSIDE[kind], name
                    if kind == "stored" and name in blobs and name not in seen:
                        seen.add(name)
                        pending.append(blobs[name].decode(errors="replace"))


_OUTSIDE = {
    "imported": "imported",
    "instance": "imported",
    "stored": "stored",
    "stored_array": "stored",
    "unsaved": "unsaved",
}


def _imported(name: str) -> Any:
    """Only a definition under its own name, so not `my_module.os.system`."""
    parts = name.split(".")
    for length in range(len(parts) - 1, 0, -1):
        try:
            module = ".".join(parts[:length])
            found = functools.reduce(
                getattr, parts[length:], sys.modules.get(module) or import_module(module)
            )
        except (InputError, AttributeError):
            continue
        if name_of(found) == name:
            return found
    raise InputError(f"cannot import {name}")


def _instance(name: str, fields: dict[str, Any]) -> Any:
    cls = _imported(name)
    if not (isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_asdict"))):
        raise InputError(f"{name} is neither a dataclass nor a named tuple")
    return cls(**fields)


def read(text: str, blobs: Mapping[str, bytes]) -> Any:
    """This imports whatever the text names, so check its `references` first."""
    outside: dict[str, Callable[..., Any]] = {
        "imported": _imported,
        "instance": _instance,
        "stored": lambda digest: evaluate(_parse(blobs[digest].decode())),
        "stored_array": lambda digest: _npy(blobs[digest]),
    }

    def evaluate(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in _NAMES:
                return _NAMES[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate(operand)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                kinds = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
                return kinds[type(node)](map(evaluate, items))
            case ast.Dict(keys, values):
                return dict(zip(map(evaluate, keys), map(evaluate, values), strict=True))
            case ast.Call(ast.Name(name), [ast.Constant(str()), *_] as given, []) if (
                name in outside
            ):
                return outside[name](*map(evaluate, given))
            case ast.Call(ast.Name(name), given, []) if name in _CONSTRUCTORS:
                return _CONSTRUCTORS[name](*map(evaluate, given))
        raise InputError(f"{ast.unparse(node) if node else '**':.60} is not a plain Python value")

    try:
        return evaluate(_parse(text))
    except InputError:
        raise
    except Exception as error:  # each constructor has errors of its own
        raise InputError(f"cannot read {text:.60}: {error!r:.200}") from None
