"""Python and NumPy values as short text, such as `(3, 0)` or `array([1, 2], 'int8')`, and back.

The text is parsed, never executed, so YAML and a safely loaded checkpoint can both hold it.
"""

import ast
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import importlib
import io
import math
import pathlib
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rl_lightning.core.components import import_module
from rl_lightning.core.errors import InputError

T = TypeVar("T")

PREFIX = "py:"
"""Marks a string in a config or a checkpoint as such text."""


Blobs = dict[str, bytes]
"""Values that are too long for a config file, by the digest that stands for them there."""

MAX_TEXT = 20_000
MAX_ARRAY_BYTES = 2**28
_MAX_WRITTEN_OUT = 1_000
_MAX_TEXT_BYTES = 2**22  # of an array that is written out

BUILTIN_TYPES = (bool, int, float, complex, str, bytes, list, tuple, dict, set)
_BY_TEXT = (decimal.Decimal, fractions.Fraction, uuid.UUID)
_BY_ISO_FORMAT = (datetime.date, datetime.datetime, datetime.time)
_NAMES = {"nan": math.nan, "inf": math.inf, "Ellipsis": ...}
_SCALARS = [name for name, kind in np.sctypeDict.items() if np.dtype(kind).kind in "biufc"]


class UnsavableError(Exception):
    """No text could bring this value back."""


def name_of(value: Any) -> str:
    """Return the dotted name of a function, a class or an enum's member, or of a value's class."""
    if isinstance(value, enum.Enum):
        return f"{name_of(type(value))}.{value.name}"
    named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def is_importable(value: object) -> bool:
    """Return whether its name leads back to it, unlike that of a lambda or a local class."""
    module = str(getattr(value, "__module__", None))
    attributes = name_of(value).removeprefix(f"{module}.").split(".")
    try:
        return functools.reduce(getattr, attributes, sys.modules.get(module)) is value
    except AttributeError:
        return False


class Writer:
    """Writes values as text, and keeps those that are too long as blobs."""

    def __init__(self, *, as_format_2: bool = False) -> None:
        self.blobs: Blobs = {}
        self._as_format_2 = as_format_2

    def write(self, value: object) -> str:
        """Return the text for a value, or raise `UnsavableError`."""
        try:
            text = self._text(value)
        except RecursionError:  # it holds itself
            raise UnsavableError from None
        return text if len(text) <= MAX_TEXT else self._store("stored", text.encode())

    def _store(self, kind: str, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()[:32]
        self.blobs[digest] = content
        return f"{kind}({digest!r})"

    def _items(self, values: Iterable[object]) -> str:
        return ", ".join(map(self._text, values))

    def _call(self, name: str, /, *values: object) -> str:
        return f"{name}({self._items(values)})"

    def _text(self, value: object) -> str:
        for writer in (self._builtin, self._standard, self._numpy, self._library, self._named):
            if (text := writer(value)) is not None:
                return text
        raise UnsavableError

    def _builtin(self, value: Any) -> str | None:
        kind = type(value)
        if kind is int and value.bit_length() > 1000:  # Python limits the decimal digits
            return hex(value)
        if value is None or value is ... or kind in (bool, int, float, str, bytes):
            return repr(value)
        if kind is list:
            return f"[{self._items(value)}]"
        if kind is tuple:
            return f"({self._items(value)}{',' if len(value) == 1 else ''})"
        if kind is dict:
            pairs = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind in (set, frozenset):  # sorted, as their order differs between processes
            return f"{kind.__name__}([{', '.join(sorted(map(self._text, value)))}])"
        if kind in (range, slice):
            return self._call(kind.__name__, value.start, value.stop, value.step)
        if kind is complex:
            return self._call("complex", value.real, value.imag)
        if kind is bytearray:
            return self._call("bytearray", bytes(value))
        is_builtin_type = any(value is each for each in BUILTIN_TYPES)
        return self._call("type", value.__name__) if is_builtin_type else None

    def _standard(self, value: Any) -> str | None:
        kind = type(value)
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):
            return self._call("Path", value.as_posix())
        if kind in (*_BY_TEXT, pathlib.PurePosixPath, pathlib.PureWindowsPath):
            return self._call(kind.__name__, str(value))
        if kind in _BY_ISO_FORMAT:
            has_fixed_zone = isinstance(getattr(value, "tzinfo", None), datetime.timezone | None)
            return self._call(kind.__name__, value.isoformat()) if has_fixed_zone else None
        if kind is datetime.timedelta:
            return self._call("timedelta", value.days, value.seconds, value.microseconds)
        if kind in (collections.OrderedDict, collections.Counter):
            return self._call(kind.__name__, dict(value))
        if kind is collections.defaultdict:
            return self._call("defaultdict", value.default_factory, dict(value))
        if kind is collections.deque:
            return self._call("deque", list(value), value.maxlen)
        return self._call("SimpleNamespace", vars(value)) if kind is types.SimpleNamespace else None

    def _numpy(self, value: Any) -> str | None:
        if isinstance(value, np.dtype):
            is_simple = value.kind in "biufcSUmMO"
            return self._call("dtype", str(value)) if is_simple else None
        if isinstance(value, type) and value in np.sctypeDict.values():
            return self._call("numpy_type", value.__name__)
        if isinstance(value, np.generic) and type(value).__module__ == "numpy":
            if _is_exact_as_text(value.dtype) and value.dtype.kind != "U":
                return self._call(value.dtype.name, value.item())
            return self._call("scalar", np.asarray(value))
        if type(value) not in (np.ndarray, np.memmap) or value.nbytes > MAX_ARRAY_BYTES:
            return None
        if value.dtype == object:
            return self._call("object_array", value.ravel().tolist(), value.shape)
        if (
            _is_exact_as_text(value.dtype)
            and 0 < value.size <= _MAX_WRITTEN_OUT
            and value.nbytes <= _MAX_TEXT_BYTES
        ):
            return self._call("array", value.tolist(), str(value.dtype))
        if value.dtype.hasobject:
            return None
        file = io.BytesIO()
        np.save(file, np.asarray(value, order="C"), allow_pickle=False)
        if file.tell() <= _MAX_WRITTEN_OUT:
            return self._call("npy", file.getvalue())
        return self._store("stored_array", file.getvalue())

    def _library(self, value: Any) -> str | None:
        """Write Gymnasium's spaces and torch's tensors, without importing either."""
        kind = type(value)
        if kind.__module__.startswith("gymnasium.spaces."):
            match kind.__name__:
                case "Box":
                    low, high = value.low, value.high
                    if value.dtype.kind in "iu" and not self._as_format_2:
                        low = _or_infinite(low, value.bounded_below, -math.inf)
                        high = _or_infinite(high, value.bounded_above, math.inf)
                    bounds = [_bound(low), _bound(high)]
                    return self._call("Box", *bounds, value.shape, str(value.dtype))
                case "Discrete":
                    return self._call("Discrete", int(value.n), int(value.start), str(value.dtype))
                case "MultiDiscrete":
                    return self._call("MultiDiscrete", value.nvec, value.start)
                case "MultiBinary":
                    return self._call("MultiBinary", value.n)
                case "Tuple":
                    return self._call("Tuple", list(value.spaces))
                case "Dict":
                    return self._call("Dict", list(value.spaces.items()))
        match name_of(kind):
            case "torch.Tensor" if value.is_cpu and not value.requires_grad:
                try:
                    return self._call("tensor", value.numpy())
                except (TypeError, RuntimeError):  # NumPy has no such type or layout
                    return None
            case "torch.dtype" | "torch.device":
                return self._call(f"torch_{kind.__name__}", str(value).removeprefix("torch."))
        return None

    def _named(self, value: object) -> str | None:
        if is_importable(value):
            return self._call("imported", name_of(value))
        if not is_importable(kind := type(value)):
            return None
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._call("instance", name_of(kind), dict(value._asdict()))
        if dataclasses.is_dataclass(kind):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
            # Its constructor must be all that there is to it.
            is_whole = getattr(value, "__dict__", fields).keys() == fields.keys()
            if is_whole and all(field.init for field in dataclasses.fields(kind)):
                return self._call("instance", name_of(kind), fields)
        return None


def _is_exact_as_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuU" or dtype.char in "efdFD"


def _or_infinite(bound: np.ndarray, is_bounded: np.ndarray, infinity: float) -> np.ndarray:
    """Put infinity where an integer Box has no bound, which it holds as its type's limit."""
    return bound if is_bounded.all() else np.where(is_bounded, bound, infinity)


def _bound(bound: np.ndarray) -> float | np.ndarray:
    is_uniform = bound.size and bound.dtype.kind != "b" and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if is_uniform else bound


def _spaces() -> types.ModuleType:
    return importlib.import_module("gymnasium.spaces")


def _torch() -> types.ModuleType:
    return importlib.import_module("torch")


def _of_type(kind: type[T], value: object) -> T:
    """Refuse a value of another type.

    Without this, a few characters such as `set(range(10000000000))` could fill the memory.
    """
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, not {value!r:.40}")
    return value


def _check_bytes(count: int, dtype: DTypeLike, limit: int) -> None:
    if (size := count * np.dtype(dtype).itemsize) > limit:
        raise ValueError(f"it would take {size:,} bytes, and the limit is {limit:,}")


def _array(items: object, dtype: DTypeLike | None = None) -> np.ndarray:
    if isinstance(items, range):
        raise TypeError("expected a list, not a range")
    if dtype is not None and np.dtype(dtype).kind in "SUV":  # whose entries may be of any size
        _check_bytes(np.array(items, object).size, dtype, _MAX_TEXT_BYTES)
    return np.array(items, dtype)


def _box(
    low: object, high: object, shape: Iterable[int] | None = None, dtype: str = "float32"
) -> object:
    _check_bytes(math.prod(shape or ()), dtype, MAX_ARRAY_BYTES)
    return _spaces().Box(low, high, shape, dtype)


def _object_array(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(_of_type(list, items), object, len(items)).reshape(shape)


def _npy(content: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _discrete(n: int, start: int = 0, dtype: str = "int64") -> object:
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
    "array": _array,
    "object_array": _object_array,
    "npy": _npy,
    "scalar": lambda array: array[()],
    "Box": _box,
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
    """Yield what `text` needs from outside, as pairs such as ("imported", "my_module.reward")."""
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


def with_present_names(text: str) -> str:
    """Update format 2's names for the classes of `env.agents`, which have moved."""
    return text.replace("rl_lightning.envs.multi_agent.config.", "rl_lightning.envs.config.")


def _imported(name: str) -> Any:
    """Import a definition, but only under its own name, so not `my_module.os.system`."""
    name = with_present_names(name)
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


def _instance(name: str, fields: dict[str, object]) -> object:
    cls = _imported(name)
    if not (isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_asdict"))):
        raise InputError(f"{name} is neither a dataclass nor a named tuple")
    return cls(**fields)


def read(text: str, blobs: Mapping[str, bytes]) -> Any:
    """Return the value of a text. It imports what that names, so check its `references` first."""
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
